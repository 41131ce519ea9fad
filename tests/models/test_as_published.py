"""Families whose publishers lay out a checkpoint or a config otherwise than transformers does."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from aioinfer.errors import ConfigError
from aioinfer.loader.model_config import read_spec, with_overrides
from tests.checkpoint.folders import edit_json
from tests.families import FAMILIES
from tests.models.hybrid.making import HYBRIDS, make_hybrid
from tests.models.test_parity import Rig, assert_equal, random_prompts
from tests.multimodal.making import SeeingModel
from tests.servers import ROOT
from tests.tiny import make_checkpoint
from tests.weights.checkpoints import assert_reloads, read, write

BLOCK = 8


def check(folder, model, **flags):
    assert_equal(Rig(folder, **flags).run(random_prompts(40, 7), 4), model)


def in_blocks(weight):
    """FP8 values and their blocks' scales. `weight` becomes the values that those stand for."""
    blocks = weight.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    values = (blocks / scales).to(torch.float8_e4m3fn)
    blocks.copy_(values.float() * scales)
    return values.reshape(weight.shape), scales.squeeze((-3, -1))


@pytest.mark.parametrize("transposed", [True, False], ids=["as qwen", "as transformers"])
@pytest.mark.parametrize(
    ("size", "fp8"), [(24, False), (32, False), (64, False), (24, True), (32, True)]
)
def test_qwen3_vl_experts_either_way_round(size, fp8, transposed, tmp_path):
    """With a hidden size of 64, the sizes 32 and 64 each make one of the two stacks square."""
    folder = tmp_path / "model"
    sizes = {"moe_intermediate_size": size, "num_experts_per_tok": 2}
    model = SeeingModel(folder, "qwen3-vl-moe", **sizes).model
    tensors = read(folder)
    for key, weight in model.state_dict().items():
        if ".experts." in key:
            stored = dict(zip([key, f"{key}_scale_inv"], in_blocks(weight), strict=True))
            for name, x in (stored if fp8 else {key: weight}).items():
                tensors[name] = (x.mT if transposed else x).contiguous()
    write(folder, tensors)
    if fp8:
        quantization = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
        edit_json(folder / "config.json", quantization_config=quantization)
    check(folder, model)
    if size == 24:
        assert_reloads(folder)


def test_laguna_in_fp8(tmp_path):
    """As poolside publishes it: only the MLPs are quantized, and the KV cache has scales."""
    make_checkpoint(tmp_path, "laguna", **FAMILIES["laguna"][1])
    dense = {key: tensor.clone() for key, tensor in read(tmp_path).items()}
    assert "model.layers.1.mlp.experts.e_score_correction_bias" in dense
    stored = dict(dense)
    for key, weight in dense.items():
        if ".mlp." in key and "_proj" in key:
            stored[key], stored[f"{key}_scale"] = in_blocks(weight)
        if key.endswith("k_proj.weight"):
            for part in "kv":
                stored[key.replace("k_proj.weight", f"{part}_scale")] = torch.tensor([0.02])
    write(tmp_path, dense)
    model = copy.deepcopy(AutoModelForCausalLM.from_pretrained(tmp_path))  # off the mapped file
    write(tmp_path, stored)
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "block", "block_structure": [BLOCK, BLOCK]},
        "input_activations": fp8 | {"strategy": "group", "group_size": BLOCK, "dynamic": True},
    }
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", r"re:.*\.self_attn\.[qkvog]_proj$", r"re:.*\.mlp\.gate$"],
        "kv_cache_scheme": fp8 | {"strategy": "tensor"},
    }
    edit_json(tmp_path / "config.json", quantization_config=quantization)
    check(tmp_path, model)


@pytest.mark.parametrize("name", [x for x in FAMILIES | HYBRIDS if x in ("laguna", "lfm3")])
def test_transformers_own_names_are_read_too(name, tmp_path):
    family, settings = (FAMILIES | HYBRIDS)[name]
    model = make_checkpoint(tmp_path, family, **settings)
    published = read(tmp_path).keys()
    model.save_pretrained(tmp_path, save_original_format=False)
    assert read(tmp_path).keys() != published
    check(tmp_path, model)


def test_lagunas_gate_for_each_value(tmp_path):
    settings = FAMILIES["laguna"][1] | {"gating": "per-element"}
    check(tmp_path, make_checkpoint(tmp_path, "laguna", **settings))


@pytest.mark.parametrize("name", ["gemma3", "laguna"])
def test_one_rope_over_one_for_each_type_of_layer_is_refused(name, tmp_path):
    family, settings = FAMILIES[name]
    config = make_checkpoint(tmp_path, family, **settings).config.to_dict()
    with pytest.raises(ConfigError, match="rope"):
        read_spec(with_overrides(config, {"rope_theta": 9.0}), "config.json")


def test_lfm2s_first_config(tmp_path):
    """That config has neither `intermediate_size` nor `layer_types`."""
    model = make_hybrid(tmp_path, "lfm2")
    config = json.loads((tmp_path / "config.json").read_text())
    for name in "intermediate_size", "layer_types", "rope_parameters", "head_dim":
        del config[name]
    config |= {"block_ff_dim": 130, "full_attn_idxs": [2], "rope_theta": 1e6}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, model)


def test_qwen2_vls_flat_config(tmp_path):
    model = SeeingModel(tmp_path, "qwen2-vl").model
    config = json.loads((tmp_path / "config.json").read_text())
    config = config.pop("text_config") | config
    del config["rope_parameters"], config["layer_types"]
    config |= {"rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_spec(config, "config.json")
    assert spec.ropes[0].axes == (0, 0, 1, 1, 1, 2, 2, 2)
    check(tmp_path, model)


@pytest.mark.parametrize(
    ("model_type", "architecture", "title"),
    [
        ("deepseek_v41", "DeepseekV41ForCausalLM", "DeepSeek V4.1"),
        ("kimi_k3", "KimiK3ForConditionalGeneration", "Kimi K3"),
    ],
)
def test_a_family_with_no_reference_is_refused_by_name(model_type, architecture, title):
    settings = {"model_type": model_type, "architectures": [architecture]}
    with pytest.raises(ConfigError, match=f"{title} .* no implementation of it to check"):
        read_spec(settings, "config.json")


def test_a_family_that_transformers_lacks_asks_for_an_upgrade(monkeypatch):
    settings = CONFIG_MAPPING["llama"]().to_dict()
    monkeypatch.setattr(type(CONFIG_MAPPING), "__contains__", lambda *_: False)
    with pytest.raises(ConfigError, match="does not know the model_type 'llama'"):
        read_spec(settings, "config.json")


def test_only_the_family_that_is_looked_up_is_imported():
    code = (
        "import sys; from aioinfer.runner import startup; from aioinfer.loader import model_impl;"
        "model_impl.FAMILIES['laguna']; print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    families = {
        f"aioinfer.models.{name}" for name in ("laguna", "lfm", "gemma", "deepseek", "bert")
    }
    assert families.intersection(output) == {"aioinfer.models.laguna"}
