"""The sizes of attention's tiles, chosen from the GPU and the shape of a head."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from aioinfer.kernels.triton.launch import power_of_two


@dataclass(frozen=True, slots=True)
class Gpu:
    processors: int
    shared_memory: int
    """The most bytes that one program may have."""


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    """A row is one query head of one token. A tile's rows all share a KV head."""
    keys: int
    warps: int
    stages: int
    """Loading a key takes two steps, its block and then itself, so 5 stages load 2 tiles ahead."""


@dataclass(frozen=True, slots=True)
class Tiling:
    short: Tile
    long: Tile
    dims: int
    """The head's size, padded for the tensor cores."""


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # the interpreter pays for every program, so it gets a small one
        return Gpu(processors=4, shared_memory=227 << 10)
    found: Any = torch.cuda.get_device_properties(device)
    return Gpu(found.multi_processor_count, found.shared_memory_per_block_optin)


@cache
def tiling_for(gpu: Gpu, group: int, head_dim: int, dtype: torch.dtype) -> Tiling:
    """`group` is the number of query heads that share a KV head."""
    dims = max(16, power_of_two(head_dim))

    def tile(rows: int, keys: int, warps: int, stages: int) -> Tile:
        return Tile(max(rows, power_of_two(group)), keys, warps, stages)

    if dtype == torch.float32:  # exact, so without tensor cores, and short of registers
        keys = 32 if dims <= 64 else 16
        return Tiling(tile(16, keys, 8, 2), tile(32 if dims <= 64 else 16, keys, 8, 2), dims)
    short = tile(16, 64 if dims <= 128 else 32, 4, 5)
    if dims > 128:
        return Tiling(short, tile(64, 32, 8, 3), dims)
    if dims == 128 and gpu.shared_memory < 160 << 10:
        return Tiling(short, tile(128, 32, 8, 5), dims)
    return Tiling(short, tile(128, 64, 8, 5), dims)
