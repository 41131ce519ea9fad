"""Scheduler and runner on several ranks that share out the cache, against transformers."""

import threading
from functools import partial

import pytest
import torch

from aioinfer.kernels.selection import KernelCheck
from aioinfer.runner import cache_sizing
from aioinfer.runner.startup import Startup
from tests.context_parallel.ranks import TakingTurns, on_ranks
from tests.families import FAMILIES
from tests.kernels.emulator import emulating
from tests.kernels.replaying import ReplayDevice, _Deferring, at_once
from tests.models.hybrid.glm5_next import TinyGlm
from tests.models.hybrid.making import make_hybrid
from tests.models.qwen4.making import make_qwen4
from tests.models.test_parity import Rig, assert_equal, random_prompts
from tests.speculation import making
from tests.speculation.driving import Driver, Recording, prompts_of
from tests.tiny import make_checkpoint

ONE_KV_HEAD = {"num_key_value_heads": 1}
CHUNKED = {"block_size": 2, "max_num_batched_tokens": 21}
SMALL = CHUNKED | {"kv_cache_memory_bytes": 1 << 20}
# For long prompts, which would have near ties: no experts, and only the worst few keys are dropped.
WIDE_MARGINS = {"first_k_dense_replace": 2, "index_topk": 144}


def make(folder, name, **changes):
    family, settings = FAMILIES[name]
    return make_checkpoint(folder, family, **settings | changes)


def shards_of(runner):
    return {spec.shard.size for spec in runner.model.cache_specs if hasattr(spec, "shard")}


@pytest.mark.parametrize(("tp_size", "dcp_size"), [(4, 2), (4, 4)])
@pytest.mark.parametrize("name", ["deepseek-v3.2", "glm5", "qwen3"])
def test_batched_chunked_and_cached(name, tp_size, dcp_size, tmp_path):
    model = make(tmp_path, name)
    prompts = random_prompts(1, 17, 3, 70)

    def work(**layout):
        rig = Rig(tmp_path, **SMALL, **layout)
        assert shards_of(rig.runner) == {dcp_size}
        rig.runner.cache.fill_(torch.nan)
        return rig.run(prompts, 5), rig.run(prompts[-1:], 2)

    first, again = on_ranks(tp_size, dcp_size, work)[-1]
    assert_equal(first | again, model)
    assert next(iter(again)).cached_tokens == 69 // (2 * dcp_size) * 2 * dcp_size


OTHERS = {
    "latents": (partial(make, name="deepseek-v3"), {2}),
    "sinks and windows": (partial(make, name="gpt-oss", **ONE_KV_HEAD), {2}),
    "only the global layers": (partial(make, name="gemma4-unified"), {1, 2}),
    "KV-shared layers": (partial(make, name="gemma4-small", **ONE_KV_HEAD), {2}),
    "recurrent layers": (partial(make_hybrid, name="qwen3.5", **ONE_KV_HEAD), {2}),
    "pooled keys": (partial(make_qwen4, name="qwen4", **ONE_KV_HEAD), {1, 2}),
    "pooled keys and latents": (lambda folder: TinyGlm(folder).model, {1, 2}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_kinds_of_cache(name, tmp_path):
    maker, shards = OTHERS[name]
    model = maker(tmp_path)

    def work(**layout):
        rig = Rig(tmp_path, **SMALL, **layout)
        assert shards_of(rig.runner) == shards
        rig.runner.cache.fill_(torch.nan)
        return rig.run(random_prompts(2, 45), 4), rig.run(random_prompts(2, 45)[1:], 2)

    first, again = on_ranks(2, 2, work)[-1]
    assert_equal(first | again, model)
    assert next(iter(again)).cached_tokens == 44


def test_groups_of_two_within_two_kv_heads_with_preemption(tmp_path):
    model = make_checkpoint(tmp_path)

    def work(**layout):
        rig = Rig(tmp_path, cache_tokens=48, kernels="torch", **CHUNKED, **layout)
        return rig.run(random_prompts(20, 19), 10), rig.stats.preemptions

    outputs, preemptions = on_ranks(4, 2, work)[-1]
    assert_equal(outputs, model)
    assert preemptions


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3.2"])
def test_the_same_bytes_hold_four_times_the_tokens(name, tmp_path):
    make(tmp_path, name)

    def capacity(**layout):
        runner = Rig(tmp_path, kv_cache_memory_bytes=1 << 20, kernels="torch", **layout).runner
        assert runner.cache.nbytes <= 1 << 20
        return runner.limits.cache_tokens

    assert on_ranks(4, 4, capacity) == [4 * each for each in on_ranks(4, 1, capacity)]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", ["deepseek-v3.2", "glm5", "qwen3"])
def test_on_an_emulated_gpu(name, size, tmp_path, monkeypatch):
    """Without the start-up checks, so that no kernel can be replaced by another candidate."""
    monkeypatch.setattr(KernelCheck, "fault", lambda *_: None)
    monkeypatch.setattr(Startup, "_check_logits", lambda *_: None)
    model = make(tmp_path, name)

    def work(**layout):
        return Rig(tmp_path, kernels="triton", **SMALL, **layout).run(random_prompts(2, 56), 3)

    with emulating(90) as gpu:
        outputs = on_ranks(size, size, work)[-1]
    assert_equal(outputs, model)
    assert {"_paged_attention", "_merge_attention"} <= {each.name for each in gpu.launches}


def with_mtp(folder):
    making.make_mtp(folder / "target", "glm5")
    return {"method": "mtp", "num_speculative_tokens": 2}


def with_assistant(folder):
    making.Assistant(folder / "drafter", making.make_gemma(folder / "target", "gemma4-unified"))
    return {"model": str(folder / "drafter"), "num_speculative_tokens": 2}


def with_blocks(folder):
    """At -tp 4, the drafter's two KV heads are sharded too."""
    making.WindowedBlocks(folder / "drafter", make(folder / "target", "qwen3", num_hidden_layers=4))
    return {"model": str(folder / "drafter")}


def with_draft_model(folder):
    """At -tp 2, the drafter's two KV heads stay whole, in the same blocks as the target's."""
    make(folder / "target", "deepseek-v3")
    make_checkpoint(folder / "drafter")
    return {"model": str(folder / "drafter"), "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("maker", "tp_size", "shards"),
    [
        (with_mtp, 2, {2}),
        (with_assistant, 2, {1, 2}),
        (with_blocks, 4, {2}),
        (with_draft_model, 2, {1, 2}),
    ],
)
def test_drafters_compute_what_they_do_on_one_rank(maker, tp_size, shards, tmp_path):
    speculation = maker(tmp_path)

    def work(**layout):
        driver = Recording(tmp_path / "target", speculation, **layout)
        return driver, driver.generate(prompts_of(3, 30), 6, spread=0)

    (sharded, tokens), (alone, wanted) = on_ranks(tp_size, 2, work)[-1], work(block_size=8)
    assert shards_of(sharded.runner) == shards
    assert tokens == wanted
    assert len(sharded.drafts) == len(alone.drafts) > 2
    for found, right in zip(sharded.drafts, alone.drafts, strict=True):
        torch.testing.assert_close(found.logits, right.logits, atol=1e-3, rtol=0)


class ReplayForEachThread(threading.local, ReplayDevice):
    pass


@pytest.mark.slow
def test_graphs_hold_the_transfers_and_the_merges(tmp_path, monkeypatch):
    """The device replays recorded work, and raises if a step reads a value on the host."""
    make(tmp_path, "deepseek-v3.2", num_hidden_layers=1, index_topk=4)
    monkeypatch.setattr(cache_sizing, "manifest_of", at_once(cache_sizing.manifest_of))
    device = ReplayForEachThread()
    sizes = {"max_num_batched_tokens": 4, "max_num_seqs": 2}

    class Queued(TakingTurns):
        is_queued = False

        def _call(self, *args, **options):
            call = partial(super()._call, *args, **options)
            return device._queue.append(call) if self.is_queued else call()

        def _now(self, method, *args):
            was_queued, self.is_queued = self.is_queued, False
            try:
                return at_once(method)(*args)
            finally:
                self.is_queued = was_queued

        def all_reduce_min(self, value):
            return self._now(super().all_reduce_min, value)

        def all_gather_values(self, value, kind):
            return self._now(super().all_gather_values, value, kind)

    def work(rank, **layout):
        rank[1].is_queued = True
        with _Deferring(lambda work: device._queue.append(work)):
            driver = Driver(tmp_path, None, device, rank=rank, **sizes, **layout)
            return driver.generate(prompts_of(1, 10), 3, spread=0), device.replays

    wanted = Driver(tmp_path, **sizes).generate(prompts_of(1, 10), 3, spread=0)
    with device.active():
        tokens, replays = on_ranks(2, 2, work, Queued)[-1]
    assert tokens == wanted
    assert replays > 4
