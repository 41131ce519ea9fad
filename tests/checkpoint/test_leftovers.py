"""Tensors that no layer reads, in quantized checkpoints and under transformers' layers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from aioinfer.errors import ConfigError
from tests.checkpoint.folders import edit_json, load
from tests.models.test_transformers_backend import UNPADDED, Rig, make_checkpoint


def add(folder, **tensors):
    path = folder / "model.safetensors"
    save_file({key: x.clone() for key, x in load_file(path).items()} | tensors, path)


def test_a_stray_zero_point_is_judged_by_its_values(single):
    edit_json(single / "config.json", quantization_config={"quant_method": "fp8"})
    module = "model.layers.0.mlp.up_proj"
    add(single, **{f"{module}.weight_zero_point": torch.zeros(4)})
    add(single, **{f"{module}.output_scale": torch.ones(1)})
    assert "layers.0.mlp.up_proj.weight" in load(single)[1]
    add(single, **{f"{module}.weight_zero_point": torch.ones(4)})
    with pytest.raises(ConfigError, match="weight_zero_point, which no layer"):
        load(single)


def test_transformers_layers_refuse_all_but_leftovers(tmp_path):
    make_checkpoint(tmp_path, "olmo2", **UNPADDED)
    add(tmp_path, **{"v_head.summary.weight": torch.ones(3)})
    Rig(tmp_path)
    add(tmp_path, **{"model.layers.0.self_attn.q_proj.bias": torch.ones(64)})
    with pytest.raises(ConfigError, match=r"q_proj\.bias', which no layer reads"):
        Rig(tmp_path)
