"""What start-up launches, through Triton's compiler and ptxas, for GPUs that are not here."""

import pytest

from aioinfer.checkpoint.sharding import Place
from tests.kernels.compiling import compile_launch
from tests.kernels.dry_run import GPUS, recording, start
from tests.kernels.shapes import LLAMA, REAL, spec

pytestmark = pytest.mark.offline

ATTENTION = {"_short_jobs", "_long_jobs"}
STREAMING = {"_add_rms_norm", "_rope_and_cache", "_silu_multiply", "_nominate", "_gather"}
SHAPES = REAL | {
    "wide-capped": spec(262_144, 3072, 24_576, 16, 8, 256, 8192, {"soft_cap": 50.0}),
    "head-80": spec(32_000, 2560, 6912, 32, 32, 80, 4096),
}


def check(capability, spec, dtype="bfloat16", place=None, only=None):
    with recording(capability) as recorder:
        start(spec, place, dtype=dtype, max_num_batched_tokens=1)
    launches = {launch.variant: launch for launch in recorder.launches}.values()
    assert {launch.name for launch in launches} >= ATTENTION | STREAMING
    for launch in launches:
        if only and launch.name not in only:
            continue
        binary, name = compile_launch(launch), launch.name
        assert binary.spilled == 0, name
        assert binary.shared_memory <= GPUS[capability].shared_memory, name
        if name in STREAMING:
            assert "ld.global.v4" in binary.ptx, f"{name} has no 16-byte loads"
        if name in ATTENTION and dtype != "float32":
            assert "cp.async.cg" in binary.ptx, f"{name} does not load keys ahead, 16 bytes at once"
            fastest = {90: "wgmma", 100: "tcgen05.mma"} if name == "_long_jobs" else {}
            assert fastest.get(capability, "mma.sync") in binary.ptx, name
        if dtype == "float32":
            assert "tf32" not in binary.ptx, name


@pytest.mark.parametrize("capability", GPUS)
def test_llama_on_every_gpu(capability):
    check(capability, LLAMA)


@pytest.mark.parametrize(
    "model", ["Qwen2.5-7B", "Qwen3-4B", "SmolLM2-135M", "wide-capped", "head-80"]
)
def test_other_shapes_on_an_h100(model):
    check(90, SHAPES[model])


@pytest.mark.parametrize("model", ["Qwen2.5-7B", "SmolLM2-135M", "wide-capped", "head-80"])
@pytest.mark.parametrize("capability", [80, 86])
def test_other_heads_on_older_gpus(capability, model):
    check(capability, SHAPES[model], only=ATTENTION)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_types(dtype):
    check(86, LLAMA, dtype, only=ATTENTION | {"_add_rms_norm", "_rope_and_cache"})


def test_a_shard_with_one_kv_head():
    check(90, LLAMA, place=Place(0, tensor_size=8), only=ATTENTION)
