"""Runs a learned drafter after each of the target model's steps.

A drafter samples with the target's parameters and noise. Where the two distributions are alike,
so are the sampled tokens, at any temperature. Nothing here waits for the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.kernels.shapes.sampling import SamplingShape
from aioinfer.machine.device import Device
from aioinfer.models.draft_head import DraftHead
from aioinfer.models.draft_vocabulary import with_vocab_size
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
from aioinfer.specs.messages import DraftPlan, Limits, Step

# The largest batches that get CUDA graphs. Next to a larger step, kernel launches cost little.
_MAX_TOKENS = 256
_MAX_ROWS = 64


@dataclass(frozen=True)
class TargetState:
    """The parts of a rank's runner that its drafter works on."""

    model: Network
    output: Tensor
    """The persistent buffer for the output of the model's last stage."""
    limits: Limits
    states: RequestStates
    kv_cache: KVCache
    device: Device
    on_layer: Callable[[], None]


class LearnedDrafter(ABC):
    graphs: Sequence[Graphs[Any]]

    def __init__(self, target: TargetState) -> None:
        assert target.model.drafter is not None
        self._model = target.model.drafter
        self._vocab_size = target.model.spec.vocab_size
        self._target_output = target.output
        self._states = target.states
        self._caches = target.kv_cache.layers
        self._device = target.device
        self._on_layer = target.on_layer
        self.check: FiniteCheck | None = None
        """Covers what the drafter computed in the latest step."""

    def begin_step(self) -> None:  # noqa: B027
        """Called before the target's forward pass."""

    def after_target(self, output: Tensor, batches: Sequence[Batch]) -> None:  # noqa: B027
        """Called at the end of the target's forward pass, and within its graph."""

    def catch_up(self, step: Step) -> None:
        self.check = None

    def propose(self, step: Step, rows: Tensor, token_indices: Tensor) -> Tensor:
        plan = step.draft_plan
        states = self._states
        drafts = rows.new_full((len(rows), plan.tokens if plan else 0), -1)
        if not (plan and plan.sequences):
            return drafts
        chosen = self._device.upload(np.array(plan.sequences))
        host_rows = rows_and_counts(step)[0][plan.sequences]
        self._draft(plan, host_rows, token_indices[chosen], states.sampling_mode(host_rows))
        chosen_rows = rows[chosen, None]
        offsets = torch.arange(1, plan.tokens + 1, device=rows.device)
        positions = states.num_computed_tokens[chosen_rows] + offsets
        drafts[chosen] = states.tokens[chosen_rows, positions]
        return drafts

    @abstractmethod
    def dummy_run(self, size: int) -> None:
        """Run every variant on a batch of only padding."""

    @abstractmethod
    def _draft(
        self, plan: DraftPlan, rows: NDArray[np.int32], token_indices: Tensor, mode: SamplingMode
    ) -> None:
        """Write `plan.tokens` drafts into each of `rows`, after its last token."""

    def _sample_drafts(
        self, logits: Tensor, rows: Tensor, positions: Tensor, mode: SamplingMode
    ) -> Tensor:
        sample = self._model.kernels[SamplingShape(vocab_size=self._vocab_size)].sample
        metadata = self._states.sampling_metadata(rows, positions, mode)
        tokens = sample(with_vocab_size(logits, self._vocab_size), metadata)
        # Even if the drafter computes NaN, the target must get a valid token id.
        self._states.tokens[rows, positions] = tokens.clamp_(0, self._vocab_size - 1)
        return tokens

    def _clamp_to_drafter(self, tokens: Tensor) -> Tensor:
        """Clamp in place the ids that only the target has, which are its vocabulary's padding."""
        vocab_size = self._model.spec.vocab_size
        return tokens.clamp_(max=vocab_size - 1) if vocab_size < self._vocab_size else tokens


class AutoregressiveDrafter(LearnedDrafter):
    """A draft head (MTP or EAGLE-3), or a draft model. Each first runs over the target's tokens.

    A head runs after every step, since it needs the target's hidden states before they are
    overwritten. A draft model needs only tokens, so it falls behind while no drafts are wanted, and
    catches up as the step's `DraftPlan` says.
    """

    def __init__(self, target: TargetState) -> None:
        super().__init__(target)
        limits = target.limits
        device = target.device
        self._is_head = isinstance(self._model, DraftHead)
        self._shift = 1 if self._is_head else 0  # a head pairs a hidden state with the next token
        self._num_computed_tokens = target.states.table().zero_()
        self._inputs = InputBuffers(
            limits, target.states, target.kv_cache, device, self._num_computed_tokens, self._shift
        )
        self._hidden = target.output.new_zeros(
            (limits.max_num_batched_tokens, self._model.output_size)
        )
        variants = [False, True] if self._is_head else [False]  # of `_compute`'s `after_target`
        self._forward = Graphs(self._compute, device, variants, _MAX_TOKENS)
        self._sampling = Graphs(self._sample, device, SAMPLING_MODES, _MAX_ROWS)
        self.graphs = self._forward, self._sampling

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

    def _draft(
        self, plan: DraftPlan, rows: NDArray[np.int32], token_indices: Tensor, mode: SamplingMode
    ) -> None:
        if not self._is_head:
            token_indices = self._inputs.sampled(len(rows))[1]
        self._hidden[: len(rows)] = self._hidden[token_indices]
        self.begin_step()  # rewinds a head past the drafts that were rejected
        size = self._stage(rows, np.ones_like(rows))
        self._sampling.run(size, mode)
        for _ in range(1, plan.tokens):
            self._forward.run(size, False)
            self._sampling.run(size, mode)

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
        batches = self._inputs.advance(size, has_adapters=False, media=None)
        self._clamp_to_drafter(batches[0].tokens)
        inputs = hidden
        if after_target and isinstance(model, DraftHead):
            ctx = model.context(batches, self._caches)
            inputs = model.features(self._target_output[:size], ctx)
        hidden.copy_(model.forward(batches, inputs, self._caches, self._on_layer))

    def _sample(self, size: int, mode: SamplingMode) -> None:
        model = self._model
        rows = self._inputs.token_rows(size)
        assert model.head is not None
        logits = model.head(self._hidden[:size, : model.spec.hidden_size].contiguous())
        self._sample_drafts(logits, rows, self._num_computed_tokens[rows] + self._shift, mode)
