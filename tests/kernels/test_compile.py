"""What start-up launches, through Triton's compiler and ptxas, for GPUs that are not here."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import aioinfer
from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes.attention import AttentionShape
from aioinfer.specs.mlp import Activation
from aioinfer.specs.parallel import ParallelState
from tests.kernels.compiling import assert_fits, compile_launch, launches_of
from tests.kernels.dry_run import GPUS, MetaDevice, recording, start
from tests.kernels.shapes import LLAMA, REAL, spec

pytestmark = pytest.mark.offline

ATTENTION = {"_paged_attention", "_merge_pieces"}
STREAMING = {"_add_rms_norm", "_rope_and_cache", "_activate", "_slice_argmax", "_gather"}
SHAPES = REAL | {
    "wide-capped": spec(262_144, 3072, 24_576, 16, 8, 256, 8192, {"soft_cap": 50.0}),
    "head-80": spec(32_000, 2560, 6912, 32, 32, 80, 4096),
}


def check(capability, spec, dtype="bfloat16", parallel=None, only=None, **settings):
    with recording(capability) as recorder:
        start(spec, parallel, dtype=dtype, max_num_batched_tokens=9, **settings)
    launches = {launch.variant: launch for launch in recorder.launches}.values()
    assert {launch.name for launch in launches} >= ATTENTION | STREAMING
    tiles = 1 if dtype == "float32" else 2  # short and long, which in float32 are alike
    assert sum(launch.name == "_paged_attention" for launch in launches) >= tiles
    for launch in launches:
        if only and launch.name not in only:
            continue
        binary, name = assert_fits(launch), launch.name
        if name in STREAMING:
            assert "ld.global.v4" in binary.ptx, f"{name} has no 16-byte loads"
        if name == "_paged_attention" and dtype != "float32":
            assert "cp.async.cg" in binary.ptx, f"{name} does not load keys ahead, 16 bytes at once"
            fastest = {90: "wgmma", 100: "tcgen05.mma"} if launch.options["ROWS"] > 16 else {}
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


@pytest.mark.parametrize(
    ("capability", "model", "float8"),
    [
        *((capability, "Llama-3.1-8B", "fp8") for capability in GPUS),
        (86, "SmolLM2-135M", "fp8_e5m2"),
        (86, "wide-capped", "fp8"),
        (90, "wide-capped", "fp8"),
        (90, "head-80", "fp8_e5m2"),
    ],
)
def test_an_8_bit_cache(capability, model, float8):
    check(capability, SHAPES[model], only=ATTENTION | {"_rope_and_cache"}, kv_cache_dtype=float8)


def test_gelu_float32_norms_and_partial_or_no_rotation():
    cases, head = Cases(torch.device("meta"), torch.bfloat16), 128
    batch, cache = cases.batch([(2, 2)], 8, head)
    with recording() as recorder:
        for kind in "gelu_tanh", "swiglu_oai", "relu2":
            triton.activate(cases.normal(2, 2 * 8192), Activation(kind))
        x, weight = cases.normal(2, 3072), cases.normal(3072, dtype=torch.float32)
        triton.add_rms_norm(x, x, weight, 0.1)
        qk_norm = cases.normal(2, head, dtype=torch.float32)
        for cos_sin_cache in None, cases.normal(2, 2, 48, dtype=torch.float32):
            triton.rope_and_cache(
                cases.normal(2, 40, head), batch, cos_sin_cache, cache, qk_norm, 0.1
            )
    assert len(recorder.launches) == 6
    for binary in map(compile_launch, recorder.launches):
        assert binary.spilled == 0
        assert "ld.global.v4" in binary.ptx and "global.b16" not in binary.ptx


def test_a_shard_with_one_kv_head():
    check(90, LLAMA, parallel=ParallelState(0, tp_size=8), only=ATTENTION)


@pytest.mark.parametrize(
    ("capability", "heads", "kv_heads", "head_dim", "sinks"),
    [
        *((capability, 32, 4, 512, False) for capability in GPUS),  # Gemma 4's global layers
        *((90, heads, kv_heads, 512, False) for heads, kv_heads in [(16, 2), (8, 2), (8, 1)]),
        (120, 32, 16, 256, False),
        *((capability, 24, 4, 256, False) for capability in (80, 90, 100)),  # Qwen3.5-27B
        (90, 64, 8, 64, True),  # gpt-oss
    ],
)
def test_wide_heads_and_sinks(capability, heads, kv_heads, head_dim, sinks):
    shape = AttentionShape(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        spec=AttentionSpec(scale=1.0),
        sinks=sinks,
    )
    launches = [launch for launch in launches_of(shape, capability) if launch.name in ATTENTION]
    assert len(launches) == 3
    for launch in launches:
        assert_fits(launch)


START = """
from triton import knobs
from aioinfer.kernels.compile_cache import writable_cache
from aioinfer.specs.mlp import Activation
from tests.kernels.compiling import compile_launch
from tests.kernels.dry_run import recording, start
from tests.kernels.shapes import TINY

with recording() as recorder:
    start(TINY, dtype="bfloat16", max_num_batched_tokens=1)
knobs.compilation.listener = lambda src, cache_hit, **more: print(src.name, cache_hit)
with writable_cache():
    for launch in {launch.variant: launch for launch in recorder.launches}.values():
        compile_launch(launch)
"""


def test_a_second_start_compiles_nothing(tmp_path):
    def cache_hits(seed):
        """Another hash seed shows up a cache key that depends on the order of a set."""
        env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", START]
        lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env, text=True)
        return {tuple(line.split()) for line in lines.splitlines()}

    compiled = {name for name, hit in cache_hits("1") if hit == "False"}
    assert compiled >= ATTENTION | STREAMING
    assert cache_hits("2") == {(name, "True") for name in compiled}


def test_nothing_goes_through_torchs_compilers():
    compilers = re.compile(r"torch\.(compile|jit|export|_dynamo|_inductor)\b|flex_attention")
    sources = list(Path(aioinfer.__file__).parent.rglob("*.py"))
    assert sources
    assert [path for path in sources if compilers.search(path.read_text())] == []


@pytest.mark.parametrize(
    "wait",
    [
        torch.Tensor.item,
        torch.Tensor.tolist,
        torch.Tensor.cpu,
        torch.Tensor.nonzero,
        bool,
        lambda x: x[x > 0],
        lambda x: MetaDevice().synchronize(),
        lambda x: MetaDevice().download([x]).wait(),
    ],
)
def test_a_dry_step_cannot_wait_for_the_device(wait):
    with recording() as recorder:
        recorder.strict = True
        values = torch.empty(1, device="meta")
        with pytest.raises((RuntimeError, AssertionError), match=r"(?i)meta|data|host waited"):
            wait(values)
