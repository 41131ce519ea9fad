"""Each operation the slow and obvious way, in float64, one sequence or line at a time."""

import numpy as np
import torch

# The tests' own, so that no change to the product's start-up check can loosen them.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def exact(tensor):
    return tensor.cpu().double()


def assert_matches(found, wanted):
    tolerance = TOLERANCE[found.dtype]
    torch.testing.assert_close(exact(found), wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def worst_row_error(found, wanted):
    """The largest norm of a row's error, over the row's own. A NaN that both have is no error."""
    found, wanted = exact(found), exact(wanted)
    is_same = (found == wanted) | (found.isnan() & wanted.isnan())
    errors = (found - wanted).masked_fill(is_same, 0).norm(dim=-1)
    sizes = wanted.nan_to_num(0).norm(dim=-1).clamp(min=1e-30)
    return float((errors / sizes).nan_to_num(torch.inf).max())


def rms_norm(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def rotate(x, angles):
    """[tokens, heads, head_dim], as complex numbers made of the halves of a head's start."""
    pairs = angles.shape[1]
    real, imaginary, rest = x.tensor_split([pairs, 2 * pairs], -1)
    turned = torch.complex(real, imaginary) * torch.exp(1j * angles[:, None])
    return torch.cat([turned.real, turned.imag, rest], -1)


def attention(queries, cache, batch, spec, sinks=None):
    """The real tokens' results."""
    queries, cache, size = exact(queries), exact(cache), batch.block_size
    starts, table = batch.query_start_loc.tolist(), batch.block_table.tolist()
    group = queries.shape[1] // cache.shape[2]
    results = []
    for i, (row, length) in enumerate(
        zip(batch.rows.tolist(), batch.seq_lens.tolist(), strict=True)
    ):
        q = queries[starts[i] : starts[i + 1]]
        slots = [table[row][key // size] * size + key % size for key in range(length)]
        k, v = cache[slots].repeat_interleave(group, 2).unbind(1)
        scores = torch.einsum("qhd,khd->hqk", q, k) * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        distance = torch.arange(length - len(q), length)[:, None] - torch.arange(length)
        if spec.causal:
            scores[:, distance < 0] = -torch.inf
        if spec.window:
            scores[:, distance.abs() >= spec.window] = -torch.inf
        if sinks is not None:
            scores = torch.cat([scores, exact(sinks)[:, None, None].expand(-1, len(q), 1)], -1)
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], v))
    return torch.cat(results)


def adapted(y, x, weights, slots, ranks):
    y, x, down, up = exact(y).clone(), exact(x), exact(weights.down), exact(weights.up)
    for token, slot in enumerate(slots):
        if slot >= 0:
            lines = slice(ranks[slot])
            for part, outputs in enumerate(torch.arange(y.shape[1]).split(weights.parts)):
                y[token, outputs] += (down[slot, lines, part] @ x[token]) @ up[slot, lines, outputs]
    return y


def survivors(logits, how):
    """Which of a line's tokens may be drawn."""
    scores = exact(logits).numpy() / how.temperature
    weights = np.exp(scores - scores.max())
    kept = weights >= how.min_p
    if 0 < how.top_k < len(scores):
        kept &= scores >= np.sort(scores)[-how.top_k]
    if how.top_p < 1:
        order = np.argsort(-scores)
        mass = np.cumsum((weights * kept)[order])
        kept &= scores >= scores[order[np.searchsorted(mass, how.top_p * mass[-1])]]
    return kept


def gumbel_noise(key, position, vocabulary):
    def mix(x):
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            x = (x % 2**32 ^ x % 2**32 >> shift) * factor % 2**32
        return x

    first = mix(mix(position) ^ key[0] % 2**32)
    second = mix(first + key[1])
    bits = mix(mix(np.arange(vocabulary, dtype=np.uint64) + first) ^ second)
    return -np.log(-np.log1p(-(bits % 2**31 + 0.5) / 2**31))


def sample(logits, draw, lines):
    tokens = []
    for line, row, how in zip(logits, draw.rows.tolist(), lines, strict=True):
        scores = exact(line).numpy()
        if how.temperature > 0:
            noise = gumbel_noise(
                draw.noise_keys[row].tolist(), int(draw.positions[len(tokens)]), len(line)
            )
            scores = np.where(survivors(line, how), scores / how.temperature + noise, -np.inf)
        tokens.append(int(scores.argmax()))
    return tokens
