"""DeepSeek V4's attention and compressor, at one rank's share of V4-Flash with -tp 4."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from aioinfer.kernels import Kernels, reference, triton
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.compressed_attention import Entries, SharedKVWeights, Window
from aioinfer.kernels.compression import CompressorWeights, Pooling
from bench.gpu.attention import Group, paged_batch
from bench.gpu.ceilings import random
from bench.gpu.comparison import Call, Case, compare
from bench.gpu.parts import Options
from bench.report import Row

_STEPS = {
    "decode 1 x 32k": Group(1, 1, 32768),
    "decode 64 x 4k": Group(64, 1, 4096),
    "prefill last 2k of 8k": Group(1, 2048, 8192),
}
_HEADS = 16
_HEAD_DIM = 512
_ROPE_DIM = 64
_WINDOW = 128
_TOP_K = 512
_SPARSE_RATIO = 4
_HEAVY_RATIO = 128


def run(options: Options) -> Iterator[Row]:
    steps = {"decode": Group(1, 1, 128)} if options.toy else _STEPS
    itemsize = getattr(torch, options.model.dtype).itemsize
    cases = []
    for (step, group), ratio in product(steps.items(), (_SPARSE_RATIO, _HEAVY_RATIO)):
        tokens = group.sequences * group.queries
        entries = group.context // ratio
        seen = _WINDOW + _chosen(group, ratio)
        distinct = min(tokens * seen, group.sequences * (_WINDOW + group.queries + entries))
        size = (distinct + 2 * tokens * _HEADS) * _HEAD_DIM * itemsize
        flops = 4 * tokens * _HEADS * seen * _HEAD_DIM
        make = partial(_attention, options, group, ratio)
        cases.append(Case(f"attention by {ratio}, {step}", make, size, flops))

        pooling = _pooling(ratio)
        pooled = group.sequences * -(-group.queries // ratio) * pooling.span
        size = (2 * tokens * pooling.width + 2 * pooled * _HEAD_DIM) * itemsize
        make = partial(_compressor, options, group, pooling)
        cases.append(Case(f"compressor by {ratio}, {step}", make, size))
    return compare(options, cases)


def _chosen(group: Group, ratio: int) -> int:
    """The entries that a step's last token attends to."""
    entries = group.context // ratio
    return min(entries, _TOP_K) if ratio == _SPARSE_RATIO else entries


def _pooling(ratio: int) -> Pooling:
    return Pooling(
        size=_HEAD_DIM,
        tokens_per_entry=ratio,
        gated=True,
        overlap=ratio == _SPARSE_RATIO,
        norm_eps=1e-6,
        rope_dim=_ROPE_DIM,
        rope_trailing=True,
    )


def _batches(options: Options, group: Group, ratio: int) -> tuple[Batch, Batch, Tensor]:
    """The batch of a cache of tokens, the batch of a compressed cache, and that cache."""
    batch, [slots] = paged_batch(options, [group])
    step = min(ratio, batch.block_size)
    own = replace(batch, slot_mapping=batch.slot_mapping // step, tokens_per_entry=ratio)
    return batch, own, random(options, slots.numel() // step, _HEAD_DIM)


def _rotations(options: Options, group: Group) -> Tensor:
    angles = random(options, group.context, _ROPE_DIM // 2).float()
    return torch.stack([angles.cos(), angles.sin()], 1)


def _attention(options: Options, group: Group, ratio: int) -> tuple[Call, Call]:
    batch, own, cache = _batches(options, group, ratio)
    tokens = len(batch.tokens)
    window = Window(batch, random(options, group.sequences * group.context, _HEAD_DIM), _WINDOW)
    selected = None
    if ratio == _SPARSE_RATIO:  # a random choice among the entries that every token sees
        visible = (group.context - group.queries + 1) // ratio
        order = torch.rand(tokens, visible, device=cache.device).argsort(1)
        selected = order[:, :_TOP_K].sort().values.int()
    weights = SharedKVWeights(
        random(options, _HEAD_DIM).float(),
        random(options, _HEADS).float(),
        _rotations(options, group),
        1e-6,
    )
    queries = random(options, tokens, _HEADS, _HEAD_DIM)
    kv = random(options, tokens, _HEAD_DIM)
    entries = Entries(own, cache, selected)
    # torch's form counts the entries on the host, unless it is given a list of them.
    every = torch.arange(_chosen(group, ratio), device=cache.device).expand(tokens, -1)
    listed = Entries(own, cache, every if selected is None else selected)
    return (
        lambda: [triton.compressed_attention(queries, kv, weights, window, entries)],
        lambda: [reference.compressed_attention(queries, kv, weights, window, listed)],
    )


def _compressor(options: Options, group: Group, pooling: Pooling) -> tuple[Call, Call]:
    batch, own, cache = _batches(options, group, pooling.tokens_per_entry)
    tail = random(options, group.sequences * group.context, pooling.width)
    x = random(options, len(batch.tokens), pooling.width)
    weights = CompressorWeights(
        random(options, pooling.tokens_per_entry, pooling.channels).float(),
        random(options, _HEAD_DIM).float(),
        _rotations(options, group),
    )

    def compress(kernels: Kernels, cache: Tensor) -> list[Tensor]:
        kernels.compress_and_cache(x, pooling, weights, batch, tail, own, cache)
        return [cache]

    return partial(compress, triton, cache), partial(compress, reference, cache.clone())
