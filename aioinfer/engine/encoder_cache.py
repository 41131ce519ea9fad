"""Which crops the ranks hold features for, and how the others' pixels get there, step by step.

A GPU encodes whole crops, up to a budget of tokens in each step. A CPU may need minutes for one, so
there each step carries a slice of the tower's arithmetic, and running streams decode between them.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from aioinfer.engine.sequence import Sequence
from aioinfer.multimodal.crops import Crop, spans_within
from aioinfer.specs.messages import ENCODER_CACHE_TOKENS, EncoderSlice, ImageWork, Pixels, Placement

PIECE_BYTES = 4 << 20
_OVERTAKING_RATIO = 4
_MAX_LOOKS = 64  # waiting sequences that are asked in one step whether they may overtake


@dataclass(slots=True)
class _Entry:
    id: int
    tokens: int
    step: int
    """The last that reads it."""
    flops_left: int
    """The tower's work that no step has been given yet."""


@dataclass(slots=True)
class _Upload:
    digest: bytes
    id: int
    sent: int = 0


class EncoderCache:
    """Steps run in order, so only the one being planned keeps a crop from being evicted."""

    def __init__(
        self, store: Callable[["array[int]"], int | None], step_tokens: int, step_flops: int
    ) -> None:
        self._store = store
        self._budget = max(1, step_tokens // 4)  # a tower's token costs several of the model's
        self._step_flops = step_flops
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # the first is the next to go
        self._unfinished: dict[bytes, Sequence] = {}  # with the last that each had a slice for
        self._tokens = self._step = 0
        self._ids = count()
        self._upload: _Upload | None = None
        self._work = ImageWork()
        self.begin_step()

    @property
    def has_work(self) -> bool:
        return bool(self._work.pixels or self._work.slices or self._work.freed)

    def begin_step(self) -> None:
        self._step += 1
        self._encoded = 0
        self._flops = self._step_flops
        self._flops_ahead = 0
        """The tower's work that is left for the last sequence to use up a slice."""
        self._is_blocked = False
        """A crop waits for room. No later one may overtake it, or it could starve."""
        self._looks = _MAX_LOOKS
        if self._unfinished:
            for digest in [key for key, x in self._unfinished.items() if x.finish_reason]:
                self._free(digest)

    def may_overtake(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence needs so much less of the tower that it gets a slice too."""
        if self._is_blocked or not (self._flops_ahead and self._looks):
            return False
        self._looks -= 1
        return self._is_small(sequence)

    def ready_tokens(self, sequence: Sequence, most: int) -> int:
        """How many of its next tokens have their features, once this step has done its part."""
        start = sequence.num_computed_tokens
        for span in spans_within(sequence.images, start, start + most):
            is_cut = span.crop.is_whole and span.end > start + most
            if is_cut or not self._supply(sequence, span.crop):
                return max(0, span.start - start)
        return most

    def needs_larger_chunk(self, sequence: Sequence, ready: int, most: int) -> bool:
        """Whether `ready_tokens` stopped at an image that must be whole, and ends after `most`."""
        start = sequence.num_computed_tokens
        [span] = spans_within(sequence.images, start + ready, start + ready + 1)
        return span.crop.is_whole and span.end > start + most

    def place(self, sequence: Sequence, tokens: int) -> None:
        assert sequence.row is not None
        start = sequence.num_computed_tokens
        for span in spans_within(sequence.images, start, start + tokens):
            first, end = max(start, span.start), min(start + tokens, span.end)
            crop, feature = self._entries[span.crop.digest].id, span.first + first - span.start
            self._work.placements.append(
                Placement(sequence.row, first - start, end - first, crop, feature)
            )

    def end_step(self) -> ImageWork | None:
        work = self._work
        if not (work.pixels or work.placements or work.freed or work.slices):
            return None
        self._work = ImageWork()
        return work

    def _supply(self, sequence: Sequence, crop: Crop) -> bool:
        """Return whether the crop has its features, once this step has done its part."""
        if (entry := self._entries.get(crop.digest)) is not None:
            entry.step = self._step
            self._entries.move_to_end(crop.digest)
            if not entry.flops_left:
                return True
        if not (self._take_turn(sequence, crop) and (entry := entry or self._add(crop))):
            return False
        flops = min(entry.flops_left, self._flops)
        entry.flops_left -= flops
        self._flops -= flops
        self._work.slices.append(EncoderSlice(entry.id, flops if entry.flops_left else None))
        if entry.flops_left:
            self._unfinished[crop.digest] = sequence
        else:
            self._unfinished.pop(crop.digest, None)
        if self._step_flops and not self._flops:
            self._flops_ahead = self._flops_left(sequence)
        return not entry.flops_left

    def _take_turn(self, sequence: Sequence, crop: Crop) -> bool:
        if self._is_blocked:
            return False
        if not self._step_flops:
            return not self._encoded or self._encoded + crop.tokens <= self._budget
        if not self._flops and self._is_small(sequence):
            self._flops = self._step_flops
        return self._flops > 0

    def _is_small(self, sequence: Sequence) -> bool:
        return self._flops_left(sequence) * _OVERTAKING_RATIO < self._flops_ahead

    def _flops_left(self, sequence: Sequence) -> int:
        spans = spans_within(sequence.images, sequence.num_computed_tokens, len(sequence.tokens))
        crops = {span.crop.digest: span.crop.flops for span in spans}
        return sum(
            entry.flops_left if (entry := self._entries.get(digest)) else flops
            for digest, flops in crops.items()
        )

    def _add(self, crop: Crop) -> _Entry | None:
        if not (self._make_room(crop.tokens) and (upload := self._send(crop))):
            self._is_blocked = True
            return None
        flops = crop.flops if self._step_flops else 0
        entry = self._entries[crop.digest] = _Entry(upload.id, crop.tokens, self._step, flops)
        self._tokens += crop.tokens
        self._encoded += crop.tokens
        return entry

    def _free(self, digest: bytes) -> None:
        entry = self._entries.pop(digest)
        self._unfinished.pop(digest, None)
        self._tokens -= entry.tokens
        self._work.freed.append(entry.id)

    def _make_room(self, tokens: int) -> bool:
        while self._tokens + tokens > ENCODER_CACHE_TOKENS:
            digest, oldest = next(iter(self._entries.items()))
            if oldest.step == self._step:
                return False
            self._free(digest)
        return True

    def _send(self, crop: Crop) -> _Upload | None:
        """As many pieces as the arena takes. Return the upload once it is whole."""
        if self._upload is None or self._upload.digest != crop.digest:
            self._upload = _Upload(crop.digest, next(self._ids))
        upload = self._upload
        while upload.sent < len(crop.inputs):
            piece = array("i", crop.inputs[upload.sent : upload.sent + PIECE_BYTES])
            if (prompt := self._store(piece)) is None:
                return None
            is_first, upload.sent = not upload.sent, upload.sent + PIECE_BYTES
            is_last = upload.sent >= len(crop.inputs)
            self._work.pixels.append(Pixels(upload.id, prompt, len(piece), is_first, is_last))
        self._upload = None
        return upload
