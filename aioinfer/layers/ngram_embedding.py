"""Qwen4's per-layer embedding (PLE): hashed n-grams, gated into every residual stream."""

from collections.abc import Iterator
from itertools import count, islice
from math import isqrt

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.tensors import FLOATS, TensorSpec
from aioinfer.config.model import DType
from aioinfer.errors import UnsupportedError
from aioinfer.kernels.gated_residual import Injection
from aioinfer.kernels.ngrams import NVFP4_GROUP, NgramHash, NgramTable, TableFormat
from aioinfer.kernels.shapes.ngrams import NgramShape
from aioinfer.kernels.shapes.recurrence import CausalConvShape
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.gated_residual import StreamNorm, StreamsSpec
from aioinfer.layers.host_table import host_table
from aioinfer.layers.linear import ColumnParallelLinear
from aioinfer.layers.parameters import Recipe
from aioinfer.layers.weights import Weights
from aioinfer.specs.cache import StateSpec

_MIN_GATE = 1e-6


class NgramSpec(Struct, frozen=True, kw_only=True):
    longest: int
    heads: int
    """The number of hashes of a token, over all lengths of n-gram."""
    head_dim: int
    table_rows: tuple[int, ...]
    """The size of each layer's table, or 0 if the layer has none."""
    shards: int
    """The number of tensors that a checkpoint cuts a table into."""
    format: TableFormat
    """The format that the config suggests. A checkpoint's tensors overrule it."""
    dtype: DType
    conv_width: int
    eos_token_id: int

    @property
    def conv_span(self) -> int:
        """The tokens that the convolution spans, dilated by the longest n-gram's length."""
        return (self.conv_width - 1) * self.longest + 1


def table_sizes(min_rows: int, heads: int, multiple: int) -> Iterator[int]:
    """Yield each table's rows. The heads' sizes are the successive primes from `min_rows` on."""
    primes = (n for n in count(max(min_rows, 2)) if all(n % d for d in range(2, isqrt(n) + 1)))
    while True:
        rows = sum(islice(primes, heads))
        yield rows + -rows % multiple


class NgramEmbedding:
    """A stage's ranks split the table's rows, so a replica holds each row once."""

    def __init__(self, b: Builder, spec: NgramSpec, rows: int) -> None:
        own = b.parallel.split_vocabulary(rows).own
        self._hashing = NgramHash(
            b.hold(b.integers("layer_multipliers", spec.longest)),
            # Made-up weights are zeros.
            b.derived(lambda x: x.clamp(min=1), b.integers("ngram_heads_vocab_sizes", spec.heads)),
            b.derived(lambda x: x - own.start, b.integers("ngram_heads_offsets", spec.heads)),
            spec.eos_token_id,
        )
        table = b / "ngram_embedding"
        dense_dtype = spec.dtype if spec.dtype != "float32" else b.dtype_name
        self._shape = NgramShape(
            longest=spec.longest,
            heads=spec.heads,
            size=spec.head_dim,
            format=_stored_format(table, spec),
            dense_dtype=dense_dtype,
        )
        self._table = _read_table(table, self._shape, rows, own, spec.shards)
        self._dtype = b.dtype
        self._collectives = b.collectives
        b.uses(self._shape)

    def __call__(self, ctx: ForwardContext) -> Tensor:
        embed_ngrams = ctx.kernels[self._shape].embed_ngrams
        own = embed_ngrams(ctx.batches[0], self._hashing, self._table, self._dtype)
        return self._collectives.all_reduce(own)


def _stored_format(b: Builder, spec: NgramSpec) -> TableFormat:
    if b.stored is None:
        return spec.format
    return "nvfp4" if b.has("weight_scale_2") else "float8" if b.has("weight_scale") else "dense"


def _read_table(b: Builder, shape: NgramShape, rows: int, own: range, shards: int) -> NgramTable:
    step = -(-rows // shards)
    modules = {
        f"shard_{n}.": range(start, min(start + step, rows))
        for n, start in enumerate(range(0, rows, step))
    }
    if b.has("weight"):  # as in a model's `state_dict`
        modules = {"": range(rows)}

    def read(suffix: str, width: int, dtype: torch.dtype) -> Tensor:
        named = [(module + suffix, held) for module, held in modules.items()]
        return host_table(b, named, own, width, dtype)

    size = shape.size
    if shape.format == "dense":
        return NgramTable(read("weight", size, getattr(torch, shape.dense_dtype)))
    if shape.format == "float8":
        return NgramTable(read("weight", size, torch.float8_e4m3fn), _scale(b, "weight_scale"))
    if size % NVFP4_GROUP:
        raise UnsupportedError(f"its n-gram table is NVFP4, and has rows of {size} values")
    return NgramTable(
        read("weight", size // 2, torch.uint8),
        _scale(b, "weight_scale_2"),
        read("weight_scale", size // NVFP4_GROUP, torch.float8_e4m3fn),
    )


def _scale(b: Builder, suffix: str) -> Tensor:
    """A whole table's scale, which is stored with or without a dimension."""
    name = b.name(suffix)
    spec = b.manifest.tensors[name] = TensorSpec(FLOATS, ((1,), ()))
    device = b.device

    def make(weights: Weights | None, _: object) -> Tensor:
        is_stored = weights is not None and weights.source is not None
        scale = weights.largest(name) if weights and is_stored else 1.0
        return torch.tensor([scale], dtype=torch.float32, device=device)

    return b.hold(Recipe({name: spec}, make))


class PerLayerEmbedding:
    """Each stream takes as much of the n-grams' value as their key agrees with the stream."""

    def __init__(self, b: Builder, streams: StreamsSpec, spec: NgramSpec, index: int) -> None:
        width = streams.count * streams.size
        inputs = spec.heads * spec.head_dim
        self._embedding = NgramEmbedding(b / "ple_embedding", spec, spec.table_rows[index])
        self._key_proj = ColumnParallelLinear(b, inputs, ("key_proj", width))
        self._value_proj = ColumnParallelLinear(b, inputs, ("value_proj", streams.size))
        self._key_norm = StreamNorm(b / "norm_key", streams)
        self._query_norm = StreamNorm(b / "norm_query", streams)
        self._conv_norm = StreamNorm(b / "norm_conv", streams)

        def dilated(stored: Tensor) -> Tensor:
            """[conv_span, channels], with zeros for the tokens between two taps."""
            taps = F.pad(stored.transpose(1, 2), (0, spec.longest - 1)).flatten(1)
            return taps[:, : spec.conv_span].T.contiguous()

        stored = b.read("conv1d.weight", width, 1, spec.conv_width, dtype=torch.float32)
        self._conv_weight = b.derived(dilated, stored)
        self._cache = b.cache(StateSpec((((spec.conv_span - 1, width), b.dtype_name),)))
        self._conv_shape = CausalConvShape(channels=width, stride=width, width=spec.conv_span)
        b.uses(self._conv_shape)

    def __call__(self, streams: Tensor, injection: Injection | None, ctx: ForwardContext) -> Tensor:
        """Return the streams, with the injection and then the n-grams' values added."""
        embeddings = self._embedding(ctx)
        queries, streams = self._query_norm(streams, injection, ctx)
        keys, _ = self._key_norm(self._key_proj(embeddings, ctx).view_as(streams), None, ctx)
        scores = (keys * queries).sum(2, keepdim=True, dtype=torch.float32)
        scores *= streams.shape[2] ** -0.5
        gates = scores.abs().clamp_(min=_MIN_GATE).sqrt_().mul_(scores.sign()).sigmoid_()
        values = gates.to(streams.dtype) * self._value_proj(embeddings, ctx)[:, None]

        own = ctx.caches[self._cache]
        convolve = ctx.plan(ctx.kernels[self._conv_shape].plan_causal_conv1d, own.group)
        normed, _ = self._conv_norm(values, None, ctx)
        context = convolve(normed.flatten(1), self._conv_weight, None, own.tensors[0])
        return values.add_(context.view_as(values)).add_(streams)
