"""Small checkpoints in their publishers' layouts, with real values, against transformers."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from aioinfer.base.progress import Progress
from aioinfer.errors import ConfigError
from aioinfer.machine.device import Device
from aioinfer.models.registry import manifest_of
from aioinfer.specs.parallel import ParallelState
from tests.checkpoint.folders import edit_json, load
from tests.checkpoint.published import (
    compressed,
    move_out,
    pack_fp8,
    pack_int4,
    pack_mxfp4,
    quantize,
    w4a16,
)
from tests.families import FAMILIES
from tests.models.hybrid.making import make_hybrid
from tests.models.test_parity import Rig, assert_equal, random_prompts
from tests.multimodal.making import SeeingModel
from tests.tiny import make_checkpoint
from tests.weights.checkpoints import FLAGS, Idle, assert_reloads, read, write
from tests.weights.test_ranks import Mirrored

FP8 = {"format": "float-quantized", "weights": {"num_bits": 8, "type": "float"}}
EVERYWHERE = compressed((["Linear"], w4a16()), ignore=["lm_head"])
SPARSE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def family(folder, name, **changes):
    kind, settings = FAMILIES[name]
    return make_checkpoint(folder, kind, **settings | changes)


def parents_in_ignore(folder):
    """llm-compressor lists Qwen3.5's `linear_attn` itself, and quantizes most of what is in it."""
    model = make_hybrid(folder, "qwen3.5")
    parents = [f"model.language_model.layers.{n}.linear_attn" for n in range(3)]
    ignore = [each + x for each in parents for x in ("", ".norm", ".in_proj_a", ".in_proj_b")]
    config = compressed(
        (["re:.*mlp\\..*_proj$", "re:.*_attn\\..*"], w4a16()),
        ([r"re:.*layers\.3\.mlp\..*_proj$", "re:.*lm_head"], FP8),
        ignore=ignore,
    )
    packers = {r"3\.mlp|lm_head": pack_fp8, r"(_proj|_qkv|_z)\.weight": pack_int4}
    quantize(folder, model, packers, config)
    return model


def packed_layer_inputs(folder):
    """Gemma 4 E4B's QAT packs every Linear, `per_layer_model_projection` too."""
    model = family(folder, "gemma4-small")
    quantize(folder, model, {r"(proj|projection|gate)\.weight": pack_int4}, EVERYWHERE)
    return model


def packed_stacks(folder):
    model = family(folder, "gemma4-moe", moe_intermediate_size=32)
    config = compressed((["re:.*self_attn"], FP8), (["re:.*experts"], w4a16()))
    quantize(folder, model, {"self_attn": pack_fp8, r"experts\.": pack_int4}, config)
    assert "model.layers.0.experts.gate_up_proj_packed" in read(folder)
    return model


def packed_routers_and_embedding(folder):
    model = make_checkpoint(folder, "qwen2_moe", shared_expert_intermediate_size=32, **SPARSE)
    config = compressed((["Linear", "Embedding"], w4a16()), (["re:.*mlp.gate$"], w4a16(32)))
    packers = {r"mlp\.gate\.": lambda weight: pack_int4(weight, 32), "weight": pack_int4}
    quantize(folder, model, packers, config)
    return model


def three_formats_in_one_product(folder):
    model = make_checkpoint(folder)
    config = compressed((["re:.*(q|gate)_proj"], w4a16()), (["re:.*k_proj"], FP8))
    quantize(folder, model, {"(q|gate)_proj": pack_int4, "k_proj": pack_fp8}, config)
    return model


def fp4_experts_under_fp8(folder):
    model = make_checkpoint(folder, "qwen3_moe", **SPARSE)
    config = {"quant_method": "fp8", "expert_dtype": "fp4"}
    quantize(folder, model, {"experts": pack_mxfp4, "_proj": pack_fp8}, config)
    return model


def fbgemm(folder):
    model = make_checkpoint(folder)
    kept = [f"model.layers.{n}.self_attn.{x}_proj" for n in (0, 1) for x in "qkvo"]
    config = {"quant_method": "fbgemm_fp8", "modules_to_not_convert": kept}
    quantize(folder, model, {"mlp": pack_fp8}, config)
    write(folder, read(folder) | {"model.layers.0.mlp.up_proj.input_scale_ub": torch.ones(1)})
    return model


def mixtral_with_the_usual_names(folder):
    model = make_checkpoint(folder, "mixtral", num_local_experts=4)
    tensors = read(folder)
    for old, new in (".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj."):
        tensors = {key.replace(old, new): each for key, each in tensors.items()}
    write(folder, tensors)
    return model


def stacks_as_modules(folder):
    model = packed_stacks(folder)
    pattern = r"(experts\.\w+_proj)_"
    write(folder, {re.sub(pattern, r"\1.weight_", key): x for key, x in read(folder).items()})
    assert "model.layers.0.experts.down_proj.weight_packed" in read(folder)
    return model


def each_experts_gate_and_up_fused(folder):
    model = make_checkpoint(folder, "qwen3_moe", **SPARSE)
    tensors = read(folder)
    for key in [key for key in tensors if re.search(r"experts\..*gate_proj", key)]:
        halves = tensors.pop(key), tensors.pop(key.replace("gate_proj", "up_proj"))
        tensors[key.replace("gate_proj", "gate_up_proj")] = torch.cat(halves)
    write(folder, tensors)
    return model


def gpt_oss_with_its_experts_apart(folder):
    """llm-compressor makes a Linear of each matrix, so that it can quantize them."""
    model = family(folder, "gpt-oss")
    tensors = read(folder)
    for key in [key for key in tensors if ".experts." in key]:
        module, _, stack = key.rpartition(".")
        role = "bias" if stack.endswith("_bias") else "weight"
        for expert, whole in enumerate(tensors.pop(key)):
            rows = whole.t()
            parts = {"down": rows} if "down" in stack else {"gate": rows[::2], "up": rows[1::2]}
            for name, part in parts.items():
                tensors[f"{module}.{expert}.{name}_proj.{role}"] = part.contiguous().clone()
    write(folder, tensors)
    return model


def minimax_with_mtp_layers(folder):
    model = family(folder, "minimax")
    depth = model.config.num_hidden_layers
    edit_json(folder / "config.json", num_mtp_modules=3)
    write(folder, read(folder) | {f"model.layers.{depth + 2}.enorm.weight": torch.ones(64)})
    return model


def indexers_that_no_layer_uses(folder):
    model = family(folder, "glm5")
    tensors = read(folder)
    shared = model.config.indexer_types.index("shared")
    own = {key: each for key, each in tensors.items() if ".0.self_attn.indexer" in key}
    write(
        folder, tensors | {key.replace(".0.", f".{shared}."): x.clone() for key, x in own.items()}
    )
    return model


def only_the_cache_quantized(folder):
    model = make_checkpoint(folder)
    attention = {"input_activations": {"num_bits": 8, "type": "float"}}
    config = compressed((["LlamaAttention"], attention))
    edit_json(folder / "config.json", quantization_config=config)
    write(folder, read(folder) | {"model.layers.0.self_attn.q_scale": torch.ones(1)})
    return model


def text_model_under_the_whole_models_class(folder):
    model = make_hybrid(folder, "qwen3.8-moe")
    edit_json(folder / "config.json", architectures=["Qwen3_5MoeForConditionalGeneration"])
    return model


def text_model_under_the_whole_models_type(folder):
    model = make_hybrid(folder, "qwen3.5")
    edit_json(folder / "config.json", model_type="qwen3_5")
    return model


def bare_infinity(folder):
    model = make_hybrid(folder, "nemotron-3")
    edit_json(folder / "config.json", time_step_limit=[0.0, float("inf")])
    assert "[0.0, Infinity]" in (folder / "config.json").read_text()
    return model


DEQUANTIZED = [packed_layer_inputs, packed_routers_and_embedding, three_formats_in_one_product]
QUANTIZED = [*DEQUANTIZED, parents_in_ignore, packed_stacks, fp4_experts_under_fp8, fbgemm]
OTHERS = [
    stacks_as_modules,
    each_experts_gate_and_up_fused,
    gpt_oss_with_its_experts_apart,
    minimax_with_mtp_layers,
    indexers_that_no_layer_uses,
    mixtral_with_the_usual_names,
    only_the_cache_quantized,
    text_model_under_the_whole_models_class,
    text_model_under_the_whole_models_type,
    bare_infinity,
]


@pytest.mark.parametrize("make", [*QUANTIZED, *OTHERS])
def test_it_equals_transformers_and_the_estimate_is_exact(make, tmp_path):
    model = make(tmp_path)
    assert_equal(Rig(tmp_path).run(random_prompts(3, 20), 3), model, tolerance=5e-4)
    checkpoint, index = load(tmp_path)
    estimate, truth = (manifest_of(checkpoint.spec, stored=each) for each in (None, index))
    assert estimate.parameters == truth.parameters
    assert estimate.quantized_bytes == truth.quantized_bytes


@pytest.mark.parametrize(
    "make", [*DEQUANTIZED, packed_stacks, fp4_experts_under_fp8, gpt_oss_with_its_experts_apart]
)
def test_the_second_of_two_ranks_reloads(make, tmp_path):
    make(folder := tmp_path / "model")
    rank = ParallelState(1, tp_size=2), Mirrored(ParallelState(), Device(), Progress())
    assert_reloads(folder, rank=rank)


@pytest.mark.parametrize("make", DEQUANTIZED)
@pytest.mark.parametrize("parallel", [ParallelState(1, tp_size=2), ParallelState(1, pp_size=2)])
def test_a_rank_dequantizes_its_own_slices(make, parallel, tmp_path):
    make(tmp_path / "packed").save_pretrained(tmp_path / "dense")
    packed, dense = (
        dict(
            Idle(
                tmp_path / name, parallel, **FLAGS | {"dtype": "float32"}
            ).runner.model.named_tensors()
        )
        for name in ("packed", "dense")
    )
    twins = {x: x.replace("weight_packed", "weight") for x in packed if x.endswith("_packed")}
    assert twins
    assert all(packed[name].equal(dense[twin]) for name, twin in twins.items())


@pytest.mark.parametrize("indexed", [True, False])
def test_a_vision_encoder_in_a_file_of_its_own(indexed, tmp_path):
    SeeingModel(tmp_path, "qwen3.5")
    move_out(tmp_path, "visual", "model_visual.safetensors", indexed)
    checkpoint, index = load(tmp_path)
    assert checkpoint.spec.vision is not None
    assert index["visual.pos_embed.weight"].file.endswith("/model_visual.safetensors")
    (tmp_path / "model_visual.safetensors").write_text("not read for text")
    assert "embed_tokens.weight" in load(tmp_path, language_model_only=True)[1]


@pytest.mark.parametrize("listed", ["both files", "only the model", "no index"])
def test_an_mtp_module_in_a_file_of_its_own(listed, tmp_path):
    make_hybrid(tmp_path, "qwen3.5")
    tensors = read(tmp_path)
    mtp = {
        key.replace("model.layers.3", "mtp.layers.0"): each.clone()
        for key, each in tensors.items()
        if ".layers.3." in key
    }
    norms = "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"
    mtp |= {f"mtp.{name}.weight": torch.ones(64) for name in norms}
    write(tmp_path, tensors | mtp | {"mtp.fc.weight": torch.ones(64, 128)})
    move_out(tmp_path, "mtp", "model_mtp.safetensors", listed != "no index")
    if listed == "only the model":
        weight_map = dict.fromkeys(tensors, "model.safetensors")
        edit_json(tmp_path / "model.safetensors.index.json", weight_map=weight_map)
    index = load(tmp_path, speculative_config={"method": "mtp"})[1]
    assert index["mtp.fc.weight"].file.endswith("/model_mtp.safetensors")


def test_the_index_chooses_between_two_copies(single):
    key = "model.norm.weight"
    first = read(single)[key]
    move_out(single, "lm_head|model.norm", "model_tuned.safetensors", indexed=True)
    write(single, read(single) | {key: first * 2})
    assert load(single)[1]["norm.weight"].file.endswith("/model_tuned.safetensors")


def test_an_index_of_earlier_shards_does_not_hide_a_single_file(single, sharded):
    shutil.copy(single / "model.safetensors", sharded)
    assert {each.file for each in load(sharded)[1].values()} == {str(sharded / "model.safetensors")}


def test_a_missing_tensor_is_told_with_what_is_there_instead(single):
    tensors = read(single)
    tensors["model.final_norm.weight"] = tensors.pop("model.norm.weight")
    save_file(tensors, single / "model.safetensors")
    with pytest.raises(ConfigError, match=r"lacks norm.weight, .* holds final_norm.weight"):
        load(single)


def test_overrides_are_merged_into_text_config(tmp_path):
    SeeingModel(tmp_path, "qwen3.5")
    before = json.loads((tmp_path / "config.json").read_text())["text_config"]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    flags = {"language_model_only": True, "load_format": "dummy"}
    merged = load(tmp_path, hf_overrides={"text_config": {"rope_parameters": yarn}}, **flags)
    rope = before["rope_parameters"] | yarn
    edit_json(tmp_path / "config.json", text_config=before | {"rope_parameters": rope})
    assert merged[0].spec == load(tmp_path, **flags)[0].spec
    assert merged[0].spec.max_length == 4096
