"""A step's second phase for pooling requests: the mean of a span of hidden states.

Last-token and CLS pooling are means over a span of one token.
"""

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
    """A row's sum accumulates chunk by chunk, so pooling works with chunked prefill."""

    def __init__(self, model: Network, states: RequestStates, device: Device) -> None:
        self._model = model
        self._states = states
        self._device = device
        self._sums = states.table(model.spec.hidden_size, dtype=torch.float32)
        # For each row: the span's start and end, and the prompt's length. Zeros if not pooling.
        self._spans = np.zeros((states.padding_row + 1, 3), np.int32)

    def pool(self, step: Step, hidden: Tensor) -> PendingVectors | None:
        self._admit(step.admitted)
        rows, counts = rows_and_counts(step)
        if step.sampled == len(rows) or not self._spans[rows[step.sampled :]].any():
            return None
        first, end, lengths = self._spans[rows].T
        computed = self._states.max_computed_tokens[rows]
        sequences = np.arange(len(rows)).repeat(counts)
        positions = np.arange(len(sequences)) + (computed - counts.cumsum())[sequences]
        indices = np.flatnonzero((first[sequences] <= positions) & (positions < end[sequences]))
        upload = self._device.upload
        self._sums.index_add_(0, upload(rows[sequences[indices]]), hidden[upload(indices)].float())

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
        if new_rows := [each.row for each in admitted if each.pooling]:
            self._sums.index_fill_(0, self._device.upload(np.array(new_rows)), 0)

    def _finish(self, means: Tensor) -> Tensor:
        if (classify := self._model.classifier) is None:
            return means
        return classify(means.to(self._model.dtype)).float()
