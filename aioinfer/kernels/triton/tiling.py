"""The default sizes of attention's tiles, derived from a GPU's registers and shared memory."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from aioinfer.kernels.triton.launch import power_of_two


@dataclass(frozen=True, slots=True)
class Gpu:
    processors: int
    """The number of streaming multiprocessors (SMs)."""
    shared_memory: int
    """The most bytes of shared memory that one program may have."""
    capability: int = 0
    """The compute capability, such as 90 for an H100. It is 0 for the interpreter."""

    @property
    def roomy(self) -> bool:
        """Whether shared memory is at least an A100's. sm_86, sm_89 and sm_120 have 99 KiB."""
        return self.shared_memory >= 160 << 10

    @property
    def has_async_mma(self) -> bool:
        """Whether tensor cores read their tiles from shared memory (`wgmma`, `tcgen05`).

        sm_120 is newer than both, yet holds tiles in registers as sm_89 does.
        """
        return 90 <= self.capability < 120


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
    shares: int = 6
    """Shares of the short jobs' work for each SM, so that no job keeps the other SMs waiting."""
    long_shares: int = 3
    """Shares of the long jobs' work for each SM, which holds one long job at a time."""


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # the interpreter pays for every program, so it gets a small one
        return Gpu(processors=4, shared_memory=227 << 10)
    found: Any = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    return Gpu(found.multi_processor_count, found.shared_memory_per_block_optin, capability)


def padded(size: int) -> int:
    """Round a size up to what the tensor cores need: a power of two, and at least 16."""
    return max(16, power_of_two(size))


@cache
def group_size(sharing: int, head_dim: int) -> int:
    """How many of the `sharing` query heads that share a KV head one program takes."""
    limit = 16 if head_dim > 128 else 64
    return max(size for size in range(1, limit + 1) if sharing % size == 0)


@cache
def reasoned_tiling(
    gpu: Gpu, group: int, head_dim: int, dtype: torch.dtype, rope_dim: int = 0
) -> Tiling:
    """`group` is a `group_size`. Only a latent has a `rope_dim`, which follows its `head_dim`."""
    dims = padded(head_dim)

    def tile(rows: int, keys: int, warps: int, stages: int) -> Tile:
        return Tile(max(rows, power_of_two(group)), keys, warps, stages)

    if dtype == torch.float32:  # float32 has no tensor cores, and is short of registers
        keys = 32 if dims <= 64 else 16
        return Tiling(tile(16, keys, 8, 2), tile(32 if dims <= 64 else 16, keys, 8, 2), dims)
    if dims > 256:  # a row of the result is 2 KiB of registers, and a key 1 KiB of shared memory
        keys = 32 if rope_dim else 16  # a latent is held once, as both key and value
        long = tile(32, keys, 8, 3)
        has_registers = gpu.capability < 100 and dtype.itemsize == 2 and (rope_dim or group >= 4)
        if gpu.roomy and has_registers:
            long = tile(64, 32, 8, 5 if rope_dim else 3)
        return Tiling(tile(16, keys * 2 // dtype.itemsize, 8, 5), long, dims)
    short = tile(16, 64 if dims <= 128 else 32, 4, 5)
    if dims > 128:  # a tile of 128 rows reads the keys half as often, and just fits the registers
        if rope_dim or not gpu.roomy or (dtype.itemsize == 1 and gpu.capability != 90):
            return Tiling(short, tile(64, 32, 8, 3), dims)
        keys = 64 if gpu.capability == 90 and dtype.itemsize == 2 else 32
        return Tiling(short, tile(128, keys, 8, 3), dims)
    widens_by_shifts = dtype.itemsize == 1 and gpu.capability == 80  # shifts take more registers
    if dims == 128 and (widens_by_shifts or not gpu.roomy):
        return Tiling(short, tile(128, 32, 8, 5), dims)
    return Tiling(short, tile(128, 64, 8, 5), dims)
