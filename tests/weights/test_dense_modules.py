"""sentence-transformers' Dense modules, whose weights rank 0 keeps on the host."""

import json

import pytest
import torch
from safetensors.torch import save_file

from aioinfer.checkpoint.identity import unchanged
from aioinfer.checkpoint.update import Update
from aioinfer.errors import CheckpointChangedError, ConfigError
from aioinfer.loader.heads import read_heads
from tests.checkpoint.folders import load, write_sentence_files
from tests.tiny import make_checkpoint


def write_dense(folder, outputs, seed):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(outputs, 64, generator=generator)
    bias = torch.randn(outputs, generator=generator)
    (folder := folder / "2_Dense").mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"in_features": 64, "out_features": outputs}))
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "model.safetensors")
    return torch.tanh(weight.sum(1) + bias)


def test_a_new_file_is_noticed_and_can_be_loaded_in_place(tmp_path):
    make_checkpoint(tmp_path)
    write_sentence_files(tmp_path, {}, after=("Dense",))
    write_dense(tmp_path, 8, seed=0)
    checkpoint = load(tmp_path)[0]
    pooler = checkpoint.pooler
    [layer] = pooler.dense

    expected = write_dense(tmp_path, 8, seed=1)
    with pytest.raises(CheckpointChangedError, match="2_Dense"), unchanged(pooler.weight_files):
        pass
    put_in_place = read_heads(checkpoint, None, None, Update(str(tmp_path)))
    assert layer(torch.ones(64).numpy()) != pytest.approx(expected.numpy(), abs=1e-5)
    put_in_place()
    assert layer(torch.ones(64).numpy()) == pytest.approx(expected.numpy(), abs=1e-5)

    write_dense(tmp_path, 4, seed=2)
    with pytest.raises(ConfigError, match="other Dense modules"):
        read_heads(checkpoint, None, None, Update(str(tmp_path)))
