"""Turns config.json into a `ModelSpec`, and refuses whatever would be computed wrongly."""

import copy
import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from aioinfer.checkpoint.encoder_config import encoder_spec
from aioinfer.checkpoint.families import FAMILIES, EncoderFamily, Family, Head, UnsupportedError
from aioinfer.checkpoint.files import one_line
from aioinfer.checkpoint.quiet import silence
from aioinfer.checkpoint.spec import AttentionSpec, ModelSpec, RopeSpec
from aioinfer.config import Count, DType
from aioinfer.errors import ConfigError

_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # in transformers' order of precedence
_Positive = Annotated[float, Meta(gt=0)]


class _Identity(Struct):
    model_type: str | None = None
    architectures: list[str] | None = None


class _Sizes(Struct):
    """Checked before transformers divides by them, or fills in those of a 7B model."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)]
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count | None = None
    rms_norm_eps: _Positive | None = None
    num_labels: Annotated[int, Meta(ge=1, le=2**20)] | None = None


class _Rope(Struct):
    rope_type: str
    rope_theta: _Positive
    factor: _Positive | None = None
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: float | None = None


def with_overrides(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Replace top-level values.

    RoPE has an older and a newer spelling. Where a file has one and the overrides the other,
    transformers would drop either the override or the model's `rope_theta`.
    """
    merged = settings | overrides
    if not overrides.keys() & {"rope_theta", *_ROPE_KEYS}:
        return merged
    old, new = _rope_in(settings), _rope_in(overrides)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return merged  # for `read_spec` to refuse
    removed = not new and overrides.keys() & _ROPE_KEYS
    typed = new.keys() & {"rope_type", "type"}
    if "factor" in new and not typed and "factor" not in old:
        raise ConfigError(
            "--hf-overrides gives RoPE a factor, which does nothing without a rope_type such as "
            "'yarn' or 'linear'. Add one."
        )
    rope = dict(new) if removed or typed else old | new
    thetas = (each.get("rope_theta") for each in (new, overrides, old, settings))
    if (theta := next((each for each in thetas if each is not None), None)) is not None:
        rope["rope_theta"] = theta
    merged.pop("rope_scaling", None)
    return merged | {"rope_parameters": rope}


def _rope_in(settings: dict[str, Any]) -> Any:
    return next(filter(None, map(settings.get, _ROPE_KEYS)), {})


def read_spec(settings: dict[str, Any], source: str) -> ModelSpec:
    """`settings` is the content of a config.json, which `source` names."""
    try:
        family, head = _identify(settings)
        _refuse_variants(settings, family)
        msgspec.convert(settings, _Sizes)
        model = _parse(settings, family)
        if isinstance(family, EncoderFamily):
            spec = encoder_spec(model, family, _dtype(model))
        else:
            spec = _decoder_spec(model, family)
        labels = model.num_labels if head == "labels" else 0
        if head == "labels" and not labels:
            raise UnsupportedError("it is a classifier, and its id2label is empty")
        return msgspec.structs.replace(spec, head=head, labels=labels)
    except (UnsupportedError, msgspec.ValidationError) as error:
        raise ConfigError(f"{source} cannot be served: {one_line(error)}.") from error


def _identify(settings: dict[str, Any]) -> tuple[Family | EncoderFamily, Head]:
    stated = msgspec.convert(settings, _Identity)
    model_type, architectures = stated.model_type, stated.architectures
    known = [next(iter(family.heads)) for family in FAMILIES]
    for family in FAMILIES:
        if model_type == family.model_type:
            for name in architectures or family.heads:
                if name in family.heads:
                    return family, family.heads[name]
            known = list(family.heads)
    raise UnsupportedError(
        f"the architecture {', '.join(architectures or ['(unnamed)'])} with model_type "
        f"{model_type!r} is not known. The known ones include {', '.join(known)}"
    )


def _refuse_variants(settings: dict[str, Any], family: Family | EncoderFamily) -> None:
    # `quantization` is MLX's name for it.
    if settings.get("quantization_config") or settings.get("quantization"):
        raise UnsupportedError(
            "it has a quantization_config, and quantized weights are not supported. Use the "
            "model's 16-bit checkpoint"
        )
    if isinstance(family, EncoderFamily):
        return
    if (activation := settings.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise UnsupportedError(f"hidden_act is {activation!r}, and only 'silu' is supported")
    if settings.get("is_causal") is False or settings.get("use_bidirectional_attention"):
        raise UnsupportedError("its attention is not causal, as a decoder's must be here")


def _parse(settings: dict[str, Any], family: Family | EncoderFamily) -> Any:
    """transformers knows each family's defaults, and the older spellings of its settings."""
    from transformers import CONFIG_MAPPING

    silence("transformers")
    try:
        return CONFIG_MAPPING[family.model_type].from_dict(copy.deepcopy(settings))
    except Exception as error:  # its checks raise all kinds
        raise UnsupportedError(f"transformers rejects it: {one_line(error)}") from error


def _dtype(model: Any) -> DType:
    dtype = str(model.dtype).removeprefix("torch.")
    return "float16" if dtype == "float16" else "bfloat16" if dtype == "bfloat16" else "float32"


def _decoder_spec(model: Any, family: Family) -> ModelSpec:
    def switch(value: bool | str) -> bool:
        return value if isinstance(value, bool) else bool(getattr(model, value))

    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads
    head_dim = getattr(model, "head_dim", None) or model.hidden_size // heads
    if heads % kv_heads:
        raise UnsupportedError(
            f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})"
        )
    if head_dim % 2 or not 2 <= head_dim <= 4096:
        raise UnsupportedError(f"head_dim is {head_dim}, and must be even and from 2 to 4096")
    rope = msgspec.convert(model.rope_parameters, _Rope)
    frequencies, amplitude = _rope_frequencies(model, rope, head_dim)
    return ModelSpec(
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        mlp_size=model.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=tuple(
            AttentionSpec(scale=head_dim**-0.5, window=window) for window in _windows(model, family)
        ),
        norm_eps=model.rms_norm_eps,
        ropes=(RopeSpec(frequencies=frequencies, amplitude=amplitude),),
        max_length=_max_length(model, rope),
        dtype=_dtype(model),
        qkv_bias=switch(family.qkv_bias),
        output_bias=switch(family.output_bias),
        mlp_bias=switch(family.mlp_bias),
        qk_norm=family.qk_norm,
        tied_head=model.tie_word_embeddings,
    )


def _windows(model: Any, family: Family) -> list[int | None]:
    layers = model.num_hidden_layers
    window = model.sliding_window if family.sliding_window else None
    if window is not None and window < 1:
        raise UnsupportedError(f"sliding_window is {window}, and must be positive or null")
    windows = {"full_attention": None, "sliding_attention": window}
    kinds = getattr(model, "layer_types", None) or ["sliding_attention"] * layers
    if len(kinds) != layers or not all(kind in windows for kind in kinds):
        raise UnsupportedError(
            f"layer_types must be {' or '.join(windows)} for each of the {layers} layers"
        )
    return [windows[kind] for kind in kinds]


def _rope_frequencies(model: Any, rope: _Rope, head_dim: int) -> tuple[tuple[float, ...], float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if rope.rope_type not in _ROPE_TYPES:
        raise UnsupportedError(
            f"the RoPE type {rope.rope_type!r} is not one of {', '.join(_ROPE_TYPES)}"
        )
    if rope.partial_rotary_factor not in (None, 1):
        raise UnsupportedError(
            f"partial_rotary_factor is {rope.partial_rotary_factor}, and only 1 is supported"
        )
    if rope.rope_type in ("default", "dynamic"):
        # Linear scaling by 1 gives the same bits, and spares importing a model's code (seconds).
        model = copy.copy(model)
        model.rope_parameters = {"rope_type": "linear", "rope_theta": rope.rope_theta, "factor": 1}
    try:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[model.rope_parameters["rope_type"]](model)
        values = (*frequencies.tolist(), float(amplitude))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedError(f"its RoPE settings are incomplete: {one_line(error)}") from error
    if len(values) != head_dim // 2 + 1 or not all(0 < value < math.inf for value in values):
        raise UnsupportedError(f"its RoPE settings make no sense: {model.rope_parameters}")
    return values[:-1], values[-1]


def _max_length(model: Any, rope: _Rope) -> int:
    """As vLLM has it, but for `dynamic`, whose frequencies change past the original length."""
    length = model.max_position_embeddings
    if rope.rope_type == "yarn" and rope.factor:
        length = (rope.original_max_position_embeddings or length) * rope.factor
    elif rope.rope_type == "linear":
        length *= rope.factor
    if not 2 <= length <= 2**30:
        raise UnsupportedError(f"a context of {length:g} positions makes no sense")
    return int(length)
