"""The calls that start-up checks for a shard, each named for the message if its result is wrong."""

from collections.abc import Iterator

import msgspec
import torch
from torch import Tensor

from aioinfer.checkpoint.sharding import Shard
from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import Kernels
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.matrix_cases import matrix_results
from aioinfer.messages import Sampling, Speculation

# (new tokens, length): a decode that is split, one that is not, a short chunk and a long one.
_SEQUENCES = [(1, 300), (1, 5), (3, 40), (37, 150)]
_WINDOW = 100  # a longer one runs the same code, and would hide none of those keys
_SLOTS = [1, -1, 0, 1] * 17  # slot 1 has more tokens than one program takes
_RANKS = [3, 40]  # a higher one runs no other code, and is slow on the host


def kernel_results(
    kernels: Kernels, shard: Shard, cases: Cases, adapter_rank: int, speculation: Speculation | None
) -> Iterator[tuple[str, Tensor]]:
    """Run each kernel in the variants that this shard uses, so that none is compiled in vain."""
    spec, heads, kv_heads = shard.spec, len(shard.heads), len(shard.kv_heads)
    batch, cache = cases.batch(_SEQUENCES, kv_heads, spec.head_dim, padding=2)
    tokens, real = len(batch.tokens), sum(count for count, _ in _SEQUENCES)

    attend = kernels.plan_attention(batch)
    layers = [spec.layers[index] for index in shard.layers]
    for layer in dict.fromkeys(_shortened(layer) for layer in layers):
        yield "attention", attend(cases.normal(tokens, heads, spec.head_dim), cache, layer)[:real]
    if adapter_rank:
        yield from (("an adapter", y) for y in _adapted(kernels, shard, cases, adapter_rank))
    if spec.encoder is not None:
        return

    yield from matrix_results(kernels, shard, cases)
    norm_dtype = torch.float32 if spec.norm_offset else None
    if not spec.learned_positions:
        yield from _norms_and_gate(kernels, shard, cases, norm_dtype)

    ropes = (None if layer.rope is None else spec.ropes[layer.rope] for layer in layers)
    for pairs in dict.fromkeys(len(rope.frequencies) if rope else 0 for rope in ropes):
        qkv = cases.normal(tokens, heads + 2 * kv_heads, spec.head_dim)
        angles = cases.normal(max(n for _, n in _SEQUENCES), pairs, dtype=torch.float32)
        cos_sin_cache = torch.stack([angles.cos(), angles.sin()], 1) if pairs else None
        qk_norm = cases.normal(2, spec.head_dim, dtype=norm_dtype) * 0.5 if spec.qk_norm else None
        queries = kernels.rope_and_cache(qkv, batch, cos_sin_cache, cache, qk_norm, spec.norm_eps)
        yield "RoPE", queries[:real]
        yield "the KV cache", cache

    if shard.parallel.is_last_stage and spec.head == "tokens":
        for lines in (
            [Sampling(temperature=0)],
            [Sampling(temperature=1.5)],
            [Sampling(top_p=0.5), Sampling(temperature=2, top_k=20, min_p=0.01)],
        ):
            logits = cases.normal(len(lines), spec.vocab_size, dtype=torch.float32)
            yield "a sampled token", kernels.sample(logits, cases.draw(lines))
        if speculation is not None:
            table = (cases.normal(2, 3000, dtype=torch.float32) > 0).int()
            yield (
                "a draft",
                kernels.look_up(table, cases.ints([1, 0]), cases.ints([2500, 9]), speculation),
            )


def _shortened(layer: AttentionSpec) -> AttentionSpec:
    window = layer.window and min(layer.window, _WINDOW)
    return msgspec.structs.replace(layer, window=window, rope=None)


def _norms_and_gate(
    kernels: Kernels, shard: Shard, cases: Cases, norm_dtype: torch.dtype | None
) -> Iterator[tuple[str, Tensor]]:
    spec, size = shard.spec, shard.spec.hidden_size
    for residual in None, cases.normal(3, size):
        x, weight = cases.normal(3, size), cases.normal(size, dtype=norm_dtype)
        yield "RMSNorm", torch.stack(kernels.add_rms_norm(x, residual, weight, spec.norm_eps))
    gate_up = cases.normal(3, 2 * len(shard.mlp))
    if spec.activation == "gelu_tanh":
        yield "GELU", kernels.gelu_multiply(gate_up)
    else:
        yield "SiLU", kernels.silu_multiply(gate_up)


def _adapted(kernels: Kernels, shard: Shard, cases: Cases, most_rank: int) -> Iterator[Tensor]:
    hidden, mlp = shard.spec.hidden_size, len(shard.mlp)
    queries, keys = (len(heads) * shard.spec.head_dim for heads in (shard.heads, shard.kv_heads))
    ranks = [min(rank, most_rank) for rank in _RANKS]
    adapt = kernels.plan_adapters(cases.ints(_SLOTS), cases.ints(ranks))
    for inputs, parts in (
        (hidden, (queries, keys, keys)),
        (queries, (hidden,)),
        (hidden, (mlp, mlp)),
        (mlp, (hidden,)),
    ):
        y, x = cases.normal(len(_SLOTS), sum(parts)), cases.normal(len(_SLOTS), inputs)
        adapt(y, x, cases.low_rank(ranks, most_rank, inputs, parts))
        yield y
