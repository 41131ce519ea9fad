"""A digest of all that decides the bytes of one rank's blocks, given their prompt.

The digest covers every byte of the weights as they lie in the device's memory. Hashing the files
would double a start, and their sizes and times prove nothing about their content. In memory, a copy
of a checkpoint matches, and weights that a trainer has replaced do not.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from xxhash import xxh3_128

from aioinfer.machine.device import Device
from aioinfer.models.network import Network

_PIECE_BYTES = 8 << 20  # a GPU's scratch memory is twice this
_ROW_WORDS = 1 << 14


def identify_rank(
    model: Network, device: Device, layout: object, on_progress: Callable[[], None]
) -> bytes:
    """`layout` says how the rank's blocks are arranged."""
    digest = xxh3_128(repr((device.name, model.cache_specs, layout)).encode())
    factors = random_factors(device.id) if device.is_gpu else None
    for name, tensor in model.named_tensors():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        pieces = _bytes_of(tensor).split(_PIECE_BYTES)
        if factors is not None:
            pieces = (torch.cat([checksums(piece, factors) for piece in pieces]).cpu(),)
        for piece in pieces:
            digest.update(piece.numpy().data)
            on_progress()
    return digest.digest()


def random_factors(device: torch.device) -> Tensor:
    """The same odd 64-bit numbers in every process."""
    factors = torch.empty(_ROW_WORDS, dtype=torch.int64)
    return factors.random_(generator=torch.Generator().manual_seed(0)).to(device) | 1


def checksums(data: Tensor, factors: Tensor) -> Tensor:
    """Shrink bytes on their device to a sum for each row of words, each word times its factor.

    A change to one word always changes its row's sum, since the factors are odd. Any other change
    is missed with a chance of at most one in 2**32. Integer sums do not depend on their order.
    """
    row_bytes = 4 * len(factors)
    if len(data) % row_bytes or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % row_bytes)])
    return (data.view(torch.int32).view(-1, len(factors)) * factors).sum(1)


def _bytes_of(tensor: Tensor) -> Tensor:
    """Take the dimensions in the order of memory, so that a transposed tensor needs no copy."""
    dense = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    return dense.detach().as_strided((dense.numel(),), (1,)).view(torch.uint8)
