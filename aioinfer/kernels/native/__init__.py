"""The kernels for a CPU in float32: C where torch's overhead is most of the cost, else torch."""

import ctypes
import math
from collections.abc import Callable
from ctypes import c_float, c_int64, c_void_p

import numpy as np
import torch
from torch import Tensor

from aioinfer.batch import Batch, LowRank
from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.kernels import Adapt, Attend, reference
from aioinfer.kernels.native.library import load_library
from aioinfer.mlp_specs import Activation

_LANES = 8
_FLOAT_BYTES = 4
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
# The slope and the bend of each activation that `gated` computes.
_GATES = {"silu": (1, 0), "gelu_tanh": (_GELU_SLOPE, 0.044715 * _GELU_SLOPE)}
# Each function's pointers, integers and floats, which come in that order.
_SIGNATURES = {
    "add_rms_norm": (4, 2, 1),
    "gated": (2, 2, 2),
    "rope_and_cache": (7, 5, 1),
    "attend": (5, 0, 0),
    "adapt": (5, 5, 0),
    "pack": (2, 2, 0),
    "multiply": (3, 1, 0),
}


def _types(pointers: int, integers: int, floats: int) -> list[type]:
    return [c_void_p] * pointers + [c_int64] * integers + [c_float] * floats


def _struct(*counts: int) -> type[ctypes.Structure]:
    fields = [(f"field_{index}", kind) for index, kind in enumerate(_types(*counts))]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


# The structs of the same names in the C files, whose fields come in that order too.
_Attention, _Adapters, _Matrix = _struct(4, 8, 2), _struct(3, 1, 0), _struct(1, 2, 0)


class Native:
    """Tables, weights and the fields of a batch must be contiguous."""

    sample = staticmethod(reference.sample)
    look_up = staticmethod(reference.look_up)
    multiply = staticmethod(reference.multiply)
    route = staticmethod(reference.route)
    fused_moe = staticmethod(reference.fused_moe)
    rope_and_cache_latent = staticmethod(reference.rope_and_cache_latent)
    plan_latent_attention = staticmethod(reference.plan_latent_attention)
    plan_indexer = staticmethod(reference.plan_indexer)
    plan_causal_conv1d = staticmethod(reference.plan_causal_conv1d)
    plan_scan = staticmethod(reference.plan_scan)
    gated_rms_norm = staticmethod(reference.gated_rms_norm)

    def __init__(self) -> None:
        self._c = load_library()
        for name, counts in _SIGNATURES.items():
            function = getattr(self._c, name)
            function.argtypes, function.restype = _types(*counts), None

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """A `Format` that keeps weights in bfloat16."""
        (outputs, inputs), weight = weight.shape, weight.bfloat16().contiguous()
        panel = c_int64.in_dll(self._c, "panel_outputs").value
        packed = weight.new_empty((outputs + -outputs % panel, inputs))  # torch aligns to 64 bytes
        self._c.pack(packed.data_ptr(), weight.data_ptr(), outputs, inputs)
        plan, multiply = _Matrix(packed.data_ptr(), outputs, inputs), self._c.multiply
        plan.kept_alive = packed

        def product(x: Tensor) -> Tensor:
            x = x.contiguous()
            tokens = x.shape[0]
            y = x.new_empty((tokens, outputs))
            multiply(ctypes.addressof(plan), y.data_ptr(), x.data_ptr(), tokens)
            return y if bias is None else y.add_(bias)

        return product

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        if residual is None:
            normed, total, addend = torch.empty_like(x), x, None
        else:
            normed, total, addend = x, residual.contiguous(), x.data_ptr()
        self._c.add_rms_norm(
            normed.data_ptr(), total.data_ptr(), addend, weight.data_ptr(), *x.shape, eps
        )
        return normed, total

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation.kind not in _GATES:
            return reference.activate(x, activation)
        x = x.contiguous()
        tokens, size = x.shape[0], x.shape[1] // 2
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
        if cache.dtype != torch.float32:
            return reference.rope_and_cache(qkv, batch, cos_sin_cache, cache, qk_norm, eps)
        qkv = qkv.contiguous()
        (tokens, all_heads, dims), kv_heads = qkv.shape, cache.shape[2]
        heads = all_heads - 2 * kv_heads
        queries = qkv.new_empty((tokens, heads, dims))
        self._c.rope_and_cache(
            queries.data_ptr(), qkv.data_ptr(), cache.data_ptr(), batch.positions.data_ptr(),
            batch.slot_mapping.data_ptr(),
            None if cos_sin_cache is None else cos_sin_cache.data_ptr(),
            None if qk_norm is None else qk_norm.data_ptr(), tokens, heads, kv_heads, dims,
            0 if cos_sin_cache is None else cos_sin_cache.shape[2], eps,
        )  # fmt: skip
        return queries

    def plan_attention(self, batch: Batch) -> Attend:
        plans: dict[tuple[AttentionSpec, int, int, int], ctypes.Structure] = {}
        otherwise = reference.plan_attention(batch)

        def attend(
            queries: Tensor, cache: Tensor, spec: AttentionSpec, sinks: Tensor | None = None
        ) -> Tensor:
            _, heads, dims = queries.shape
            if dims % _LANES or cache.dtype != torch.float32:
                return otherwise(queries, cache, spec, sinks)
            layer = spec, heads, cache.shape[2], dims
            if (plan := plans.get(layer)) is None:
                plan = plans[layer] = _attention(batch, *layer)
            queries = queries.contiguous()
            output = torch.empty_like(queries)
            self._c.attend(
                ctypes.addressof(plan), output.data_ptr(), queries.data_ptr(), cache.data_ptr(),
                None if sinks is None else sinks.data_ptr(),
            )  # fmt: skip
            return output

        return attend

    def plan_adapters(self, slots: Tensor, ranks: Tensor) -> Adapt:
        slot_of = slots.numpy()
        order = np.argsort(slot_of, kind="stable")[np.count_nonzero(slot_of < 0) :].astype(np.int32)
        plan = _Adapters(order.ctypes.data, slots.data_ptr(), ranks.data_ptr(), len(order))
        plan.kept_alive = order, slots, ranks

        def adapt(y: Tensor, x: Tensor, weights: LowRank) -> None:
            x = x.contiguous()
            slot_stride, line_stride, part_stride, _ = weights.down.stride()
            to, down, up = y.data_ptr(), weights.down.data_ptr(), weights.up.data_ptr()
            for outputs in weights.parts:
                self._c.adapt(
                    ctypes.addressof(plan), to, x.data_ptr(), down, up,
                    slot_stride, line_stride, x.shape[1], outputs, y.shape[1],
                )  # fmt: skip
                down += part_stride * _FLOAT_BYTES
                to, up = to + outputs * _FLOAT_BYTES, up + outputs * _FLOAT_BYTES

        return adapt


def _attention(
    batch: Batch, spec: AttentionSpec, heads: int, kv_heads: int, dims: int
) -> ctypes.Structure:
    tables = batch.rows, batch.query_start_loc, batch.seq_lens, batch.block_table
    return _Attention(
        *(x.data_ptr() for x in tables),
        len(batch.rows), batch.block_table.stride(0), batch.block_size.bit_length() - 1,
        kv_heads, heads // kv_heads, dims, spec.behind, spec.ahead,
        spec.scale, spec.soft_cap or 0,
    )  # fmt: skip
