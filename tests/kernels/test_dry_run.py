"""The GPU's path at real shapes, on the `meta` device."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from aioinfer.kernels import triton
from aioinfer.runner.model_runner import ModelRunner
from aioinfer.specs.messages import Admission, SamplingParams, Step
from aioinfer.specs.mlp import Activation
from aioinfer.specs.parallel import ParallelState
from tests.kernels.driving import GREEDY, packed
from tests.kernels.dry_run import MetaDevice, recording, start
from tests.kernels.shapes import BERT, LLAMA, QWEN3_MOE, REAL

pytestmark = pytest.mark.offline

EVERY_OPTION = SamplingParams(
    top_p=0.9,
    presence_penalty=1,
    biases={1: 1},
    allowed_bits=b"\6",
    logprobs=2,
    prompt_logprobs=1,
)
SAMPLINGS = [GREEDY, SamplingParams(), EVERY_OPTION]


def run_step(runner, tokens, sequences, sampled, sampling=GREEDY):
    counts = [1] * (sequences - 1) + [tokens - sequences + 1]
    slot = 0 if runner.adapters and tokens % 2 else -1
    admitted = [
        Admission(row, 0, count, 0, 0, sampling, 0, slot, "mean" if row >= sampled else None)
        for row, count in enumerate(counts)
    ]
    step = Step(
        admitted, packed([(0, 0, 0)]), b"", packed(range(sequences)), packed(counts), sampled
    )
    if runner.limits.speculation and tokens <= 128:
        step = replace(step, decodes=sampled, drafting=True)
    runner.forward(step, lambda id, length: np.zeros(length, np.int32))
    runner.sample(step)


def assert_warm_up_covers_serving(spec, parallel=None, **settings):
    with recording() as recorder:
        runner = start(spec, parallel, **settings)
        warm = {launch.variant for launch in recorder.launches}
        recorder.launches.clear()
        recorder.strict = True
        captured, limits, samples = runner.graphs.sizes, runner.limits, spec.head == "tokens"
        runner.graphs.discard()  # so that every size launches, padded to a bucket or not

        # Triton tells apart 1, multiples of 16, and other integers.
        sizes = {1, 2, 3, 8, 9, 16, 17, 255, 256, 257, 2047, 2049, limits.max_num_batched_tokens}
        for index, tokens in enumerate(
            sorted(n for n in sizes if n <= limits.max_num_batched_tokens)
        ):
            sequences = min(tokens, limits.max_num_seqs)
            run_step(runner, tokens, sequences, sequences * samples, SAMPLINGS[index % 3])
        for lines in (0, 1, 3, 16) if samples else ():
            for sampling in SAMPLINGS if lines <= limits.max_num_seqs else ():
                run_step(runner, max(lines, 1), max(lines, 1), lines, sampling)
    assert {launch.variant for launch in recorder.launches} == warm
    return captured


@pytest.mark.parametrize("model", REAL)
def test_serving_needs_no_new_variant(model):
    captured = assert_warm_up_covers_serving(REAL[model])
    assert (captured[0], captured[-1]) == (1, 2048)


@pytest.mark.parametrize(
    "settings",
    [
        {"enforce_eager": True, "max_num_batched_tokens": 8191, "max_num_seqs": 1001},
        {"max_num_batched_tokens": 19, "max_num_seqs": 1, "block_size": 1, "max_model_len": 999},
    ],
    ids=["eager-large", "small"],
)
def test_odd_limits_need_no_new_variant(settings):
    captured = assert_warm_up_covers_serving(LLAMA, **settings)
    assert bool(captured) != settings.get("enforce_eager", False)


@pytest.mark.parametrize(
    "parallel",
    [ParallelState(7, tp_size=8), ParallelState(1, pp_size=4), ParallelState(3, 2, 2)],
    ids=str,
)
def test_a_shard_needs_no_new_variant(parallel):
    assert_warm_up_covers_serving(LLAMA, parallel, max_num_batched_tokens=64)


@pytest.mark.parametrize("spec", [LLAMA, BERT], ids=["decoder", "encoder"])
def test_adapters_need_no_new_variant(spec):
    assert_warm_up_covers_serving(spec, enable_lora=True, max_num_batched_tokens=300)


def test_drafts_need_no_new_variant():
    assert_warm_up_covers_serving(LLAMA, speculative_config={"method": "ngram"}, max_num_seqs=3)


@pytest.mark.parametrize(("tokens", "launches"), [(1, 10), (8, 10), (256, 11)])
def test_the_launches_of_a_dense_layer(tokens, launches):
    """The eleventh is for attention's long jobs, which a step of eight tokens cannot have."""
    with recording() as recorder:
        runner = start(LLAMA, max_num_batched_tokens=tokens, enforce_eager=True)
        recorder.events.clear()
        run_step(runner, tokens, tokens, tokens)
    events = [name for name in recorder.events if name != "_unsafe_view"]
    marks = [index for index, name in enumerate(events) if name == "_activate"]
    assert [after - before for before, after in pairwise(marks)] == [launches] * 3
    assert events.count("_map_tiles") == 1


def test_the_harness_sees_alignment_and_host_tensors():
    with recording() as recorder:
        recorder.strict = True
        values = torch.empty(65, device="meta")
        triton.activate(values[:-1].view(1, 64), Activation())
        triton.activate(values[1:].view(1, 64), Activation())
        assert len({launch.variant for launch in recorder.launches}) == 2
        with pytest.raises(AssertionError, match="on the host"):
            values + torch.ones(())


def test_an_8_bit_cache_needs_no_new_variant():
    assert assert_warm_up_covers_serving(LLAMA, kv_cache_dtype="fp8", max_num_batched_tokens=32)


@pytest.mark.parametrize("spec", [LLAMA, QWEN3_MOE], ids=["dense", "experts"])
def test_a_few_eager_steps_compile_all_that_the_graphs_hold(spec, monkeypatch):
    """A capture runs nothing on the device, so the eager steps are a start's costly part."""
    eager, captured = [], []

    class Counting(MetaDevice):
        def capture(self, work):
            start = len(recorder.launches)
            replay = super().capture(work)
            captured.extend(recorder.launches[start:])
            del recorder.launches[start:]
            return replay

    def dummy_run(self, size, real=ModelRunner.dummy_run):
        eager.append(size)
        real(self, size)

    monkeypatch.setattr(ModelRunner, "dummy_run", dummy_run)
    sizes = {"max_num_batched_tokens": 8192, "kv_cache_memory_bytes": 1 << 30}
    with recording() as recorder:
        runner = start(replace(spec, layers=spec.layers[:1]), device=Counting(), **sizes)
    assert len(runner.graphs.sizes) == 60
    assert sum(eager) < 2 * 8192
    assert {each.variant for each in captured} <= {each.variant for each in recorder.launches}
