"""Tiny checkpoints whose quantized tensors and configs are those that make_exports.py saved."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.checkpoint.folders import edit_json
from tests.quantization.models import digest
from tests.tiny import make_checkpoint

EXPORTS = Path(__file__).with_name("exports")

# A cut between two ranks falls inside a group.
_SPARSE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
MODELS = {
    "modelopt-fp8": ("llama", {}),
    "modelopt-nvfp4": ("qwen3_moe", _SPARSE),
    "modelopt-mixed": ("qwen2_moe", _SPARSE | {"shared_expert_intermediate_size": 32}),
    "compressed-nvfp4": ("llama", {}),
    "compressed-mixed": ("llama", {}),
    "mxfp4": ("gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 8}),
}

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def read_export(name):
    path = EXPORTS / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        return load_file(path), json.loads(file.metadata()["about"])


def make_exported(folder, name, sidecar=False):
    """Save a checkpoint in `folder`, and return transformers' model of its dequantized weights.

    With `sidecar`, only hf_quant_config.json says that it is quantized.
    """
    family, sizes = MODELS[name]
    model = make_checkpoint(folder, family, **sizes)
    tensors, about = read_export(name)
    stored = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    dense = dict(stored)
    for module, expected in about["digests"].items():
        key = module if module in dense else f"{module}.weight"
        dense[key] = naive_dequantize(tensors, module)
        assert digest(dense[key]) == expected, "the library reads it differently"
        del stored[key]
    (folder / "dense").mkdir()
    (folder / "dense/config.json").write_bytes((folder / "config.json").read_bytes())
    save_file(dense, folder / "dense/model.safetensors")
    save_file(stored | tensors, folder / "model.safetensors")
    if sidecar:
        (folder / "hf_quant_config.json").write_text(json.dumps(about["hf_quant_config"]))
    else:
        edit_json(folder / "config.json", quantization_config=about["config"])
    model.load_state_dict(AutoModelForCausalLM.from_pretrained(folder / "dense").state_dict())
    return model


def naive_dequantize(tensors, module):
    if f"{module}_blocks" in tensors:
        blocks, scales = tensors[f"{module}_blocks"], tensors[f"{module}_scales"]
        return _scaled(_unpacked(blocks.flatten(2)), _powers_of_two(scales)).mT.contiguous()
    own = {key.removeprefix(f"{module}."): each for key, each in tensors.items()}
    weight, scales = own.get("weight", own.get("weight_packed")), own["weight_scale"]
    if weight.dtype != torch.uint8:
        return weight.float() * scales.float()
    if scales.dtype == torch.uint8:
        return _scaled(_unpacked(weight), _powers_of_two(scales))
    scales = scales.float() * own.get("weight_scale_2", 1) / own.get("weight_global_scale", 1)
    return _scaled(_unpacked(weight), scales)


def _unpacked(pairs):
    return torch.stack([_E2M1[pairs.long() % 16], _E2M1[pairs.long() // 16]], -1).flatten(-2)


def _powers_of_two(exponents):
    return 2.0 ** (exponents.float() - 127)


def _scaled(values, scales):
    return values * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
