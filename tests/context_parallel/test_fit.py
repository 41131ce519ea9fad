"""What the fit estimate refuses and suggests for -dcp."""

import re

import pytest
from transformers import AutoConfig

from aioinfer.app.validation import check_together
from aioinfer.base.units import GIB
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.loader.fit import Fit
from bench.gpu.families import CONFIGS, spec_of
from tests.kernels.shapes import LLAMA, spec

QWEN_7B = spec(152_064, 3584, 18_944, 28, 4, 128, 32_768)


@pytest.fixture(scope="module")
def deepseek():
    """DeepSeek-V3's attention at its true depth, with small dense MLPs."""
    sizes = {"first_k_dense_replace": 61, "intermediate_size": 1024}
    config = AutoConfig.for_model("deepseek_v3", **sizes, max_position_embeddings=1 << 20)
    return spec_of(config.to_dict() | {"dtype": "bfloat16"})


def estimate(model, gib, tp, dcp=1, **settings):
    config = Config(tensor_parallel_size=tp, decode_context_parallel_size=dcp, **settings)
    return Fit(config, model, [gib * GIB] * tp, on_gpu=True).check()


def tokens_in(message):
    return int(re.search(r"up to ([\d,]+) tokens", message)[1].replace(",", ""))


def test_a_repeated_cache_is_pointed_out_with_its_gain(deepseek, caplog):
    caplog.set_level("INFO")
    repeated, sharded = (estimate(deepseek, 70, 4, dcp, max_model_len=8192) for dcp in (1, 4))
    gain = tokens_in(sharded) / tokens_in(repeated)
    assert 3.6 < gain < 4  # a rank also holds its group's kv_b_proj, and gathers its queries
    advice = f"With -dcp 4 they share it out, and it has room for {gain:.1f} times the tokens"
    assert advice in repeated and advice in caplog.text
    assert "-dcp" not in sharded + estimate(LLAMA, 70, 8)
    assert "-dcp" not in estimate(LLAMA, 70, 16, batch_invariant=True)
    assert "-dcp 2" in estimate(LLAMA, 70, 16)


@pytest.mark.parametrize(
    ("gib", "tp", "remedy", "layout"),
    [(40, 4, "-dcp 4", (4, 4)), (40, 1, "-tp 4 -dcp 4", (4, 4))],
)
def test_a_suggestion_makes_the_model_fit(deepseek, gib, tp, remedy, layout):
    with pytest.raises(ConfigError, match=f"(Try|or) {remedy}[,.]"):
        estimate(deepseek, gib, tp, max_model_len=1 << 20)
    assert tokens_in(estimate(deepseek, gib, *layout, max_model_len=1 << 20)) >= 1 << 20


@pytest.mark.parametrize(
    ("model", "tp", "dcp", "cause"),
    [
        (LLAMA, 8, 2, "8 KV heads -tp must be a multiple of 16, and it is 8. Leave out -dcp"),
        (LLAMA, 16, 4, "multiple of 32, and it is 16. Use -dcp 2"),
        (QWEN_7B, 8, 2, "-tp 8 does not divide the model's 28"),
        ("DeepSeek-V4-Flash", 2, 2, "compressed attention"),
        ("bert", 2, 2, "an encoder has no KV cache"),
    ],
    ids=["KV heads", "too large", "uneven heads", "compressed", "encoder"],
)
def test_a_size_that_shards_nothing_is_refused_with_the_cause(model, tp, dcp, cause):
    if model == "bert":
        model = spec_of(AutoConfig.for_model("bert").to_dict())
    elif isinstance(model, str):
        model = spec_of(CONFIGS[model])
    with pytest.raises(ConfigError, match=f"-dcp {dcp} cannot be used: .*{cause}"):
        estimate(model, 70, tp, dcp)


def test_the_size_must_divide_tp():
    with pytest.raises(ConfigError, match="-dcp 4 needs a -tp that is a multiple of it"):
        check_together(Config(tensor_parallel_size=2, decode_context_parallel_size=4))
