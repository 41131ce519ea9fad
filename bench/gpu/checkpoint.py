"""Writes random weights as safetensors, so that a timed start has real files to read."""

import math
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from bench.models import Llama
from bench.report import write_json

Shapes = dict[str, tuple[int, ...]]

_PERIOD = 100_003  # values: drawing every one would take longer than writing it


def write_weights(model: Llama, folder: Path, deadline: float) -> None:
    """Raises `OSError`, and leaves no file, without room or by `time.monotonic()`'s `deadline`."""
    dtype: torch.dtype = getattr(torch, model.dtype)
    files = {f"model-{index}.safetensors": each for index, each in enumerate(_files(model))}
    values = [math.prod(shape) for shapes in files.values() for shape in shapes.values()]
    size = sum(values) * dtype.itemsize
    if shutil.disk_usage(folder).free < 1.25 * size:
        raise OSError(f"{folder} has too little room for {size / 1e9:.0f} GB; set TMPDIR")
    pattern = torch.empty(_PERIOD, dtype=dtype).uniform_(-0.02, 0.02)

    def filled(shape: tuple[int, ...]) -> torch.Tensor:
        count = math.prod(shape)
        return pattern.repeat(count // _PERIOD + 1)[:count].view(shape)

    try:
        for file, shapes in files.items():
            if time.monotonic() > deadline:
                raise OSError("too little time was left to write them; raise --time-limit")
            save_file({name: filled(shape) for name, shape in shapes.items()}, folder / file)
    except (OSError, SafetensorError) as error:
        for file in files:
            (folder / file).unlink(missing_ok=True)
        raise OSError(str(error)) from error
    where = {name: file for file, shapes in files.items() for name in shapes}
    index = {"metadata": {"total_size": size}, "weight_map": where}
    write_json(folder / "model.safetensors.index.json", index)


def _files(model: Llama) -> Iterator[Shapes]:
    hidden, mlp = model.hidden_size, model.intermediate_size
    keys = model.num_key_value_heads * model.head_dim
    layer: Shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    yield {"model.embed_tokens.weight": (model.vocab_size, hidden)}
    for index in range(model.num_hidden_layers):
        yield {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    yield {"model.norm.weight": (hidden,), "lm_head.weight": (model.vocab_size, hidden)}
