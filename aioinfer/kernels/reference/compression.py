"""Pools tokens into the entries of a compressed cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.kernels.compression import CompressorWeights, Pooling
from aioinfer.kernels.reference.pointwise import write_slots


def compress_and_cache(
    x: Tensor,
    pooling: Pooling,
    weights: CompressorWeights,
    tail_batch: Batch,
    tail: Tensor,
    batch: Batch,
    cache: Tensor,
) -> None:
    """No value is read on the host, so a graph or a tape can hold this work."""
    write_slots(tail, tail_batch.slot_mapping, x)
    ratio = pooling.tokens_per_entry
    completes = (batch.slot_mapping >= 0) & (batch.positions % ratio == ratio - 1)
    # Pool as many entries as a step of this shape can complete, the real ones first.
    max_entries = batch.tokens.shape[0] // ratio + batch.rows.shape[0]
    tokens = completes.argsort(descending=True, stable=True)[:max_entries]
    is_real = completes[tokens]
    first = batch.positions[tokens] // ratio * ratio

    positions = first[:, None] + torch.arange(ratio - pooling.span, ratio, device=x.device)
    wanted = is_real[:, None] & (positions >= 0)
    slots = tail_batch.entry_slots(rows_of_tokens(batch)[tokens, None], positions * wanted)
    inputs = tail[slots * wanted].float()
    entries = _pooled(inputs, wanted, pooling, weights.position_bias)
    if weights.norm is not None:
        entries = F.rms_norm(entries, (pooling.size,), weights.norm, pooling.norm_eps)
    if pooling.carries_rotation:
        rotation = inputs[:, -ratio, -pooling.rope_dim :].unflatten(1, (2, -1))
        entries = rotated(entries, rotation, pooling.rope_trailing)
    elif weights.cos_sin_cache is not None:
        entries = rotated(entries, weights.cos_sin_cache[first], pooling.rope_trailing)
    write_entries(cache, torch.where(is_real, batch.slot_mapping[tokens], -1), entries)


def _pooled(inputs: Tensor, wanted: Tensor, pooling: Pooling, bias: Tensor | None) -> Tensor:
    """From [entries, span, width] to [entries, size]. Inputs that are not wanted may be NaN."""
    ratio = pooling.tokens_per_entry
    size = pooling.size
    channels = pooling.channels
    values = inputs[..., :channels]
    if bias is None:
        gates = torch.zeros_like(values)
    else:
        gates = inputs[..., channels : 2 * channels] + bias.repeat(pooling.span // ratio, 1)
    if pooling.overlap:
        values, gates = (
            torch.cat([each[:, :ratio, :size], each[:, ratio:, size:]], 1)
            for each in (values, gates)
        )
    shares = gates.masked_fill(~wanted[..., None], -torch.inf).softmax(1)
    return (values.masked_fill(~wanted[..., None], 0) * shares).sum(1)


def rows_of_tokens(batch: Batch) -> Tensor:
    """Each token's row of the block table. Padding gets the last sequence's."""
    tokens = torch.arange(batch.tokens.shape[0], device=batch.tokens.device)
    return batch.rows[(batch.query_start_loc[1:-1] <= tokens[:, None]).sum(1)]


def rotated(x: Tensor, rotation: Tensor, trailing: bool) -> Tensor:
    """Apply RoPE to x [..., size], given cosines and sines [..., 2, pairs]. See `Pooling`."""
    cos, sin = rotation.unbind(-2)
    dims = 2 * rotation.shape[-1]
    if trailing:
        one, other = x[..., -dims:].unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([one * cos - other * sin, other * cos + one * sin], -1)
        return torch.cat([x[..., :-dims], turned.flatten(-2)], -1)
    one, other = x[..., :dims].chunk(2, -1)
    return torch.cat([one * cos - other * sin, other * cos + one * sin, x[..., dims:]], -1)


def write_entries(cache: Tensor, slots: Tensor, entries: Tensor) -> None:
    """`write_slots` for float32 entries, which saturate in an 8-bit cache."""
    if cache.itemsize > 1:
        write_slots(cache, slots, entries.to(cache.dtype))
        return
    largest = torch.finfo(cache.dtype).max
    entries = entries.clamp(-largest, largest).to(cache.dtype)
    write_slots(cache.view(torch.uint8), slots, entries.view(torch.uint8))
