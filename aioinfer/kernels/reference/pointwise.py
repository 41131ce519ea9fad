"""The operations that treat each token by itself."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.kernels.batch import Batch
from aioinfer.specs.mlp import Activation


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    residual = x if residual is None else residual.add_(x)
    return _rms_norm(residual, weight, eps), residual


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)


def rope_and_cache(
    qkv: Tensor,
    batch: Batch,
    cos_sin_cache: Tensor | None,
    cache: Tensor,
    qk_norm: Tensor | None,
    eps: float,
) -> Tensor:
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = cache.shape[2]
    heads = all_heads - 2 * kv_heads
    if qk_norm is not None:
        for part, weight in zip(qkv.split([heads, kv_heads, kv_heads], 1), qk_norm, strict=False):
            part.copy_(_rms_norm(part, weight, eps))

    if cos_sin_cache is not None:
        first, second = qkv[:, : heads + kv_heads, : 2 * cos_sin_cache.shape[2]].chunk(2, -1)
        cos, sin = cos_sin_cache.index_select(0, batch.positions).chunk(2, 1)
        rotated_first = (first * cos).addcmul_(second, sin, value=-1)
        second.copy_((second * cos).addcmul_(first, sin))
        first.copy_(rotated_first)

    entries = qkv[:, heads:].view(tokens, 2, kv_heads, head_dim)
    if cache.dtype != qkv.dtype:  # torch's own cast may overflow to NaN or infinity
        largest = torch.finfo(cache.dtype).max
        entries = entries.clamp(-largest, largest).to(cache.dtype).view(torch.uint8)
        cache = cache.view(torch.uint8)
    write_slots(cache, batch.slot_mapping, entries)
    return qkv[:, :heads]


def write_slots(cache: Tensor, slots: Tensor, entries: Tensor) -> None:
    """`cache[slots] = entries`, leaving out padding.

    Counting the padding would wait for the device, which a CUDA graph cannot do. So padding tokens
    repeat one real token's write. If there is no real token, they write back what the first slot
    holds.
    """
    highest, token = slots.max(0, keepdim=True)
    slot = highest.clamp(min=0)
    per_token = (-1, *[1] * (entries.dim() - 1))
    repeated = torch.where(highest.view(per_token) < 0, cache[slot], entries[token])
    real = slots >= 0
    cache[torch.where(real, slots, slot)] = torch.where(real.view(per_token), entries, repeated)


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.kind == "relu2":
        return F.relu(x).square_()
    gate, up = x.chunk(2, -1)
    if activation.kind in ("clamped_silu", "swiglu_oai"):
        gate = gate.clamp(max=activation.limit)
        up = up.clamp(-activation.limit, activation.limit)
    if activation.kind == "swiglu_oai":
        return (gate * activation.alpha).sigmoid_().mul_(gate).mul_(up + 1)
    gate = F.gelu(gate, approximate="tanh") if activation.kind == "gelu_tanh" else F.silu(gate)
    return gate.mul_(up)
