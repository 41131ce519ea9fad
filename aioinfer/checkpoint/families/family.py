"""What every family does: it turns config.json into a `ModelSpec`, or says why it cannot."""

import copy
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from aioinfer.checkpoint.files import one_line
from aioinfer.checkpoint.quiet import silence
from aioinfer.checkpoint.spec import Activation, ModelSpec
from aioinfer.config import Count, DType

Head = Literal["tokens", "labels"] | None
Positive = Annotated[float, Meta(gt=0)]
Layers = Annotated[int, Meta(ge=1, le=4096)]
Labels = Annotated[int, Meta(ge=1, le=2**20)]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class UnsupportedError(Exception):
    """Its message continues "config.json cannot be served: "."""


class _Sizes(Struct):
    """Checked before transformers divides by them, or fills in those of a 7B model."""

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


@dataclass(frozen=True)
class Family(ABC):
    name: str
    """What its classes in transformers start with."""
    model_type: str
    _: KW_ONLY
    generator: str | None = None
    """Its class that generates text, if that is not `...ForCausalLM`."""

    @property
    def heads(self) -> dict[str, Head]:
        """By architecture. The first is for a config that names none."""
        return {
            self.generator or f"{self.name}ForCausalLM": "tokens",
            f"{self.name}Model": None,
            f"{self.name}ForSequenceClassification": "labels",
        }

    def parse(self, settings: dict[str, Any]) -> Any:
        """The content of config.json, as transformers' config."""
        return parse(settings, self.model_type)

    @abstractmethod
    def describe(self, config: Any) -> ModelSpec:
        """Everything but the head, from what `parse` returned."""


def parse(settings: dict[str, Any], model_type: str, sizes: type[Struct] = _Sizes) -> Any:
    """transformers knows each family's defaults, and the older spellings of its settings."""
    msgspec.convert(settings, sizes)
    from transformers import CONFIG_MAPPING

    silence("transformers")
    try:
        return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings))
    except Exception as error:  # its checks raise all kinds
        raise UnsupportedError(f"transformers rejects it: {one_line(error)}") from error


def setting(config: Any, name: str, kind: Any) -> Any:
    try:
        return msgspec.convert(getattr(config, name), kind)
    except msgspec.ValidationError as error:
        raise UnsupportedError(f"{name} makes no sense: {one_line(error)}") from error


def activation(config: Any, name: str, *served: Activation) -> Activation:
    known = [theirs for theirs, ours in _ACTIVATIONS.items() if ours in served]
    if (stated := getattr(config, name)) not in known:
        raise UnsupportedError(f"{name} is {stated!r}, which is not one of {', '.join(known)}")
    return _ACTIVATIONS[stated]


def dtype(config: Any) -> DType:
    name = str(config.dtype).removeprefix("torch.")
    return "float16" if name == "float16" else "bfloat16" if name == "bfloat16" else "float32"


def even_head_dim(config: Any) -> int:
    """For the families whose heads share out the hidden state."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    if hidden % heads:
        raise UnsupportedError(
            f"hidden_size ({hidden}) is not a multiple of num_attention_heads ({heads})"
        )
    return int(hidden // heads)
