"""The kinds of media that a prompt can hold."""

from typing import Literal, get_args

Modality = Literal["image", "video", "audio"]
MODALITIES: tuple[Modality, ...] = get_args(Modality)
