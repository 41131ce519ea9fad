"""From a step's token counts to a `Batch`, through one fixed buffer that graphs can read."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.batch import Batch
from aioinfer.device import Device
from aioinfer.messages import Limits
from aioinfer.runner.request_states import RequestStates

A = TypeVar("A")


class _Fields(NamedTuple, Generic[A]):
    rows: A  # [sequences]
    counts: A  # [sequences]
    starts: A  # [sequences + 1]
    last_tokens: A  # [sequences]
    token_rows: A  # [tokens]
    token_offsets: A  # [tokens] counted from the row's first token of this step


class Inputs:
    def __init__(self, limits: Limits, rows: RequestStates, device: Device) -> None:
        self._limits = limits
        self._rows = rows
        self._device = device
        sizes = [limits.max_rows + 1] * 4 + [limits.max_step_tokens] * 2
        sizes = [-(-size // 4) * 4 for size in sizes]  # Triton recompiles unless 16-byte aligned
        self._staged = np.zeros(sum(sizes), np.int32)
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device.id)
        self._host = _Fields(*np.split(self._staged, np.cumsum(sizes[:-1])))
        self._fields = _Fields(*self._buffer.split(sizes))

    def stage(self, rows: NDArray[np.int32], counts: NDArray[np.int32], size: int) -> None:
        """Upload a step, padded to `size` tokens."""
        host, sequences = self._host, len(rows)
        host.rows[:sequences] = rows
        host.rows[sequences:] = self._rows.padding
        host.counts[:sequences] = counts
        host.counts[sequences:] = 0
        np.cumsum(host.counts[:-1], out=host.starts[1:])
        host.last_tokens[:sequences] = host.starts[1 : sequences + 1] - 1
        tokens = host.starts[sequences]
        host.token_rows[:tokens] = rows.repeat(counts)
        host.token_rows[tokens:size] = self._rows.padding
        host.token_offsets[:tokens] = np.arange(tokens) - host.starts[:sequences].repeat(counts)
        host.token_offsets[tokens:size] = 0
        self._device.write(self._buffer, self._staged)

    def advance(self, size: int, adapted: bool) -> Batch:
        """Move the staged rows past their next tokens, and return those. All on the device."""
        fields, state, block_size = self._fields, self._rows, self._limits.block_size
        sequences = min(size, self._limits.max_rows)
        rows, token_rows = fields.rows[:sequences], fields.token_rows[:size]
        positions = state.computed[token_rows] + fields.token_offsets[:size]
        blocks = state.block_table[token_rows, positions // block_size]
        state.computed.index_add_(0, rows, fields.counts[:sequences])
        return Batch(
            tokens=state.tokens[token_rows, positions],
            positions=positions,
            slot_mapping=torch.add(positions % block_size, blocks, alpha=block_size),
            rows=rows,
            query_start_loc=fields.starts[: sequences + 1],
            seq_lens=state.computed[rows],
            block_table=state.block_table,
            block_size=block_size,
            adapters=state.adapter_slots[token_rows] if adapted else None,
        )

    def ends(self, sequences: int) -> tuple[Tensor, Tensor]:
        """The first staged sequences' rows, and where in the batch their last tokens are."""
        return self._fields.rows[:sequences], self._fields.last_tokens[:sequences]
