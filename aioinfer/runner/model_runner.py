"""One rank's step, in two phases: `forward` to hidden states, then `sample` (or pool).

Neither waits for the device, so the next step can be launched while this one runs.
"""

from collections.abc import Callable

import numpy as np
import torch

from aioinfer.batch import LayerCache
from aioinfer.cache_specs import PagedSpec
from aioinfer.device import Device
from aioinfer.distributed.collectives import Collectives
from aioinfer.messages import Limits, Masks, Step
from aioinfer.models.network import Network
from aioinfer.runner.adapter_store import AdapterStore
from aioinfer.runner.graphs import Graphs
from aioinfer.runner.inputs import Inputs
from aioinfer.runner.pending import PendingResult
from aioinfer.runner.pooler import Pooler
from aioinfer.runner.request_states import ReadPrompt, RequestStates, rows_and_counts
from aioinfer.runner.sampler import Sampler


class ModelRunner:
    def __init__(
        self,
        model: Network,
        limits: Limits,
        device: Device,
        collectives: Collectives,
        on_layer: Callable[[], None],
        adapters: AdapterStore | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        self.limits = limits
        self.adapters = adapters
        self.graphs = Graphs(self._compute, device, adapters=adapters is not None)
        self._model = model
        self._parallel = model.parallel
        self._device = device
        self._collectives = collectives
        self._on_layer = on_layer
        self._rows = RequestStates(limits, device)
        self._inputs = Inputs(limits, self._rows, device)
        self._sampler = None
        if model.head is not None:
            self._sampler = Sampler(model, limits, self._rows, self._inputs, device)
        self._pooler = Pooler(model, self._rows, device) if self._parallel.is_last_stage else None

        spec, caches = model.spec, [x for x in model.cache_specs if isinstance(x, PagedSpec)]
        slots = limits.blocks * limits.block_size
        # Never cleared, so that a CPU's pages cost nothing until they are used.
        self.cache = torch.empty(
            (len(caches), slots, *(caches[0].shape if caches else ())),
            dtype=cache_dtype or model.dtype,
            device=device.id,
        )
        self._layer_caches = [LayerCache(0, (each,)) for each in self.cache.unbind()]
        self._hidden = torch.zeros(
            (limits.max_step_tokens, spec.hidden_size), dtype=model.dtype, device=device.id
        )

    def forward(self, step: Step, read_prompt: ReadPrompt) -> None:
        rows, counts = rows_and_counts(step)
        tokens = int(counts.sum())
        size = self.graphs.padded(tokens)
        for slot, adapter in step.swaps:
            assert self.adapters is not None
            self.adapters.swap_in(slot, adapter)
        self._rows.update(step, read_prompt)
        self._inputs.stage(rows, counts, size)
        if not self._parallel.is_first_stage:
            self._collectives.receive_from_previous_stage(self._hidden[:tokens])
        self.graphs.run(size, self._rows.any_adapted(rows))
        if not self._parallel.is_last_stage:
            self._collectives.send_to_next_stage(self._hidden[:tokens])

    def sample(self, step: Step, masks: Masks | None = None) -> PendingResult:
        sampler, hidden = self._sampler, self._hidden
        vectors = self._pooler.pool(step, hidden) if self._pooler else None
        tokens, scores = sampler.sample(step, masks, hidden) if sampler else ([], [])
        return PendingResult(self._device.download(tokens), scores, vectors)

    def dummy_run(self, size: int) -> None:
        """Run a batch of nothing but padding: it compiles and allocates, and changes no row."""
        nothing = np.empty(0, np.int32)
        self._inputs.stage(nothing, nothing, size)
        for adapted in self.graphs.variants:
            self.graphs.run(size, adapted)

    def dummy_sampler_run(self) -> None:
        """Likewise for the second phase, in each of its variants."""
        if self._sampler is not None:
            self._sampler.dummy_run(self._hidden)
        if self._pooler is not None:
            self._pooler.dummy_run(self._hidden)

    def _compute(self, size: int, adapted: bool) -> None:
        """What a graph holds: it reads and writes only tensors that outlive it."""
        hidden = self._hidden[:size]
        batch = self._inputs.advance(size, adapted)
        hidden.copy_(self._model.forward([batch], hidden, self._layer_caches, self._on_layer))
