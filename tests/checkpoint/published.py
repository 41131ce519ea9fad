"""Rewrites a tiny checkpoint that transformers saved into the layouts that publishers ship."""

import json
import re

import torch
from safetensors.torch import save_file

from tests.checkpoint.folders import edit_json
from tests.weights.checkpoints import read, write


def w4a16(group=16):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group}
    return {"format": "pack-quantized", "weights": weights}


def pack_int4(weight, group=16):
    """Return compressed-tensors' symmetric tensors by suffix, and the rounded weight."""
    groups = weight.unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    nibbles = (codes + 8).long().flatten(-2).unflatten(-1, (-1, 8))
    packed = (nibbles << torch.arange(0, 32, 4)).sum(-1).int()
    shape = torch.tensor(weight.shape)
    parts = {"_packed": packed, "_scale": scales.squeeze(-1), "_shape": shape}
    return parts, (codes * scales.float()).flatten(-2)


def pack_mxfp4(weight):
    """As DeepSeek stores FP4 experts: two codes in a signed byte, and a power of two for 32."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    groups = weight.unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil().exp2()
    codes = ((groups / scales)[..., None] - values).abs().argmin(-1)
    pairs = codes.flatten(-2).to(torch.uint8)
    packed = (pairs[:, ::2] | pairs[:, 1::2] << 4).view(torch.int8)
    parts = {"": packed, "_scale": scales.squeeze(-1).to(torch.float8_e8m0fnu)}
    return parts, (values[codes] * scales).flatten(-2)


def pack_fp8(weight):
    scales = weight.abs().amax(-1, keepdim=True) / 448
    values = (weight / scales).to(torch.float8_e4m3fn)
    return {"": values, "_scale": scales}, values.float() * scales


def quantize(folder, model, packers, config):
    """Pack the matrices whose keys match each pattern, and give `model` the rounded weights."""
    dense = read(folder)
    stored = dict(dense)
    for pattern, pack in packers.items():
        keys = [key for key in dense if key in stored and re.search(pattern, key)]
        keys = [key for key in keys if stored[key] is dense[key] and dense[key].dim() > 1]
        assert keys, pattern
        for key in keys:
            parts, dense[key] = pack(stored.pop(key))
            stored |= {key + suffix: part.contiguous() for suffix, part in parts.items()}
    write(folder, dense)
    model.load_state_dict(type(model).from_pretrained(folder).state_dict())
    write(folder, stored)
    edit_json(folder / "config.json", quantization_config=config)


def compressed(*groups, ignore=()):
    """Each group is its targets and its scheme."""
    schemes = {f"group_{n}": scheme | {"targets": x} for n, (x, scheme) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": schemes, "ignore": [*ignore]}


def move_out(folder, pattern, file, indexed):
    """Move some tensors from model.safetensors to another file, which an index may list."""
    tensors = read(folder)
    moved = {key: tensors.pop(key) for key in [*tensors] if re.search(pattern, key)}
    assert moved
    write(folder, tensors)
    save_file(moved, folder / file)
    if indexed:
        weight_map = dict.fromkeys(tensors, "model.safetensors") | dict.fromkeys(moved, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
