"""MiniMax-M2: one norm over all query heads and one over all keys, and experts under a sigmoid."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from msgspec.structs import asdict, replace
from torch import Tensor

from aioinfer.layers.attention import Attention, SelfAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.linear import QKVParallelLinear, RowParallelLinear
from aioinfer.layers.matrices import dense
from aioinfer.layers.moe import ExpertStorage, FusedMoE, Router, SparseMLP
from aioinfer.models.hf_config import Layers, setting
from aioinfer.models.llama import Experts, Llama, LlamaSpec
from aioinfer.models.network import ModelSpec
from aioinfer.specs.parallel import Heads, ParallelState

_EXPERTS = Experts("num_local_experts", size="intermediate_size", renormalize=True)


class NormedQKV:
    """QKV with norms over all heads. The ranks all-reduce their parts of each mean square."""

    def __init__(self, b: Builder, spec: LlamaSpec, heads: Heads) -> None:
        self._qkv_proj = QKVParallelLinear(b, spec.hidden_size, heads, spec.head_dim)
        queries, keys = (each.times(spec.head_dim) for each in heads)
        weights = (
            b.read(f"{name}_norm.weight", split, dtype=torch.float32)
            for name, split in (("q", queries), ("k", keys))
        )
        self._weights = b.derived(torch.block_diag, *weights)  # [2, queries and keys]
        ranks = (ParallelState(rank, b.parallel.tp_size) for rank in range(b.parallel.tp_size))
        copies = sum(rank.split_heads(spec.heads, spec.kv_heads).kv == heads.kv for rank in ranks)
        # A product with this matrix gives the rank's parts of the two mean squares.
        means = [
            [1 / queries.size] * len(queries.own) + [0.0] * len(keys.own),
            [0.0] * len(queries.own) + [1 / (keys.size * copies)] * len(keys.own),
        ]
        matrix = b.constant("qk_means", partial(torch.tensor, means, device=b.device))
        self._means = dense(matrix, None, b.invariant_products)
        self._collectives = b.collectives
        self._eps = spec.norm_eps

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        qkv = self._qkv_proj(x, ctx)
        normed = qkv[:, : self._weights.shape[1]]
        squares = self._collectives.all_reduce(self._means(normed.float().square()))
        normed.mul_(squares.add_(self._eps).rsqrt_() @ self._weights)
        return qkv


class MiniMaxSpec(LlamaSpec, frozen=True, kw_only=True):
    mtp_layers: int
    """The number of MTP layers, which a checkpoint may hold after the model's own."""


@dataclass(frozen=True, kw_only=True)
class MiniMaxM2(Llama):
    partial_rope: bool = True
    experts: Experts | None = _EXPERTS
    ignored: tuple[str, ...] = ("mtp.*",)

    Spec: ClassVar[type[ModelSpec]] = MiniMaxSpec

    def unread(self, spec: LlamaSpec) -> tuple[str, ...]:
        assert isinstance(spec, MiniMaxSpec)
        return self.ignored + tuple(
            f"layers.{len(spec.layers) + n}.*" for n in range(spec.mtp_layers)
        )

    def describe(self, config: Any) -> MiniMaxSpec:
        has_mtp = getattr(config, "num_mtp_modules", None)
        mtp_layers = setting(config, "num_mtp_modules", Layers) if has_mtp else 0
        return MiniMaxSpec(**asdict(super().describe(config)), mtp_layers=mtp_layers)

    def attention(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        heads = b.split_heads(spec.heads, spec.kv_heads)
        return SelfAttention(
            NormedQKV(b, spec, heads),
            Attention(b, heads, spec.head_dim, spec.layers[index], spec.rope_of(index)),
            RowParallelLinear(b, "o_proj", heads.queries.times(spec.head_dim), spec.hidden_size),
        )

    def mlp(self, spec: LlamaSpec, b: Builder, index: int) -> Module:
        assert spec.experts is not None
        hidden = spec.hidden_size
        moe = spec.experts
        b = b / ("mlp" if b.has("mlp.gate.weight") else "block_sparse_moe")
        bias = b.param("e_score_correction_bias", moe.count, dtype=torch.float32)
        routing = replace(moe.routing, scoring="sigmoid")
        storage = ExpertStorage(names=("w1", "w3", "w2"))
        sizes = hidden, moe.size, moe.count, routing.top_k
        return SparseMLP(
            b.collectives,
            Router(b / "gate", hidden, moe.count, routing, float32=True, selection_bias=bias),
            FusedMoE(b / "experts", *sizes, spec.activation, storage),
        )

    def parse(self, settings: dict[str, Any]) -> Any:
        """Not every version of transformers reads `rotary_dim`, which is what is published."""
        turned = settings.get("rotary_dim")
        head_dim = settings.get("head_dim")
        if isinstance(turned, int) and isinstance(head_dim, int) and head_dim:
            settings = {"partial_rotary_factor": turned / head_dim} | settings
        return super().parse(settings)
