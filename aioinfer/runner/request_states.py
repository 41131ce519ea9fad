"""The persistent batch: each running sequence has a row on the device, from admission to its end.

A step names only rows and token counts. `InputBuffers` turns those into the model's inputs and
attention metadata, on the device.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.kernels.batch import Batch, MediaBatch, SamplingMetadata
from aioinfer.machine.device import Device
from aioinfer.runner.kv_cache import KVCache
from aioinfer.specs.messages import Admission, Limits, Step

A = TypeVar("A")

ReadPrompt = Callable[[int, int], NDArray[np.int32]]
"""Reads a prompt's tokens from the arena, given its id and its length."""


class SamplingMode(NamedTuple):
    """Which of the sampler's stages a batch needs. See `SamplingMetadata`."""

    random: bool
    filtered: bool


SAMPLING_MODES = SamplingMode(False, False), SamplingMode(True, False), SamplingMode(True, True)


def rows_and_counts(step: Step) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    return np.frombuffer(step.rows, np.int32), np.frombuffer(step.counts, np.int32)


def any_at(by_row: NDArray[np.generic], rows: NDArray[np.integer]) -> bool:
    """`by_row[rows].any()`, which every step asks several times, at a third of the cost."""
    return bool(np.count_nonzero(by_row.take(rows)))


class RequestStates:
    """Per-row state. One extra row is always empty, and is what a batch's padding points to."""

    def __init__(self, limits: Limits, device: Device) -> None:
        self._device = device
        self.padding_row = limits.max_num_seqs
        rows = limits.max_num_seqs + 1
        table = self.table
        num_drafts = limits.speculation.tokens if limits.speculation else 0
        # Even a prompt of `max_length` tokens samples one more.
        self.tokens = table(limits.max_length + 1 + num_drafts)
        self._has_drafts = num_drafts > 0
        self.num_computed_tokens = table().zero_()
        """A row's tokens in the KV cache. After drafts, only the device knows the exact count."""
        self.adapter_slots = table().fill_(-1)
        self._noise_keys = table(2).zero_()
        self._sampling_params = table(4, dtype=torch.float32).zero_()
        self.tokens[self.padding_row].zero_()

        self.max_computed_tokens = np.zeros(rows, np.int32)
        """The host's upper bound on `num_computed_tokens`. It is exact during a prefill."""
        self._has_adapter = np.zeros(rows, np.bool_)
        self._random = np.zeros(rows, np.bool_)
        self._filtered = np.zeros(rows, np.bool_)

    def table(self, *columns: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """Allocate an uninitialized tensor with an entry of this shape for each row."""
        return torch.empty((self.padding_row + 1, *columns), dtype=dtype, device=self._device.id)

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
            self.num_computed_tokens[rows] = lengths
        host_rows, counts = rows_and_counts(step)
        self.max_computed_tokens[host_rows] += counts

    def any_has_adapter(self, rows: NDArray[np.int32]) -> bool:
        return any_at(self._has_adapter, rows)

    def sampling_mode(self, rows: NDArray[np.int32]) -> SamplingMode:
        return SamplingMode(any_at(self._random, rows), any_at(self._filtered, rows))

    def sampling_metadata(
        self, rows: Tensor, positions: Tensor, mode: SamplingMode
    ) -> SamplingMetadata:
        return SamplingMetadata(rows, positions, self._noise_keys, self._sampling_params, *mode)

    def _admit(self, admitted: Sequence[Admission], read_prompt: ReadPrompt) -> None:
        param_values = []
        for each in admitted:
            if self._has_drafts:
                # A step may verify drafts that were never made. These must be valid tokens, and not
                # those of the row's previous sequence.
                self.tokens[each.row, each.length :].zero_()
            self._device.write(
                self.tokens[each.row, : each.length], read_prompt(each.prompt, each.length)
            )
            self.max_computed_tokens[each.row] = each.cached
            self._has_adapter[each.row] = each.adapter_slot >= 0
            params = each.sampling
            param_values.append((params.temperature, params.top_k, params.top_p, params.min_p))
            has_filters = params.top_k > 0 or params.top_p < 1 or params.min_p > 0
            self._random[each.row] = random = params.temperature > 0
            self._filtered[each.row] = random and has_filters

        upload = self._device.upload
        keys = np.array([[each.noise_key] for each in admitted], np.uint64)
        columns = np.array([(x.row, x.cached, x.adapter_slot) for x in admitted], np.int32)
        rows, cached, slots = upload(columns.T.copy())
        self.num_computed_tokens[rows] = cached
        self.adapter_slots[rows] = slots
        self._noise_keys[rows] = upload(keys.view(np.int32))
        self._sampling_params[rows] = upload(np.array(param_values, np.float32))


class _Fields(NamedTuple, Generic[A]):
    rows: A  # [sequences]
    counts: A  # [sequences]
    query_start_loc: A  # [sequences + 1]
    logits_indices: A  # [sequences] the index of each sequence's last token
    token_rows: A  # [tokens]
    token_offsets: A  # [tokens] counted from the row's first token of this step
    token_states: A  # [tokens] the recurrent working state that each token writes, if >= 0


class InputBuffers:
    """One persistent buffer for a step's inputs, so that CUDA graphs can read them."""

    def __init__(
        self,
        limits: Limits,
        states: RequestStates,
        kv_cache: KVCache,
        device: Device,
        num_computed_tokens: Tensor | None = None,
        shift: int = 0,
    ) -> None:
        """A drafter passes its own `num_computed_tokens`, and has no recurrent state.

        The input at each position is the token that is `shift` places later in the row.
        """
        self._has_states = kv_cache.has_states and num_computed_tokens is None
        self._num_computed_tokens = (
            states.num_computed_tokens if num_computed_tokens is None else num_computed_tokens
        )
        self._shift = shift
        self._limits = limits
        self._states = states
        self._kv_cache = kv_cache
        self._device = device
        tokens = limits.max_num_batched_tokens
        sizes = [limits.max_num_seqs + 1] * 4 + [tokens, tokens, tokens if self._has_states else 0]
        sizes = [-(-size // 4) * 4 for size in sizes]  # Triton recompiles unless 16-byte aligned
        self._staged = np.zeros(sum(sizes), np.int32)
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device.id)
        self._host = _Fields(*np.split(self._staged, np.cumsum(sizes[:-1])))
        self._fields = _Fields(*self._buffer.split(sizes))

    def stage(
        self, rows: NDArray[np.int32], counts: NDArray[np.int32], num_decodes: int, size: int
    ) -> None:
        """Upload a step, padded to `size` tokens."""
        host = self._host
        num_seqs = len(rows)
        starts = host.query_start_loc
        host.rows[:num_seqs] = rows
        host.rows[num_seqs:] = self._states.padding_row
        host.counts[:num_seqs] = counts
        host.counts[num_seqs:] = 0
        np.cumsum(host.counts[:-1], out=starts[1:])
        host.logits_indices[:num_seqs] = starts[1 : num_seqs + 1] - 1
        tokens = starts[num_seqs]
        host.token_rows[:tokens] = rows.repeat(counts)
        host.token_rows[tokens:size] = self._states.padding_row
        host.token_offsets[:tokens] = np.arange(tokens) - starts[:num_seqs].repeat(counts)
        host.token_offsets[tokens:size] = 0
        if self._has_states:
            # A decode keeps the state after every token, and a prefill chunk only its last state.
            chunks = counts[num_decodes:]
            host.token_states[:size] = host.token_offsets[:size]
            host.token_states[starts[num_decodes] : tokens] -= (chunks - 1).repeat(chunks)
        self._device.write(self._buffer, self._staged)

    def advance(self, size: int, has_adapters: bool, media: MediaBatch | None) -> list[Batch]:
        """Advance the staged rows past this step's tokens. Return a `Batch` per block table."""
        fields = self._fields
        kv_cache = self._kv_cache
        block_size = self._limits.block_size
        num_seqs = min(size, self._limits.max_num_seqs)
        rows = fields.rows[:num_seqs]
        token_rows = fields.token_rows[:size]
        positions = self._num_computed_tokens[token_rows] + fields.token_offsets[:size]
        slots: list[tuple[Tensor, Tensor | None]] = [
            (slot_mapping, None) for slot_mapping in kv_cache.paged_slots(token_rows, positions)
        ]
        if self._has_states:
            initial = kv_cache.initial_slots(rows, self._num_computed_tokens[rows])
            final = kv_cache.advance_states(token_rows, positions, fields.token_states[:size])
            slots.append((final, initial))
        self._num_computed_tokens.index_add_(0, rows, fields.counts[:num_seqs])

        token_table = self._states.tokens[:, self._shift :]
        tokens = token_table[token_rows, positions]
        seq_lens = self._num_computed_tokens[rows]
        adapters = self._states.adapter_slots[token_rows] if has_adapters else None
        return [
            Batch(
                tokens=tokens,
                positions=positions,
                slot_mapping=slot_mapping,
                rows=rows,
                query_start_loc=fields.query_start_loc[: num_seqs + 1],
                seq_lens=seq_lens,
                block_table=table,
                block_size=block_size,
                adapters=adapters,
                initial_slots=initial_slots,
                media=media,
                token_table=token_table,
                tokens_per_entry=tokens_per_entry,
                shard=shard,
            )
            for table, tokens_per_entry, shard, (slot_mapping, initial_slots) in zip(
                kv_cache.block_tables,
                kv_cache.tokens_per_entry,
                kv_cache.shards,
                slots,
                strict=False,
            )
        ]

    def token_rows(self, size: int) -> Tensor:
        rows: Tensor = self._fields.token_rows[:size]
        return rows

    def sampled(self, num_seqs: int) -> tuple[Tensor, Tensor]:
        """The rows and the logits indices of the first `num_seqs` staged sequences."""
        return self._fields.rows[:num_seqs], self._fields.logits_indices[:num_seqs]
