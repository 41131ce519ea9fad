"""Finds the sequences for which a step computed NaN or infinity, without waiting for the device.

The device reduces each token to one number, and those numbers come back with the step's result.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.machine.device import Device, Download


@dataclass(frozen=True, slots=True)
class PendingCheck:
    step_rows: NDArray[np.int32]
    rows: NDArray[np.int32]
    """The rows that were checked, which may be fewer than the step's and in another order."""
    counts: NDArray[np.int32]
    norms: Download

    def wait(self) -> list[int]:
        """Return indexes into the step's rows."""
        norms = self.norms.wait()[0].numpy()
        if np.isfinite(norms).all() and norms.all():
            return []
        ends = self.counts.cumsum()
        failed = np.logical_or.reduceat(~np.isfinite(norms), ends - self.counts)
        # RMSNorm returns zeros when its sum of squares overflows. Only a row's last token is held
        # to this, because a prompt may begin with padding whose embedding is zero.
        failed |= norms[ends - 1] == 0
        return np.flatnonzero(np.isin(self.step_rows, self.rows[failed])).tolist()


class FiniteCheck:
    """Checks every token, and not only those that draw, since all of them write to the KV cache."""

    def __init__(self, hidden: Tensor, rows: NDArray[np.int32], counts: NDArray[np.int32]) -> None:
        self._rows = rows
        self._counts = counts
        self._norms = torch.linalg.vector_norm(hidden[: counts.sum()], dim=1, dtype=torch.float32)

    def add_logits(self, logits: Tensor, tokens: Tensor) -> None:
        """`tokens` has the index in the step of each row of logits."""
        largest = logits.amax(1)
        self._norms.index_add_(0, tokens, largest - largest)  # 0, or NaN if it is not finite

    def download(self, device: Device, step_rows: NDArray[np.int32]) -> PendingCheck:
        return PendingCheck(step_rows, self._rows, self._counts, device.download([self._norms]))
