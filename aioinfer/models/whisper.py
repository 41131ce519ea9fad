"""Whisper: an encoder over 30 seconds of sound, and a decoder that cross-attends to its output."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.spec import AttentionSpec
from aioinfer.checkpoint.tensors import usual_name
from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.kernels.batch import Batch
from aioinfer.kernels.table import KernelTable
from aioinfer.layers.attention import Attention, SelfAttention
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.cross_attention import CrossAttention
from aioinfer.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from aioinfer.layers.mlp import PLAIN_ACTIVATIONS, PlainActivation, PlainMLP
from aioinfer.layers.norm import LayerNorm, Norm
from aioinfer.models.decoder import DecoderLayer
from aioinfer.models.encoder_decoder import EncoderDecoder, Encoding
from aioinfer.models.family import Family
from aioinfer.models.hf_config import Layers, activation, dtype, parse
from aioinfer.models.network import Head, ModelSpec, Network
from aioinfer.specs.audio import HOP_SAMPLES, SAMPLE_RATE, WHISPER_TOKEN_SAMPLES
from aioinfer.specs.parallel import ParallelState, Split

_FFT_SAMPLES = 400
_NORM_EPS = 1e-5
_DYNAMIC_RANGE = 8  # powers of ten below the clip's loudest value, which the spectrogram keeps


class Stack(Struct, frozen=True, kw_only=True):
    """The sizes of the encoder's layers, or of the decoder's."""

    depth: int
    heads: int
    mlp_size: int

    def layer_flops(self, tokens: int, hidden_size: int) -> int:
        """One layer's FLOPs for tokens that all attend to each other."""
        return 4 * tokens * hidden_size * (2 * hidden_size + self.mlp_size + tokens)


class WhisperSpec(ModelSpec, frozen=True, kw_only=True):
    encoder_stack: Stack
    decoder_stack: Stack
    activation: PlainActivation
    num_positions: int
    """The rows of the decoder's table of positions."""
    mel_bins: int
    mel_filters: bytes
    """float32 [mel_bins, frequencies]."""

    @property
    def transcribes(self) -> bool:
        return True


def _norm(spec: WhisperSpec, b: Builder) -> LayerNorm:
    return LayerNorm(b, spec.hidden_size, _NORM_EPS)


def _in_proj(b: Builder, hidden_size: int, own: Split, *names: str) -> Linear:
    """The named projections side by side. Only `k_proj` has no bias."""
    biases = [b.read(f"{name}.bias", own) for name in names if name != "k_proj"]

    def with_zeros_for_keys(*stored: Tensor) -> Tensor:
        return torch.cat([*stored[:-1], torch.zeros_like(stored[-1]), stored[-1]])

    projection = b.projection([(name, own) for name in names], Split.whole(hidden_size))
    return Linear(b, projection, b.derived(with_zeros_for_keys, *biases))


def _self_attention(spec: WhisperSpec, stack: Stack, b: Builder, causal: bool) -> Module:
    hidden = spec.hidden_size
    head_dim = hidden // stack.heads
    heads = b.split_heads(stack.heads, stack.heads)
    own = heads.queries.times(head_dim)
    attention = AttentionSpec(scale=head_dim**-0.5, causal=causal, rope=None)
    return SelfAttention(
        _in_proj(b, hidden, own, "q_proj", "k_proj", "v_proj"),
        Attention(b, heads, head_dim, attention),
        RowParallelLinear(b, "out_proj", own, hidden, bias=True),
    )


def _cross_attention(spec: WhisperSpec, b: Builder) -> CrossAttention:
    hidden = spec.hidden_size
    all_heads = spec.decoder_stack.heads
    head_dim = hidden // all_heads
    heads = b.split_heads(all_heads, all_heads).queries
    own = heads.times(head_dim)
    projections = (
        ColumnParallelLinear(b, hidden, ("q_proj", own), bias=True),
        _in_proj(b, hidden, own, "k_proj", "v_proj"),
        RowParallelLinear(b, "out_proj", own, hidden, bias=True),
    )
    return CrossAttention(b, len(heads.own), head_dim, spec.encoder_tokens, projections)


def _plain_layer(spec: WhisperSpec, stack: Stack, b: Builder, causal: bool) -> DecoderLayer:
    """A layer of the encoder, or all of a decoder's layer but its cross-attention."""
    return DecoderLayer(
        _norm(spec, b / "self_attn_layer_norm"),
        _self_attention(spec, stack, b / "self_attn", causal),
        _norm(spec, b / "final_layer_norm"),
        PlainMLP(b, spec.hidden_size, stack.mlp_size, spec.activation, ("fc1", "fc2")),
    )


@dataclass(frozen=True, slots=True)
class _CrossAttendingLayer:
    plain: DecoderLayer
    cross_norm: Norm
    cross_attention: CrossAttention

    def __call__(
        self, x: Tensor, residual: Tensor | None, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        plain = self.plain
        x, residual = plain.input_norm(x, residual, ctx)
        x, residual = self.cross_norm(plain.attention(x, ctx), residual, ctx)
        x, residual = plain.mlp_norm(self.cross_attention(x, ctx), residual, ctx)
        return plain.mlp(x, ctx), residual


class _Encoder:
    """Every rank holds the whole encoder, so ranks can pause it wherever they like."""

    def __init__(self, b: Builder, spec: WhisperSpec) -> None:
        b = dataclasses.replace(b, parallel=ParallelState())
        hidden = spec.hidden_size
        stack = spec.encoder_stack
        filters = np.frombuffer(spec.mel_filters, np.float32).reshape(spec.mel_bins, -1)
        self._mel_filters = b.constant("mel", partial(torch.tensor, filters, device=b.device))
        self._convolutions = [
            (b.param(f"{name}.weight", hidden, inputs, 3), b.param(f"{name}.bias", hidden), stride)
            for name, inputs, stride in (("conv1", spec.mel_bins, 1), ("conv2", hidden, 2))
        ]
        self._positions = b.param("embed_positions.weight", spec.encoder_tokens, hidden)
        self._layers = [
            _plain_layer(spec, stack, b / "layers" / index, causal=False)
            for index in range(stack.depth)
        ]
        self._norm = _norm(spec, b / "layer_norm")
        self._layer_flops = stack.layer_flops(spec.encoder_tokens, hidden)

    def __call__(self, samples: Tensor, kernels: KernelTable) -> Encoding:
        x = self._log_mel(samples).to(self._positions.dtype)
        for weight, bias, stride in self._convolutions:
            x = F.gelu(F.conv1d(x, weight, bias, stride, padding=1))
        x = self._positions + x.T
        ctx = ForwardContext(kernels, [_one_text(len(x), x.device)], [], None, {})
        residual = None
        for layer in self._layers:
            x, residual = layer(x, residual, ctx)
            yield self._layer_flops
        return self._norm(x, residual, ctx)[0]

    def _log_mel(self, samples: Tensor) -> Tensor:
        """The spectrogram, [mel bins, frames], of the clip padded with silence to full length."""
        samples = F.pad(samples, (0, len(self._positions) * WHISPER_TOKEN_SAMPLES - len(samples)))
        centered = F.pad(samples[None], [_FFT_SAMPLES // 2] * 2, "reflect")[0]
        frames = centered.unfold(0, _FFT_SAMPLES, HOP_SAMPLES)[:-1]
        spectra = torch.fft.rfft(frames * torch.hann_window(_FFT_SAMPLES, device=samples.device))
        power = spectra.real.square().addcmul_(spectra.imag, spectra.imag)
        logs: Tensor = (self._mel_filters @ power.T).clamp_(min=1e-10).log10_()
        return (logs.clamp_(min=logs.max() - _DYNAMIC_RANGE) + 4) / 4


def _one_text(tokens: int, device: torch.device) -> Batch:
    """A batch of one sequence, for a scratch cache that holds only its tokens."""
    places = torch.arange(tokens + 1, dtype=torch.int32, device=device)
    return Batch(
        tokens=places[:-1],
        positions=places[:-1],
        slot_mapping=places[:-1],
        rows=places[:1],
        query_start_loc=places[:2] * tokens,
        seq_lens=places[:1] + tokens,
        block_table=places[None, :-1],
        block_size=1,
    )


class WhisperModel(EncoderDecoder):
    EMBEDDING = "decoder.embed_tokens"
    LAYERS = "decoder.layers"
    NORM = "decoder.layer_norm"

    def __init__(self, b: Builder, spec: WhisperSpec) -> None:
        self.cross_attentions = []

        def layer(b: Builder, index: int) -> _CrossAttendingLayer:
            plain = _plain_layer(spec, spec.decoder_stack, b, causal=True)
            self.cross_attentions.append(attention := _cross_attention(spec, b / "encoder_attn"))
            return _CrossAttendingLayer(
                plain, _norm(spec, b / "encoder_attn_layer_norm"), attention
            )

        super().__init__(b, spec, spec.decoder_stack.depth, layer, partial(_norm, spec))
        if b.parallel.is_first_stage:
            name = "decoder.embed_positions.weight"
            self._positions = b.param(name, spec.num_positions, spec.hidden_size)
        self._encoder = _Encoder(b / "encoder", spec)

    def from_tokens(self, ctx: ForwardContext) -> Tensor:
        return super().from_tokens(ctx).add_(F.embedding(ctx.batches[0].positions, self._positions))

    def encode(self, samples: Tensor) -> Encoding:
        return self._encoder(samples, self.kernels)


class _Sizes(Struct):
    vocab_size: Count
    d_model: Count
    encoder_layers: Layers
    encoder_attention_heads: Count
    encoder_ffn_dim: Count
    decoder_layers: Layers
    decoder_attention_heads: Count
    decoder_ffn_dim: Count
    num_mel_bins: Count = 80
    max_source_positions: Count = 1500
    max_target_positions: Count = 448


@dataclass(frozen=True, kw_only=True)
class Whisper(Family[WhisperSpec]):
    Spec: ClassVar[type[ModelSpec]] = WhisperSpec
    EMBEDDING: ClassVar[str] = "decoder.embed_tokens.weight"

    @property
    def heads(self) -> dict[str, Head]:
        return {"WhisperForConditionalGeneration": "tokens"}

    def tensor_name(self, key: str) -> str:
        return "lm_head.weight" if key == "proj_out.weight" else usual_name(key)

    def build(self, b: Builder, spec: WhisperSpec) -> Network:
        return WhisperModel(b, spec)

    def parse(self, settings: dict[str, Any]) -> Any:
        return parse(settings, self.model_type, _Sizes)

    def describe(self, config: Any) -> WhisperSpec:
        encoder = _stack(config, "encoder")
        tokens = config.max_source_positions
        return WhisperSpec(
            model_type=self.model_type,
            vocab_size=config.vocab_size,
            hidden_size=config.d_model,
            # The attention kernels take no more queries from a sequence than it has keys.
            max_length=min(config.max_target_positions, tokens),
            dtype=dtype(config),
            tied_head=config.tie_word_embeddings,
            encoder_tokens=tokens,
            encoder_flops=encoder.depth * encoder.layer_flops(tokens, config.d_model),
            encoder_stack=encoder,
            decoder_stack=_stack(config, "decoder"),
            activation=activation(config, "activation_function", *PLAIN_ACTIVATIONS),
            num_positions=config.max_target_positions,
            mel_bins=config.num_mel_bins,
            mel_filters=_mel_filters(config.num_mel_bins),
        )


def _stack(config: Any, name: str) -> Stack:
    heads = getattr(config, f"{name}_attention_heads")
    if config.d_model % (2 * heads):
        raise UnsupportedError(
            f"d_model ({config.d_model}) does not give each of the {name}'s {heads} heads an even "
            "number of values"
        )
    return Stack(
        depth=getattr(config, f"{name}_layers"),
        heads=heads,
        mlp_size=getattr(config, f"{name}_ffn_dim"),
    )


def _mel_filters(bins: int) -> bytes:
    from transformers.audio_utils import mel_filter_bank

    frequencies = _FFT_SAMPLES // 2 + 1
    filters = mel_filter_bank(
        frequencies, bins, 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney"
    )
    return filters.T.astype(np.float32).tobytes()
