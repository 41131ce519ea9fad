"""Block drafters, which guess a whole block of tokens in one pass: DFlash, DFlash2 and DSpark.

The layers are Qwen3's, but they never run over the text so far. Each layer's keys and values for
that context are projected straight from a few of the target's hidden states. The layers run over a
block: the last known token, called the anchor, and then mask tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from msgspec.structs import asdict, replace
from torch import Tensor

from aioinfer.kernels.batch import Batch, LayerCache
from aioinfer.layers.attention import Attention, QKNorm
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.embedding import VocabParallelEmbedding
from aioinfer.layers.linear import ColumnParallelLinear, RowParallelLinear
from aioinfer.models import dflash_config
from aioinfer.models.decoder import DecoderLayer
from aioinfer.models.dflash_config import DFlashSettings
from aioinfer.models.dflash_heads import block_head
from aioinfer.models.draft_head import BlockDraftModel, Sample, Target
from aioinfer.models.draft_vocabulary import DraftVocabulary
from aioinfer.models.llama import Llama, LlamaSpec, Switch
from aioinfer.models.network import Head, ModelSpec, Network
from aioinfer.specs.cache import PagedSpec


class DFlashSpec(LlamaSpec, frozen=True, kw_only=True):
    dflash: DFlashSettings


class SelfAttention:
    """A block attends to itself and to the context. Both lie in one cache, end to end."""

    def __init__(self, b: Builder, spec: DFlashSpec, index: int) -> None:
        hidden = spec.hidden_size
        head_dim = spec.head_dim
        heads = b.split_heads(spec.heads, spec.kv_heads)
        queries, kv = (each.times(head_dim) for each in heads)
        bias = spec.qkv_bias
        self._q_proj = ColumnParallelLinear(b, hidden, ("q_proj", queries), bias=bias)
        self._kv_proj = ColumnParallelLinear(b, hidden, ("k_proj", kv), ("v_proj", kv), bias=bias)
        shard = b.parallel.cache_shard(spec.heads, spec.kv_heads)
        cache = b.cache(PagedSpec((2, len(heads.kv.own), head_dim), b.cache_dtype, shard=shard))
        qk_norm = QKNorm.read(b, head_dim, spec.norm_eps)
        self._attn = Attention(
            b, heads, head_dim, spec.layers[index], spec.rope_of(index), qk_norm, cache=cache
        )
        self._o_proj = RowParallelLinear(b, "o_proj", queries, hidden, spec.output_bias)
        self._query_size = len(queries.own)

    def store_context(self, features: Tensor, ctx: ForwardContext) -> None:
        """The context has no queries, so zeros take their place."""
        self._attn.store(F.pad(self._kv_proj(features, ctx), (self._query_size, 0)), ctx)

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        qkv = torch.cat([self._q_proj(x, ctx), self._kv_proj(x, ctx)], 1)
        return self._o_proj(self._attn(qkv, ctx), ctx)


class Convolved:
    """DFlash2's short causal convolutions within a block, one before a module and one after it.

    A tap's weight is a stored one for each channel, plus one for each group of channels that is
    computed from the module's input.
    """

    def __init__(self, b: Builder, spec: DFlashSpec, module: Module) -> None:
        settings = spec.dflash
        hidden = spec.hidden_size
        taps = settings.conv_kernel_size
        groups = hidden // settings.conv_group_size
        self._base = b.param("base_kernel", 2, taps, hidden).view(2, taps, groups, -1)
        self._projection = ColumnParallelLinear(b, hidden, ("kernel_projection", 2 * taps * groups))
        self._shape = -1, settings.block_size, 2, taps, groups, 1
        self._module = module

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        weights = (self._projection(x, ctx).view(self._shape) + self._base).flatten(-2)
        before, after = weights.unbind(2)
        return _convolve(self._module(_convolve(x, before), ctx), after)


def _convolve(x: Tensor, weights: Tensor) -> Tensor:
    """`weights` is [blocks, positions, taps, channels]. Tap t reads t positions back."""
    blocks = x.view(*weights.shape[:2], -1)
    y = blocks * weights[:, :, 0]
    for tap in range(1, weights.shape[2]):
        y[:, tap:].addcmul_(blocks[:, :-tap], weights[:, tap:, tap])
    return y.flatten(0, 1)


class DFlashModel(BlockDraftModel):
    def __init__(self, b: Builder, spec: DFlashSpec, family: Llama) -> None:
        self._settings = settings = spec.dflash
        super().__init__(b, spec, settings.block_size, settings.mask_token_id)
        hidden = spec.hidden_size
        if b.has("embed_tokens.weight"):
            self._embed_tokens = VocabParallelEmbedding(b / "embed_tokens", spec.vocab_size, hidden)
        self._aux_size = len(settings.aux_hidden_state_layer_ids) * hidden
        self._fc = ColumnParallelLinear(b, self._aux_size, ("fc", hidden))
        self._hidden_norm = family.norm(spec, b / "hidden_norm")

        self._attentions: list[SelfAttention] = []
        self._layers: list[DecoderLayer] = []
        for index in range(len(spec.layers)):
            layer = b / "layers" / index
            self._attentions.append(SelfAttention(layer / "self_attn", spec, index))
            attention: Module = self._attentions[index]
            mlp = family.mlp(spec, layer, index)
            if settings.conv_kernel_size:
                attention = Convolved(layer / "attention_conv", spec, attention)
                mlp = Convolved(layer / "mlp_conv", spec, mlp)
            input_norm = family.norm(spec, layer / "input_layernorm")
            mlp_norm = family.norm(spec, layer / "post_attention_layernorm")
            self._layers.append(DecoderLayer(input_norm, attention, mlp_norm, mlp))
        self._norm = family.norm(spec, b / "norm")
        self._vocabulary = DraftVocabulary(b, spec, settings.draft_vocab_size)
        self._block_head = block_head(b, spec, settings)

    def borrow(self, target: Target, b: Builder) -> None:
        super().borrow(target, b)
        self._vocabulary.borrow(target.lm_head)

    def store_context(self, output: Tensor, ctx: ForwardContext) -> None:
        aux_hidden_states = output[:, -self._aux_size :].contiguous()
        features, _ = self._hidden_norm(self._fc(aux_hidden_states, ctx), None, ctx)
        for attention in self._attentions:
            attention.store_context(features, ctx)

    def forward(
        self,
        batches: Sequence[Batch],
        stream: Tensor,
        caches: Sequence[LayerCache],
        on_layer: Callable[[], None],
    ) -> Tensor:
        assert self._embed_tokens is not None
        ctx = self.context(batches, caches)
        x = self._embed_tokens(batches[0].tokens)
        if (scale := self._settings.input_embedding_scale) != 1:
            x.mul_(scale)
        residual = None
        for layer in self._layers:
            x, residual = layer(x, residual, ctx)
            on_layer()
        return self._norm(x, residual, ctx)[0]

    def sample_block(
        self, hidden: Tensor, anchors: Tensor, num_drafts: int, sample: Sample
    ) -> None:
        settings = self._settings
        first = 0 if settings.sample_from_anchor else 1
        hidden = hidden[:, first : first + num_drafts].contiguous()
        logits = self._vocabulary.logits(hidden.flatten(0, 1), self.kernels)
        if settings.output_multiplier != 1:
            logits.mul_(settings.output_multiplier)
        if cap := settings.final_logit_softcapping:
            logits.div_(cap).tanh_().mul_(cap)

        def sample_expanded(logits: Tensor, index: int) -> Tensor:
            expanded = self._vocabulary.expand(logits.flatten(0, 1))
            return sample(expanded.unflatten(0, logits.shape[:2]), index)

        logits = logits.unflatten(0, hidden.shape[:2])
        self._block_head(logits, hidden, anchors, sample_expanded, self.context_without_batch())


@dataclass(frozen=True, kw_only=True)
class DFlash(Llama):
    attention_bias: Switch = "attention_bias"
    qk_norm: bool = True
    # The scheduler fixes a step's drafts before they are made, so it cannot use their confidence.
    ignored: tuple[str, ...] = ("t2d", "d2t", "verifier_*", "confidence_head.*")

    Spec: ClassVar[type[ModelSpec]] = DFlashSpec

    @property
    def heads(self) -> dict[str, Head]:
        return {}  # a drafter cannot be served alone

    def build(self, b: Builder, spec: LlamaSpec) -> Network:
        assert isinstance(spec, DFlashSpec)
        return DFlashModel(b, spec, self)

    def tensor_name(self, key: str) -> str:
        name = super().tensor_name(key)
        return name.replace("encoder.output_norm_enc.", "hidden_norm.").removeprefix("encoder.")

    def parse(self, settings: dict[str, Any]) -> Any:
        return dflash_config.parse(settings)

    def describe(self, config: Any) -> DFlashSpec:
        sizes, settings, attention = config
        spec = super().describe(sizes)
        layers = tuple(
            replace(spec.layers[0], causal=causal, window=window)
            for causal, window in attention.of_layers(len(spec.layers))
        )
        return DFlashSpec(**asdict(replace(spec, layers=layers, tied_head=False)), dflash=settings)
