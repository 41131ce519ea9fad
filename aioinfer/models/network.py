"""All that the rest of the server knows of a model: a few facts, and one rank's part of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.tensors import DRAFTER
from aioinfer.config.model import DType
from aioinfer.kernels import Adapt, reference
from aioinfer.kernels.batch import Batch, LayerCache
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.table import KernelTable, UniformTable
from aioinfer.layers.builder import Builder
from aioinfer.layers.context import ForwardContext
from aioinfer.layers.matrices import Matrix
from aioinfer.layers.vision_encoder import VisionEncoder, VisionSpec
from aioinfer.quantization import QuantConfig
from aioinfer.specs.messages import DraftSpec

Head = Literal["tokens", "labels"] | None
TRANSFORMERS = "transformers"


class ModelSpec(Struct, frozen=True, kw_only=True):
    """A model in plain numbers, to which each family adds its own. Workers need no transformers."""

    model_type: str
    """The key of the model's family in the registry."""
    vocab_size: int
    hidden_size: int
    max_length: int
    dtype: DType
    default_length: int | None = None
    """The longest context unless a flag says otherwise, where that is less than `max_length`."""
    overflows_float16: bool = False
    tied_head: bool = False
    head: Head = "tokens"
    labels: int = 0
    encoder: bool = False
    """Whether attention is bidirectional, so that a text is computed whole and is not cached."""
    encoder_tokens: int = 0
    """If set, the model is an encoder-decoder, whose encoder makes this many tokens of a clip."""
    encoder_flops: int = 0
    """An encoder-decoder's work to encode one clip."""
    segments: int = 0
    """The number of BERT's token types."""
    quantization: QuantConfig | None = None
    vision: VisionSpec | None = None
    drafter: DraftSpec | None = None

    @property
    def has_host_tables(self) -> bool:
        """Whether some weights stay in host memory."""
        return False

    @property
    def transcribes(self) -> bool:
        """Whether the model serves the routes for speech to text."""
        return False

    @property
    def via_transformers(self) -> bool:
        """Whether the layers are transformers', which load themselves and cannot be captured."""
        return self.model_type == TRANSFORMERS


class Network(ABC):
    """A rank's part of a model. Only the first stage embeds, and only the last has a head."""

    head: Matrix | None = None
    """Maps hidden states to the logits of tokens."""
    classifier: Matrix | None = None
    """Maps a pooled hidden state to the logits of labels."""
    vision_encoder: VisionEncoder | None = None
    drafter: "Network | None" = None

    def __init__(self, b: Builder, spec: ModelSpec) -> None:
        self.spec = spec
        self.stream_size = spec.hidden_size
        """How many values of each token pass from one pipeline stage to the next."""
        self.output_size = spec.hidden_size
        """How many values the last stage returns: the hidden state, then what a drafter reads."""
        self.parallel = b.parallel
        self.dtype = b.dtype
        self.adapters = b.adapters
        self.parameters = b.parameters
        """The rank's weights. An MTP module shares its target's, and other drafters own theirs."""
        self.stored_names = b.stored
        """The names of the checkpoint's tensors. None if the weights were made up."""
        self.tied_names: dict[str, str] = {}
        """For each name that a checkpoint may store a tied tensor under, the name that is read."""
        self.cache_dtype = b.cache_dtype
        self.matrix_dtype = b.dtype if b.weights is None else b.weights.matrix_dtype
        self.cache_specs = b.manifest.caches
        self._max_length = b.max_length
        self._kernels: KernelTable = UniformTable(reference)

    @property
    def kernels(self) -> KernelTable:
        """The kernels. Layers look them up at every step, so they can be replaced after loading."""
        return self._kernels

    @kernels.setter
    def kernels(self, kernels: KernelTable) -> None:
        self._kernels = kernels
        if self.drafter is not None:
            self.drafter.kernels = kernels

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor that the layers hold, the drafter's too, except for LoRA's slots."""
        yield from self.parameters.named_tensors()
        if self.drafter is not None and self.drafter.parameters is not self.parameters:
            yield from ((DRAFTER + name, tensor) for name, tensor in self.drafter.named_tensors())

    @abstractmethod
    def forward(
        self,
        batches: Sequence[Batch],
        stream: Tensor,
        caches: Sequence[LayerCache],
        on_layer: Callable[[], None],
    ) -> Tensor:
        """Return the stage's output. `stream`, the previous stage's, may be overwritten."""

    def context(self, batches: Sequence[Batch], caches: Sequence[LayerCache]) -> ForwardContext:
        slots = batches[0].adapters
        if self.spec.encoder:
            batches = [batches[0].of_whole_texts(self._max_length)]
        adapt = None
        if self.adapters is not None and slots is not None:
            adapt = partial(self._plan_adapters, {}, slots, self.adapters.ranks)
        return ForwardContext(self.kernels, batches, caches, adapt, {})

    def _plan_adapters(
        self, plans: dict[object, Adapt], slots: Tensor, ranks: Tensor, shape: KernelShape
    ) -> Adapt:
        """Projections whose shapes have the same kernel share one plan in a step."""
        backend = self.kernels[shape].plan_adapters
        if backend not in plans:
            plans[backend] = backend(slots, ranks)
        return plans[backend]
