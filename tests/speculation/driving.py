"""The real scheduler over one real runner, two steps deep, as the engine keeps them."""

from array import array
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Stats
from aioinfer.loader.find import find_checkpoint, find_weights
from aioinfer.machine.device import Device
from aioinfer.specs.messages import SamplingParams
from tests.kernels.driving import start
from tests.kernels.replaying import at_once

HOT = SamplingParams(temperature=6)
"""So hot that the noise, which drafter and target share, makes many drafts right."""
SMALL = {"max_num_seqs": 3, "max_num_batched_tokens": 16, "block_size": 4, "max_model_len": 96}


@dataclass
class Draft:
    tokens: list[int]
    drafts: list[int]
    logits: torch.Tensor


class Driver:
    """Drafts cost nothing here, so that every step has as many as it may."""

    def __init__(self, folder, speculation=None, device=None, rank=None, **settings):
        settings = SMALL | {"dtype": "float32", "kv_cache_memory_bytes": 1 << 19} | settings
        config = Config(model=str(folder), speculative_config=speculation, **settings)
        checkpoint = at_once(find_checkpoint)(config, Progress())
        spec, index = checkpoint.spec, at_once(find_weights)(config, checkpoint, Progress())
        if spec.drafter:
            spec = replace(spec, drafter=replace(spec.drafter, cost=0))
        self.runner = start(
            spec, index, device or Device(), rank, speculative_config=speculation, **settings
        )
        limits, self.stats, self._prompts = self.runner.limits, Stats(), []
        if limits.speculation:
            limits = replace(limits, speculation=replace(limits.speculation, token_cost=0))
        self.scheduler = Scheduler(limits, KVCacheManager(limits), self._store, self.stats)
        self.steps, self.proposed, self.drafts, self._logits = [], [], [], []

    def generate(self, prompts, new_tokens=24, sampling=HOT, spread=5):
        sequences = [
            Sequence(
                tokens=array("i", prompt),
                max_length=len(prompt) + new_tokens + spread * index,
                order=(0, index),
                sampling=sampling,
                noise_key=2**63 + index,
            )
            for index, prompt in enumerate(prompts)
        ]
        for sequence in sequences:
            self.scheduler.add(sequence)
        pending = deque()
        while True:
            while len(pending) < 2 and (step := self.scheduler.schedule()):
                self.steps.append(step)
                self.runner.forward(step, lambda id, _: np.array(self._prompts[id], np.int32))
                self._logits = []
                pending.append((step, self.runner.sample(step), self._logits))
            if not pending:
                return [list(sequence.tokens) for sequence in sequences]
            self._confirm(*pending.popleft())

    def _confirm(self, step, pending, logits):
        sequences, result = self.scheduler.in_flight[0], pending.wait()
        self.scheduler.confirm(result)
        self.proposed.append(result.drafts)
        for line, index in enumerate(step.draft_plan.sequences if logits else ()):
            if (sequence := sequences[index]).finish_reason is None:
                own = torch.stack([each[line] for each in logits[: step.draft_plan.tokens]])
                self.drafts.append(Draft(list(sequence.tokens), result.drafts[index], own))

    def _store(self, tokens):
        self._prompts.append(list(tokens))
        return len(self._prompts) - 1


class Recording(Driver):
    """It keeps the drafter's logits, which a tape would compute out of its sight."""

    def __init__(self, folder, speculation, **settings):
        super().__init__(folder, speculation, enforce_eager=True, **settings)
        drafter = self.runner._drafter
        sample = drafter._sample_drafts

        def record(logits, rows, *args):
            self._logits += logits.clone().view(len(rows.unique()), -1, logits.shape[1]).unbind(1)
            return sample(logits, rows, *args)

        drafter._sample_drafts = record


def prompts_of(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(0, 256, length).tolist() for length in lengths]
