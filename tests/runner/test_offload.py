"""Prefixes come back from the host's memory, in real servers, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import reference
from tests.families import GEMMA3, GEMMA4
from tests.lifecycle.faults import inject
from tests.models.hybrid.making import make_hybrid
from tests.models.test_parity import random_prompts
from tests.servers import Server
from tests.tiny import make_checkpoint

MODELS = {
    "full": lambda folder: make_checkpoint(folder),
    "windows": lambda folder: make_checkpoint(folder, "gemma3_text", **GEMMA3),
    "two head sizes": lambda folder: make_checkpoint(folder, "gemma4_text", **GEMMA4),
    "states": lambda folder: make_hybrid(folder, "qwen3.5"),
}

# A side stream at its slowest, which does only what is waited for. And slabs of a page or two.
LATE = """
    from aioinfer.machine.device import Device, Fence
    from aioinfer.runner import host_cache
    host_cache.SLAB_BYTES, host_cache.COPY_BYTES, queue = 40_000, 30_000, []

    class Late(Fence):
        def __init__(self, work):
            self.work = work
            queue.append(self)

        def is_done(self):
            return self not in queue

        def wait(self):
            while self in queue:
                queue.pop(0).work()

    Device.beside = lambda _, work: Late(work)
"""


def converse(folder, name, *flags, env=None):
    model, prompts = MODELS[name](folder), random_prompts(*range(150, 162))
    sizes = "--kv-cache-memory-bytes", 400_000, "--kv-offloading-size", 0.02

    def turn(prompt):
        reply = server.complete(prompt, max_tokens=5, ignore_eos=True)
        return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]

    with Server(folder, "--dtype", "float32", *sizes, *flags, env=env) as server:
        server.ready()
        with ThreadPoolExecutor(3) as clients:
            firsts = list(clients.map(turn, prompts))
            prompts = [[*x, *said, 1, 2] for x, (said, _) in zip(prompts, firsts, strict=True)]
            seconds = list(clients.map(turn, prompts))
        for prompt, (said, details) in zip(prompts, seconds, strict=True):
            assert said == reference.greedy(model, prompt, 5)
            assert details["cached_tokens"] >= 144
        assert server.metric("aioinfer:kv_blocks_loaded_total") >= 60
        server.await_idle()


@pytest.mark.parametrize("name", MODELS)
def test_a_conversation_finds_its_last_turn(tmp_path, name):
    converse(tmp_path, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_on_several_ranks_with_copies_that_end_late(tmp_path, name):
    ranks = "-tp" if name == "full" else "-pp"
    converse(tmp_path, name, ranks, 2, env=inject(tmp_path, LATE))


def test_a_reset_empties_the_host_too(tiny):
    flags = "--kv-cache-memory-bytes", "100K", "--allow-reset-prefix-cache"
    with Server(tiny.folder, *flags, "--kv-offloading-size", 0.01) as server:

        def cached():
            replies = [server.complete([token] * 70, max_tokens=1) for token in range(3)]
            return [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies]

        server.ready()
        assert (cached(), cached()) == ([0] * 3, [64] * 3)
        server.call("/reset_prefix_cache", {})
        assert cached() == [0] * 3
