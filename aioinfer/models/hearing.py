"""The interface of a chat model's audio encoder: its modules, and how samples become tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from aioinfer.models.vision import Cut
from aioinfer.specs.media import Marks


class Hearing(ABC):
    MODULES: ClassVar[tuple[str, ...]]
    """The submodules of transformers' model that `get_audio_features` runs."""
    EXTRACTOR: ClassVar[str]
    """The name of transformers' feature extractor."""
    MAX_SECONDS: ClassVar[float]

    def __init__(self, config: Any, token: Callable[[int], str]) -> None:
        """`config` is transformers' whole one, and `token` gives an id's text."""
        self.config = config
        self.token = token

    @property
    def marks(self) -> Marks:
        token = self.token(self.config.audio_token_id)
        return Marks(self.config.audio_token_id, token, token, token)

    @abstractmethod
    def expand(self, extractor: Any, samples: NDArray[np.float32]) -> tuple[str, Cut]:
        """The text for the placeholder, and the cut whose features its audio tokens take."""
