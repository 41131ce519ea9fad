"""Runs a step on one rank in two phases: `forward` to hidden states, then `sample` or pool.

Neither phase waits for the device, so the next step can be launched while this one runs.
"""

from collections.abc import Callable

import numpy as np
import torch

from aioinfer.distributed.collectives import Collectives
from aioinfer.machine.device import Device
from aioinfer.models.draft_head import BlockDraftModel, DraftHead, SharedKVModel
from aioinfer.models.encoder_decoder import EncoderDecoder
from aioinfer.models.network import Network
from aioinfer.runner.adapter_store import AdapterStore
from aioinfer.runner.block_drafter import BlockDrafter, SharedKVDrafter
from aioinfer.runner.clip_inputs import ClipInputs
from aioinfer.runner.drafter import AutoregressiveDrafter, LearnedDrafter, TargetState
from aioinfer.runner.finite_check import FiniteCheck
from aioinfer.runner.graphs import Graphs
from aioinfer.runner.host_cache import HostCache
from aioinfer.runner.kv_cache import KVCache
from aioinfer.runner.media_inputs import MediaInputs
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
        self.device = device
        self.adapters = adapters
        self.graphs = Graphs(self._compute, device, (True, False) if adapters else (False,))
        self.model = model
        self._parallel = model.parallel
        self._collectives = collectives
        self._on_layer = on_layer
        self._states = RequestStates(limits, device)
        self._kv_cache = KVCache(model.cache_specs, limits, device)
        self.cache = self._kv_cache.memory
        self.host_cache = None
        if limits.host_pages:
            self.host_cache = HostCache(self._kv_cache, limits, device, on_layer)
        self._inputs = InputBuffers(limits, self._states, self._kv_cache, device)
        vision = model.spec.vision
        self._images = vision and MediaInputs(model, vision, limits, device, on_layer)
        self._clips = None
        if isinstance(model, EncoderDecoder):
            self._clips = ClipInputs(model, self._kv_cache, limits, device, on_layer)
        self._pooler = Pooler(model, self._states, device) if self._parallel.is_last_stage else None

        # The tensors that pass between pipeline stages, side by side.
        self._stream = torch.zeros(
            (limits.max_num_batched_tokens, model.stream_size), dtype=model.dtype, device=device.id
        )
        self._output = self._stream
        # Only a draft head reads more than the hidden states after the forward pass.
        if isinstance(model.drafter, DraftHead) and model.output_size > model.stream_size:
            self._output = self._stream.new_zeros((len(self._stream), model.output_size))
        self.hidden = self._output[:, : model.spec.hidden_size]
        self._num_tokens = 0  # in the latest `forward`
        self._drafter = self._sampler = None
        if model.drafter is not None:
            self._drafter = _drafter_for(
                TargetState(
                    model, self._output, limits, self._states, self._kv_cache, device, on_layer
                )
            )
            self.graphs.dependents = self._drafter.graphs
        if model.head is not None:
            self._sampler = Sampler(
                model, limits, self._states, self._inputs, device, self._drafter
            )

    def forward(self, step: Step, read_prompt: ReadPrompt) -> None:
        rows, counts = rows_and_counts(step)
        self._num_tokens = int(counts.sum())
        # A step with no rows still runs, so that its result has passed through every rank.
        tokens = max(1, self._num_tokens)
        size = self.graphs.padded(tokens)
        for slot, adapter in step.swaps:
            assert self.adapters is not None
            self.adapters.swap_in(slot, adapter)
        self._states.update(step, read_prompt)
        if self._drafter:
            self._drafter.begin_step()
        if self.host_cache and step.transfers:
            with self.host_cache.around_copies(step.transfers):
                self._kv_cache.update(step)
        else:
            self._kv_cache.update(step)
        self._inputs.stage(rows, counts, step.decodes, size)
        if self._images:
            self._images.stage(step, self._states.max_computed_tokens, read_prompt)
        elif self._clips and step.media:
            self._clips.stage(step.media, read_prompt)
        if not self._parallel.is_first_stage:
            self._collectives.receive_from_previous_stage(self._stream[:tokens])
        run = self._compute if self._images and self._images.spans else self.graphs.run
        run(size, self._states.any_has_adapter(rows))
        if not self._parallel.is_last_stage:
            self._collectives.send_to_next_stage(self._stream[:tokens])

    def sample(self, step: Step, masks: Masks | None = None) -> PendingResult:
        """Finish the step that `forward` began."""
        rows, counts = rows_and_counts(step)
        if self._pooler is None:  # only the last pipeline stage has results
            return PendingResult(self.device.download([]), rows, self.host_cache)
        sampler = self._sampler
        hidden = self.hidden[: self._num_tokens]
        check = FiniteCheck(hidden, rows, counts)
        vectors = self._pooler.pool(step, hidden)
        tokens, logprobs = sampler.sample(step, masks, hidden, check) if sampler else ([], [])
        drafter_check = self._drafter.check if self._drafter else None
        norms = [check.norms, drafter_check.norms] if drafter_check else [check.norms]
        download = self.device.download(norms + tokens)
        return PendingResult(
            download, rows, self.host_cache, logprobs, vectors, check, drafter_check
        )

    def make_up_clips(self, step: Step) -> None:
        """Give an encoder-decoder's new rows something to attend to, in a step with no clips."""
        if self._clips and step.admitted:
            self._kv_cache.update(step)
            for admission in step.admitted:
                self._clips.fill_with_noise(admission.row)

    def dummy_run(self, size: int) -> None:
        """Run a batch of only padding, which compiles kernels and allocates but changes no row."""
        no_rows = np.empty(0, np.int32)
        self._inputs.stage(no_rows, no_rows, 0, size)
        self.graphs.run_variants(size)
        if self._drafter:
            self._drafter.dummy_run(size)

    def dummy_sampler_run(self) -> None:
        """Warm up what no graph holds: the sampler, the pooler and the encoder of clips."""
        if self._sampler is not None:
            self._sampler.dummy_run(self.hidden)
        if self._pooler is not None:
            self._pooler.dummy_run(self.hidden)
        if self._clips is not None:
            self._clips.dummy_run()

    def _compute(self, size: int, has_adapters: bool) -> None:
        """The work that a CUDA graph captures. It reads and writes only persistent tensors."""
        stream = self._stream[:size]
        media = self._images.batch(size) if self._images else None
        batches = self._inputs.advance(size, has_adapters, media)
        output = self.model.forward(batches, stream, self._kv_cache.layers, self._on_layer)
        if self._drafter:
            self._drafter.after_target(output, batches)
        width = min(output.shape[1], self._output.shape[1])
        self._output[:size, :width].copy_(output[:, :width])


def _drafter_for(target: TargetState) -> LearnedDrafter:
    if isinstance(target.model.drafter, BlockDraftModel):
        return BlockDrafter(target)
    if isinstance(target.model.drafter, SharedKVModel):
        return SharedKVDrafter(target)
    return AutoregressiveDrafter(target)
