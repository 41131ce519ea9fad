"""How a model turns a text's hidden states into one vector, and what is then done to that."""

from dataclasses import dataclass
from typing import Literal

from aioinfer.messages import Pooling


@dataclass(frozen=True, kw_only=True)
class Pooler:
    method: Pooling = "last"
    normalize: bool = True
    lowercase: bool = False
    """Texts are put in lower case before they are tokenized."""
    labels: tuple[str, ...] = ()
    activation: Literal["softmax", "sigmoid", "identity"] = "identity"
    """From a classifier's logits to its scores."""
