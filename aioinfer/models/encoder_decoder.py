"""A decoder that attends to an encoder's output, as the runner sees one."""

from abc import abstractmethod
from collections.abc import Generator

from torch import Tensor

from aioinfer.layers.cross_attention import CrossAttention
from aioinfer.models.decoder import DecoderModel

Encoding = Generator[int, None, Tensor]
"""An encoder's work on one clip. The generator yields the FLOPs of each part as it ends."""


class EncoderDecoder(DecoderModel):
    cross_attentions: list[CrossAttention]
    """The cross-attention of each of the rank's layers."""

    @abstractmethod
    def encode(self, samples: Tensor) -> Encoding:
        """Encode a clip into [encoder_tokens, hidden_size], with no help from any other rank."""
