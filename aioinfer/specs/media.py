"""The kinds of media that a prompt can hold, and how a prompt marks each."""

from typing import Literal, NamedTuple, get_args

Modality = Literal["image", "video", "audio"]
MODALITIES: tuple[Modality, ...] = get_args(Modality)

MAX_POSITION_LEAD = 16384
"""How far M-RoPE's positions may run ahead of a prompt's tokens. Qwen2.5-VL counts a video's
seconds in positions, so a long video with few frames has more positions than tokens."""


class Marks(NamedTuple):
    """The tokens that stand for one kind of media in a prompt."""

    token_id: int
    """The token whose embedding a feature replaces."""
    token: str
    placeholder: str
    """The text of a rendered prompt that an item's own text replaces."""
    mark: str
    """What a chat template writes for an item, with the placeholder in it."""


class Timeline(NamedTuple):
    """All the frames that a video file has."""

    num_frames: int
    fps: float
