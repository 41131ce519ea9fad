"""Runs a learned drafter: over what the target has computed, and then ahead of it.

It draws with the target's settings and noise. Where their distributions are alike, so are their
tokens, at any temperature. Nothing here waits for the device.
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

# The largest batches that get graphs. Beside a larger step of the target, launches cost little.
_MAX_TOKENS, _MAX_ROWS = 256, 64


class LearnedDrafter:
    """A head follows every step, since the target's states are gone after it. A draft model needs
    only tokens, so it falls behind while no drafts are wanted, and catches up as the plan says.
    """

    def __init__(
        self,
        target: Network,
        target_stream: Tensor,
        limits: Limits,
        rows: RequestStates,
        kv_cache: KVCache,
        device: Device,
        on_layer: Callable[[], None],
    ) -> None:
        assert target.drafter is not None
        self._model = model = target.drafter
        self._is_head = isinstance(model, DraftHead)
        self._vocab_size = target.spec.vocab_size
        self._target_stream = target_stream
        self._rows = rows
        self._caches = kv_cache.layers
        self._device = device
        self._on_layer = on_layer
        self._cursor = rows.table().zero_()
        self._inputs = InputBuffers(limits, rows, kv_cache, device, self._cursor, self._is_head)
        self._hidden = target_stream.new_zeros(
            (limits.max_num_batched_tokens, model.spec.hidden_size)
        )
        self._forward = Graphs(self._compute, device, [*{self._is_head, False}], _MAX_TOKENS)
        self._drawing = Graphs(self._draw, device, SAMPLING_MODES, _MAX_ROWS)
        self.graphs = self._forward, self._drawing
        self.check: FiniteCheck | None = None
        """Covers the tokens of the last `follow`, whose blocks other sequences may share."""

    def begin_step(self) -> None:
        if self._is_head:
            self._cursor.copy_(self._rows.computed)

    def follow(self, step: Step) -> None:
        self.check = None
        if self._is_head:
            rows, counts = rows_and_counts(step)
        elif step.draft_plan and step.draft_plan.reads:
            reads = np.frombuffer(step.draft_plan.reads, np.int32).reshape(-1, 3).T
            rows, counts = reads[0], reads[2]
            own, starts = self._device.upload(reads[:2])
            self._cursor[own] = torch.where(starts < 0, self._rows.computed[own] + starts, starts)
        else:
            return
        if len(rows):
            self._forward.run(self._stage(rows, counts), self._is_head)
            self.check = FiniteCheck(self._hidden, rows, counts)

    def draft(self, step: Step, rows: Tensor, lines: Tensor) -> Tensor:
        plan, state = step.draft_plan, self._rows
        drafts = rows.new_full((len(rows), plan.tokens if plan else 0), -1)
        if not (plan and plan.sequences):
            return drafts
        chosen, count = self._device.upload(np.array(plan.sequences)), len(plan.sequences)
        lines = lines[chosen] if self._is_head else self._inputs.sampled(count)[1]
        self._hidden[:count] = self._hidden[lines]
        self.begin_step()  # a head has also gone over the drafts that were wrong
        host_rows = rows_and_counts(step)[0][plan.sequences]
        size, draw = self._stage(host_rows, np.ones_like(host_rows)), state.sampling_mode(host_rows)
        self._drawing.run(size, draw)
        for _ in range(1, plan.tokens):
            self._forward.run(size, False)
            self._drawing.run(size, draw)
        own = rows[chosen, None]
        places = state.computed[own] + torch.arange(1, plan.tokens + 1, device=rows.device)
        drafts[chosen] = state.tokens[own, places]
        return drafts

    def dummy_run(self, size: int) -> None:
        nothing = np.empty(0, np.int32)
        self._inputs.stage(nothing, nothing, 0, size)
        for each in {size, min(size, _MAX_TOKENS)}:
            self._forward.run_variants(each)
        self._drawing.run_variants(min(size, _MAX_ROWS))

    def _stage(self, rows: NDArray[np.int32], counts: NDArray[np.int32]) -> int:
        self._inputs.stage(rows, counts, 0, size := self._forward.padded(int(counts.sum())))
        return size

    def _compute(self, size: int, after_target: bool) -> None:
        model, hidden = self._model, self._hidden[:size]
        batches = self._inputs.advance(size, adapted=False, images=None)
        if model.spec.vocab_size < self._vocab_size:  # by tokens that are only padding
            batches[0].tokens.clamp_(max=model.spec.vocab_size - 1)
        inputs = hidden
        if after_target and isinstance(model, DraftHead):
            ctx = model.context(batches, self._caches)
            inputs = model.features(self._target_stream[:size], ctx)
        hidden.copy_(model.forward(batches, inputs, self._caches, self._on_layer))

    def _draw(self, size: int, draw: SamplingMode) -> None:
        model, rows = self._model, self._inputs.token_rows(size)
        assert model.head is not None
        logits = model.head(self._hidden[:size])
        if missing := self._vocab_size - logits.shape[1]:
            logits = F.pad(logits, (0, missing), value=-torch.inf)
        positions = self._cursor[rows] + int(self._is_head)
        sample = model.kernels[SamplingShape(vocab_size=self._vocab_size)].sample
        tokens = sample(logits, self._rows.sampling_metadata(rows, positions, draw))
        # Whatever a drafter computes, even NaN, the target must get a token.
        self._rows.tokens[rows, positions] = tokens.clamp_(0, self._vocab_size - 1)
