"""Tiny checkpoints whose matrices are those that make_samples.py had each format's library pack."""

import hashlib
import json
from functools import cache
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from aioinfer.kernels.quantized import dequantize
from aioinfer.loader.model_config import with_quantization
from aioinfer.quantization.format import Cut, Piece, StoredMatrix
from tests.checkpoint.folders import edit_json
from tests.kernels.shapes import TINY
from tests.tiny import make_checkpoint

SAMPLES = Path(__file__).with_name("samples")
FORMATS = sorted(path.stem for path in SAMPLES.iterdir())
RICH_FORMATS = ["awq", "fp8-block", "gptq-act-order", "w4a16-act-order"]
"""Their samples also have stacked projections and a second MLP."""

SPARSE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
SHAPES = {
    "llama": {"attention_bias": True},
    "phi3": {"pad_token_id": None},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": SPARSE | {"shared_expert_intermediate_size": 96},
}
_MLPS = [
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("up_proj", "gate_proj", "down_proj"),
    ("w3", "w1", "w2"),
]


def digest(dense):
    return hashlib.sha256((dense + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]  # no -0


class Sample:
    def __init__(self, format):
        path = SAMPLES / f"{format}.safetensors"
        with safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["about"])
        self.config, self.digests, self.tensors = about["config"], about["digests"], load_file(path)
        spec = with_quantization(TINY, {"quantization_config": self.config}, None, format)
        self.format = spec.quantization.format

    def piece(self, matrix, rows):
        suffixes = self.format.tensors(StoredMatrix(matrix, 8, 8), self.tensors)
        return Piece(matrix, {x: self.tensors[f"{matrix}.{x}"] for x in suffixes}, rows)

    def read(self, matrix, rows, cut):
        return self.format.load([self.piece(matrix, rows)], cut, torch.clone)

    def dense(self, matrix, shape):
        """Our dequantization, which is bit for bit the library's."""
        outputs, inputs = shape
        dense = dequantize(self.read(matrix, range(outputs), Cut(range(inputs), inputs)))
        assert digest(dense) == self.digests[matrix]
        return dense


sample_of = cache(Sample)


def make_quantized(folder, format, family="llama", unquantized=(), **config):
    """Save a checkpoint in `folder`, and return transformers' model of its dequantized weights."""
    model = make_checkpoint(folder, family, **SHAPES[family])
    sample, path = sample_of(format), folder / "model.safetensors"
    dense = {key: tensor.clone() for key, tensor in load_file(path).items()}
    stored = dict(dense)
    for key in dense:
        module, _, role = key.rpartition(".")
        matrix = _sample_for(module)
        if role != "weight" or matrix not in sample.digests or any(n in key for n in unquantized):
            continue
        dense[key] = sample.dense(matrix, stored.pop(key).shape)
        stored |= {
            module + name.removeprefix(matrix): tensor.clone()
            for name, tensor in sample.tensors.items()
            if name.startswith(f"{matrix}.")
        }
    (folder / "dense").mkdir()
    (folder / "dense/config.json").write_bytes((folder / "config.json").read_bytes())
    save_file(dense, folder / "dense/model.safetensors")
    save_file(stored, path)
    edit_json(folder / "config.json", quantization_config=sample.config | config)
    model.load_state_dict(AutoModelForCausalLM.from_pretrained(folder / "dense").state_dict())
    return model


def _sample_for(module):
    *_, expert, name = f".{module}".split(".")
    if not expert.isdigit():
        return name
    return next((_MLPS[int(expert)][mlp.index(name)] for mlp in _MLPS[:2] if name in mlp), None)
