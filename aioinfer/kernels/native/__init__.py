"""The kernels for a CPU, on float32 activations: C where that is faster, and otherwise torch."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import Adapt, Attend, AttendSelected, Convolve, Scan, reference
from aioinfer.kernels.batch import Batch, LowRank
from aioinfer.kernels.hyper_connection import HyperConnectionSpec, HyperConnectionWeights, Streams
from aioinfer.kernels.native import stacked
from aioinfer.kernels.native.binding import CStruct, address, bind
from aioinfer.kernels.native.packed import Packer
from aioinfer.kernels.native.tape import as_one_call, planned_in_each_call
from aioinfer.kernels.quantized import ExpertWeights, Weight
from aioinfer.kernels.recurrence import L2_EPS, ScanInputs
from aioinfer.kernels.reference.mla import sequence_per_token
from aioinfer.specs.mlp import Activation

_CACHE_DTYPES = torch.float32, torch.bfloat16
_FLOAT_BYTES = 4
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
# `gated` computes x * sigmoid(slope * x + bend * x ** 3). These are each activation's two factors.
_GATES = {"silu": (1, 0), "gelu_tanh": (_GELU_SLOPE, 0.044715 * _GELU_SLOPE)}


class Native:
    """The C kernels. Tables, weights and the fields of a batch must be contiguous."""

    sample = staticmethod(reference.sample)
    look_up = staticmethod(reference.look_up)
    route = staticmethod(reference.route)
    rope_and_cache_latent = staticmethod(as_one_call(reference.rope_and_cache_latent))
    plan_latent_attention = staticmethod(planned_in_each_call(reference.plan_latent_attention))
    plan_indexer = staticmethod(planned_in_each_call(reference.plan_indexer))
    merge_attention = staticmethod(reference.merge_attention)
    merge_candidates = staticmethod(reference.merge_candidates)
    gated_rms_norm = staticmethod(reference.gated_rms_norm)
    inject_and_norm = staticmethod(reference.inject_and_norm)
    mix_streams = staticmethod(reference.mix_streams)
    embed_ngrams = staticmethod(reference.embed_ngrams)
    norm_and_rotate = staticmethod(reference.norm_and_rotate)
    compress_and_cache = staticmethod(reference.compress_and_cache)
    rope_heads = staticmethod(reference.rope_heads)
    compressed_attention = staticmethod(as_one_call(reference.compressed_attention))

    def __init__(self, rounds_inputs: bool = False) -> None:
        """With `rounds_inputs`, the processor's dot products are used where it has them. They take
        inputs in 16 bits, for weights and caches that have 16 bits or fewer themselves."""
        self._rounds_inputs = rounds_inputs
        self._c = bind()

    def packer(self, stored_dtype: torch.dtype) -> Packer:
        return Packer(self._c, stored_dtype, self._rounds_inputs)

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """The product with a packed copy of one weight, for checking the kernel."""
        packer = self.packer(weight.dtype)
        outputs, inputs = weight.shape
        return packer.product(packer.pack(weight), outputs, inputs, bias)

    def multiply(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        y = self._multiply_stack(x, weight, bias)
        return reference.multiply(x, weight, bias) if y is None else y

    def fused_moe(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        slots: Tensor,
        experts: ExpertWeights,
        activation: Activation,
    ) -> Tensor:
        pairs = ids.contiguous().view(-1)
        y = self._multiply_stack(x, experts.gate_up, experts.gate_up_bias, pairs)
        if y is not None:
            inner = self.activate(y, activation)
            y = self._multiply_stack(inner, experts.down, experts.down_bias, pairs)
        if y is None:
            return reference.fused_moe(x, ids, weights, slots, experts, activation)
        return torch.bmm(weights[:, None], y.view(*ids.shape, -1))[:, 0]

    def _multiply_stack(
        self, x: Tensor, weight: Weight, bias: Tensor | None, ids: Tensor | None = None
    ) -> Tensor | None:
        return stacked.multiply(self._c, x, weight, bias, ids, self._rounds_inputs)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        if residual is None:
            normed = torch.empty_like(x)
            total = x
            addend = 0
        else:
            normed = x
            total = residual.contiguous()
            addend = x.data_ptr()
        self._c.add_rms_norm(
            normed.data_ptr(), total.data_ptr(), addend, weight.data_ptr(), *x.shape, eps
        )
        return normed, total

    def hyper_connect(
        self,
        x: Tensor,
        residual: Streams | None,
        weights: HyperConnectionWeights,
        spec: HyperConnectionSpec,
    ) -> tuple[Tensor, Streams]:
        x = x.contiguous()
        tokens = x.shape[0]
        width = x.shape[-1]
        values = x if residual is None else torch.empty_like(residual.values)
        update = (None, None, None) if residual is None else (x, *residual)
        normed = x.new_empty((tokens, width))
        gates = x.new_empty((tokens, 1 + spec.streams, spec.streams))
        sizes = spec.streams, width, spec.sinkhorn_iterations
        plan = CStruct("hyper_weights", *weights, *sizes, spec.eps, spec.norm_eps)
        self._c.hyper_connect(plan, *map(address, (normed, values, gates, *update)), tokens)
        return normed, Streams(values, gates)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation.kind not in _GATES:
            return reference.activate(x, activation)
        x = x.contiguous()
        tokens = x.shape[0]
        size = x.shape[1] // 2
        y = x.new_empty((tokens, size))
        self._c.gated(y.data_ptr(), x.data_ptr(), tokens, size, *_GATES[activation.kind])
        return y

    def rope_and_cache(
        self,
        qkv: Tensor,
        batch: Batch,
        cos_sin_cache: Tensor | None,
        cache: Tensor,
        qk_norm: Tensor | None,
        eps: float,
    ) -> Tensor:
        if cache.dtype not in _CACHE_DTYPES:
            return reference.rope_and_cache(qkv, batch, cos_sin_cache, cache, qk_norm, eps)
        qkv = qkv.contiguous()
        tokens, all_heads, dims = qkv.shape
        kv_heads = cache.shape[2]
        heads = all_heads - 2 * kv_heads
        queries = qkv.new_empty((tokens, heads, dims))
        self._c.rope_and_cache(
            queries.data_ptr(), qkv.data_ptr(), cache.data_ptr(), batch.positions.data_ptr(),
            batch.slot_mapping.data_ptr(), address(cos_sin_cache), address(qk_norm),
            tokens, heads, kv_heads, dims,
            0 if cos_sin_cache is None else cos_sin_cache.shape[2], cache.dtype.itemsize, eps,
        )  # fmt: skip
        return queries

    def plan_attention(self, batch: Batch) -> Attend:
        plans: dict[tuple[AttentionSpec, int, int, int, torch.dtype], CStruct] = {}
        fallback = reference.plan_attention(batch)

        def attend(
            queries: Tensor,
            cache: Tensor,
            spec: AttentionSpec,
            sinks: Tensor | None = None,
            lse: Tensor | None = None,
        ) -> Tensor:
            _, heads, dims = queries.shape
            if cache.dtype not in _CACHE_DTYPES:
                return fallback(queries, cache, spec, sinks, lse)
            layer = spec, heads, cache.shape[2], dims, cache.dtype
            if (plan := plans.get(layer)) is None:
                plan = plans[layer] = self._attention(batch, *layer)
            queries = queries.contiguous()
            output = torch.empty_like(queries)
            self._c.attend(plan, *map(address, (output, lse, queries, cache, sinks)))
            return output

        return attend

    def _attention(
        self,
        batch: Batch,
        spec: AttentionSpec,
        heads: int,
        kv_heads: int,
        dims: int,
        cache_dtype: torch.dtype,
    ) -> CStruct:
        is_rounded = self._rounds_inputs and self._c.has_bfloat16 and cache_dtype == torch.bfloat16
        return CStruct(
            "attention", batch.rows, batch.query_start_loc, batch.seq_lens, batch.block_table,
            len(batch.rows), batch.block_table.stride(0), batch.held_block_bits,
            kv_heads, heads // kv_heads, dims, spec.behind, spec.ahead, *batch.shard,
            cache_dtype.itemsize, is_rounded, spec.scale, spec.soft_cap or 0,
        )  # fmt: skip

    def plan_sparse_attention(self, batch: Batch) -> AttendSelected:
        def attend(
            queries: Tensor,
            cache: Tensor,
            spec: AttentionSpec,
            selected: Tensor,
            lse: Tensor | None = None,
        ) -> Tensor:
            selects_all = int(batch.seq_lens.max()) <= selected.shape[1]
            sequences = batch if selects_all else sequence_per_token(batch, selected)
            return self.plan_attention(sequences)(queries, cache, spec, None, lse)

        return as_one_call(attend)

    def plan_causal_conv1d(self, batch: Batch) -> Convolve:
        sequences = _sequences(batch)

        def convolve(
            x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, silu: bool = True
        ) -> Tensor:
            x = _by_token(x)
            y = x.new_empty(x.shape)
            tensors = map(address, (y, x, weight, bias, state))
            sizes = x.shape[1], len(weight) - 1, x.stride(0), state.stride(0)
            self._c.convolve(sequences, *tensors, *sizes, silu)
            return y

        return convolve

    def plan_scan(self, batch: Batch) -> Scan:
        sequences = _sequences(batch)

        def scan(inputs: ScanInputs, state: Tensor) -> Tensor:
            queries, keys, values, dt = map(_by_token, inputs[:4])
            beta = None if inputs.beta is None else _by_token(inputs.beta)
            strides = (0 if x is None else x.stride(0) for x in (queries, keys, values, dt, beta))
            plan = CStruct(
                "scan", queries, keys, values, dt, inputs.dt_bias, inputs.A, inputs.D, beta,
                *strides, state.stride(0), values.shape[1], *keys.shape[1:], values.shape[2],
                L2_EPS, inputs.min_log_decay or 0,
            )  # fmt: skip
            output = values.new_empty(values.shape)
            self._c.scan(sequences, plan, output.data_ptr(), state.data_ptr())
            return output

        return scan

    def plan_adapters(self, slots: Tensor, ranks: Tensor) -> Adapt:
        slot_of = slots.numpy()
        order = np.argsort(slot_of, kind="stable")[np.count_nonzero(slot_of < 0) :].astype(np.int32)
        plan = CStruct("adapters", torch.from_numpy(order), slots, ranks, len(order))

        def adapt(y: Tensor, x: Tensor, weights: LowRank) -> None:
            x = x.contiguous()
            slot_stride, rank_stride, part_stride, _ = weights.down.stride()
            to = y.data_ptr()
            down = weights.down.data_ptr()
            up = weights.up.data_ptr()
            for outputs in weights.parts:
                self._c.adapt(
                    plan, to, x.data_ptr(), down, up,
                    slot_stride, rank_stride, x.shape[1], outputs, y.shape[1],
                )  # fmt: skip
                down += part_stride * _FLOAT_BYTES
                to += outputs * _FLOAT_BYTES
                up += outputs * _FLOAT_BYTES

        return adapt


def _sequences(batch: Batch) -> CStruct:
    tables = batch.query_start_loc, batch.initial_slots, batch.slot_mapping
    return CStruct("sequences", *tables, len(batch.rows))


def _by_token(x: Tensor) -> Tensor:
    """Make each token's values contiguous. The stride between tokens may stay."""
    return x if x[:1].is_contiguous() else x.contiguous()
