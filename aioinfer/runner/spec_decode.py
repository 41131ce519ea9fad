"""Speculative decoding on the device. Drafts are stored in a row after its last token.

There is no rejection sampling. A token's noise depends only on its position, so sampling at every
draft's position, and keeping the tokens up to the first that differs from its draft, gives exactly
the tokens that sampling one at a time would.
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
    def catch_up(self, step: Step) -> None:
        """Update the drafter's own KV cache. Called after every step has sampled its tokens."""

    def propose(self, step: Step, rows: Tensor, token_indices: Tensor) -> Tensor:
        """Write drafts into the sampled rows, and return them, padded with -1.

        `token_indices` select the step's hidden states that each row's last token came from.
        """


@dataclass(frozen=True)
class PromptLookup:
    """The n-gram drafter: proposes what followed the sequence's last tokens earlier in it."""

    states: RequestStates
    kernels: Kernels
    speculation: Speculation

    def catch_up(self, step: Step) -> None:
        pass

    def propose(self, step: Step, rows: Tensor, token_indices: Tensor) -> Tensor:
        positions = self.states.num_computed_tokens[rows]
        return self.kernels.look_up(self.states.tokens, rows, positions, self.speculation)


class DraftVerifier:
    """Lays out one step's logits: a row of logits for each sampled sequence and for each draft."""

    def __init__(
        self, rows: NDArray[np.int32], counts: NDArray[np.int32], num_decodes: int, device: Device
    ) -> None:
        num_logits = np.where(np.arange(len(rows)) < num_decodes, counts, 1)
        ends = num_logits.cumsum()
        self.sequences = np.arange(len(rows)).repeat(num_logits)
        """For each row of logits, its sequence's index into the step's rows."""
        self.distances = ends[self.sequences] - 1 - np.arange(ends[-1])
        """For each row of logits, how many more of the same sequence follow it."""
        token_indices = counts.cumsum()[self.sequences] - 1 - self.distances
        columns = np.array([rows[self.sequences], token_indices, self.distances], np.int32)
        self.rows, self.token_indices, self._distances = device.upload(columns)
        # [sequences, most logits]: each sequence's rows of logits, padded by repeating its last.
        starts = ends - num_logits
        grid = np.minimum(starts[:, None] + np.arange(num_logits.max()), ends[:, None] - 1)
        self._grid = device.upload(grid)
        self._device = device

    def mask(self, sequences: list[int], masks: Masks, drafts: Tensor) -> list[int]:
        """Return the rows of logits that have masks. A draft with no mask after it is rejected."""
        firsts = np.searchsorted(self.sequences, sequences)
        lasts = firsts + (masks.drafts or 0)
        drafts.index_fill_(0, self._device.upload(lasts), -1)
        return [
            x for first, last in zip(firsts, lasts, strict=True) for x in range(first, last + 1)
        ]

    def positions(self, states: RequestStates) -> Tensor:
        """The position that each row of logits samples a token for."""
        return states.num_computed_tokens[self.rows].sub_(self._distances)

    def verify(
        self, states: RequestStates, sampled: Tensor, drafts: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Rewind each sequence to its first rejected draft.

        Return the sampled tokens with the numbers of accepted and of rejected drafts, and the index
        of the hidden state that each sequence's last token came from.
        """
        matches = (sampled == drafts) & (self._distances > 0)
        num_accepted = matches[self._grid].cumprod(1).sum(1)
        last = self._grid[:, 0] + num_accepted
        num_rejected = self._distances[last]
        states.num_computed_tokens.index_add_(0, self.rows[last], num_rejected, alpha=-1)
        return [sampled[self._grid], num_accepted, num_rejected], self.token_indices[last]
