"""Llama's decoder, with the switches that turn it into most other families."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from aioinfer.checkpoint.families.family import (
    Family,
    UnsupportedError,
    activation,
    dtype,
    setting,
)
from aioinfer.checkpoint.families.rope import Rope, read_rope
from aioinfer.checkpoint.spec import (
    Activation,
    AttentionSpec,
    ExpertSpec,
    ModelSpec,
    Naming,
    RopeSpec,
)
from aioinfer.config import Count

Switch = bool | str
"""Fixed, or the name of the setting in config.json that holds it."""


@dataclass(frozen=True)
class Experts:
    """The names of a family's settings for them."""

    count: str = "num_experts"
    _: KW_ONLY
    size: str = "moe_intermediate_size"
    renormalize: Switch = "norm_topk_prob"
    shared_size: str | None = None
    interleaved: bool = False
    """Whether `decoder_sparse_step` and `mlp_only_layers` may leave some layers dense."""

    def describe(self, config: Any) -> ExpertSpec | None:
        count = setting(config, self.count, Annotated[int, Meta(ge=1, le=1024)])
        layers = set(range(config.num_hidden_layers))
        if self.interleaved:
            step = setting(config, "decoder_sparse_step", Count)
            layers = {n for n in layers if (n + 1) % step == 0} - set(config.mlp_only_layers or ())
        spec = ExpertSpec(
            count=count,
            top_k=setting(config, "num_experts_per_tok", Annotated[int, Meta(ge=1, le=count)]),
            size=setting(config, self.size, Count),
            renormalize=_is_on(config, self.renormalize),
            layers=frozenset(layers),
            shared_size=setting(config, self.shared_size, Count) if self.shared_size else 0,
        )
        return spec if layers else None


@dataclass(frozen=True, kw_only=True)
class Llama(Family):
    attention_bias: Switch = False
    qkv_bias: Switch = False
    """Like `attention_bias`, but not for the output."""
    mlp_bias: Switch = False
    qk_norm: bool = False
    sliding_window: bool = False
    """Whether `sliding_window` means anything. Configs of other families carry stray ones."""
    partial_rope: bool = False
    rope_layers: str | None = None
    """The setting that says for each layer whether it has RoPE. Without one, all have."""
    experts: Experts | None = None
    naming: Naming = field(default_factory=Naming)

    def describe(self, config: Any) -> ModelSpec:
        bidirectional = getattr(config, "use_bidirectional_attention", False)
        if bidirectional or getattr(config, "is_causal", True) is False:
            raise UnsupportedError("its attention is not causal, as a decoder's must be here")
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        if heads % kv_heads:
            raise UnsupportedError(
                f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads "
                f"({kv_heads})"
            )
        if head_dim % 2 or not 2 <= head_dim <= 4096:
            raise UnsupportedError(f"head_dim is {head_dim}, and must be even and from 2 to 4096")
        windows = self._windows(config)
        ropes, rope_of_layer = self._ropes(config, head_dim)
        max_length = self._max_length(config)
        return ModelSpec(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            layers=tuple(
                AttentionSpec(scale=head_dim**-0.5, window=window, rope=rope)
                for window, rope in zip(windows, rope_of_layer, strict=True)
            ),
            norm_eps=config.rms_norm_eps,
            ropes=ropes,
            max_length=max_length,
            default_length=min(ropes[0].long_after, max_length) or None,
            dtype=dtype(config),
            activation=self._activation(config),
            qkv_bias=_is_on(config, self.attention_bias) or _is_on(config, self.qkv_bias),
            output_bias=_is_on(config, self.attention_bias),
            mlp_bias=_is_on(config, self.mlp_bias),
            qk_norm=self.qk_norm,
            tied_head=config.tie_word_embeddings,
            experts=self.experts.describe(config) if self.experts else None,
            naming=self.naming,
        )

    def _activation(self, config: Any) -> Activation:
        return activation(config, "hidden_act", "silu")

    def _max_length(self, config: Any) -> int:
        rope = msgspec.convert(config.rope_parameters, Rope)
        return rope.max_length(config.max_position_embeddings)

    def _ropes(self, config: Any, head_dim: int) -> tuple[tuple[RopeSpec, ...], list[int | None]]:
        """The distinct ones, and each layer's."""
        layers = config.num_hidden_layers
        rope = read_rope(config, config.rope_parameters, head_dim, self.partial_rope)
        if self.rope_layers is None:
            return (rope,), [0] * layers
        has_rope = setting(config, self.rope_layers, Annotated[list[int], Meta(min_length=layers)])
        return (rope,), [0 if has else None for has in has_rope[:layers]]

    def _windows(self, config: Any) -> list[int | None]:
        layers = config.num_hidden_layers
        window = config.sliding_window if self.sliding_window else None
        windows = {"full_attention": None, "sliding_attention": window}
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
        if len(kinds) != layers or not all(kind in windows for kind in kinds):
            raise UnsupportedError(
                f"layer_types must be {' or '.join(windows)} for each of the {layers} layers"
            )
        if window is not None and window < 1 and "sliding_attention" in kinds:
            raise UnsupportedError(f"sliding_window is {window}, and must be positive or null")
        return [windows[kind] for kind in kinds]


def _is_on(config: Any, switch: Switch) -> bool:
    return switch if isinstance(switch, bool) else bool(getattr(config, switch))
