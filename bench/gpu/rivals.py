"""One layer's work for 8,192 new tokens, at the shapes where other servers' kernels were timed.

`targets.py` has those times. Each kernel here is checked against torch first, as in other parts.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.quantized import Layout, dequantize
from aioinfer.kernels.triton.tiling import gpu_of
from bench.gpu import latent, matrices
from bench.gpu.attention import Group, paged_batch
from bench.gpu.ceilings import random
from bench.gpu.comparison import Call, Case, compare
from bench.gpu.parts import Options
from bench.report import Row

_WIDE_HEADS, _WIDE_KV_HEADS, _WIDE_DIM = 16, 2, 256  # Qwen3.6-35B-A3B's, as the experts are
_EXPERTS = matrices.Experts(number=256, top_k=8, hidden=2048, size=512)
_TOY_EXPERTS = matrices.Experts(number=4, top_k=2, hidden=128, size=128)


def run(options: Options) -> Iterator[Row]:
    cases = Cases(torch.device(options.device), getattr(torch, options.model.dtype))
    tokens = 16 if options.toy else 8192
    has_nvfp4 = options.toy or gpu_of(torch.device(options.device)).capability >= 100

    def all_cases() -> Iterator[Case]:
        prompt = Group(1, tokens, tokens)
        yield latent.prefill_case(options, "latent attention", prompt)
        yield latent.indexer_case(options, "sparse indexer", Group(1, tokens, 4 * tokens))
        yield _wide_heads_case(options, prompt)
        experts = _TOY_EXPERTS if options.toy else _EXPERTS
        names = {tokens: "FP8 experts"}
        yield from matrices.expert_cases(options, cases, "FP8 blocks", experts, names)
        if has_nvfp4:
            yield _nvfp4_case(options, cases, tokens)

    yield from compare(options, all_cases())
    if not has_nvfp4:
        yield Row("NVFP4", note="NVFP4's 4-bit product was not run: it needs a Blackwell card.")


def _wide_heads_case(options: Options, prompt: Group) -> Case:
    def make() -> tuple[Call, Call]:
        batch, [slots] = paged_batch(options, [prompt])
        queries = random(options, prompt.queries, _WIDE_HEADS, _WIDE_DIM)
        cache = random(options, prompt.context, 2, _WIDE_KV_HEADS, _WIDE_DIM)
        attend, spec = triton.plan_attention(batch), AttentionSpec(scale=_WIDE_DIM**-0.5)
        keys, values = cache[slots].permute(2, 0, 3, 1, 4).contiguous()

        def in_torch() -> list[Tensor]:
            by_head = F.scaled_dot_product_attention(
                queries.transpose(0, 1)[None], keys, values, is_causal=True, enable_gqa=True
            )
            return [by_head[0].transpose(0, 1)]

        return lambda: [attend(queries, cache, spec)], in_torch

    values = 2 * prompt.queries * (_WIDE_HEADS + _WIDE_KV_HEADS) * _WIDE_DIM
    size = values * getattr(torch, options.model.dtype).itemsize
    return Case("heads of 256", make, size, 4 * prompt.pairs * _WIDE_HEADS * _WIDE_DIM)


def _nvfp4_case(options: Options, cases: Cases, tokens: int) -> Case:
    outputs, inputs = (64, 64) if options.toy else (16_384, 4096)
    layout, dtype = Layout("nvfp4", 16, float4_inputs=True), getattr(torch, options.model.dtype)

    def make() -> tuple[Call, Call]:
        weight, x = cases.quantized(layout, outputs, inputs), cases.coarse(tokens, inputs, layout)
        dense = dequantize(weight, dtype)
        return lambda: [triton.multiply(x, weight, None)], lambda: [F.linear(x, dense)]

    size = outputs * inputs * 9 // 16 + tokens * (outputs + inputs) * dtype.itemsize
    return Case("NVFP4", make, size, 2 * tokens * outputs * inputs)
