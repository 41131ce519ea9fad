"""Rotary position embeddings, as plain numbers and as the table that kernels read."""

import torch
from msgspec import Struct
from torch import Tensor

from aioinfer.specs.media import MAX_POSITION_LEAD


class RopeSpec(Struct, frozen=True, kw_only=True):
    frequencies: tuple[float, ...]
    """The frequency of each pair of a head's values, in radians per position, after scaling."""
    amplitude: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    """LongRoPE's frequencies for a server whose contexts may be longer than `long_after`."""
    long_after: int = 0
    axes: tuple[int, ...] = ()
    """For M-RoPE, whether each frequency counts time (0), an image's rows (1) or columns (2)."""


def cos_sin_cache(rope: RopeSpec, length: int, device: torch.device) -> Tensor:
    """The cosines and sines of every position, as float32 [length, 2, pairs]."""
    is_long = rope.long_frequencies and length > rope.long_after
    chosen = rope.long_frequencies if is_long else rope.frequencies
    length += MAX_POSITION_LEAD if rope.axes else 0
    frequencies = torch.tensor(chosen, dtype=torch.float32).to(device)
    angles = torch.outer(torch.arange(length, dtype=torch.float32, device=device), frequencies)
    return torch.stack([angles.cos(), angles.sin()], 1) * rope.amplitude
