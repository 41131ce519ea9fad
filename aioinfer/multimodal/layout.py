"""Puts processed media between a prompt's texts, and finds the tokens that each crop fills."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from aioinfer.errors import RequestError
from aioinfer.multimodal.crops import Crop, MediaSpan
from aioinfer.multimodal.recipes import Processed
from aioinfer.specs.media import MAX_POSITION_LEAD, Marks


class Layout:
    def __init__(
        self, texts: Sequence[str], items: Sequence[Processed], marks: Collection[Marks]
    ) -> None:
        """An item goes between each two texts. `marks` has those of the items' kinds."""
        if sum(item.crops[-1].time or 0 for item in items if item.crops) >= MAX_POSITION_LEAD:
            raise RequestError(
                f"The request's videos last too long together: they take more than "
                f"{MAX_POSITION_LEAD:,} of this model's positions in time.",
                "messages",
            )
        self._token_ids = [each.token_id for each in marks]
        self._runs: list[Crop | int] = []
        """Where the prompt's media tokens come from, in order: a crop, or a number of tokens that
        the texts hold and that stand for no media."""
        parts: list[str] = []
        for text, item in zip(texts, items, strict=False):
            parts += text, item.text
            self._runs += sum(text.count(each.token) for each in marks), *item.crops
        self.text = "".join([*parts, texts[-1]])

    def spans(self, tokens: list[int]) -> tuple[MediaSpan, ...]:
        """Match the media tokens of the tokenized text to their crops."""
        positions = np.flatnonzero(np.isin(tokens, self._token_ids))
        spans: list[MediaSpan] = []
        for run in self._runs:
            size = run if isinstance(run, int) else run.tokens
            run_positions, positions = np.split(positions, [size])
            if len(run_positions) < size:
                raise RequestError(
                    "The tokenizer lacks this model's image token, or that for video or audio.",
                    "messages",
                )
            if isinstance(run, Crop):
                spans += _unbroken_stretches(run, run_positions)
        return tuple(spans)


def _unbroken_stretches(crop: Crop, positions: NDArray[np.intp]) -> Iterator[MediaSpan]:
    firsts = [0, *(np.flatnonzero(np.diff(positions) > 1) + 1).tolist()]
    for first, end in zip(firsts, [*firsts[1:], len(positions)], strict=True):
        yield MediaSpan(int(positions[first]), int(positions[end - 1]) + 1, crop, first)
