"""Gumbel-max sampling. The noise is a hash of (key, position, token), so it has no RNG state."""

import numpy as np
import torch
from torch import Tensor

from aioinfer.kernels.batch import SamplingMetadata

_TOP_WEIGHT = 2.0**40  # of a row's likeliest token, so that any vocabulary's sum fits in int64


def sample(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    if not metadata.random:
        return logits.max(-1).indices.int()
    greedy = metadata.settings[metadata.rows, :1] == 0
    noise = gumbel_noise(metadata.noise_keys[metadata.rows], metadata.positions, logits.shape[1])
    return tempered(logits, metadata).add_(noise.masked_fill_(greedy, 0)).max(-1).indices.int()


def tempered(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """Apply temperature, top-k, top-p and min-p. A greedy request's logits stay as they are."""
    temperature, top_k, top_p, min_p = metadata.settings[metadata.rows].chunk(4, 1)
    greedy = temperature == 0
    scaled = logits * temperature.masked_fill(greedy, 1).reciprocal()
    if metadata.filtered:
        cutoff = _cutoff(scaled, top_k, top_p, min_p).masked_fill_(greedy, -torch.inf)
        scaled.masked_fill_(scaled < cutoff, -torch.inf)
    return scaled


def gumbel_noise(keys: Tensor, positions: Tensor, vocabulary: int) -> Tensor:
    """From int32 keys [batch, 2] and positions [batch] to float32 noise [batch, vocabulary]."""
    first = _mix(_mix(positions.clone()) ^ keys[:, 0])
    second = _mix(first + keys[:, 1])
    tokens = torch.arange(vocabulary, dtype=torch.int32, device=keys.device)
    bits = _mix(_mix(tokens + first[:, None]).bitwise_xor_(second[:, None]))
    # Winners come from the small end of `uniform`, where float32 keeps all 31 bits.
    uniform = (bits & 0x7FFFFFFF).float().add_(0.5).mul_(2**-31).clamp_(max=1 - 2**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in place. The masks make torch's signed shifts unsigned."""
    x.bitwise_xor_((x >> 16) & 0xFFFF).mul_(0x85EBCA6B - 2**32)
    x.bitwise_xor_((x >> 13) & 0x7FFFF).mul_(0xC2B2AE35 - 2**32)
    return x.bitwise_xor_((x >> 16) & 0xFFFF)


def _cutoff(scaled: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """The lowest logit that survives min-p and top-k, and then top-p. Ties survive."""
    if scaled.is_cpu:  # numpy's vectorised sort is many times faster than torch's
        ordered = torch.from_numpy(np.sort(scaled.numpy())).flip(-1)
    else:
        ordered = scaled.sort(descending=True).values
    vocabulary = scaled.shape[1]
    kth = torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long() - 1
    floor = torch.maximum(ordered.gather(1, kth), ordered[:, :1] + min_p.log())
    # A sum of integers is the same in any order, and a GPU's order depends on the batch.
    weights = (ordered - ordered[:, :1]).exp_().masked_fill_(ordered < floor, 0)
    mass = weights.mul_(_TOP_WEIGHT).long().cumsum_(-1)
    wanted = (top_p.double() * mass[:, -1:]).long()
    last = torch.searchsorted(mass, wanted).clamp_(max=vocabulary - 1)
    return torch.where(top_p < 1, torch.maximum(ordered.gather(1, last), floor), floor)
