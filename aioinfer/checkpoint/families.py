"""The architectures that are served: Llama's decoder with a few switches, and BERT's encoder."""

from dataclasses import dataclass
from typing import Literal

Head = Literal["tokens", "labels"] | None


class UnsupportedError(Exception):
    """Its message continues "config.json cannot be served: "."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """A switch is fixed, or is the name of the setting in config.json that holds it."""

    name: str
    """What its classes in transformers start with."""
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False
    sliding_window: bool = False
    """Whether `sliding_window` means anything. Configs of other families carry stray ones."""

    @property
    def model_type(self) -> str:
        return self.name.lower()

    @property
    def heads(self) -> dict[str, Head]:
        """By architecture. The first is for a config that names none."""
        return {
            f"{self.name}ForCausalLM": "tokens",
            f"{self.name}Model": None,
            f"{self.name}ForSequenceClassification": "labels",
        }


@dataclass(frozen=True, kw_only=True)
class EncoderFamily:
    name: str
    model_type: str
    counts_from_padding: bool = False
    """Whether positions start after the id of the padding token, and not at 0."""

    @property
    def heads(self) -> dict[str, Head]:
        return {
            f"{self.name}Model": None,
            f"{self.name}ForMaskedLM": None,
            f"{self.name}ForSequenceClassification": "labels",
        }


FAMILIES: tuple[Family | EncoderFamily, ...] = (
    Family(
        name="Llama", qkv_bias="attention_bias", output_bias="attention_bias", mlp_bias="mlp_bias"
    ),
    Family(name="Mistral", sliding_window=True),
    Family(name="Qwen2", qkv_bias=True, sliding_window=True),
    Family(
        name="Qwen3",
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        qk_norm=True,
        sliding_window=True,
    ),
    EncoderFamily(name="Bert", model_type="bert"),
    EncoderFamily(name="Roberta", model_type="roberta", counts_from_padding=True),
    EncoderFamily(name="XLMRoberta", model_type="xlm-roberta", counts_from_padding=True),
)

BACKBONE_PREFIXES = ("model.", "bert.", "roberta.")
"""What a model with a head puts before the names of its backbone's tensors."""


def without_prefix(key: str) -> str:
    return key.partition(".")[2] if key.startswith(BACKBONE_PREFIXES) else key
