"""Which crops the ranks hold features for, and how the others' pixels get there, step by step."""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from aioinfer.engine.sequence import Sequence
from aioinfer.messages import ENCODER_CACHE_TOKENS, ImageWork, Pixels, Placement
from aioinfer.multimodal.crops import Crop, spans_within

PIECE_BYTES = 4 << 20


@dataclass(slots=True)
class _Entry:
    id: int
    tokens: int
    step: int
    """The last that reads it."""


@dataclass(slots=True)
class _Upload:
    digest: bytes
    id: int
    sent: int = 0


class EncoderCache:
    """Steps run in order, so only the one being planned keeps a crop from being evicted."""

    def __init__(self, store: Callable[["array[int]"], int | None], step_tokens: int) -> None:
        self._store = store
        self._budget = max(1, step_tokens // 4)  # a tower's token costs several of the model's
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # the first is the next to go
        self._tokens = self._step = self._encoded = 0
        self._ids = count()
        self._upload: _Upload | None = None
        self._work = ImageWork()

    @property
    def has_work(self) -> bool:
        return bool(self._work.pixels)

    def begin_step(self) -> None:
        self._step, self._encoded = self._step + 1, 0

    def ready_tokens(self, sequence: Sequence, most: int) -> int:
        """How many of its next tokens have their features, once this step has done its part."""
        start = sequence.scheduled
        for span in spans_within(sequence.images, start, start + most):
            is_cut = span.crop.is_whole and span.end > start + most
            if is_cut or not self._supply(span.crop):
                return max(0, span.start - start)
        return most

    def place(self, sequence: Sequence, tokens: int) -> None:
        assert sequence.row is not None
        start = sequence.scheduled
        for span in spans_within(sequence.images, start, start + tokens):
            first, end = max(start, span.start), min(start + tokens, span.end)
            crop, feature = self._entries[span.crop.digest].id, span.first + first - span.start
            self._work.placements.append(
                Placement(sequence.row, first - start, end - first, crop, feature)
            )

    def end_step(self) -> ImageWork | None:
        work = self._work
        if not (work.pixels or work.placements or work.freed):
            return None
        self._work = ImageWork()
        return work

    def _supply(self, crop: Crop) -> bool:
        if (entry := self._entries.get(crop.digest)) is not None:
            entry.step = self._step
            self._entries.move_to_end(crop.digest)
            return True
        if self._encoded and self._encoded + crop.tokens > self._budget:
            return False
        if not (self._make_room(crop.tokens) and (upload := self._send(crop))):
            self._encoded = self._budget  # so that no later crop overtakes it, and starves it
            return False
        self._entries[crop.digest] = _Entry(upload.id, crop.tokens, self._step)
        self._tokens, self._encoded = self._tokens + crop.tokens, self._encoded + crop.tokens
        return True

    def _make_room(self, tokens: int) -> bool:
        while self._tokens + tokens > ENCODER_CACHE_TOKENS:
            if next(iter(self._entries.values())).step == self._step:
                return False
            _, oldest = self._entries.popitem(last=False)
            self._tokens -= oldest.tokens
            self._work.freed.append(oldest.id)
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
