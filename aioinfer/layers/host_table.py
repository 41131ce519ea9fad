"""A table that stays in host memory, and whose rows a checkpoint may store in several tensors."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from aioinfer.checkpoint.tensors import FLOATS, TensorSpec
from aioinfer.layers.builder import Builder
from aioinfer.layers.host_memory import mapped
from aioinfer.layers.parameters import Parameter, Recipe, Slot
from aioinfer.layers.weights import Weights, dtype_name

_PIECE_BYTES = 256 << 20  # copied between two signs of progress


def host_table(
    b: Builder, shards: Sequence[tuple[str, range]], own: range, width: int, dtype: torch.dtype
) -> Tensor:
    """The rows `own`, as a tensor that the rank's kernels can read.

    `shards` has each stored tensor's name, and the table's rows that it holds. Made-up weights are
    all zeros.
    """
    dtypes = FLOATS if dtype_name(dtype) in FLOATS else (dtype_name(dtype),)
    parts = []
    for suffix, rows in shards:
        name = b.name(suffix)
        spec = b.manifest.tensors[name] = TensorSpec(dtypes, ((len(rows), width),))
        if held := range(max(rows.start, own.start), min(rows.stop, own.stop)):
            copy = partial(_copy_rows, name, held.start - rows.start)
            place = slice(held.start - own.start, held.stop - own.start)
            parts.append((place, Recipe({name: spec}, copy)))
    shape = len(own), width
    b.manifest.host_bytes += len(own) * width * dtype.itemsize
    if b.weights is None or b.device.type == "meta":
        return torch.empty(shape, dtype=dtype, device="meta")

    host = b.host_memory.zeros(shape, dtype)
    slots = [Slot(host[place], recipe) for place, recipe in parts]
    if not b.host_memory.is_filled:
        for slot in slots:
            slot.fill(b.weights)
    table = mapped(host, b.device)
    b.parameters.add(b.name(shards[0][0]), Parameter(table, lambda: slots))
    return table


def _copy_rows(name: str, first: int, weights: Weights | None, out: Tensor) -> Tensor:
    assert weights is not None
    if weights.source is not None:
        step = max(1, _PIECE_BYTES // out[0].nbytes)
        for start in range(0, len(out), step):
            piece = out[start : start + step]
            piece.copy_(weights.whole(name)[first + start :][: len(piece)])
            weights.on_read(0)
    return out
