"""Whole models, against transformers on the dequantized weights."""

import pytest
import torch

from aioinfer.kernels.quantized import Float8, Int4
from aioinfer.layers.weights import Weights
from aioinfer.models.registry import manifest_of
from tests import reference
from tests.checkpoint.folders import load
from tests.models.lora.making import make_adapter
from tests.models.test_parity import Rig, assert_equal, check_every_way, random_prompts
from tests.quantization.models import FORMATS, RICH_FORMATS, make_quantized
from tests.servers import Server
from tests.tiny import make_checkpoint


@pytest.fixture
def made(monkeypatch):
    """Every weight that a layer was given, by the name of its first projection."""
    weights, matrix = {}, Weights.matrix

    def spy(self, projection, *rest):
        weights[projection.parts[0].matrix.name] = weight = matrix(self, projection, *rest)
        return weight

    monkeypatch.setattr(Weights, "matrix", spy)
    return weights


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(format, tmp_path, made):
    model = make_quantized(tmp_path, format)
    assert_equal(Rig(tmp_path).run(random_prompts(3, 40), 4), model)
    assert {type(weight) for weight in made.values()} == {Float8 if "fp8" in format else Int4}


@pytest.mark.parametrize("family", ["phi3", "mixtral", "qwen2_moe"])
@pytest.mark.parametrize("format", RICH_FORMATS)
def test_stacked_projections_and_experts(format, family, tmp_path):
    model = make_quantized(tmp_path, format, family)
    assert_equal(Rig(tmp_path).run(random_prompts(3, 40), 4), model)


def test_chunked_cached_and_preempted(tmp_path):
    model = make_quantized(tmp_path, "gptq-act-order", "mixtral")
    check_every_way(tmp_path, model, random_prompts(1, 17, 16, 33, 40, 3, 29, 50))


@pytest.mark.parametrize("dtype", ["auto", "float16", "bfloat16"])
@pytest.mark.parametrize("format", ["awq", "fp8-block"])
def test_other_precisions_stay_close(format, dtype, tmp_path):
    model = make_quantized(tmp_path, format, "mixtral" if dtype == "auto" else "llama")
    rig = Rig(tmp_path, dtype=dtype, kernels="auto" if dtype == "auto" else "torch")
    for sequence, logprobs in rig.run(random_prompts(20), 4).items():
        expected = reference.logprobs(model, list(sequence.tokens))[sequence.prompt_length - 1 : -1]
        assert (logprobs - expected).abs().mean() < (0.02 if dtype == "float16" else 0.15)


@pytest.mark.parametrize("listed", [["layers.0.", "down_proj"], None])
@pytest.mark.parametrize("format", ["awq", "fp8-block"])
def test_the_stored_tensors_say_what_is_unquantized(format, listed, tmp_path, made):
    left = ["layers.0.", "down_proj"]
    model = make_quantized(tmp_path, format, unquantized=left, modules_to_not_convert=listed)
    assert_equal(Rig(tmp_path).run(random_prompts(20), 4), model)
    assert sum(isinstance(weight, torch.Tensor) for weight in made.values()) == 5


def test_quantizing_while_loading(tmp_path, made):
    model = make_checkpoint(tmp_path, "phi3", pad_token_id=None)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            scales = weight.data.abs().amax(1, keepdim=True) / 448
            weight.data = (weight.data / scales).to(torch.float8_e4m3fn).float() * scales
    assert_equal(Rig(tmp_path, quantization="fp8").run(random_prompts(3, 40), 4), model)
    assert {type(weight) for weight in made.values()} == {Float8}


@pytest.mark.parametrize("format", [*RICH_FORMATS, "compressed-fp8-channel"])
def test_random_weights_take_the_room_of_real_ones_and_of_the_estimate(format, tmp_path, made):
    family = "mixtral" if format in RICH_FORMATS else "llama"
    left = {"ignore": ["re:.*o_proj", "lm_head"], "dynamic": {"-:.*o_proj": {}}}
    make_quantized(tmp_path, format, family, ["o_proj"], modules_to_not_convert=["o_proj"], **left)
    sizes = []
    for load_format in "auto", "dummy":
        [logprobs] = Rig(tmp_path, load_format=load_format).run(random_prompts(5), 2).values()
        assert logprobs.isfinite().all()
        sizes.append({name: (type(weight), weight.nbytes) for name, weight in made.items()})
    assert sizes[0] == sizes[1]

    held = sum(each.nbytes for each in made.values() if not isinstance(each, torch.Tensor))
    assert manifest_of(load(tmp_path)[0].spec).quantized_bytes == held


def test_an_adapter_over_four_ranks(tmp_path):
    base = make_quantized(tmp_path, "gptq-act-order", "qwen2_moe")
    targets = ["k_proj", "o_proj", "shared_expert.up_proj", "shared_expert.down_proj"]
    model = make_adapter(base, tmp_path / "a", target_modules=targets)
    flags = f"-tp 2 -pp 2 -q gptq_marlin --dtype float32 --lora-modules a={tmp_path / 'a'}"
    prompts = random_prompts(3, 20)
    with Server(tmp_path, *flags.split()) as server:
        adapted = server.ready().tokens(prompts, model="a", max_tokens=8)
        plain = server.tokens(prompts, max_tokens=8)
    assert adapted == [reference.greedy(model, prompt, 8) for prompt in prompts] != plain
    assert plain == [reference.greedy(base, prompt, 8) for prompt in prompts]
