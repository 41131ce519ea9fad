"""The config of a block drafter, as the speculators library saves it and as the authors do.

The library nests the layers' sizes under `transformer_layer_config`, and numbers the target's
hidden states by the layer that they enter. The authors' code, SpecForge and transformers keep the
sizes at the top, and number a hidden state by the layer that it leaves.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from aioinfer.config.fields import Count
from aioinfer.errors import UnsupportedError
from aioinfer.models import hf_config
from aioinfer.models.draft_head import AuxLayers
from aioinfer.models.hf_config import Positive

_KINDS = "dflash", "dflash2", "dspark"
_Natural = Annotated[int, Meta(ge=0)]


class DFlashSettings(Struct, frozen=True, kw_only=True):
    """The settings under the speculators library's names. A feature whose size is 0 is absent."""

    aux_hidden_state_layer_ids: AuxLayers
    block_size: Annotated[int, Meta(ge=2, le=64)]
    mask_token_id: _Natural
    sample_from_anchor: bool = False
    """Whether each position predicts the next token, and not its own."""
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    input_embedding_scale: Positive = 1.0
    output_multiplier: Positive = 1.0
    final_logit_softcapping: Annotated[float, Meta(ge=0)] = 0.0
    # DFlash2:
    conv_kernel_size: _Natural = 0
    conv_group_size: Count = 16
    selector_rank: _Natural = 0
    selector_top_k: Count = 16
    # DSpark:
    markov_rank: _Natural = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"

    @property
    def num_drafts(self) -> int:
        return self.block_size if self.sample_from_anchor else self.block_size - 1


class BlockAttention(Struct):
    """The layers' attention settings. Some are read only to refuse values that are not served."""

    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: Count | None = None
    swa_window_size: Count | None = None
    use_swa: bool = False
    sliding_window_non_causal: bool | None = None
    causal: bool | None = None
    is_causal: bool | None = None
    attention_mode: Literal["gqa", "mha"] = "gqa"
    is_neox_style: bool = True
    attention_value_scale: float = 1.0

    def of_layers(self, depth: int) -> list[tuple[bool, int | None]]:
        """Whether each layer is causal within a block, and its window."""
        if not self.is_neox_style or self.attention_value_scale != 1:
            raise UnsupportedError("is_neox_style must be true, and attention_value_scale 1")
        is_sliding = [kind == "sliding_attention" for kind in self.layer_types or ()]
        if is_sliding and len(is_sliding) != depth:
            raise UnsupportedError(f"layer_types must have a type for each of the {depth} layers")
        window = self.swa_window_size or self.sliding_window
        if (self.use_swa or any(is_sliding)) and window is None:
            raise UnsupportedError("it has sliding-window layers, and no sliding_window")
        stated = self.causal if self.is_causal is None else self.is_causal
        layers = []
        for slides in is_sliding or [False] * depth:
            causal = slides and not self.sliding_window_non_causal if stated is None else stated
            size = window if slides or (self.use_swa and not any(is_sliding)) else None
            # A bidirectional window is a radius, which includes the key at its end.
            layers.append((causal, size + 1 if size and not causal else size))
        return layers


class _Layout(Struct):
    speculators_model_type: Literal["dflash", "dflash2", "dspark"] | None = None
    transformer_layer_config: dict[str, Any] | None = None
    dflash_config: dict[str, Any] | None = None


class _Layer(Struct):
    model_type: Literal["qwen3", "llama", "muse_glimmer_assistant"] = "qwen3"
    rope_parameters: dict[str, Any] | None = None


class _AuthorsSettings(Struct):
    target_layer_ids: AuxLayers


def describes(settings: dict[str, Any]) -> bool:
    """Whether a config.json is a block drafter's."""
    if "speculators_model_type" in settings:
        return settings["speculators_model_type"] in _KINDS
    names = str(settings.get("architectures")).lower()
    is_named = any(kind in names for kind in _KINDS)
    return is_named or bool(settings.keys() & {"dflash_config", "target_layer_ids"})


def parse(settings: dict[str, Any]) -> tuple[Any, DFlashSettings, BlockAttention]:
    """Return transformers' config of the layers' sizes and RoPE, and the other settings."""
    layout = msgspec.convert(settings, _Layout)
    layer = layout.transformer_layer_config or settings
    kind = msgspec.convert(layer, _Layer)
    parts = layer, settings, layout.dflash_config or {}
    stated = {key: value for part in parts for key, value in part.items() if value is not None}
    defaults: dict[str, Any] = {"output_multiplier": stated.get("logit_scale", 1.0)}
    if layout.speculators_model_type is None:
        outputs = msgspec.convert(stated, _AuthorsSettings).target_layer_ids
        defaults["aux_hidden_state_layer_ids"] = [index + 1 for index in outputs]
        defaults["sample_from_anchor"] = "markov_rank" in stated
    if layout.speculators_model_type == "dflash2" or kind.model_type == "muse_glimmer_assistant":
        defaults["sliding_window_non_causal"] = True
    own = msgspec.convert(defaults | stated, DFlashSettings)
    attention = msgspec.convert(defaults | stated, BlockAttention)

    sizes = {key: x for key, x in layer.items() if key not in BlockAttention.__struct_fields__}
    if rope := (kind.rope_parameters or {}).get("sliding_attention"):
        sizes["rope_parameters"] = rope  # the library takes this one for all layers
    config = hf_config.parse(sizes, "llama" if kind.model_type == "llama" else "qwen3")
    _check(own, config.vocab_size, config.hidden_size)
    return config, own, attention


def _check(own: DFlashSettings, vocab_size: int, hidden_size: int) -> None:
    draft_vocab_size = own.draft_vocab_size or vocab_size
    if own.mask_token_id >= vocab_size or draft_vocab_size > vocab_size:
        raise UnsupportedError(
            f"mask_token_id and draft_vocab_size must be within its vocabulary of {vocab_size}"
        )
    if own.conv_kernel_size > own.block_size:
        raise UnsupportedError(f"conv_kernel_size is more than the block_size, {own.block_size}")
    if own.conv_kernel_size and hidden_size % own.conv_group_size:
        raise UnsupportedError(f"conv_group_size does not divide the hidden_size, {hidden_size}")
    if own.selector_rank and (own.markov_rank or draft_vocab_size != vocab_size):
        raise UnsupportedError("a candidate selector needs the whole vocabulary and no Markov head")
    if own.selector_rank and own.selector_top_k > vocab_size:
        raise UnsupportedError(f"selector_top_k is more than its vocabulary of {vocab_size}")
