"""Speculation on the device: drafts stand in a row after its last token, until they are tried.

A token's noise depends only on its position. So drawing at every draft's position, and keeping
the tokens up to the first that differs from its draft, gives what drawing one by one would.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.kernels import Kernels
from aioinfer.machine.device import Device
from aioinfer.runner.request_states import RequestStates
from aioinfer.specs.messages import Masks, Speculation, Step


class Drafter(Protocol):
    def follow(self, step: Step) -> None:
        """After every step, once its tokens stand in their rows."""

    def draft(self, step: Step, rows: Tensor, lines: Tensor) -> Tensor:
        """Write drafts into the sampled rows, and return those worth a try, followed by -1s.

        Those `lines` of the step's hidden states drew the rows' last tokens.
        """


@dataclass(frozen=True)
class PromptLookup:
    state: RequestStates
    kernels: Kernels
    how: Speculation

    def follow(self, step: Step) -> None:
        pass

    def draft(self, step: Step, rows: Tensor, lines: Tensor) -> Tensor:
        return self.kernels.look_up(self.state.tokens, rows, self.state.computed[rows], self.how)


class DraftVerifier:
    """One step's lines of logits: one for each sampled row, and one more for each draft."""

    def __init__(
        self, rows: NDArray[np.int32], counts: NDArray[np.int32], decodes: int, device: Device
    ) -> None:
        sizes = np.where(np.arange(len(rows)) < decodes, counts, 1)
        ends = sizes.cumsum()
        self.sequences = np.arange(len(rows)).repeat(sizes)
        self.behind = ends[self.sequences] - 1 - np.arange(ends[-1])
        """How many of its row's lines follow each line."""
        tokens = counts.cumsum()[self.sequences] - 1 - self.behind
        columns = np.array([rows[self.sequences], tokens, self.behind], np.int32)
        self.rows, self.tokens, self._behind = device.upload(columns)
        # Each row's lines, with its last one repeated.
        grid = np.minimum((ends - sizes)[:, None] + np.arange(sizes.max()), ends[:, None] - 1)
        self._grid = device.upload(grid)
        self._device = device

    def mask(self, sequences: list[int], masks: Masks, drafted: Tensor) -> list[int]:
        """Return the lines that have masks. A draft with no mask after it is made a wrong one."""
        firsts = np.searchsorted(self.sequences, sequences)
        lasts = firsts + (masks.drafts or 0)
        drafted.index_fill_(0, self._device.upload(lasts), -1)
        return [
            x for first, last in zip(firsts, lasts, strict=True) for x in range(first, last + 1)
        ]

    def positions(self, state: RequestStates) -> Tensor:
        return state.computed[self.rows].sub_(self._behind)

    def verify(
        self, state: RequestStates, drawn: Tensor, drafted: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Rewind each row to its first wrong draft.

        Return what each drew and how many of its drafts were right and wrong; and its last state.
        """
        right = ((drawn == drafted) & (self._behind > 0))[self._grid].cumprod(1).sum(1)
        last = self._grid[:, 0] + right
        wrong = self._behind[last]
        state.computed.index_add_(0, self.rows[last], wrong, alpha=-1)
        return [drawn[self._grid], right, wrong], self.tokens[last]
