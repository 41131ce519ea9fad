"""Drives a `ModelRunner` as a rank does, with a scheduler that is just good enough."""

from dataclasses import dataclass, field

import numpy as np
import torch

from aioinfer.base.progress import Progress
from aioinfer.checkpoint.files import read_json
from aioinfer.config.server import Config
from aioinfer.distributed.collectives import Collectives
from aioinfer.loader.index import index_tensors
from aioinfer.loader.model_config import read_spec, with_quantization
from aioinfer.runner.startup import Startup
from aioinfer.specs.messages import Admission, SamplingParams, Step
from aioinfer.specs.parallel import ParallelState
from tests.families import FAMILIES
from tests.tiny import make_checkpoint

GREEDY = SamplingParams(temperature=0)


@dataclass
class Request:
    prompt: list[int]
    wanted: int
    sampling: SamplingParams = GREEDY


@dataclass
class _Running:
    id: int
    computed: int = 0
    blocks: dict[int, list[int]] = field(default_factory=dict)  # by group


def requests_of(*lengths, wanted=4, samplings=(GREEDY,)):
    random = np.random.default_rng(0)
    return [
        Request(
            random.integers(0, 256, length).tolist(), wanted + i % 2, samplings[i % len(samplings)]
        )
        for i, length in enumerate(lengths)
    ]


def packed(values):
    return np.array(values, np.int32).tobytes()


def steps_for(requests, limits):
    """Yield each step, and the requests that it samples. Rows and blocks are used again at once."""
    waiting, running = list(range(len(requests))), {}
    pages = np.random.default_rng(0).permutation(limits.blocks).tolist()
    free = [[] for _ in limits.groups]

    def grow(row, each):
        for index, group in enumerate(limits.groups):
            blocks, per_page = each.blocks.setdefault(index, []), group.blocks_per_page
            first = index * limits.table_columns + group.recurrent * limits.first_state_column
            while len(blocks) * limits.block_size < (1 if group.recurrent else each.computed):
                if not free[index]:
                    free[index] += [pages[-1] * per_page + place for place in range(per_page)]
                    pages.pop()
                yield row, first + len(blocks), free[index][-1]
                blocks.append(free[index].pop())

    while waiting or running:
        admitted, new_blocks, entries, budget = [], [], [], limits.max_num_batched_tokens
        for row in range(limits.max_num_seqs):
            if waiting and row not in running:
                running[row] = _Running(id := waiting.pop(0))
                request = requests[id]
                admitted.append(
                    Admission(row, id, len(request.prompt), 0, id + 2**63, request.sampling)
                )
        for row, each in list(running.items()):
            left = max(1, len(requests[each.id].prompt) - each.computed)
            if count := min(left, budget):
                budget -= count
                each.computed += count
                new_blocks += grow(row, each)
                entries.append((count < left, row, count, each.id))
        for row, each in list(running.items()):
            if each.computed == len(requests[each.id].prompt) + requests[each.id].wanted - 1:
                for index, blocks in running.pop(row).blocks.items():
                    free[index] += blocks
        unfinished, rows, counts, ids = zip(*sorted(entries), strict=True)
        sampled = unfinished.count(False)
        yield (
            Step(admitted, packed(new_blocks), b"", packed(rows), packed(counts), sampled),
            ids[:sampled],
        )


def generate(runner, requests, overlap=True):
    """Return each request's tokens. The order is: forward N+1, wait for N, sample N+1."""
    replies, pending = [[] for _ in requests], []

    def collect():
        while pending:
            result, ids = pending.pop()
            for id, tokens in zip(ids, result.wait().tokens, strict=True):
                replies[id] += tokens

    for step, ids in steps_for(requests, runner.limits):
        runner.forward(step, lambda id, length: np.array(requests[id].prompt, np.int32))
        collect()
        pending.append((runner.sample(step), ids))
        if not overlap:
            collect()
    collect()
    return replies


@dataclass
class Tiny:
    """A tiny checkpoint, as transformers holds it and as a rank is told of it."""

    model: object
    spec: object
    index: dict

    @classmethod
    def make(cls, folder, family="llama"):
        window = {"sliding_window": 8} if family == "mistral" else {}
        return cls.saved(folder, make_checkpoint(folder, family, **window))

    @classmethod
    def of_family(cls, folder, name):
        family, settings = FAMILIES[name]
        return cls.saved(folder, make_checkpoint(folder, family, **settings))

    @classmethod
    def saved(cls, folder, model):
        settings = read_json(folder / "config.json")
        spec = with_quantization(read_spec(settings, "tiny"), settings, None, "tiny")
        return cls(model, spec, index_tensors(folder, ["model.safetensors"], spec))

    def start(self, device, **settings):
        small = {"max_num_seqs": 3, "max_num_batched_tokens": 40, "kv_cache_memory_bytes": 1 << 18}
        return start(self.spec, self.index, device, **{"dtype": "float32"} | small | settings)

    def logits(self, request, reply):
        """What transformers gives for each token of the reply."""
        with torch.no_grad():
            return self.model(torch.tensor([request.prompt + reply[:-1]])).logits[0, -len(reply) :]


def start(spec, index, device, rank=None, **settings):
    """`rank` is the place and the collectives of one of several ranks that do the same."""
    alone = ParallelState()
    parallel, collectives = rank or (alone, Collectives(alone, device, Progress()))
    return Startup(Config(**settings), spec, parallel, device, collectives).run(index)
