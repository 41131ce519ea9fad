"""Log-probabilities of tokens that stand in a row, drawn or given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.machine.device import Device, Download
from aioinfer.runner.request_states import RequestStates
from aioinfer.specs.messages import LOWEST_LOGPROB, Admission, Logprob

LINES = 64  # at a time, so that no prompt needs a buffer of tokens by vocabulary
_NONE = -1

Ints = NDArray[np.integer]


@dataclass(frozen=True, slots=True)
class PendingLogprobs:
    sequences: list[int]
    alternatives: list[int]
    download: Download

    def wait(self) -> Iterator[Logprob]:
        columns = (tensor.tolist() for tensor in self.download.wait())
        for sequence, count, position, logprob, rank, top_tokens, top_logprobs in zip(
            self.sequences, self.alternatives, *columns, strict=True
        ):
            yield Logprob(
                sequence, position, logprob, rank, top_tokens[:count], top_logprobs[:count]
            )


class LogprobsComputer:
    def __init__(self, rows: RequestStates, device: Device) -> None:
        self._rows = rows
        self._device = device
        # For each row: how many alternatives it wants, and its prompt's length if that is scored.
        self._drawn = np.full(rows.padding + 1, _NONE)
        self._given = np.full(rows.padding + 1, _NONE)
        self._scored_prompts = np.zeros(rows.padding + 1, np.int64)

    def admit(self, admitted: Sequence[Admission]) -> None:
        for each in admitted:
            drawn, given = each.sampling.logprobs, each.sampling.prompt_logprobs
            self._drawn[each.row] = _NONE if drawn is None else drawn
            self._given[each.row] = _NONE if given is None else given
            self._scored_prompts[each.row] = 0 if given is None else each.prompt_length

    def any_drawn_in(self, rows: Ints) -> bool:
        return bool(self._drawn[rows].max() > _NONE)

    def of_drawn(
        self, logits: Tensor, rows: Ints, sequences: Ints, behind: Ints
    ) -> Iterator[PendingLogprobs]:
        """Call it once the tokens drawn from `logits` stand in their rows."""
        lines = np.flatnonzero(self._drawn[rows[sequences]] > _NONE)
        return self._score(
            lambda some: logits[some], lines, sequences[lines], rows, behind[lines], self._drawn
        )

    def of_prompts(
        self, logits_of: Callable[[Tensor], Tensor], rows: Ints, counts: Ints
    ) -> Iterator[PendingLogprobs]:
        """A token is scored by the hidden state before it, which may end the chunk before."""
        if not self._scored_prompts[rows].any():
            return iter(())
        sequences = np.arange(len(rows)).repeat(counts)
        lines = np.arange(len(sequences))
        behind = counts.cumsum()[sequences] - 1 - lines
        their_rows = rows[sequences]
        given = self._rows.upper_bounds[their_rows] - behind < self._scored_prompts[their_rows]
        return self._score(
            logits_of, lines[given], sequences[given], rows, behind[given], self._given
        )

    def _score(
        self,
        logits_of: Callable[[Tensor], Tensor],
        lines: Ints,
        sequences: Ints,
        step_rows: Ints,
        behind: Ints,
        wanted: Ints,
    ) -> Iterator[PendingLogprobs]:
        """Each line predicts the token that stands `behind` places before its row's newest."""
        work = np.stack([lines, step_rows[sequences], behind])
        for start in range(0, len(lines), LINES):
            part = slice(start, start + LINES)
            some, rows, back = self._device.upload(work[:, part])
            positions = self._rows.computed[rows] - back
            counts = wanted[work[1, part]]
            found = score(logits_of(some), self._rows.tokens[rows, positions], int(counts.max()))
            download = self._device.download([positions, *found])
            yield PendingLogprobs(sequences[part].tolist(), counts.tolist(), download)


def score(logits: Tensor, tokens: Tensor, alternatives: int) -> list[Tensor]:
    """Each token's log-probability and rank, then the likeliest tokens and theirs."""
    logprobs = logits.log_softmax(-1).nan_to_num_(LOWEST_LOGPROB, neginf=LOWEST_LOGPROB)
    own = logprobs.gather(1, tokens[:, None].long())
    top = torch.topk(logprobs, min(alternatives, logits.shape[1]))
    return [own[:, 0], (logprobs > own).sum(-1) + 1, top.indices, top.values]
