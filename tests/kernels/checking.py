"""The start-up check of Triton's kernels, for a whole model on one rank."""

from aioinfer.checkpoint.sharding import shard_of
from aioinfer.kernels import triton
from aioinfer.kernels.selection import KernelCheck
from aioinfer.kernels.shard_shapes import shapes_of
from aioinfer.parallel import ParallelState


def shapes_for(spec, kernels=None, max_lora_rank=0):
    """`kernels` names those to keep, since the interpreter is slow."""
    shapes = shapes_of(shard_of(spec, ParallelState()), max_lora_rank)
    return {shape for shape in shapes if kernels is None or shape.kernel in kernels}


def faults(shapes, device, dtype, cache_dtype=None):
    assert shapes
    return KernelCheck(device, dtype, cache_dtype).faults(triton, shapes)
