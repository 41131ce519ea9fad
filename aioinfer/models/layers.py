"""The layers that families are composed of. Each reads its own slice of the weights when made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from aioinfer.batch import Batch, LayerCache
from aioinfer.cache_specs import CacheSpec, PagedSpec
from aioinfer.checkpoint.sharding import Shard, scaled
from aioinfer.checkpoint.spec import RopeSpec
from aioinfer.distributed.collectives import Collectives
from aioinfer.kernels import Adapt, Attend, Kernels
from aioinfer.kernels.quantized import Weight
from aioinfer.models.adapters import AdapterTable
from aioinfer.models.matrices import Format, Matrix, dense
from aioinfer.models.weights import Weights

_ACTIVATIONS: dict[str, Matrix] = {
    "gelu": torch.ops.aten.gelu_.default,
    "gelu_tanh": partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "relu": torch.relu_,
}


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """One forward pass: a batch and a plan for each cache group, and each layer's cache."""

    kernels: Kernels
    batches: Sequence[Batch]
    attends: Sequence[Attend]
    caches: Sequence[LayerCache]
    adapt: Adapt | None


@dataclass(frozen=True)
class Workshop:
    """What it takes to build one rank's layers."""

    shard: Shard
    weights: Weights
    format: Format
    kernels: Kernels
    collectives: Collectives
    adapters: AdapterTable | None = None

    cache_dtype: str = "float32"
    cache_specs: list[CacheSpec] = field(default_factory=list)

    def matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        if isinstance(weight, Tensor):
            return self.format(weight, bias)
        multiply = self.kernels.multiply
        return lambda x: multiply(x, weight, bias)


class Linear:
    """Every projection: some of the checkpoint's, stacked, and cut for this rank.

    `outputs` gives the rows to take of each. Given `inputs`, it takes only those columns, and
    sums its result over the stage's ranks, unless its caller will. An adapter is cut likewise, so
    that one sum serves both.
    """

    def __init__(
        self,
        shop: Workshop,
        outputs: Mapping[str, range | None],
        inputs: range | None = None,
        sums: bool = True,
    ) -> None:
        adds_bias = inputs is None or shop.shard.parallel.tp_rank == 0
        biases = [
            shop.weights.read(f"{name}.bias", rows)
            for name, rows in outputs.items()
            if adds_bias and f"{name}.bias" in shop.weights
        ]
        weight = shop.weights.matrix(outputs, inputs)
        self._matrix = shop.matrix(weight, torch.cat(biases) if biases else None)
        self._partial_of = shop.collectives if sums and inputs is not None else None
        self._low_rank = shop.adapters.reserve(outputs, inputs) if shop.adapters else None

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        y = self._matrix(x)
        if ctx.adapt is not None and self._low_rank is not None:
            ctx.adapt(y, x, self._low_rank)
        return y if self._partial_of is None else self._partial_of.all_reduce(y)


class Embedding:
    def __init__(self, shop: Workshop, name: str) -> None:
        self.table = shop.weights.read(f"{name}.weight", shop.shard.vocab)
        self._vocab, self._dtype = shop.shard.vocab, shop.weights.dtype
        self._collectives = shop.collectives if shop.shard.parallel.tp_size > 1 else None

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._collectives is None:
            return F.embedding(tokens, self.table).to(self._dtype)
        local = tokens - self._vocab.start
        held = local.clamp(0, len(self._vocab) - 1)
        x = F.embedding(held, self.table).masked_fill_((held != local)[:, None], 0)
        return self._collectives.all_reduce(x.to(self._dtype))


class Head:
    """Hidden states to float32 logits, whole on every rank of the stage."""

    def __init__(self, shop: Workshop, table: Tensor) -> None:
        self._matrix = shop.format(table, None)
        self._collectives = shop.collectives
        self._vocab_size, self._cap = shop.shard.spec.vocab_size, shop.shard.spec.logit_cap

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self._collectives.all_gather(self._matrix(hidden))
        logits = logits[:, : self._vocab_size].float().contiguous()
        return logits if self._cap is None else logits.div_(self._cap).tanh_().mul_(self._cap)


class RMSNorm:
    def __init__(self, shop: Workshop, name: str) -> None:
        self._weight = _norm_weight(shop, name)
        self._eps = shop.shard.spec.norm_eps
        self._kernels = shop.kernels

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._kernels.add_rms_norm(x, residual, self._weight, self._eps)


class Attention:
    def __init__(
        self, shop: Workshop, name: str, layer: int, cos_sin_cache: Sequence[Tensor]
    ) -> None:
        spec = self._model = shop.shard.spec
        queries = scaled(shop.shard.heads, spec.head_dim)
        keys = scaled(shop.shard.kv_heads, spec.head_dim)
        self._qkv = Linear(
            shop, {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        )
        self._output = Linear(shop, {f"{name}.o_proj": None}, inputs=queries)
        norms = (_norm_weight(shop, f"{name}.{x}_norm") for x in "qk")
        self._qk_norm = torch.stack([*norms]) if spec.qk_norm else None
        self._spec = spec.layers[layer]
        self._rotations = None if self._spec.rope is None else cos_sin_cache[self._spec.rope]
        self._cache = len(shop.cache_specs)
        entry = (2, len(shop.shard.kv_heads), spec.head_dim)
        shop.cache_specs.append(PagedSpec(entry, shop.cache_dtype, self._spec.window))

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        group, [cache] = ctx.caches[self._cache].group, ctx.caches[self._cache].tensors
        qkv = self._qkv(x, ctx).view(x.shape[0], -1, self._model.head_dim)
        queries = ctx.kernels.rope_and_cache(
            qkv, ctx.batches[group], self._rotations, cache, self._qk_norm, self._model.norm_eps
        )
        return self._output(ctx.attends[group](queries, cache, self._spec).flatten(1), ctx)


class GatedMLP:
    def __init__(self, shop: Workshop, name: str, units: range, sums: bool = True) -> None:
        self._gate_up = Linear(shop, {f"{name}.gate_proj": units, f"{name}.up_proj": units})
        self._down = Linear(shop, {f"{name}.down_proj": None}, units, sums)
        is_silu = shop.shard.spec.activation == "silu"
        self._gate = shop.kernels.silu_multiply if is_silu else shop.kernels.gelu_multiply

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return self._down(self._gate(self._gate_up(x, ctx)), ctx)


class PlainMLP:
    def __init__(self, shop: Workshop, up: str, down: str) -> None:
        self._up = Linear(shop, {up: shop.shard.mlp})
        self._down = Linear(shop, {down: None}, inputs=shop.shard.mlp)
        self._activation = _ACTIVATIONS[shop.shard.spec.activation]

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return self._down(self._activation(self._up(x, ctx)), ctx)


def layer_norm(shop: Workshop, name: str) -> Matrix:
    weight, bias = (shop.weights.read(f"{name}.{part}") for part in ("weight", "bias"))
    return lambda x: F.layer_norm(x, weight.shape, weight, bias, shop.shard.spec.norm_eps)


def whole_matrix(shop: Workshop, name: str) -> Matrix:
    """A small one, of which every rank has all."""
    bias = shop.weights.read(f"{name}.bias") if f"{name}.bias" in shop.weights else None
    return dense(shop.weights.read(f"{name}.weight"), bias)


def rotation_table(rope: RopeSpec, length: int, device: torch.device) -> Tensor:
    """RoPE's cosines and sines, float32 [length, 2, pairs]."""
    is_long = rope.long_frequencies and length > rope.long_after
    chosen = rope.long_frequencies if is_long else rope.frequencies
    frequencies = torch.tensor(chosen, dtype=torch.float32).to(device)
    angles = torch.outer(torch.arange(length, dtype=torch.float32, device=device), frequencies)
    return torch.stack([angles.cos(), angles.sin()], 1) * rope.amplitude


def _norm_weight(shop: Workshop, name: str) -> Tensor:
    """An offset is added in float32: 16 bits would lose most of a small weight."""
    weight, offset = shop.weights.read(f"{name}.weight"), shop.shard.spec.norm_offset
    return weight.float() + offset if offset else weight
