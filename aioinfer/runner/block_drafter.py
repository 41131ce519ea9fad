"""Runs the drafters that never pass over a sequence's earlier tokens.

A block drafter's context is stored within the target's forward pass, and Gemma 4's assistant reads
the target's own KV cache. So neither has to catch up, and a pass has the same number of tokens for
every sequence. The size of their graphs is therefore a number of sequences.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.models.draft_head import BlockDraftModel
from aioinfer.runner.drafter import LearnedDrafter, TargetState
from aioinfer.runner.finite_check import FiniteCheck
from aioinfer.runner.graphs import Graphs
from aioinfer.runner.request_states import SAMPLING_MODES, SamplingMode
from aioinfer.specs.messages import DraftPlan


class _DraftRows:
    """The rows that draft in a step, in a persistent buffer that graphs read."""

    def __init__(self, target: TargetState) -> None:
        limits = target.limits
        assert limits.speculation is not None
        # A larger batch has no room for even one draft.
        self.capacity = min(limits.max_num_seqs, limits.speculation.step_tokens // 2)
        self._block_size = limits.block_size
        self._padding_row = target.states.padding_row
        self._kv_cache = target.kv_cache
        self._device = target.device
        self.rows = torch.empty(self.capacity, dtype=torch.int32, device=target.device.id)
        self.stage(np.empty(0, np.int32))

    def stage(self, rows: NDArray[np.int32]) -> None:
        padded = np.full(self.capacity, self._padding_row, np.int32)
        padded[: len(rows)] = rows
        self._device.write(self.rows, padded)

    def is_real(self, size: int) -> Tensor:
        return self.rows[:size] != self._padding_row

    def batches(
        self, tokens: Tensor, positions: Tensor, seq_lens: Tensor, stores: bool
    ) -> list[Batch]:
        """`tokens` and `positions` are [sequences, width].

        Without `stores`, the width is 1 and the slots are those of a scratch cache.
        """
        size, width = tokens.shape
        kv_cache = self._kv_cache
        rows = self.rows[:size]
        starts = torch.arange(size + 1, dtype=torch.int32, device=rows.device)
        query_start_loc = starts.minimum(self.is_real(size).sum(dtype=torch.int32)) * width
        if stores:
            slots = [each.flatten() for each in kv_cache.paged_slots(rows[:, None], positions)]
        else:
            slots = [starts[:-1]] * len(kv_cache.block_tables)
        return [
            Batch(
                tokens=tokens.flatten(),
                positions=positions.flatten(),
                slot_mapping=slot_mapping,
                rows=rows,
                query_start_loc=query_start_loc,
                seq_lens=seq_lens,
                block_table=table,
                block_size=self._block_size,
                shard=shard,
            )
            for table, shard, slot_mapping in zip(
                kv_cache.block_tables, kv_cache.shards, slots, strict=False
            )
        ]


class BlockDrafter(LearnedDrafter):
    """DFlash, DFlash2 and DSpark: one forward pass gives all of a sequence's drafts.

    The pass is always over the whole block that the drafter was trained on. The block's keys and
    values lie after the context, where the context of the next steps overwrites them.
    """

    _model: BlockDraftModel

    def __init__(self, target: TargetState) -> None:
        super().__init__(target)
        device = target.device
        assert target.limits.speculation is not None
        self._speculation = target.limits.speculation
        self._rows = _DraftRows(target)
        capacity = self._rows.capacity
        width = self._model.block_size
        self._offsets = torch.arange(width + 1, dtype=torch.int32, device=device.id)
        self._tokens = self._offsets.new_full((capacity, width), self._model.mask_token_id)
        self._hidden = target.output.new_zeros((capacity, width, self._model.spec.hidden_size))
        self._forward = Graphs(self._compute, device, [None], capacity)
        self._sampling = Graphs(self._sample, device, SAMPLING_MODES, capacity)
        self.graphs = self._forward, self._sampling

    def after_target(self, output: Tensor, batches: Sequence[Batch]) -> None:
        self._model.store_context(output, self._model.context(batches, self._caches))

    def dummy_run(self, size: int) -> None:
        self._rows.stage(np.empty(0, np.int32))
        size = min(size, self._rows.capacity)
        self._forward.run_variants(size)
        self._sampling.run_variants(size)

    def _draft(
        self, plan: DraftPlan, rows: NDArray[np.int32], token_indices: Tensor, mode: SamplingMode
    ) -> None:
        self._rows.stage(rows)
        size = self._forward.padded(len(rows))
        self._forward.run(size, None)
        self._sampling.run(size, mode)
        counts = np.full_like(rows, self._model.block_size)
        self.check = FiniteCheck(self._hidden[: len(rows)].flatten(0, 1), rows, counts)

    def _compute(self, size: int, _: None) -> None:
        model = self._model
        rows = self._rows.rows[:size]
        is_real = self._rows.is_real(size)
        starts = self._states.num_computed_tokens[rows]
        tokens = self._tokens[:size]
        tokens[:, 0] = self._clamp_to_drafter(self._states.tokens[rows, starts])
        positions = starts[:, None] + self._offsets[:-1] * is_real[:, None]
        seq_lens = starts + self._offsets[-1:] * is_real
        batches = self._rows.batches(tokens, positions, seq_lens, stores=True)
        hidden = self._hidden[:size].flatten(0, 1)
        hidden.copy_(model.forward(batches, hidden, self._caches, self._on_layer))

    def _sample(self, size: int, mode: SamplingMode) -> None:
        rows = self._rows.rows[:size]
        firsts = self._states.num_computed_tokens[rows][:, None] + 1

        def sample(logits: Tensor, index: int) -> Tensor:
            positions = firsts + self._offsets[index : index + logits.shape[1]]
            repeated = rows[:, None].expand_as(positions).contiguous()
            tokens = self._sample_drafts(
                logits.flatten(0, 1).contiguous(), repeated.flatten(), positions.flatten(), mode
            )
            return self._clamp_to_drafter(tokens)

        # Logits are the larger part of the work, so they are computed only for as many drafts as
        # a step can verify. A graph's batch is always more than half full.
        max_drafts = self._speculation.step_tokens // (size // 2 + 1) - 1
        num_drafts = min(self._speculation.tokens, max_drafts)
        self._model.sample_block(self._hidden[:size], self._tokens[:size, 0], num_drafts, sample)


class SharedKVDrafter(LearnedDrafter):
    """Gemma 4's assistant: a pass for each draft, all at the position of the last known token."""

    def __init__(self, target: TargetState) -> None:
        super().__init__(target)
        device = target.device
        self._rows = _DraftRows(target)
        capacity = self._rows.capacity
        self._hidden = target.output.new_zeros((capacity, target.model.spec.hidden_size))
        self._num_drafted = torch.zeros(1, dtype=torch.int32, device=device.id)
        self._passes = Graphs(self._compute, device, SAMPLING_MODES, capacity)
        self.graphs = (self._passes,)

    def dummy_run(self, size: int) -> None:
        self._rows.stage(np.empty(0, np.int32))
        self._num_drafted.zero_()
        self._passes.run_variants(min(size, self._rows.capacity))

    def _draft(
        self, plan: DraftPlan, rows: NDArray[np.int32], token_indices: Tensor, mode: SamplingMode
    ) -> None:
        self._rows.stage(rows)
        self._num_drafted.zero_()
        hidden = self._hidden[: len(rows)]
        hidden.copy_(self._target_output[token_indices, : hidden.shape[1]])
        size = self._passes.padded(len(rows))
        for _ in range(plan.tokens):
            self._passes.run(size, mode)
        self.check = FiniteCheck(hidden, rows, np.ones_like(rows))

    def _compute(self, size: int, mode: SamplingMode) -> None:
        model = self._model
        assert model.head is not None
        rows = self._rows.rows[:size]
        lengths = self._states.num_computed_tokens[rows]
        latest = lengths + self._num_drafted
        tokens = self._states.tokens[rows, latest]
        batches = self._rows.batches(tokens[:, None], lengths[:, None], lengths, stores=False)
        hidden = model.forward(batches, self._hidden[:size], self._caches, self._on_layer)
        self._sample_drafts(model.head(hidden), rows, latest + 1, mode)
        self._num_drafted.add_(1)
