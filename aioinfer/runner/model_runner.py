"""One rank's step, in two phases: `forward` to hidden states, then `sample` (or pool).

Neither waits for the device, so the next step can be launched while this one runs.
"""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch

from aioinfer.distributed.collectives import Collectives
from aioinfer.machine.device import Device
from aioinfer.models.network import Network
from aioinfer.runner.adapter_store import AdapterStore
from aioinfer.runner.drafter import LearnedDrafter
from aioinfer.runner.finite_check import FiniteCheck
from aioinfer.runner.graphs import Graphs
from aioinfer.runner.host_cache import HostCache
from aioinfer.runner.image_inputs import ImageInputs
from aioinfer.runner.kv_cache import KVCache
from aioinfer.runner.pending import PendingResult
from aioinfer.runner.pooler import Pooler
from aioinfer.runner.request_states import InputBuffers, ReadPrompt, RequestStates, rows_and_counts
from aioinfer.runner.sampler import Sampler
from aioinfer.specs.messages import Limits, Masks, Step


class ModelRunner:
    def __init__(
        self,
        model: Network,
        limits: Limits,
        device: Device,
        collectives: Collectives,
        on_layer: Callable[[], None],
        adapters: AdapterStore | None = None,
    ) -> None:
        self.limits = limits
        self.adapters = adapters
        self.graphs = Graphs(self._compute, device, (True, False) if adapters else (False,))
        self.model = model
        self._parallel = model.parallel
        self._device = device
        self._collectives = collectives
        self._on_layer = on_layer
        self._rows = RequestStates(limits, device)
        self._kv_cache = KVCache(model.cache_specs, limits, device)
        self.cache = self._kv_cache.memory
        self._host_cache = None
        if limits.host_pages:
            self._host_cache = HostCache(self._kv_cache, limits, device, on_layer)
        self._inputs = InputBuffers(limits, self._rows, self._kv_cache, device)
        vision = model.spec.vision
        self._images = vision and ImageInputs(model, vision, limits, device, on_layer)
        self._pooler = Pooler(model, self._rows, device) if self._parallel.is_last_stage else None

        # What passes between pipeline stages. It starts with the hidden states.
        self._stream = torch.zeros(
            (limits.max_num_batched_tokens, model.stream_size), dtype=model.dtype, device=device.id
        )
        self.hidden = self._stream[:, : model.spec.hidden_size]
        self._drafter = self._sampler = None
        if model.drafter is not None:
            self._drafter = LearnedDrafter(
                model, self._stream, limits, self._rows, self._kv_cache, device, on_layer
            )
            self.graphs.followers = self._drafter.graphs
        if model.head is not None:
            self._sampler = Sampler(model, limits, self._rows, self._inputs, device, self._drafter)

    def forward(self, step: Step, read_prompt: ReadPrompt) -> None:
        rows, counts = rows_and_counts(step)
        # A step with no rows still runs, so that its result has passed through every rank.
        tokens = max(1, int(counts.sum()))
        size = self.graphs.padded(tokens)
        for slot, adapter in step.swaps:
            assert self.adapters is not None
            self.adapters.swap_in(slot, adapter)
        self._rows.update(step, read_prompt)
        if self._drafter:
            self._drafter.begin_step()
        host, transfers = self._host_cache, step.transfers
        with host.around_copies(transfers) if host and transfers else nullcontext():
            self._kv_cache.update(step)
        self._inputs.stage(rows, counts, step.decodes, size)
        if self._images:
            self._images.stage(step, self._rows.upper_bounds, read_prompt)
        if not self._parallel.is_first_stage:
            self._collectives.receive_from_previous_stage(self._stream[:tokens])
        run = self._compute if self._images and self._images.spans else self.graphs.run
        run(size, self._rows.any_adapted(rows))
        if not self._parallel.is_last_stage:
            self._collectives.send_to_next_stage(self._stream[:tokens])

    def sample(self, step: Step, masks: Masks | None = None) -> PendingResult:
        sampler, hidden, device = self._sampler, self.hidden, self._device
        if self._pooler is None:  # only the last pipeline stage has results
            return PendingResult(device.download([]), host_cache=self._host_cache)
        rows, counts = rows_and_counts(step)
        check = FiniteCheck(hidden, rows, counts)
        vectors = self._pooler.pool(step, hidden)
        tokens, scores = sampler.sample(step, masks, hidden, check) if sampler else ([], [])
        drafter_check = self._drafter.check if self._drafter else None
        return PendingResult(
            device.download(tokens),
            scores,
            vectors,
            self._host_cache,
            check.download(device, rows),
            drafter_check.download(device, rows) if drafter_check else None,
        )

    def dummy_run(self, size: int) -> None:
        """Run a batch of nothing but padding: it compiles and allocates, and changes no row."""
        nothing = np.empty(0, np.int32)
        self._inputs.stage(nothing, nothing, 0, size)
        self.graphs.run_variants(size)
        if self._drafter:
            self._drafter.dummy_run(size)

    def dummy_sampler_run(self) -> None:
        """Likewise for the second phase, in each of its variants."""
        if self._sampler is not None:
            self._sampler.dummy_run(self.hidden)
        if self._pooler is not None:
            self._pooler.dummy_run(self.hidden)

    def _compute(self, size: int, adapted: bool) -> None:
        """What a graph holds: it reads and writes only tensors that outlive it."""
        stream = self._stream[:size]
        images = self._images.batch(size) if self._images else None
        batches = self._inputs.advance(size, adapted, images)
        output = self.model.forward(batches, stream, self._kv_cache.layers, self._on_layer)
        stream[:, : output.shape[1]].copy_(output)
