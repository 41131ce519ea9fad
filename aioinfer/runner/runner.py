"""One rank's step, in two phases: `forward` to hidden states, then `sample`.

Neither waits for the device, so the next step can be launched while this one runs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from aioinfer.device import Device, Download
from aioinfer.messages import Limits, Step, StepResult
from aioinfer.models.collectives import Collectives
from aioinfer.models.llama import Llama
from aioinfer.runner.graphs import Graphs
from aioinfer.runner.inputs import Inputs
from aioinfer.runner.rows import ReadPrompt, Rows


@dataclass(frozen=True, slots=True)
class PendingResult:
    download: Download

    @property
    def is_ready(self) -> bool:
        return self.download.arrival is None

    def wait(self) -> StepResult:
        tensors = self.download.wait()
        return StepResult(tensors[0].tolist() if tensors else [])


class Runner:
    def __init__(
        self,
        model: Llama,
        limits: Limits,
        device: Device,
        collectives: Collectives,
        on_layer: Callable[[], None],
    ) -> None:
        self.limits = limits
        self.graphs = Graphs(self._compute, device)
        self._model = model
        self._place = model.shard.place
        self._device = device
        self._collectives = collectives
        self._on_layer = on_layer
        self._rows = Rows(limits, device)
        self._inputs = Inputs(limits, self._rows, device)

        shard, spec = model.shard, model.shard.spec
        slots = limits.blocks * limits.block_size
        # Never cleared, so that a CPU's pages cost nothing until they are used.
        self.cache = torch.empty(
            (len(shard.layers), slots, 2, len(shard.kv_heads), spec.head_dim),
            dtype=model.dtype,
            device=device.id,
        )
        self._layer_caches = self.cache.unbind()
        self._hidden = torch.zeros(
            (limits.max_step_tokens, spec.hidden_size), dtype=model.dtype, device=device.id
        )

    def forward(self, step: Step, read_prompt: ReadPrompt) -> None:
        counts = np.frombuffer(step.counts, np.int32)
        tokens = int(counts.sum())
        size = self.graphs.padded(tokens)
        self._rows.update(step, read_prompt)
        self._inputs.stage(np.frombuffer(step.rows, np.int32), counts, size)
        if not self._place.is_first_stage:
            self._collectives.receive_from_previous_stage(self._hidden[:tokens])
        self.graphs.run(size)
        if not self._place.is_last_stage:
            self._collectives.send_to_next_stage(self._hidden[:tokens])

    def sample(self, step: Step) -> PendingResult:
        if not (step.sampled and self._place.is_last_stage):
            return PendingResult(self._device.download([]))
        rows, last_tokens = self._inputs.ends(step.sampled)
        logits = self._model.head(self._hidden.index_select(0, last_tokens))
        draw = self._rows.draw(rows, np.frombuffer(step.rows, np.int32, step.sampled))
        tokens = self._model.kernels.sample(logits, draw)
        self._rows.append(rows, tokens)
        return PendingResult(self._device.download([tokens[:, None]]))

    def rehearse(self, size: int) -> None:
        """Run a batch of nothing but padding: it compiles and allocates, and changes no row."""
        nothing = np.empty(0, np.int32)
        self._inputs.stage(nothing, nothing, size)
        self.graphs.run(size)

    def rehearse_sampling(self, lines: int) -> None:
        """Likewise for the second phase, in each of its variants."""
        if self._place.is_last_stage:
            rows = self._inputs.ends(lines)[0]
            logits = self._model.head(self._hidden[:lines])
            for draw in self._rows.every_draw(rows):
                self._model.kernels.sample(logits, draw)

    def _compute(self, size: int) -> None:
        """What a graph holds: it reads and writes only tensors that outlive it."""
        hidden = self._hidden[:size]
        batch = self._inputs.advance(size)
        hidden.copy_(self._model.forward(batch, hidden, self._layer_caches, self._on_layer))
