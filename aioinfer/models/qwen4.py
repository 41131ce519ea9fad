"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5 with several residual streams, sparse attention over
pooled keys, and in the MoE models a table of n-grams that stays in host memory.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import torch
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace
from torch import Tensor

from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.kernels.gated_residual import Injection
from aioinfer.kernels.ngrams import TableFormat
from aioinfer.kernels.recurrence import MAX_CONV_WIDTH
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.gated_delta import GatedDeltaNet
from aioinfer.layers.gated_residual import GatedResidual, StreamsSpec
from aioinfer.layers.linear import ColumnParallelLinear
from aioinfer.layers.ngram_embedding import NgramSpec, PerLayerEmbedding, table_sizes
from aioinfer.layers.norm import RMSNorm
from aioinfer.layers.pooled_indexer import PooledIndexerSpec
from aioinfer.models.decoder import Decoder
from aioinfer.models.draft_head import DraftHead
from aioinfer.models.hf_config import dtype, setting
from aioinfer.models.llama import LlamaSpec
from aioinfer.models.network import ModelSpec, Network
from aioinfer.models.qwen3_5 import GatedAttention, Qwen3_5, Qwen3_5Spec

_Stream = tuple[Tensor, Injection | None]
"""The streams [tokens, streams, hidden], and the last block's output if it has yet to be added."""

_MIXER = "hyper_connection_mixer"
_TABLE_FORMATS: dict[str | None, TableFormat] = {"float8_e4m3fn": "float8", "nvfp4": "nvfp4"}


class Qwen4Spec(Qwen3_5Spec, frozen=True, kw_only=True):
    streams: StreamsSpec
    indexer: PooledIndexerSpec
    ngrams: NgramSpec | None

    @property
    def has_host_tables(self) -> bool:
        return self.ngrams is not None


class Layer:
    def __init__(self, family: Qwen3_5, spec: Qwen4Spec, b: Builder, index: int) -> None:
        hidden = spec.hidden_size
        self._ple = None
        if spec.ngrams is not None and spec.ngrams.table_rows[index]:
            self._ple = PerLayerEmbedding(b / "ple", spec.streams, spec.ngrams, index)
        self._attention: Module
        if index in spec.linear_layers:
            self._attention = GatedDeltaNet(b / "linear_attn", hidden, spec.linear, False)
        else:
            self._attention = GatedAttention(b / "self_attn", spec, index, spec.indexer)
        self._attention_connection = GatedResidual(b / "attn_hyper_connection", spec.streams)
        self._mlp_connection = GatedResidual(b / "mlp_hyper_connection", spec.streams)
        self._mlp = family.mlp(spec, b, index)

    def __call__(
        self, streams: Tensor, injection: Injection | None, ctx: ForwardContext
    ) -> _Stream:
        if self._ple is not None:
            streams = self._ple(streams, injection, ctx)
            injection = None
        x, streams, logits = self._attention_connection(streams, injection, ctx)
        injection = Injection(self._attention(x, ctx), logits)
        x, streams, logits = self._mlp_connection(streams, injection, ctx)
        return streams, Injection(self._mlp(x, ctx), logits)


class Qwen4Model(Decoder[Tensor, Injection | None]):
    """All streams cross pipeline stages. MTP gets them too, after the hidden state."""

    def __init__(self, b: Builder, spec: Qwen4Spec, family: Qwen3_5) -> None:
        super().__init__(b, spec, len(spec.layers), partial(Layer, family, spec))
        self._count = spec.streams.count
        self.stream_size = self._count * spec.hidden_size
        if b.parallel.is_last_stage:
            self._mixer = GatedResidual(b / _MIXER, spec.streams, injects=False)
        self._feeds_mtp = spec.drafter is not None and spec.drafter.method == "mtp"
        if self._feeds_mtp:
            self.output_size += self.stream_size

    def start(self, embeddings: Tensor, ctx: ForwardContext) -> _Stream:
        return embeddings[:, None].repeat(1, self._count, 1), None

    def send(self, stream: _Stream, ctx: ForwardContext) -> Tensor:
        return _settled(*stream).flatten(1)

    def receive(self, sent: Tensor, ctx: ForwardContext) -> _Stream:
        return sent.view(sent.shape[0], self._count, -1), None

    def finish(self, stream: _Stream, ctx: ForwardContext) -> Tensor:
        hidden, streams, _ = self._mixer(*stream, ctx)
        return torch.cat([hidden, streams.flatten(1)], 1) if self._feeds_mtp else hidden

    def aux_hidden_state(self, stream: _Stream, ctx: ForwardContext) -> Tensor:
        return _settled(*stream).mean(1)


def _settled(streams: Tensor, injection: Injection | None) -> Tensor:
    return streams if injection is None else injection.into(streams)


class Qwen4Mtp(DraftHead):
    """Continues the streams. Like its target, it returns the hidden state and then the streams."""

    def __init__(self, b: Builder, spec: Qwen4Spec, family: Qwen3_5) -> None:
        super().__init__(b, spec)
        hidden = spec.hidden_size
        width = spec.streams.count * hidden
        self.output_size += width
        self._embedding_norm = family.norm(spec, b / "pre_fc_norm_embedding")
        # One norm over all streams, as in vLLM. transformers normalises each stream by itself.
        self._hidden_norm = RMSNorm(b / "pre_fc_norm_hidden", width, spec.norm_eps, offset=1.0)
        self._fc_embedding = ColumnParallelLinear(b, hidden, ("fc_embedding", hidden))
        self._fc_hidden = ColumnParallelLinear(b, hidden, ("fc_hidden", hidden))
        rope = replace(spec.ropes[0], axes=())  # a drafter's positions are those of text
        attending = replace(spec, linear_layers=frozenset(), ngrams=None, ropes=(rope,))
        self._layer = Layer(family, attending, b / "layers.0", len(spec.layers) - 1)
        self._mixer = GatedResidual(b / _MIXER, spec.streams, injects=False)

    def features(self, stream: Tensor, ctx: ForwardContext) -> Tensor:
        return stream[:, : self.output_size]

    def extend(self, hidden: Tensor, embeddings: Tensor, ctx: ForwardContext) -> Tensor:
        tokens, size = embeddings.shape
        embeddings = self._fc_embedding(self._embedding_norm(embeddings, None, ctx)[0], ctx)
        streams, _ = self._hidden_norm(hidden[:, size:].contiguous(), None, ctx)
        streams = self._fc_hidden(streams.view(-1, size), ctx).view(tokens, -1, size)
        stream = self._layer(streams.add_(embeddings[:, None]), None, ctx)
        hidden, streams, _ = self._mixer(*stream, ctx)
        return torch.cat([hidden, streams.flatten(1)], 1)


@dataclass(frozen=True, kw_only=True)
class Qwen4(Qwen3_5):
    ignored: tuple[str, ...] = (
        *("mtp.*", "visual.*", f"{_MIXER}.block_inject_weight.*"),
        *("*.ple_embedding.hashstats_*", "*.ple_embedding.token_lookup"),  # training's counts
    )

    Spec: ClassVar[type[ModelSpec]] = Qwen4Spec
    ATTENTION_LAYER: ClassVar[str] = "indexed_attention"

    def build(self, b: Builder, spec: LlamaSpec) -> Network:
        assert isinstance(spec, Qwen4Spec)
        return Qwen4Model(b, spec, self)

    def mtp(self, b: Builder, spec: LlamaSpec) -> Network:
        assert isinstance(spec, Qwen4Spec)
        return Qwen4Mtp(b / "mtp", spec, self)

    def parse(self, settings: dict[str, Any]) -> Any:
        config = super().parse(settings)
        quantization = settings.get("quantization_config")
        is_fp8 = isinstance(quantization, dict) and quantization.get("quant_method") == "fp8"
        if is_fp8 and getattr(config, "ple_embedding_dtype", None) is None:
            config.ple_embedding_dtype = "float8_e4m3fn"
        return config

    def describe(self, config: Any) -> Qwen4Spec:
        spec = super().describe(config)
        ratio = setting(config, "indexer_compress_ratio", Literal[1, 2, 4, 8, 16, 32, 64])
        budget = setting(config, "indexer_budget", Annotated[int, Meta(ge=ratio, le=16_384)])
        return Qwen4Spec(
            **asdict(spec),
            streams=StreamsSpec(
                count=setting(config, "hc_count", Annotated[int, Meta(ge=2, le=16)]),
                size=spec.hidden_size,
                rank=setting(config, "hc_lowrank", Count),
                norm_eps=spec.norm_eps,
            ),
            indexer=PooledIndexerSpec(
                heads=setting(config, "indexer_n_heads", Annotated[int, Meta(ge=1, le=256)]),
                head_dim=setting(config, "indexer_head_dim", Annotated[int, Meta(ge=2, le=256)]),
                top_k=budget // ratio,
                tokens_per_entry=ratio,
            ),
            ngrams=_ngrams(config) if getattr(config, "ple_layer_ids", None) else None,
        )

    def _has_sigmoid_gate(self, config: Any) -> bool:
        return bool(config.output_gate_type == "sigmoid")


class _NgramSettings(Struct):
    ple_layer_ids: Annotated[list[Count], Meta(max_length=16)]
    ple_embed_dim: Count
    ple_conv_kernel_size: Annotated[int, Meta(ge=2)]
    ngram_size: Annotated[int, Meta(ge=2, le=8)]
    heads_per_ngram: Annotated[int, Meta(ge=1, le=32)]
    ngram_vocab_size_base: Annotated[int, Meta(ge=1, le=2**30)]
    make_ngram_vocab_size_divisible_by: Count
    split_ngram_parts: Annotated[int, Meta(ge=1, le=4096)]
    eos_token_id: int | list[int]
    ple_embedding_dtype: Literal["float8_e4m3fn", "nvfp4"] | None = None


def _ngrams(config: Any) -> NgramSpec:
    stated = msgspec.convert(config, _NgramSettings, from_attributes=True)
    heads = (stated.ngram_size - 1) * stated.heads_per_ngram
    sizes = table_sizes(
        stated.ngram_vocab_size_base, heads, stated.make_ngram_vocab_size_divisible_by
    )
    layer_ids = range(1, config.num_hidden_layers + 1)
    eos = stated.eos_token_id
    spec = NgramSpec(
        longest=stated.ngram_size,
        heads=heads,
        head_dim=stated.ple_embed_dim // heads,
        table_rows=tuple(next(sizes) if n in stated.ple_layer_ids else 0 for n in layer_ids),
        shards=stated.split_ngram_parts,
        format=_TABLE_FORMATS.get(stated.ple_embedding_dtype, "dense"),
        dtype=dtype(config),
        conv_width=stated.ple_conv_kernel_size,
        eos_token_id=eos[0] if isinstance(eos, list) else eos,
    )
    if spec.conv_span > MAX_CONV_WIDTH:
        raise UnsupportedError(
            f"its n-grams' convolution spans {spec.conv_span} tokens, and at most "
            f"{MAX_CONV_WIDTH} is served"
        )
    return spec
