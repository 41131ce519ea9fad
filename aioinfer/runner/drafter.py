"""Runs a learned drafter: first over the tokens that the target model has computed, then ahead.

The drafter samples with the target's parameters and noise. Where the two distributions are alike,
so are the sampled tokens, at any temperature. Nothing here waits for the device.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.kernels.shapes.sampling import SamplingShape
from aioinfer.machine.device import Device
from aioinfer.models.draft_head import DraftHead
from aioinfer.models.network import Network
from aioinfer.runner.finite_check import FiniteCheck
from aioinfer.runner.graphs import Graphs
from aioinfer.runner.kv_cache import KVCache
from aioinfer.runner.request_states import (
    SAMPLING_MODES,
    InputBuffers,
    RequestStates,
    SamplingMode,
    rows_and_counts,
)
from aioinfer.specs.messages import Limits, Step

# The largest batches that get CUDA graphs. Next to a larger step, kernel launches cost little.
_MAX_TOKENS = 256
_MAX_ROWS = 64


class LearnedDrafter:
    """A draft head (MTP or EAGLE-3), or a draft model.

    A head runs after every step, since it needs the target's hidden states before they are
    overwritten. A draft model needs only tokens, so it falls behind while no drafts are wanted, and
    catches up as the step's `DraftPlan` says.
    """

    def __init__(
        self,
        target: Network,
        target_stream: Tensor,
        limits: Limits,
        states: RequestStates,
        kv_cache: KVCache,
        device: Device,
        on_layer: Callable[[], None],
    ) -> None:
        assert target.drafter is not None
        self._model = model = target.drafter
        self._is_head = isinstance(model, DraftHead)
        self._shift = 1 if self._is_head else 0  # a head pairs a hidden state with the next token
        self._vocab_size = target.spec.vocab_size
        self._target_stream = target_stream
        self._states = states
        self._caches = kv_cache.layers
        self._device = device
        self._on_layer = on_layer
        self._num_computed_tokens = states.table().zero_()
        self._inputs = InputBuffers(
            limits, states, kv_cache, device, self._num_computed_tokens, self._shift
        )
        self._hidden = target_stream.new_zeros((limits.max_num_batched_tokens, model.output_size))
        variants = [False, True] if self._is_head else [False]  # of `_compute`'s `after_target`
        self._forward = Graphs(self._compute, device, variants, _MAX_TOKENS)
        self._sampling = Graphs(self._sample, device, SAMPLING_MODES, _MAX_ROWS)
        self.graphs = self._forward, self._sampling
        self.check: FiniteCheck | None = None
        """Covers the tokens of the latest `catch_up`, whose blocks other sequences may share."""

    def begin_step(self) -> None:
        """Put a head at the same positions as the target."""
        if self._is_head:
            self._num_computed_tokens.copy_(self._states.num_computed_tokens)

    def catch_up(self, step: Step) -> None:
        self.check = None
        if self._is_head:
            rows, counts = rows_and_counts(step)
        elif step.draft_plan and step.draft_plan.reads:
            reads = np.frombuffer(step.draft_plan.reads, np.int32).reshape(-1, 3).T
            rows, _, counts = reads
            device_rows, starts = self._device.upload(reads[:2])
            from_end = self._states.num_computed_tokens[device_rows] + starts
            self._num_computed_tokens[device_rows] = torch.where(starts < 0, from_end, starts)
        else:
            return
        if len(rows):
            self._forward.run(self._stage(rows, counts), self._is_head)
            self.check = FiniteCheck(self._hidden[: counts.sum()], rows, counts)

    def propose(self, step: Step, rows: Tensor, token_indices: Tensor) -> Tensor:
        plan = step.draft_plan
        states = self._states
        drafts = rows.new_full((len(rows), plan.tokens if plan else 0), -1)
        if not (plan and plan.sequences):
            return drafts
        chosen = self._device.upload(np.array(plan.sequences))
        count = len(plan.sequences)
        token_indices = token_indices[chosen] if self._is_head else self._inputs.sampled(count)[1]
        self._hidden[:count] = self._hidden[token_indices]
        self.begin_step()  # rewinds a head past the drafts that were rejected
        host_rows = rows_and_counts(step)[0][plan.sequences]
        size = self._stage(host_rows, np.ones_like(host_rows))
        mode = states.sampling_mode(host_rows)
        self._sampling.run(size, mode)
        for _ in range(1, plan.tokens):
            self._forward.run(size, False)
            self._sampling.run(size, mode)
        chosen_rows = rows[chosen, None]
        offsets = torch.arange(1, plan.tokens + 1, device=rows.device)
        positions = states.num_computed_tokens[chosen_rows] + offsets
        drafts[chosen] = states.tokens[chosen_rows, positions]
        return drafts

    def dummy_run(self, size: int) -> None:
        no_rows = np.empty(0, np.int32)
        self._inputs.stage(no_rows, no_rows, 0, size)
        for each in {size, min(size, _MAX_TOKENS)}:
            self._forward.run_variants(each)
        self._sampling.run_variants(min(size, _MAX_ROWS))

    def _stage(self, rows: NDArray[np.int32], counts: NDArray[np.int32]) -> int:
        size = self._forward.padded(int(counts.sum()))
        self._inputs.stage(rows, counts, 0, size)
        return size

    def _compute(self, size: int, after_target: bool) -> None:
        """With `after_target`, a head reads the target's hidden states, and else its own."""
        model = self._model
        hidden = self._hidden[:size]
        batches = self._inputs.advance(size, has_adapters=False, images=None)
        if model.spec.vocab_size < self._vocab_size:  # the target's extra ids are only padding
            batches[0].tokens.clamp_(max=model.spec.vocab_size - 1)
        inputs = hidden
        if after_target and isinstance(model, DraftHead):
            ctx = model.context(batches, self._caches)
            inputs = model.features(self._target_stream[:size], ctx)
        hidden.copy_(model.forward(batches, inputs, self._caches, self._on_layer))

    def _sample(self, size: int, mode: SamplingMode) -> None:
        model = self._model
        rows = self._inputs.token_rows(size)
        assert model.head is not None
        logits = model.head(self._hidden[:size, : model.spec.hidden_size].contiguous())
        if missing := self._vocab_size - logits.shape[1]:
            logits = F.pad(logits, (0, missing), value=-torch.inf)
        positions = self._num_computed_tokens[rows] + self._shift
        sample = model.kernels[SamplingShape(vocab_size=self._vocab_size)].sample
        tokens = sample(logits, self._states.sampling_metadata(rows, positions, mode))
        # Even if the drafter computes NaN, the target must get a valid token id.
        self._states.tokens[rows, positions] = tokens.clamp_(0, self._vocab_size - 1)
