"""The running sequences, one row each, kept on the device from admission to end."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.batch import SamplingMetadata
from aioinfer.device import Device
from aioinfer.messages import Admission, Limits, Step

ReadPrompt = Callable[[int, int], NDArray[np.int32]]
"""From a prompt's id and length to its tokens."""


def rows_and_counts(step: Step) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    return np.frombuffer(step.rows, np.int32), np.frombuffer(step.counts, np.int32)


class RequestStates:
    """One more row than sequences can take stands for padding: it is empty and has no blocks."""

    def __init__(self, limits: Limits, device: Device) -> None:
        self._device = device
        self.padding = limits.max_rows
        rows = limits.max_rows + 1
        table = self.table
        drafts = limits.speculation.tokens if limits.speculation else 0
        self.tokens = table(limits.max_length + 1 + drafts)  # the longest prompt still draws one
        if drafts:  # a step may try drafts that were never made, and they must be tokens
            self.tokens.zero_()
        self.block_table = table(-(-limits.max_length // limits.block_size))
        self.computed = table().zero_()
        """How many of a row's tokens are in the KV cache. Only the device knows for certain."""
        self.adapter_slots = table().fill_(-1)
        self._noise_keys = table(2).zero_()
        self._settings = table(4, dtype=torch.float32).zero_()
        self.tokens[self.padding].zero_()
        self.block_table[self.padding].fill_(-1)

        self.upper_bounds = np.zeros(rows, np.int32)
        """On `computed`, for the host. They are exact during a prefill."""
        self._adapted = np.zeros(rows, np.bool_)
        self._random = np.zeros(rows, np.bool_)
        self._filtered = np.zeros(rows, np.bool_)

    def table(self, *columns: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """A line for each row, not cleared."""
        return torch.empty((self.padding + 1, *columns), dtype=dtype, device=self._device.id)

    def update(self, step: Step, read_prompt: ReadPrompt) -> None:
        if step.admitted:
            self._admit(step.admitted, read_prompt)
        self._scatter(self.block_table, step.new_blocks)
        self._scatter(self.tokens, step.new_tokens)
        if step.rewinds:
            rows, lengths = self._device.upload(
                np.frombuffer(step.rewinds, np.int32).reshape(-1, 2).T
            )
            self.computed[rows] = lengths
        host_rows, counts = rows_and_counts(step)
        self.upper_bounds[host_rows] += counts

    def any_adapted(self, rows: NDArray[np.int32]) -> bool:
        return bool(self._adapted[rows].any())

    def draw(
        self, rows: Tensor, positions: Tensor, host_rows: NDArray[np.int32]
    ) -> SamplingMetadata:
        random, filtered = self._random[host_rows].any(), self._filtered[host_rows].any()
        return SamplingMetadata(
            rows, positions, self._noise_keys, self._settings, bool(random), bool(filtered)
        )

    def _admit(self, admitted: Sequence[Admission], read_prompt: ReadPrompt) -> None:
        settings = []
        for each in admitted:
            self._device.write(
                self.tokens[each.row, : each.length], read_prompt(each.prompt, each.length)
            )
            self.upper_bounds[each.row] = each.cached
            self._adapted[each.row] = each.adapter_slot >= 0
            how = each.sampling
            settings.append((how.temperature, how.top_k, how.top_p, how.min_p))
            self._random[each.row] = random = how.temperature > 0
            self._filtered[each.row] = random and (how.top_k > 0 or how.top_p < 1 or how.min_p > 0)

        upload = self._device.upload
        keys = np.array([[each.noise_key] for each in admitted], np.uint64)
        columns = np.array([(x.row, x.cached, x.adapter_slot) for x in admitted], np.int32)
        rows, cached, slots = upload(columns.T.copy())
        self.computed[rows] = cached
        self.adapter_slots[rows] = slots
        self._noise_keys[rows] = upload(keys.view(np.int32))
        self._settings[rows] = upload(np.array(settings, np.float32))

    def _scatter(self, table: Tensor, packed: bytes) -> None:
        if packed:
            entries = np.frombuffer(packed, np.int32).reshape(-1, 3).T.copy()
            rows, columns, values = self._device.upload(entries)
            table[rows, columns] = values
