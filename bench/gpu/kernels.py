"""The kernels other than attention, against their references in plain torch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from aioinfer.kernels import Kernels, reference, triton
from aioinfer.kernels.batch import Batch, SamplingMetadata
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.hyper_connection import HyperConnectionSpec
from aioinfer.kernels.shapes.hyper_connection import HyperConnectionShape
from aioinfer.specs.mlp import Activation
from bench.gpu.attention import Group, paged_batch
from bench.gpu.ceilings import random
from bench.gpu.comparison import Call, Case, compare
from bench.gpu.parts import Options
from bench.report import Row

_EPS = 1e-5

_GATES = {"SiLU": Activation("silu"), "GELU": Activation("gelu_tanh")}
# Temperature, top-k, top-p and min-p.
_SAMPLING = {"greedy": (0, 0, 1, 0), "random": (0.8, 0, 1, 0), "top-p": (0.8, 0, 0.9, 0)}


def run(options: Options) -> Iterator[Row]:
    token_counts, line_counts = ([4], [2]) if options.toy else ([1, 256, 2048], [1, 256])
    cases = [case(options, n) for case in (_norm, _hyper_connection, _rope) for n in token_counts]
    cases += [_gated(options, n, *each) for each in _GATES.items() for n in token_counts]
    cases += [_sample(options, kind, lines) for kind in _SAMPLING for lines in line_counts]
    return compare(options, cases)


def _bytes(options: Options, values: int) -> int:
    dtype: torch.dtype = getattr(torch, options.model.dtype)
    return values * dtype.itemsize


def _norm(options: Options, tokens: int) -> Case:
    width = options.model.hidden_size

    def make() -> tuple[Call, Call]:
        (x, residual), weight = random(options, 2, tokens, width), random(options, width)
        return (
            partial(triton.add_rms_norm, x, residual.clone(), weight, _EPS),
            partial(reference.add_rms_norm, x, residual, weight, _EPS),
        )

    return Case(f"add + RMSNorm x {tokens}", make, _bytes(options, (4 * tokens + 1) * width))


def _hyper_connection(options: Options, tokens: int) -> Case:
    width = options.model.hidden_size
    spec = HyperConnectionSpec(streams=4, sinkhorn_iterations=20, eps=1e-6, norm_eps=_EPS)

    def make() -> tuple[Call, Call]:
        x = random(options, tokens, width)
        weights = HyperConnectionShape(size=width, spec=spec).weights(Cases(x.device, x.dtype))
        streams = random(options, tokens, spec.streams, width)
        _, residual = reference.hyper_connect(streams, None, weights, spec)

        def call(kernels: Kernels) -> list[Tensor]:
            normed, updated = kernels.hyper_connect(x, residual, weights, spec)
            return [normed, updated.values]

        return partial(call, triton), partial(call, reference)

    size = _bytes(options, 2 * tokens * (1 + spec.streams) * width)
    return Case(f"hyper-connection x {tokens}", make, size + 4 * spec.gates * spec.streams * width)


def _rope(options: Options, tokens: int) -> Case:
    model = options.model
    kv_heads, head_dim = model.num_key_value_heads, model.head_dim
    all_heads = model.num_attention_heads + 2 * kv_heads
    context = max(tokens, 16)
    batch, _ = paged_batch(options, [Group(1, tokens, context)])
    # The reference reads `starts` on the host, which a graph allows only if it is there already.
    host_batch = replace(batch, query_start_loc=batch.query_start_loc.cpu())

    def make() -> tuple[Call, Call]:
        qkv = random(options, tokens, all_heads, head_dim)
        cache = random(options, context, 2, kv_heads, head_dim)
        angles = 10 * random(options, context, head_dim // 2).float()
        cos_sin_cache = torch.stack([angles.cos(), angles.sin()], 1)

        def call(kernels: Kernels, batch: Batch, qkv: Tensor, cache: Tensor) -> list[Tensor]:
            return [kernels.rope_and_cache(qkv, batch, cos_sin_cache, cache, None, _EPS), cache]

        return (
            partial(call, triton, batch, qkv.clone(), cache.clone()),
            partial(call, reference, host_batch, qkv, cache),
        )

    size = _bytes(options, 2 * tokens * all_heads * head_dim) + 4 * tokens * head_dim
    return Case(f"RoPE + cache x {tokens}", make, size)


def _gated(options: Options, tokens: int, name: str, activation: Activation) -> Case:
    width = options.model.intermediate_size

    def make() -> tuple[Call, Call]:
        gate_up = random(options, tokens, 2 * width)
        return (
            lambda: [triton.activate(gate_up, activation)],
            lambda: [reference.activate(gate_up, activation)],
        )

    return Case(f"{name}-multiply x {tokens}", make, _bytes(options, 3 * tokens * width))


def _sample(options: Options, kind: str, lines: int) -> Case:
    vocabulary, device = options.model.vocab_size, options.device
    rows = torch.arange(lines, dtype=torch.int32, device=device)
    draw = SamplingMetadata(
        rows=rows,
        positions=rows + 100,
        noise_keys=torch.randint(2**31 - 1, (lines, 2), dtype=torch.int32, device=device),
        settings=torch.tensor([_SAMPLING[kind]] * lines, dtype=torch.float32, device=device),
        random=kind != "greedy",
        filtered=kind == "top-p",
    )

    def make() -> tuple[Call, Call]:
        logits = 3 * torch.randn(lines, vocabulary, device=device)
        return lambda: [triton.sample(logits, draw)], lambda: [reference.sample(logits, draw)]

    # Both sides draw the same noise, but rounding may decide a near tie either way.
    tolerance = 0.01 if draw.random else None
    return Case(f"sample {kind} x {lines}", make, 4 * lines * vocabulary, tolerance=tolerance)
