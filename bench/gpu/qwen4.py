"""Qwen4's own kernels against torch's, at the sizes of Qwen3.8-Flash-Next on one card."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import Kernels, reference, triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.gated_residual import Injection
from aioinfer.kernels.ngrams import NgramTable
from aioinfer.kernels.shapes.compression import rotations
from aioinfer.kernels.shapes.ngrams import NgramShape
from aioinfer.kernels.shapes.sparse_attention import SparseAttentionShape
from aioinfer.layers.host_memory import HostMemory, mapped
from bench.gpu.attention import Group, paged_batch
from bench.gpu.ceilings import random
from bench.gpu.comparison import Call, Case, compare
from bench.gpu.parts import Options
from bench.report import Row

_STREAMS = 4
_ATTENTION = SparseAttentionShape(heads=24, kv_heads=2, head_dim=256, top_k=512, tokens_per_entry=4)
_TOY_ATTENTION = SparseAttentionShape(heads=2, kv_heads=1, head_dim=16, top_k=2, tokens_per_entry=4)
_STEPS = {
    "decode 1 x 32k": Group(1, 1, 32768),
    "decode 64 x 4k": Group(64, 1, 4096),
    "prefill 4k": Group(1, 4096, 4096),
}


def run(options: Options) -> Iterator[Row]:
    cases = Cases(torch.device(options.device), getattr(torch, options.model.dtype))
    steps = {"turn": Group(1, 2, 32)} if options.toy else _STEPS
    return compare(
        options,
        (
            case(options, cases, name, step)
            for case in (_norm, _mix, _queries, _attention, _ngrams)
            for name, step in steps.items()
        ),
    )


def _sizes(options: Options, step: Group) -> tuple[int, int, int]:
    """The step's tokens, the hidden size, and the bytes of a value."""
    dtype: torch.dtype = getattr(torch, options.model.dtype)
    return step.sequences * step.queries, 32 if options.toy else 2560, dtype.itemsize


def _norm(options: Options, cases: Cases, name: str, step: Group) -> Case:
    tokens, hidden, itemsize = _sizes(options, step)

    def make() -> tuple[Call, Call]:
        injection = Injection(random(options, tokens, hidden), random(options, tokens, _STREAMS))
        weight = random(options, _STREAMS, hidden).float()
        inputs = random(options, tokens, _STREAMS, hidden), injection, weight, 1e-6
        return partial(triton.inject_and_norm, *inputs), partial(reference.inject_and_norm, *inputs)

    size = (tokens * (3 * _STREAMS + 1) * itemsize + 4 * _STREAMS) * hidden
    return Case(f"inject and norm, {name}", make, size)


def _mix(options: Options, cases: Cases, name: str, step: Group) -> Case:
    tokens, hidden, itemsize = _sizes(options, step)
    rank = hidden // 8

    def make() -> tuple[Call, Call]:
        weight = random(options, _STREAMS * hidden, rank) * rank**-0.5
        inputs = random(options, tokens, _STREAMS, hidden), random(options, tokens, rank), weight
        return lambda: [triton.mix_streams(*inputs)], lambda: [reference.mix_streams(*inputs)]

    size = (_STREAMS * rank + tokens * (_STREAMS + 1)) * hidden * itemsize
    return Case(f"mix streams, {name}", make, size, 2 * tokens * _STREAMS * hidden * rank)


def _queries(options: Options, cases: Cases, name: str, step: Group) -> Case:
    tokens, _, itemsize = _sizes(options, step)

    def make() -> tuple[Call, Call]:
        table = rotations(cases, tokens, 64)
        weight = random(options, 128).float()
        inputs = random(options, tokens, 4, 128), cases.ints(range(tokens)), table, weight, 1e-6
        return lambda: [triton.norm_and_rotate(*inputs)], lambda: [
            reference.norm_and_rotate(*inputs)
        ]

    return Case(f"indexer's queries, {name}", make, tokens * (2 * 4 * 128 * itemsize + 4 * 64))


def _attention(options: Options, cases: Cases, name: str, step: Group) -> Case:
    """torch has the easier job, since its keys are contiguous and its mask is made beforehand."""
    shape = _TOY_ATTENTION if options.toy else _ATTENTION
    tokens, _, itemsize = _sizes(options, step)
    batch, [slots] = paged_batch(options, [step])
    selected = cases.ints([*shape.selections([(step.queries, step.context)])] * step.sequences)
    keys_seen = selected <= batch.positions[:, None]
    mask = keys_seen.new_zeros((tokens, step.context + shape.width))
    mask = mask.scatter_(1, selected.long(), keys_seen)[:, : step.context]
    spec = AttentionSpec(scale=shape.head_dim**-0.5)

    def make() -> tuple[Call, Call]:
        queries = random(options, tokens, shape.heads, shape.head_dim)
        cache = random(options, slots.numel(), 2, shape.kv_heads, shape.head_dim)
        attend = triton.plan_sparse_attention(batch)
        keys, values = cache[slots].permute(2, 0, 3, 1, 4).contiguous()
        by_head = queries.unflatten(0, (step.sequences, -1)).transpose(1, 2)

        def in_torch() -> list[Tensor]:
            seen = mask.unflatten(0, (step.sequences, 1, -1))
            output = torch.nn.functional.scaled_dot_product_attention(
                by_head, keys, values, seen, enable_gqa=True
            )
            return [output.transpose(1, 2).flatten(0, 1)]

        return lambda: [attend(queries, cache, spec, selected)], in_torch

    keys_read = step.sequences * min(step.context, step.queries * shape.width)
    size = 2 * (keys_read * shape.kv_heads + tokens * shape.heads) * shape.head_dim * itemsize
    flops = 4 * int(keys_seen.sum()) * shape.heads * shape.head_dim
    return Case(f"sparse attention, {name}", make, size, flops)


def _ngrams(options: Options, cases: Cases, name: str, step: Group) -> Case:
    """The table is in host memory, so the bus is the limit and not the card's bandwidth."""
    tokens, hidden, itemsize = _sizes(options, step)
    dtype: torch.dtype = getattr(torch, options.model.dtype)
    shape = NgramShape(
        longest=3, heads=16, size=hidden // 16, format="dense", dense_dtype=options.model.dtype
    )
    rows_per_head = 50 if options.toy else 100_003
    host = HostMemory().zeros((shape.heads * rows_per_head, shape.size), dtype)
    table = NgramTable(mapped(host.uniform_(1, 2), torch.device(options.device)))
    sequences = [(step.queries, step.queries + 2)] * step.sequences

    def make() -> tuple[Call, Call]:
        batch = shape.batch(cases, sequences, vocab_size=200_000)
        hashing = shape.hashing(cases, rows_per_head)

        def call(kernels: Kernels) -> list[Tensor]:
            return [kernels.embed_ngrams(batch, hashing, table, dtype)[:tokens]]

        return partial(call, triton), partial(call, reference)

    return Case(f"n-grams from the host, {name}", make, 2 * tokens * hidden * itemsize)
