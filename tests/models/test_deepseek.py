"""What is particular to DeepSeek's families. `FAMILIES` has them for the tests that all share."""

import copy
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from aioinfer.errors import ConfigError
from aioinfer.loader.model_config import read_spec
from aioinfer.models.registry import manifest_of
from tests import reference
from tests.checkpoint.folders import edit_json, load
from tests.families import FAMILIES
from tests.models.lora.making import make_adapter
from tests.models.test_parity import Rig, assert_equal, random_prompts
from tests.servers import Server
from tests.tiny import make_checkpoint


def make(folder, name, **changes):
    family, settings = FAMILIES[name]
    return make_checkpoint(folder, family, **settings | changes)


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit({key: tensor.clone() for key, tensor in load_file(path).items()}), path)


def test_only_the_latent_is_cached(tmp_path):
    """And the indexer's key, in the layers that have an indexer of their own."""
    make(tmp_path, "glm5")
    caches = manifest_of(load(tmp_path)[0].spec).caches
    assert [cache.shape for cache in caches] == [(40,), (16,), (40,), (40,), (40,), (16,)]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("deepseek-v3", "-pp 2"),
        ("glm5", "-pp 2 -tp 2"),  # layer 2 uses the choice of layer 0, from the stage before
        ("glm5", "-pp 4"),  # which then passes through a stage that makes none
    ],
)
def test_stages_and_adapters_equal_transformers_and_peft(name, flags, tmp_path):
    base = make(tmp_path / "base", name)
    targets = r".*self_attn\.(q_a_proj|q_b_proj|kv_a_proj_with_mqa|kv_b_proj|o_proj|indexer\.w.*)"
    models = {"base": base} | {
        key: make_adapter(base, tmp_path / key, rank, r=rank, target_modules=targets)
        for key, rank in (("a", 2), ("b", 5))
    }
    flags += " --dtype float32 --max-num-batched-tokens 24 --served-model-name base --max-loras 2"
    modules = ["--lora-modules", f"a={tmp_path / 'a'}", f"b={tmp_path / 'b'}"]
    prompts = random_prompts(3, 41)

    def check(key):
        reply = server.complete(prompts, model=key, max_tokens=6, ignore_eos=True, logprobs=0)
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            best = reference.logprobs(models[key], prompt + choice["token_ids"][:-1])[-6:].max(1)
            assert choice["token_ids"] == best.indices.tolist()
            logprobs = choice["logprobs"]["token_logprobs"]
            assert logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
        return tuple(choice["token_ids"])

    with (
        Server(tmp_path / "base", *flags.split(), *modules) as server,
        ThreadPoolExecutor() as pool,
    ):
        server.ready()
        assert len(set(pool.map(check, models))) == len(models)


def to_float8_blocks(weight, block):
    """DeepSeek's layout, in which a last block may be short. Scales are powers of two (ue8m0)."""
    outputs, inputs = weight.shape
    peaks = F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scales = (peaks / 448).log2().ceil().exp2()
    each = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:outputs, :inputs]
    values = (weight / each).to(torch.float8_e4m3fn)
    return values, scales, values.float() * each


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3.2"])
def test_block_fp8_with_a_drafters_layer_as_published(name, tmp_path):
    depth, stored = make(tmp_path, name).config.num_hidden_layers, {}

    def dequantized(tensors):
        for key, weight in tensors.items():
            stored[key] = weight
            if weight.ndim == 2 and not re.search(r"embed|lm_head|\.gate\.|weights_proj", key):
                stored[key], stored[f"{key}_scale_inv"], tensors[key] = to_float8_blocks(weight, 16)
        return tensors

    edit_tensors(tmp_path, dequantized)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    model = copy.deepcopy(model)  # off the file, which is about to change
    drafter = {f"model.layers.{depth}.eh_proj.weight": torch.ones(64, 128)}
    edit_tensors(tmp_path, lambda _: stored | drafter)
    stated = {"quant_method": "fp8", "weight_block_size": [16, 16], "scale_fmt": "ue8m0"}
    edit_json(tmp_path / "config.json", quantization_config=stated, num_nextn_predict_layers=1)
    assert_equal(Rig(tmp_path).run(random_prompts(40, 7), 4), model)

    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(ConfigError, match=r"eh_proj\.weight, which no layer"):
        load(tmp_path)


def test_kimi_k2_and_the_language_model_of_k2_5(tmp_path):
    model, config = make(tmp_path, "deepseek-v3"), tmp_path / "config.json"
    edit_json(config, model_type="kimi_k2")
    assert_equal(Rig(tmp_path).run(random_prompts(20), 4), model)

    whole = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    config.write_text(json.dumps(whole | {"text_config": json.loads(config.read_text())}))
    vision = {f"{name}.proj.weight": torch.ones(2) for name in ("vision_tower", "mm_projector")}
    edit_tensors(tmp_path, lambda old: {f"language_model.{k}": x for k, x in old.items()} | vision)
    assert_equal(Rig(tmp_path).run(random_prompts(20), 4), model)


@pytest.mark.parametrize(
    ("name", "eps"), [("deepseek-v3", 1e-6), ("glm5", 0.5), ("glm4.7-flash", 0.5)]
)
def test_the_latents_norms_take_the_publishers_epsilon(name, eps, tmp_path):
    model = make(tmp_path, name, rms_norm_eps=0.5)
    for key, module in model.named_modules():
        if key.endswith("_a_layernorm"):
            module.variance_epsilon = eps
    assert_equal(Rig(tmp_path).run(random_prompts(7), 2), model)


def test_an_8_bit_cache_and_packed_weights_stay_close(tmp_path):
    model = make(tmp_path, "deepseek-v3")
    rig = Rig(tmp_path, dtype="auto", kv_cache_dtype="fp8")
    for sequence, logprobs in rig.run(random_prompts(30), 8).items():
        expected = reference.logprobs(model, list(sequence.tokens))[sequence.prompt_length - 1 : -1]
        assert 1e-3 < (logprobs - expected).abs().median() < 0.15


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"n_group": 3}, "n_group"),
        ({"n_group": 4, "topk_group": 1, "num_experts_per_tok": 3}, "num_experts_per_tok"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank"),
        ({"index_head_dim": 8}, "index_head_dim"),
        ({"index_topk": 0}, "index_topk"),
        ({"indexer_types": ["shared"] * 4}, "none to share"),
        ({"indexer_types": ["full"]}, "each of the 4 layers"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_served_are_named(changes, message):
    family, settings = FAMILIES["glm5"]
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 4}
    with pytest.raises(ConfigError, match=message):
        read_spec({"model_type": family} | sizes | settings | changes, "config.json")
