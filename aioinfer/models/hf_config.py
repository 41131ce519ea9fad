"""Reads config.json through transformers, and refuses values that make no sense."""

import copy
import math
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from aioinfer.checkpoint.files import one_line
from aioinfer.checkpoint.quiet import silence
from aioinfer.config.fields import Count
from aioinfer.config.model import DType
from aioinfer.errors import UnsupportedError
from aioinfer.layers.rope import RopeSpec

A = TypeVar("A", bound=str)
Positive = Annotated[float, Meta(gt=0)]
Layers = Annotated[int, Meta(ge=1, le=4096)]
Labels = Annotated[int, Meta(ge=1, le=2**20)]

KINDS = ("full_attention", "sliding_attention")
"""The `layer_types` of attention."""

_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


class _Sizes(Struct):
    """Sizes that are checked before transformers divides by them, or fills in its 7B defaults."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Layers
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count | None = None
    rms_norm_eps: Positive | None = None
    num_labels: Labels | None = None


def parse(settings: dict[str, Any], model_type: str, sizes: type[Struct] = _Sizes) -> Any:
    """Parse with transformers, which knows each family's defaults and older spellings."""
    msgspec.convert(settings, sizes)
    from transformers import CONFIG_MAPPING, __version__

    silence("transformers")
    if model_type not in CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {__version__} does not know the model_type {model_type!r}. Upgrade it"
        )
    try:
        return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings))
    except Exception as error:  # its checks raise all kinds
        raise UnsupportedError(f"transformers rejects it: {one_line(error)}") from error


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a multimodal checkpoint's language model."""
    if not isinstance(text := settings.get("text_config"), dict):
        raise UnsupportedError("it has no text_config")
    shared = settings.keys() & {"dtype", "torch_dtype", "tie_word_embeddings"}
    return text | {name: settings[name] for name in shared}


def setting(config: Any, name: str, kind: Any) -> Any:
    try:
        return msgspec.convert(getattr(config, name), kind)
    except msgspec.ValidationError as error:
        raise UnsupportedError(f"{name} makes no sense: {one_line(error)}") from error


def require(settings: dict[str, Any], served: dict[str, Any]) -> None:
    """Refuse a config that sets one of these switches to another value."""
    for name, value in served.items():
        if settings.get(name) not in (None, value):
            raise UnsupportedError(f"{name} is {settings[name]!r}, and only {value!r} is served")


def per_layer(config: Any, name: str, kind: Any) -> list[Any]:
    """A setting that lists one value for each layer."""
    depth = config.num_hidden_layers
    one_each = Meta(min_length=depth, max_length=depth)
    values: list[Any] = setting(config, name, Annotated[list[kind], one_each])
    return values


def activation(config: Any, name: str, *served: A) -> A:
    known = {theirs: ours for ours in served for theirs, x in _ACTIVATIONS.items() if x == ours}
    if (stated := getattr(config, name)) not in known:
        raise UnsupportedError(f"{name} is {stated!r}, which is not one of {', '.join(known)}")
    return known[stated]


def dtype(config: Any) -> DType:
    name = str(config.dtype).removeprefix("torch.")
    return "float16" if name == "float16" else "bfloat16" if name == "bfloat16" else "float32"


def even_head_dim(config: Any) -> int:
    """The head size of a family whose heads evenly divide the hidden state."""
    hidden = config.hidden_size
    heads = config.num_attention_heads
    if hidden % heads:
        raise UnsupportedError(
            f"hidden_size ({hidden}) is not a multiple of num_attention_heads ({heads})"
        )
    return int(hidden // heads)


class Rope(Struct):
    rope_type: str
    rope_theta: Positive
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: Positive | None = None

    def max_length(self, stated: int) -> int:
        """The context length, as in vLLM. `dynamic` is not extended, since its frequencies change
        past the original length."""
        length: float = stated
        if self.rope_type == "yarn" and self.factor:
            length = (self.original_max_position_embeddings or stated) * self.factor
        elif self.rope_type == "linear" and self.factor:
            length *= self.factor
        if not 2 <= length <= 2**30:
            raise UnsupportedError(f"a context of {length:g} positions makes no sense")
        return int(length)


def read_rope(config: Any, parameters: dict[str, Any], head_dim: int, partial: bool) -> RopeSpec:
    """`partial` says whether the family's own code honours `partial_rotary_factor`."""
    rope = msgspec.convert(parameters, Rope)
    if rope.rope_type not in _ROPE_TYPES:
        raise UnsupportedError(
            f"the RoPE type {rope.rope_type!r} is not one of {', '.join(_ROPE_TYPES)}"
        )
    share = rope.partial_rotary_factor or 1.0
    pairs, odd = divmod(int(head_dim * share), 2)
    if share != 1 and (not partial or share > 1 or odd or not pairs):
        allowed = "it must leave whole pairs of a head" if partial else "this family has only 1"
        raise UnsupportedError(f"partial_rotary_factor is {share}, and {allowed}")
    if rope.rope_type in ("default", "dynamic"):
        # Linear scaling by 1 gives the same bits, and spares importing a model's code (seconds).
        parameters = parameters | {"rope_type": "linear", "factor": 1}
    config = copy.copy(config)
    # Past the class's checks, which may insist on one for each kind of layer.
    vars(config).update(rope_parameters=dict(parameters), standardize_rope_params=lambda: None)

    frequencies, amplitude = _frequencies(config, pairs)
    if rope.rope_type != "longrope":
        return RopeSpec(frequencies=frequencies, amplitude=amplitude)
    short = rope.original_max_position_embeddings or config.max_position_embeddings
    return RopeSpec(
        frequencies=frequencies,
        amplitude=amplitude,
        long_frequencies=_frequencies(config, pairs, seq_len=short + 1)[0],
        long_after=short,
    )


def read_layer_rope(config: Any, parameters: Any, head_dim: int, partial: bool) -> RopeSpec:
    """The RoPE of one of `layer_types`, which may also be `proportional`.

    Proportional RoPE has a whole head's frequencies, of which the slowest are zero.
    """
    stated = dict(msgspec.convert(parameters, dict[str, Any]))
    if stated.get("rope_type") != "proportional":
        return read_rope(config, stated, head_dim, partial)
    share = msgspec.convert(
        stated.pop("partial_rotary_factor", 1), Annotated[float, Meta(gt=0, le=1)]
    )
    linear = {"factor": 1} | stated | {"rope_type": "linear"}
    rope = read_rope(config, linear, head_dim, partial=False)
    turning = rope.frequencies[: int(share * head_dim // 2)]
    return replace(rope, frequencies=turning + (0.0,) * (head_dim // 2 - len(turning)))


def _frequencies(config: Any, pairs: int, **length: int) -> tuple[tuple[float, ...], float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    try:
        compute = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]]
        frequencies, amplitude = compute(config, **length)
        values = (*frequencies.tolist(), float(amplitude))
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"its RoPE settings are incomplete: {one_line(error)}") from error
    if len(values) != pairs + 1 or not all(0 < value < math.inf for value in values):
        raise UnsupportedError(f"its RoPE settings make no sense: {config.rope_parameters}")
    return values[:-1], values[-1]
