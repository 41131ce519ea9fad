"""The scheduler's view of the media encoders: which crops the ranks hold features for.

A crop is the unit that an encoder takes: an image or one tile of it, one or two frames of a video,
or an audio clip. A GPU encodes whole crops, up to a budget of tokens in each step. A CPU may need
minutes for one crop, so there each step carries a slice of the encoder's FLOPs, and running
sequences decode between the slices.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from aioinfer.engine.sequence import Sequence
from aioinfer.engine.step_builder import StepBuilder
from aioinfer.multimodal.crops import Crop, spans_within
from aioinfer.specs.messages import (
    ENCODER_CACHE_TOKENS,
    EncoderSlice,
    EncoderWork,
    Limits,
    Pixels,
    Placement,
)

PIECE_BYTES = 4 << 20  # pixels travel through the arena in pieces of this size
_OVERTAKING_RATIO = 4  # a sequence overtakes one that has this many times its encoder work left
_MAX_OVERTAKING_CHECKS = 64  # per step


@dataclass(slots=True)
class _Entry:
    id: int
    tokens: int
    step: int
    """The last step that reads the crop's features."""
    flops_left: int
    """Encoder work that has not been scheduled yet."""


@dataclass(slots=True)
class _Upload:
    digest: bytes
    id: int
    sent: int = 0


class EncoderCache:
    """An LRU cache of crops. Steps run in order, so only the step being planned pins a crop."""

    def __init__(self, store: Callable[["array[int]"], int | None], limits: Limits) -> None:
        self._store = store
        # An image token costs the encoder several times what a token costs the language model.
        self._token_budget = max(1, limits.max_num_batched_tokens // 4)
        self._step_flops = limits.encoder_step_flops
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # by digest, oldest first
        self._unfinished: dict[bytes, Sequence] = {}
        """Partly encoded crops, each with the sequence that its latest slice was for."""
        self._num_cached_tokens = 0
        self._step = 0
        self._ids = count()
        self._upload: _Upload | None = None
        self._work = EncoderWork()
        self.begin_step()

    @property
    def has_work(self) -> bool:
        return bool(self._work.pixels or self._work.slices or self._work.freed)

    def begin_step(self) -> None:
        self._step += 1
        self._num_encoded_tokens = 0
        self._flops_budget = self._step_flops
        self._flops_ahead = 0
        """Encoder work that is left for the last sequence that used up a slice."""
        self._is_blocked = False
        """A crop is waiting for room. No later crop may overtake it, or it could starve."""
        self._has_stalled_prefill = False
        self._overtaking_checks_left = _MAX_OVERTAKING_CHECKS
        if self._unfinished:
            for digest in [key for key, x in self._unfinished.items() if x.finish_reason]:
                self._free(digest)

    def clear(self) -> None:
        """Have the next step free every crop. A prefill that still needs one encodes it again."""
        for digest in list(self._entries):
            self._free(digest)

    def is_busy_for(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence must stay behind a prefill that is waiting for the encoder.

        A sequence that needs far less of the encoder overtakes, and gets a slice of its own.
        """
        if not (sequence.media and self._has_stalled_prefill):
            return False
        if self._is_blocked or not (self._flops_ahead and self._overtaking_checks_left):
            return True
        self._overtaking_checks_left -= 1
        return not self._may_overtake(sequence)

    def num_ready_tokens(self, step: StepBuilder, sequence: Sequence, num_tokens: int) -> int:
        """Schedule the encoder work that the chunk needs, and stop at the first missing crop."""
        if not sequence.media:
            return num_tokens
        start = sequence.num_computed_tokens
        for span in spans_within(sequence.media, start, start + num_tokens):
            needs_larger_chunk = span.crop.is_whole and span.end > start + num_tokens
            if needs_larger_chunk or not self._encode(sequence, span.crop):
                self._has_stalled_prefill = True
                num_ready = max(0, span.start - start)
                if needs_larger_chunk:  # later prompts must not keep the budget too small for it
                    step.budget.end_after(num_ready)
                return num_ready
        return num_tokens

    def on_scheduled(self, sequence: Sequence, num_tokens: int) -> None:
        """Tell the ranks which of the chunk's tokens take which crop's features."""
        if not sequence.media:
            return
        assert sequence.row is not None
        start = sequence.num_computed_tokens
        for span in spans_within(sequence.media, start, start + num_tokens):
            first = max(start, span.start)
            end = min(start + num_tokens, span.end)
            crop = self._entries[span.crop.digest].id
            feature = span.first + first - span.start
            self._work.placements.append(
                Placement(
                    sequence.row, first - start, end - first, crop, feature, span.crop.is_whole
                )
            )

    def end_step(self) -> EncoderWork | None:
        work = self._work
        if not (work.pixels or work.placements or work.freed or work.slices):
            return None
        self._work = EncoderWork()
        return work

    def _encode(self, sequence: Sequence, crop: Crop) -> bool:
        """Schedule encoder work on the crop. Return whether this step will have its features."""
        if (entry := self._entries.get(crop.digest)) is not None:
            entry.step = self._step
            self._entries.move_to_end(crop.digest)
            if not entry.flops_left:
                return True
        if not self._has_budget(sequence, crop):
            return False
        if (entry := entry or self._add(crop)) is None:
            return False
        flops = min(entry.flops_left, self._flops_budget)
        entry.flops_left -= flops
        self._flops_budget -= flops
        self._work.slices.append(EncoderSlice(entry.id, flops if entry.flops_left else None))
        if entry.flops_left:
            self._unfinished[crop.digest] = sequence
        else:
            self._unfinished.pop(crop.digest, None)
        if self._step_flops and not self._flops_budget:
            self._flops_ahead = self._flops_left(sequence)
        return not entry.flops_left

    def _has_budget(self, sequence: Sequence, crop: Crop) -> bool:
        """Whether the step can take work on the crop. An overtaking sequence gets a new slice."""
        if self._is_blocked:
            return False
        if not self._step_flops:
            return (
                not self._num_encoded_tokens
                or self._num_encoded_tokens + crop.tokens <= self._token_budget
            )
        if not self._flops_budget and self._may_overtake(sequence):
            self._flops_budget = self._step_flops
        return self._flops_budget > 0

    def _may_overtake(self, sequence: Sequence) -> bool:
        return self._flops_left(sequence) * _OVERTAKING_RATIO < self._flops_ahead

    def _flops_left(self, sequence: Sequence) -> int:
        spans = spans_within(sequence.media, sequence.num_computed_tokens, len(sequence.tokens))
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
        self._num_cached_tokens += crop.tokens
        self._num_encoded_tokens += crop.tokens
        return entry

    def _free(self, digest: bytes) -> None:
        entry = self._entries.pop(digest)
        self._unfinished.pop(digest, None)
        self._num_cached_tokens -= entry.tokens
        self._work.freed.append(entry.id)

    def _make_room(self, tokens: int) -> bool:
        while self._num_cached_tokens + tokens > ENCODER_CACHE_TOKENS:
            digest, oldest = next(iter(self._entries.items()))
            if oldest.step == self._step:
                return False
            self._free(digest)
        return True

    def _send(self, crop: Crop) -> _Upload | None:
        """Send as many pieces of pixels as the arena takes. Return the upload once it is whole."""
        if self._upload is None or self._upload.digest != crop.digest:
            self._upload = _Upload(crop.digest, next(self._ids))
        upload = self._upload
        while upload.sent < len(crop.inputs):
            piece = array("i", crop.inputs[upload.sent : upload.sent + PIECE_BYTES])
            if (arena_id := self._store(piece)) is None:
                return None
            is_first = upload.sent == 0
            upload.sent += PIECE_BYTES
            is_last = upload.sent >= len(crop.inputs)
            self._work.pixels.append(Pixels(upload.id, arena_id, len(piece), is_first, is_last))
        self._upload = None
        return upload
