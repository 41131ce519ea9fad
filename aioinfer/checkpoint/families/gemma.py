"""Gemma 2 and 3: Llama with more norms, soft caps, and a RoPE for each kind of layer."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from aioinfer.checkpoint.families.family import (
    Head,
    Positive,
    UnsupportedError,
    activation,
    parse,
    setting,
)
from aioinfer.checkpoint.families.llama import Llama, Switch
from aioinfer.checkpoint.families.rope import read_rope
from aioinfer.checkpoint.spec import Activation, ModelSpec, RopeSpec

_KINDS = ("full_attention", "sliding_attention")
_LEFT_OUT = {"vocab_size": 262208, "num_attention_heads": 8}
"""Google's text_config omits the sizes that equal transformers' defaults."""


@dataclass(frozen=True, kw_only=True)
class Gemma(Llama):
    attention_bias: Switch = "attention_bias"
    sliding_window: bool = True
    soft_cap: str | None = None
    """The setting that caps attention's scores."""

    def describe(self, config: Any) -> ModelSpec:
        spec = super().describe(config)
        scale = setting(config, "query_pre_attn_scalar", Positive) ** -0.5
        cap = setting(config, self.soft_cap, Positive | None) if self.soft_cap else None
        return replace(
            spec,
            layers=tuple(replace(layer, scale=scale, soft_cap=cap) for layer in spec.layers),
            sandwich_norms=True,
            norm_offset=1.0,
            embedding_scale=spec.hidden_size**0.5,
            logit_cap=setting(config, "final_logit_softcapping", Positive | None),
            overflows_float16=True,
        )

    def _activation(self, config: Any) -> Activation:
        return activation(config, "hidden_activation", "gelu_tanh")

    def _max_length(self, config: Any) -> int:
        return int(config.max_position_embeddings)  # which already counts RoPE's scaling

    def _ropes(self, config: Any, head_dim: int) -> tuple[tuple[RopeSpec, ...], list[int | None]]:
        stated = config.rope_parameters
        if not stated.keys() & _KINDS:
            return super()._ropes(config, head_dim)
        if stated.keys() != {*_KINDS}:
            raise UnsupportedError(f"rope_parameters must hold only {' and '.join(_KINDS)}")
        ropes = tuple(read_rope(config, stated[kind], head_dim, partial=False) for kind in _KINDS)
        return ropes, [_KINDS.index(kind) for kind in config.layer_types]


class Gemma3WithVision(Gemma):
    """Only its language model is read."""

    @property
    def heads(self) -> dict[str, Head]:
        return {name: head for name, head in super().heads.items() if head == "tokens"}

    def parse(self, settings: dict[str, Any]) -> Any:
        if not isinstance(text := settings.get("text_config"), dict):
            raise UnsupportedError("it has no text_config")
        shared = settings.keys() & {"dtype", "torch_dtype", "tie_word_embeddings"}
        return parse(_LEFT_OUT | text | {name: settings[name] for name in shared}, "gemma3_text")
