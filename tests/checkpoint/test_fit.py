"""Refusals before loading, and that what they suggest fits."""

import re
from itertools import product

import pytest

from aioinfer.base.units import GIB
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.loader.fit import Fit
from tests.kernels.shapes import spec

# With their published counts of parameters.
SMALL = spec(128_256, 4096, 14_336, 32, 8, 128, 131_072, depth=32), 8_030_261_248
LARGE = spec(152_064, 8192, 29_568, 64, 8, 128, 131_072, depth=80), 72_706_203_648


def refusal(model, gib, tp=1, pp=1, on_gpu=True, **settings):
    """Why it does not fit, or None. `gib` is every rank's memory, or a list of each one's."""
    config = Config(tensor_parallel_size=tp, pipeline_parallel_size=pp, **settings)
    memory = [int(each * GIB) for each in (gib if isinstance(gib, list) else [gib] * tp * pp)]
    try:
        Fit(config, model, memory, on_gpu).check()
    except ConfigError as error:
        return str(error)
    return None


def least_gib(model, parameters, tp, pp, tokens):
    """A rank's even share of 16-bit weights and of one sequence's keys and values."""
    cache = tokens * len(model.layers) * 2 * max(model.kv_heads, tp) * model.head_dim
    return 2 * (parameters + cache) / (tp * pp) / GIB


@pytest.mark.parametrize(
    ("model", "parameters"),
    [SMALL, pytest.param(*LARGE, marks=pytest.mark.slow)],
    ids=["8B", "72B"],
)
def test_every_suggestion_fits(model, parameters):
    tried = set()
    for gib, tp, pp, length in product((10, 21, 39, 71), (1, 2, 4), (1, 2), (8192, 131_072)):
        message = refusal(model, gib, tp, pp, max_model_len=length)
        if message is None:
            assert least_gib(model, parameters, tp, pp, length) < gib
            continue
        assert least_gib(model, parameters, tp, pp, length) > gib - 2  # a step, and uneven stages
        for flag, value in re.findall(r"(-tp|--max-model-len) (\d+)", message):
            ranks, tokens = (int(value), length) if flag == "-tp" else (tp, int(value))
            assert refusal(model, gib, ranks, pp, max_model_len=tokens) is None, message
            assert least_gib(model, parameters, ranks, pp, tokens) < gib
            tried.add(flag)
    assert tried == {"-tp", "--max-model-len"}


def test_the_numbers_and_the_fewest_ranks_are_given():
    message = refusal(LARGE[0], 39)
    assert "rank 0 has 39.00 GiB, its weights take 135.42 GiB" in message
    assert message.endswith("Try -tp 4.")


def test_an_unset_length_only_has_to_be_usable():
    assert refusal(SMALL[0], 16) is None
    assert "--max-model-len" in refusal(SMALL[0], 16, max_model_len=131_072)


def test_an_8_bit_cache_takes_half():
    assert "KV cache take 16.00 GiB" in refusal(SMALL[0], 25, max_model_len=131_072)
    assert refusal(SMALL[0], 25, max_model_len=131_072, kv_cache_dtype="fp8") is None
    assert "take 8.00 GiB" in refusal(SMALL[0], 20, max_model_len=131_072, kv_cache_dtype="fp8")


def test_the_rank_with_the_least_room_is_named():
    assert "rank 2 has 20.00 GiB" in refusal(LARGE[0], [39, 39, 20, 39], tp=4)


def test_a_low_share_is_pointed_out():
    assert "--gpu-memory-utilization" in refusal(SMALL[0], 10, gpu_memory_utilization=0.4)
    assert "--gpu-memory-utilization" not in refusal(SMALL[0], 10)


def test_a_cpus_ranks_share_its_memory_so_more_are_no_cure():
    assert refusal(SMALL[0], 20, tp=2, on_gpu=False) is None
    assert refusal(SMALL[0], 12, tp=2, on_gpu=False).endswith("Try a smaller model.")
    assert refusal(SMALL[0], 20, on_gpu=False, dtype="float32").endswith("Try a smaller model.")


@pytest.mark.parametrize(
    ("variable", "value"), [("CC", "/no/such/cc"), ("AIOINFER_CFLAGS", "-march='native")]
)
def test_without_the_c_kernels_weights_are_counted_in_32_bits(
    tmp_path, monkeypatch, variable, value
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(variable, value)
    problem = refusal(SMALL[0], 24, on_gpu=False)
    assert f"weights take {4 * SMALL[1] / GIB:.2f} GiB" in problem and "C compiler" in problem
