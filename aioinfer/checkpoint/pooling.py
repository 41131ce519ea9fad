"""How a model turns a text's hidden states into one vector, and what is then done to that."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from aioinfer.checkpoint.identity import FileIdentity
from aioinfer.errors import ConfigError
from aioinfer.specs.messages import Pooling

Activation = Literal["softmax", "sigmoid", "identity"]
Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Dense:
    """A small layer over pooled vectors. Rank 0 computes it on the host."""

    weight: Floats  # [outputs, inputs]
    bias: Floats | None = None
    tanh: bool = False
    files: dict[str, FileIdentity] = field(default_factory=dict)
    """The module's own file of weights, as it was just before it was read."""

    def __post_init__(self) -> None:
        if not all(np.isfinite(x).all() for x in (self.weight, self.bias) if x is not None):
            raise ConfigError(
                "The checkpoint's Dense module, or the rows of its head that score pairs, hold NaN "
                "or infinity, so every result would. Use a sound checkpoint."
            )

    def __call__(self, vectors: Floats) -> Floats:
        outputs: Floats = vectors @ self.weight.T
        if self.bias is not None:
            outputs += self.bias
        return np.tanh(outputs) if self.tanh else outputs


@dataclass(frozen=True, kw_only=True)
class PairTemplateSettings:
    """How a query and a document, or an embedder's text, are given to the chat template."""

    options: dict[str, Any] = field(default_factory=dict)
    """Keywords of `apply_chat_template`."""
    system_prompt: str = ""
    is_from_flag: bool = False
    """The template was asked for only by --chat-template, and not by the checkpoint's files."""
    must_name_roles: bool = False
    """The model also chats, so a template that would print any role is not meant for pairs."""


@dataclass(frozen=True, kw_only=True)
class Pooler:
    method: Pooling = "last"
    dense: tuple[Dense, ...] = ()
    """The layers that an embedding goes through before it is normalized."""
    normalize: bool = True
    lowercase: bool = False
    """Texts are put in lower case before they are tokenized."""
    labels: tuple[str, ...] = ()
    activation: Activation = "identity"
    """The function from a classifier's logits to its scores."""
    padding: int | None = None
    """The pad token. As in transformers, a decoder classifies at the last token that is no pad."""
    pair_template: PairTemplateSettings | None = None
    text_template: PairTemplateSettings | None = None
    """For an embedder whose files put each text into the chat template, as the user's turn."""
    answers: tuple[str | int, ...] = ()
    """A reranker's tokens for "no", if any, and "yes". A pair's score is yes's logit minus no's."""
    qwen3_prompt: bool = False
    """Without a `pair_template`, the model is asked about a pair in Qwen3-Reranker's words."""

    @property
    def weight_files(self) -> dict[str, FileIdentity]:
        """The Dense modules' files, which are part of the weights' identity."""
        return {path: each for layer in self.dense for path, each in layer.files.items()}
