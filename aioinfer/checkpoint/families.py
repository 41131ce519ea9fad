"""The architectures that are served. Each is Llama's decoder with a few switches."""

from dataclasses import dataclass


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
    def architecture(self) -> str:
        return f"{self.name}ForCausalLM"

    @property
    def headless_architecture(self) -> str:
        return f"{self.name}Model"


FAMILIES = (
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
)
