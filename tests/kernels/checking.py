"""The start-up check of Triton's kernels, for a whole model on one rank."""

from aioinfer.kernels import triton
from aioinfer.kernels.selection import KernelCheck
from aioinfer.kernels.shapes.sampling import SamplingShape
from aioinfer.layers.lora import lora_shapes
from aioinfer.models.registry import manifest_of


def shapes_for(spec, kernels=None, max_lora_rank=0):
    """`kernels` names those to keep, since the interpreter is slow."""
    manifest = manifest_of(spec, dtype=spec.dtype)
    shapes = manifest.kernels
    if max_lora_rank:
        shapes |= lora_shapes(manifest.linears, max_lora_rank)
    if spec.head == "tokens":
        shapes.add(SamplingShape(vocab_size=spec.vocab_size))
    return {shape for shape in shapes if kernels is None or shape.kernel in kernels}


def faults(shapes, device, dtype, cache_dtype=None):
    assert shapes
    return KernelCheck(device, dtype, cache_dtype).faults(triton, shapes)
