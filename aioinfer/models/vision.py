"""The interface of a vision family: its encoder's modules, and how an image becomes tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from aioinfer.specs.media import Marks

if TYPE_CHECKING:
    from aioinfer.models.hearing import Hearing
    from aioinfer.models.video import Video

Process = Callable[..., Any]
"""transformers' image processor, bound to one image. It resizes and cuts, and does not scale."""

_Mean = Annotated[float, Meta(ge=-1e3, le=1e3)]
_Factor = Annotated[float, Meta(ge=1e-3, le=1e3)]
_RGB = Meta(min_length=3, max_length=3)
Means = _Mean | Annotated[list[_Mean], _RGB]
Factors = _Factor | Annotated[list[_Factor], _RGB]
Resample = Annotated[int, Meta(ge=0, le=5)]


def up_to(max_value: int) -> Any:
    """The type of a setting that counts pixels."""
    return Annotated[int, Meta(ge=1, le=max_value)]


class Cut(NamedTuple):
    """A part of an image, a video or a recording that an encoder encodes by itself."""

    inputs: dict[str, Any]
    """The arguments of `get_image_features` or `get_audio_features`."""
    rows: int
    columns: int


class Vision(ABC):
    MODULES: ClassVar[tuple[str, ...]]
    """The submodules of transformers' model that `get_image_features` runs."""
    PROCESSOR: ClassVar[tuple[str, str] | type]
    """The model name and the class name of transformers' Pillow-based image processor, or a
    `PillowProcessor` where transformers has none."""
    MROPE: ClassVar[bool] = False
    ALIASES: ClassVar[dict[str, str]] = {}
    """Other names for some of `settings`."""

    depth = 1
    """The features per image token: its embedding, and one for each DeepStack layer."""
    whole_images = False
    """Some layers attend both ways within an image, so no chunk may end inside one."""
    video: "Video | None" = None
    hearing: "Hearing | None" = None

    def __init__(self, config: Any, token: Callable[[int], str] = str) -> None:
        """`config` is transformers' whole one, and `token` gives an id's text."""
        self.config = config
        self.token = token

    @property
    def image_token(self) -> str:
        """The token that an image feature replaces."""
        return self.token(self.config.image_token_id)

    @property
    def placeholder(self) -> str:
        """The text that `expand` replaces in a rendered prompt."""
        return self.image_token

    @property
    def mark(self) -> str:
        """What a chat template writes for an image, with the placeholder in it."""
        return self.placeholder

    @property
    def marks(self) -> Marks:
        return Marks(self.config.image_token_id, self.image_token, self.placeholder, self.mark)

    @property
    def settings(self) -> dict[str, Any]:
        """The processor's settings that may change, each with a type that the encoder can take."""
        return {
            "resample": Resample,
            "do_rescale": bool,
            "rescale_factor": _Factor,
            "do_normalize": bool,
            "image_mean": Means,
            "image_std": Factors,
        }

    @property
    def global_layers(self) -> int:
        """The number of encoder layers in which all of a cut's patches attend to each other."""
        return int(self.config.vision_config.num_hidden_layers)

    @property
    def widths(self) -> tuple[int, int]:
        """The encoder's hidden size, and its MLPs' intermediate size."""
        vision_config = self.config.vision_config
        return vision_config.hidden_size, vision_config.intermediate_size

    @property
    @abstractmethod
    def largest(self) -> tuple[int, int]:
        """The most tokens that a cut can have, and the number of patches in each token."""

    @abstractmethod
    def expand(self, process: Process) -> tuple[str, list[Cut]]:
        """The text for the placeholder, and the cuts whose features its image tokens take."""

    def patches(self, cut: Cut) -> int:
        return cut.rows * cut.columns * self.largest[1]

    def by_channel(self, values: NDArray[np.float32], pixels: NDArray[Any]) -> NDArray[np.float32]:
        """Shape red, green and blue values so that they broadcast against a cut's pixels."""
        return values[:, None, None]
