"""What all encoders share: the layers of a pipeline stage, over whole texts, and a classifier."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from aioinfer.kernels.batch import Batch, LayerCache
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext, Module
from aioinfer.layers.matrices import Matrix
from aioinfer.layers.norm import Norm
from aioinfer.models.family import Family
from aioinfer.models.network import Head, ModelSpec, Network
from aioinfer.specs.messages import Pooling

Embed = Callable[[Batch, ForwardContext], Tensor]


class EncoderSpec(ModelSpec, frozen=True, kw_only=True):
    encoder: bool = True
    depth: int
    mlp_size: int
    heads: int
    head_dim: int
    norm_eps: float


S = TypeVar("S", bound=EncoderSpec)


@dataclass(frozen=True, slots=True)
class PostNormLayer:
    attention: Module
    attention_norm: Norm
    mlp: Module
    mlp_norm: Norm

    def __call__(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        x, _ = self.attention_norm(x, self.attention(x, ctx), ctx)
        return self.mlp_norm(x, self.mlp(x, ctx), ctx)[0]


@dataclass(frozen=True, kw_only=True)
class Encoder(Family[S]):
    QUANTIZABLE: ClassVar[bool] = False

    @property
    def heads(self) -> dict[str, Head]:
        return {
            f"{self.name}Model": None,
            f"{self.name}ForMaskedLM": None,
            f"{self.name}ForSequenceClassification": "labels",
        }

    def pooling(self, spec: S) -> Pooling:
        return "cls"

    def build(self, b: Builder, spec: S) -> Network:
        return EncoderModel(b, spec, self)

    @abstractmethod
    def embeddings(self, spec: S, b: Builder) -> Embed: ...

    @abstractmethod
    def layer(self, spec: S, b: Builder, index: int) -> Module:
        """Build a layer. `b` is the model's root, since families name their layers differently."""

    @abstractmethod
    def classifier(self, spec: S, b: Builder) -> Matrix: ...


class EncoderModel(Network):
    def __init__(self, b: Builder, spec: EncoderSpec, family: Encoder[Any]) -> None:
        super().__init__(b, spec)
        parallel = b.parallel
        self._embed = family.embeddings(spec, b) if parallel.is_first_stage else None
        self._layers = [family.layer(spec, b, n) for n in parallel.own_layers(spec.depth)]
        if parallel.is_last_stage and spec.head == "labels":
            self.classifier = family.classifier(spec, b)

    def forward(
        self,
        batches: Sequence[Batch],
        stream: Tensor,
        caches: Sequence[LayerCache],
        on_layer: Callable[[], None],
    ) -> Tensor:
        ctx = self.context(batches, caches)
        x = stream if self._embed is None else self._embed(batches[0], ctx)
        for layer in self._layers:
            x = layer(x, ctx)
            on_layer()
        return x
