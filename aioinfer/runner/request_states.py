"""The running sequences, one row each, kept on the device from admission to end.

A step only names rows and counts. `InputBuffers` turns those into batches, on the device.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.kernels.batch import Batch, ImageBatch, SamplingMetadata
from aioinfer.machine.device import Device
from aioinfer.runner.kv_cache import KVCache
from aioinfer.specs.messages import Admission, Limits, Step

A = TypeVar("A")

ReadPrompt = Callable[[int, int], NDArray[np.int32]]
"""From a prompt's id and length to its tokens."""


class SamplingMode(NamedTuple):
    """The work that some rows' settings call for. See `SamplingMetadata`."""

    random: bool
    filtered: bool


SAMPLING_MODES = SamplingMode(False, False), SamplingMode(True, False), SamplingMode(True, True)


def rows_and_counts(step: Step) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    return np.frombuffer(step.rows, np.int32), np.frombuffer(step.counts, np.int32)


class RequestStates:
    """One more row than sequences can take stands for padding: it is always empty."""

    def __init__(self, limits: Limits, device: Device) -> None:
        self._device = device
        self.padding = limits.max_num_seqs
        rows = limits.max_num_seqs + 1
        table = self.table
        drafts = limits.speculation.tokens if limits.speculation else 0
        self.tokens = table(limits.max_length + 1 + drafts)  # the longest prompt still draws one
        self._has_drafts = drafts > 0
        self.computed = table().zero_()
        """How many of a row's tokens are in the KV cache. Only the device knows for certain."""
        self.adapter_slots = table().fill_(-1)
        self._noise_keys = table(2).zero_()
        self._settings = table(4, dtype=torch.float32).zero_()
        self.tokens[self.padding].zero_()

        self.upper_bounds = np.zeros(rows, np.int32)
        """On `computed`, for the host. They are exact during a prefill."""
        self._adapted = np.zeros(rows, np.bool_)
        self._random = np.zeros(rows, np.bool_)
        self._filtered = np.zeros(rows, np.bool_)

    def table(self, *columns: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """An entry for each row, not cleared."""
        return torch.empty((self.padding + 1, *columns), dtype=dtype, device=self._device.id)

    def update(self, step: Step, read_prompt: ReadPrompt) -> None:
        if step.admitted:
            self._admit(step.admitted, read_prompt)
        if step.new_tokens:
            entries = np.frombuffer(step.new_tokens, np.int32).reshape(-1, 3).T.copy()
            rows, positions, tokens = self._device.upload(entries)
            self.tokens[rows, positions] = tokens
        if step.rewinds:
            rows, lengths = self._device.upload(
                np.frombuffer(step.rewinds, np.int32).reshape(-1, 2).T
            )
            self.computed[rows] = lengths
        host_rows, counts = rows_and_counts(step)
        self.upper_bounds[host_rows] += counts

    def any_adapted(self, rows: NDArray[np.int32]) -> bool:
        return bool(self._adapted[rows].any())

    def sampling_mode(self, rows: NDArray[np.int32]) -> SamplingMode:
        return SamplingMode(bool(self._random[rows].any()), bool(self._filtered[rows].any()))

    def sampling_metadata(
        self, rows: Tensor, positions: Tensor, draw: SamplingMode
    ) -> SamplingMetadata:
        return SamplingMetadata(rows, positions, self._noise_keys, self._settings, *draw)

    def _admit(self, admitted: Sequence[Admission], read_prompt: ReadPrompt) -> None:
        settings = []
        for each in admitted:
            if self._has_drafts:
                # A step may try drafts that were never made. They must be valid tokens, and not
                # those of the row's previous sequence.
                self.tokens[each.row, each.length :].zero_()
            self._device.write(
                self.tokens[each.row, : each.length], read_prompt(each.prompt, each.length)
            )
            self.upper_bounds[each.row] = each.cached
            self._adapted[each.row] = each.adapter_slot >= 0
            params = each.sampling
            settings.append((params.temperature, params.top_k, params.top_p, params.min_p))
            filters = params.top_k > 0 or params.top_p < 1 or params.min_p > 0
            self._random[each.row] = random = params.temperature > 0
            self._filtered[each.row] = random and filters

        upload = self._device.upload
        keys = np.array([[each.noise_key] for each in admitted], np.uint64)
        columns = np.array([(x.row, x.cached, x.adapter_slot) for x in admitted], np.int32)
        rows, cached, slots = upload(columns.T.copy())
        self.computed[rows] = cached
        self.adapter_slots[rows] = slots
        self._noise_keys[rows] = upload(keys.view(np.int32))
        self._settings[rows] = upload(np.array(settings, np.float32))


class _Fields(NamedTuple, Generic[A]):
    rows: A  # [sequences]
    counts: A  # [sequences]
    query_start_loc: A  # [sequences + 1]
    logits_indices: A  # [sequences] where each one's last token is
    token_rows: A  # [tokens]
    token_offsets: A  # [tokens] counted from the row's first token of this step
    token_states: A  # [tokens] the working state that each one writes. Negative: none


class InputBuffers:
    """A step's inputs pass through one fixed buffer, which graphs can read."""

    def __init__(
        self,
        limits: Limits,
        rows: RequestStates,
        kv_cache: KVCache,
        device: Device,
        cursor: Tensor | None = None,
        shift: int = 0,
    ) -> None:
        """A drafter has a `cursor` in place of `rows.computed`, and no recurrent state.

        Its tokens are those that stand `shift` places after their positions.
        """
        self._computed = rows.computed if cursor is None else cursor
        self._has_states = kv_cache.has_states and cursor is None
        self._shift = shift
        self._limits = limits
        self._rows = rows
        self._kv_cache = kv_cache
        self._device = device
        tokens = limits.max_num_batched_tokens
        sizes = [limits.max_num_seqs + 1] * 4 + [tokens, tokens, tokens * self._has_states]
        sizes = [-(-size // 4) * 4 for size in sizes]  # Triton recompiles unless 16-byte aligned
        self._staged = np.zeros(sum(sizes), np.int32)
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device.id)
        self._host = _Fields(*np.split(self._staged, np.cumsum(sizes[:-1])))
        self._fields = _Fields(*self._buffer.split(sizes))

    def stage(
        self, rows: NDArray[np.int32], counts: NDArray[np.int32], decodes: int, size: int
    ) -> None:
        """Upload a step, padded to `size` tokens."""
        host, sequences = self._host, len(rows)
        starts = host.query_start_loc
        host.rows[:sequences] = rows
        host.rows[sequences:] = self._rows.padding
        host.counts[:sequences] = counts
        host.counts[sequences:] = 0
        np.cumsum(host.counts[:-1], out=starts[1:])
        host.logits_indices[:sequences] = starts[1 : sequences + 1] - 1
        tokens = starts[sequences]
        host.token_rows[:tokens] = rows.repeat(counts)
        host.token_rows[tokens:size] = self._rows.padding
        host.token_offsets[:tokens] = np.arange(tokens) - starts[:sequences].repeat(counts)
        host.token_offsets[tokens:size] = 0
        if self._has_states:  # a decode keeps every token's, and a chunk only its last's
            chunks = counts[decodes:]
            host.token_states[:size] = host.token_offsets[:size]
            host.token_states[starts[decodes] : tokens] -= (chunks - 1).repeat(chunks)
        self._device.write(self._buffer, self._staged)

    def advance(self, size: int, adapted: bool, images: ImageBatch | None) -> list[Batch]:
        """Move the staged rows past their next tokens, and return those, for each block table."""
        fields, state, kv_cache = self._fields, self._rows, self._kv_cache
        sequences, block_size = min(size, self._limits.max_num_seqs), self._limits.block_size
        rows, token_rows = fields.rows[:sequences], fields.token_rows[:size]
        positions = self._computed[token_rows] + fields.token_offsets[:size]
        columns, offsets = positions // block_size, positions % block_size
        slots: list[tuple[Tensor, Tensor | None]] = [
            (torch.add(offsets, table[token_rows, columns], alpha=block_size), None)
            for table in kv_cache.block_tables[: -1 if kv_cache.has_states else None]
        ]
        if self._has_states:
            initial = kv_cache.initial_slots(rows, self._computed[rows])
            final = kv_cache.advance_states(token_rows, positions, fields.token_states[:size])
            slots.append((final, initial))
        self._computed.index_add_(0, rows, fields.counts[:sequences])

        tokens, seq_lens = (
            state.tokens[:, self._shift :][token_rows, positions],
            self._computed[rows],
        )
        adapters = state.adapter_slots[token_rows] if adapted else None
        return [
            Batch(
                tokens=tokens,
                positions=positions,
                slot_mapping=slot_mapping,
                rows=rows,
                query_start_loc=fields.query_start_loc[: sequences + 1],
                seq_lens=seq_lens,
                block_table=table,
                block_size=block_size,
                adapters=adapters,
                initial_slots=initial_slots,
                images=images,
            )
            for table, (slot_mapping, initial_slots) in zip(
                kv_cache.block_tables, slots, strict=False
            )
        ]

    def token_rows(self, size: int) -> Tensor:
        rows: Tensor = self._fields.token_rows[:size]
        return rows

    def sampled(self, sequences: int) -> tuple[Tensor, Tensor]:
        """The first staged sequences' rows and logits indices."""
        return self._fields.rows[:sequences], self._fields.logits_indices[:sequences]
