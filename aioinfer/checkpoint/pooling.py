"""How a model turns a text's hidden states into one vector, and what is then done to that."""

from dataclasses import dataclass
from typing import Literal

from aioinfer.messages import Pooling

Activation = Literal["softmax", "sigmoid", "identity"]


@dataclass(frozen=True, kw_only=True)
class Pooler:
    method: Pooling = "last"
    normalize: bool = True
    lowercase: bool = False
    """Texts are put in lower case before they are tokenized."""
    labels: tuple[str, ...] = ()
    activation: Activation = "identity"
    """From a classifier's logits to its scores."""
    padding: int | None = None
    """A decoder classifies at the last token that is not this one, as in transformers."""
