"""Finds the sequences for which a step computed NaN or infinity, without waiting for the device.

The device reduces each token to one number, and those numbers come back with the step's tokens.
"""

from math import isfinite

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class FiniteCheck:
    """Checks every token, and not only the sampled ones, since all of them enter the KV cache."""

    def __init__(self, hidden: Tensor, rows: NDArray[np.int32], counts: NDArray[np.int32]) -> None:
        """`hidden` has the hidden states of `counts` tokens for each of `rows`, and no padding."""
        self._rows = rows
        self._counts = counts
        self.norms = torch.linalg.vector_norm(hidden, dim=1, dtype=torch.float32)

    def add_logits(self, logits: Tensor, token_indices: Tensor) -> None:
        """Make a token's norm NaN if its largest logit is not finite, since 0 times that is NaN."""
        self.norms.index_add_(0, token_indices, logits.amax(1), alpha=0)

    def find_failed(self, host_norms: Tensor, step_rows: NDArray[np.int32]) -> list[int]:
        """Given the downloaded `norms`, return indexes into the step's rows.

        A drafter's check may cover fewer rows than the step has, and in another order.
        """
        values = host_norms.tolist()  # for a batch of decodes, this is quicker than NumPy
        if isfinite(sum(values)) and all(values):
            return []
        norms = host_norms.numpy()
        ends = self._counts.cumsum()
        failed = np.logical_or.reduceat(~np.isfinite(norms), ends - self._counts)
        # RMSNorm returns zeros when its sum of squares overflows. Only a row's last token is held
        # to this, because a prompt may begin with padding whose embedding is zero.
        failed |= norms[ends - 1] == 0
        return np.flatnonzero(np.isin(step_rows, self._rows[failed])).tolist()
