"""The interface of a family: from config.json to a spec, and from a spec to a rank's layers."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Generic, NoReturn, TypeVar

from aioinfer.checkpoint.tensors import usual_name
from aioinfer.errors import UnsupportedError
from aioinfer.layers.builder import Builder
from aioinfer.models import hf_config
from aioinfer.models.network import Head, ModelSpec, Network
from aioinfer.models.vision import Vision
from aioinfer.specs.messages import Pooling

S = TypeVar("S", bound=ModelSpec)


@dataclass(frozen=True)
class Family(ABC, Generic[S]):
    name: str
    """The prefix of the family's class names in transformers."""
    model_type: str
    _: KW_ONLY
    generator: str | None = None
    """The name of the class that generates text, if that is not `...ForCausalLM`."""
    multimodal: bool = False
    """Whether config.json describes the language model under `text_config`."""
    vision: type[Vision] | None = None
    ignored: tuple[str, ...] = ()
    """Shell patterns for the stored tensors that are left unread on purpose."""

    Spec: ClassVar[type[ModelSpec]]
    """The type that `describe` returns, and that a worker decodes."""
    EMBEDDING: ClassVar[str] = "embed_tokens.weight"
    """The name of the tensor that a tied head shares."""
    QUANTIZABLE: ClassVar[bool] = True

    @property
    def heads(self) -> dict[str, Head]:
        """The kind of head for each architecture. The first is for a config that names none."""
        if self.multimodal:
            return {self.generator or f"{self.name}ForConditionalGeneration": "tokens"}
        return {
            self.generator or f"{self.name}ForCausalLM": "tokens",
            f"{self.name}Model": None,
            f"{self.name}ForSequenceClassification": "labels",
        }

    def in_transformers_layout(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The content of config.json, rearranged if its publisher's layout is not transformers'."""
        return settings

    def parse(self, settings: dict[str, Any]) -> Any:
        """The content of config.json, as transformers' config of the language model."""
        if not self.multimodal:
            return hf_config.parse(settings, self.model_type)
        text = hf_config.text_settings(settings)
        return hf_config.parse(text, text.get("model_type", f"{self.model_type}_text"))

    def unread(self, spec: S) -> tuple[str, ...]:
        """`ignored`, and whatever patterns depend on the config, such as a drafter's layers."""
        return self.ignored

    def pooling(self, spec: S) -> Pooling:
        """How a text becomes a vector, unless the checkpoint's files or a flag say otherwise."""
        return "mean" if spec.encoder else "last"

    def tensor_name(self, key: str) -> str:
        """The name that the layers use for a checkpoint's key."""
        return usual_name(key)

    def mtp(self, b: Builder, spec: S) -> Network:
        """Build the multi-token prediction (MTP) module that the family's checkpoints hold."""
        raise UnsupportedError(f"MTP is not served for {self.model_type}")

    @abstractmethod
    def describe(self, config: Any) -> S:
        """Make the spec from what `parse` returned, without the head and the quantization."""

    @abstractmethod
    def build(self, b: Builder, spec: S) -> Network: ...


@dataclass(frozen=True, kw_only=True)
class Refused(Family[ModelSpec]):
    """A family whose arithmetic is new, and has no reference that ours could be checked against."""

    title: str

    def parse(self, settings: dict[str, Any]) -> NoReturn:
        raise UnsupportedError(
            f"{self.title} ({self.model_type}) has layers that its predecessors lack, and "
            "transformers has no implementation of it to check ours against"
        )

    def describe(self, config: Any) -> NoReturn:
        self.parse({})

    def build(self, b: Builder, spec: ModelSpec) -> NoReturn:
        self.parse({})
