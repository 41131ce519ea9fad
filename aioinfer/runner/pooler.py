"""A step's second phase for rows that end in a vector: a weighted sum of their hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aioinfer.machine.device import Device, Download
from aioinfer.models.network import Network
from aioinfer.runner.request_states import RequestStates, rows_and_counts
from aioinfer.specs.messages import Admission, Step


@dataclass(frozen=True, slots=True)
class PendingVectors:
    sequences: list[int]
    download: Download


class Pooler:
    """A row's sum grows chunk by chunk, so a text may be longer than a step."""

    def __init__(self, model: Network, rows: RequestStates, device: Device) -> None:
        self._model = model
        self._rows = rows
        self._device = device
        self._sums = rows.table(model.spec.hidden_size, dtype=torch.float32)
        # For each row: the positions that count, from and before, and its length. Or zeros.
        self._spans = np.zeros((rows.padding + 1, 3), np.int32)

    def pool(self, step: Step, hidden: Tensor) -> PendingVectors | None:
        self._admit(step.admitted)
        rows, counts = rows_and_counts(step)
        if not self._spans[rows[step.sampled :]].any():
            return None
        first, end, lengths = self._spans[rows].T
        computed = self._rows.upper_bounds[rows]
        owners = np.arange(len(rows)).repeat(counts)
        positions = np.arange(len(owners)) + (computed - counts.cumsum())[owners]
        lines = np.flatnonzero((first[owners] <= positions) & (positions < end[owners]))
        upload = self._device.upload
        self._sums.index_add_(0, upload(rows[owners[lines]]), hidden[upload(lines)].float())

        if not len(done := np.flatnonzero(computed == lengths)):
            return None
        means = self._sums[upload(rows[done])] / upload((end - first)[done, None])
        return PendingVectors(done.tolist(), self._device.download([self._finish(means)]))

    def dummy_run(self, hidden: Tensor) -> None:
        """Take as much memory as any step can."""
        self._finish(hidden.clone().float()[: len(self._sums)])

    def _admit(self, admitted: Sequence[Admission]) -> None:
        for each in admitted:
            end = each.length
            spans = {"last": (end - 1, end, end), "mean": (0, end, end), "cls": (0, 1, end)}
            self._spans[each.row] = spans[each.pooling] if each.pooling else 0
        # A row may compute nothing in the step that admits it, as while its blocks are loading.
        if fresh := [each.row for each in admitted if each.pooling]:
            self._sums.index_fill_(0, self._device.upload(np.array(fresh)), 0)

    def _finish(self, means: Tensor) -> Tensor:
        if (classify := self._model.classifier) is None:
            return means
        return classify(means.to(self._model.dtype)).float()
