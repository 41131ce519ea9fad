"""A conversation, with or without images, as a prompt's tokens and the spans that features fill."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from aioinfer.config import Config
from aioinfer.errors import ContextLengthError, RequestError
from aioinfer.flags.images import most_images
from aioinfer.loader import Checkpoint
from aioinfer.messages import Limits
from aioinfer.multimodal.crops import Crop, ImageSpan
from aioinfer.multimodal.processing import ImageProcessor, Processed
from aioinfer.multimodal.sources import ImageError, Sources
from aioinfer.text.chat import Conversation
from aioinfer.text.prompts import Prompter, Truncation
from aioinfer.text.tokenizer import Tokenizer

_NOTE = "[An image is left out here, since this model reads only text.]"
_MOST_COUNTED = 1 << 21  # image tokens of a prompt that is only counted


class Prompt(NamedTuple):
    tokens: list[int]
    images: tuple[ImageSpan, ...] = ()


class ChatPrompter:
    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        prompter: Prompter,
        limits: Limits,
    ) -> None:
        self._config = config
        self._prompter = prompter
        self._limits = limits
        self._sources = Sources(config)
        self._processor = _processor_for(checkpoint, tokenizer)

    @property
    def sees(self) -> bool:
        return self._processor is not None

    async def prompt(
        self, conversation: Conversation, add_special_tokens: bool, truncation: Truncation | None
    ) -> Prompt:
        if not (conversation := self._as_seen(conversation)).images:
            encode = self._prompter.from_conversation
            return Prompt(await encode(conversation, add_special_tokens, truncation))
        images = await self._process(conversation, keep=True)
        text, runs = await self._expand(conversation, images)
        [tokens] = await self._prompter.from_prompts([text], add_special_tokens, None)
        if truncation and len(tokens) > truncation.tokens:
            raise RequestError("A prompt with images cannot be truncated.", "messages")
        return Prompt(tokens, tuple(self._spans(tokens, runs)))

    async def count_out(self, conversation: Conversation, add_special_tokens: bool) -> list[int]:
        """Tokens that are not for the model, and so may be more than it can take."""
        if not (conversation := self._as_seen(conversation)).images:
            return await self._prompter.count_out(conversation, add_special_tokens)
        text, _ = await self._expand(conversation, await self._process(conversation, keep=False))
        return await self._prompter.count_out(text, add_special_tokens)

    def close(self) -> None:
        if self._processor is not None:
            self._processor.close()

    def _as_seen(self, conversation: Conversation) -> Conversation:
        if self.sees or not conversation.images:
            return conversation
        if not self._config.omit_images:
            raise RequestError(
                "The request has an image, and this model is served for text alone. To put a note "
                "in each image's place, start the server with --omit-images.",
                "messages",
            )
        messages = [each.with_images_as(lambda _: _NOTE) for each in conversation.messages]
        return replace(conversation, messages=messages)

    async def _process(self, conversation: Conversation, keep: bool) -> list[Processed]:
        """One at a time, so that a request which is too long is refused before it costs more."""
        assert self._processor is not None
        if (count := len(conversation.images)) > (most := most_images(self._config)):
            message = f"The request has {count} images, and --limit-mm-per-prompt allows {most}."
            raise RequestError(message, "messages")
        images, tokens, limits = [], 0, self._limits
        for number, image in enumerate(conversation.images, 1):
            try:
                made = await self._processor.process(await self._sources.read(image.url))
            except ImageError as error:
                raise RequestError(f"Image {number} {error}.", "messages") from None
            tokens += sum(crop.tokens for crop in made.crops)
            if tokens > (limits.max_length if keep else _MOST_COUNTED):
                excess = f"the first {number} image(s) alone take {tokens}"
                raise ContextLengthError(limits.max_length, excess, "messages")
            if keep and any(x.is_whole and x.tokens > limits.max_step_tokens for x in made.crops):
                raise RequestError(
                    f"Image {number} must be computed in one step, and has more tokens than "
                    f"--max-num-batched-tokens {limits.max_step_tokens}.",
                    "messages",
                )
            images.append(made if keep else made._replace(crops=[]))
        return images

    async def _expand(
        self, conversation: Conversation, images: list[Processed]
    ) -> tuple[str, list[Crop | int]]:
        """The text, and what its image tokens are in turn: a crop's, or so many of a user's own."""
        assert self._processor is not None
        vision = self._processor.vision
        texts, order = await self._prompter.around_images(
            conversation, vision.placeholder, vision.mark
        )
        parts, runs = list[str](), list[Crop | int]()
        for text, index in zip(texts, order, strict=False):
            parts += text, images[index].text
            runs += text.count(vision.image_token), *images[index].crops
        return "".join([*parts, texts[-1]]), runs

    def _spans(self, tokens: list[int], runs: Sequence[Crop | int]) -> Iterator[ImageSpan]:
        assert self._processor is not None
        places = np.flatnonzero(np.array(tokens) == self._processor.vision.config.image_token_id)
        for run in runs:
            count = run if isinstance(run, int) else run.tokens
            own, places = places[:count], places[count:]
            if len(own) < count:
                raise RequestError("The tokenizer lacks this model's image token.", "messages")
            if isinstance(run, Crop):
                firsts = [0, *(np.flatnonzero(np.diff(own) > 1) + 1).tolist()]
                for first, end in zip(firsts, [*firsts[1:], count], strict=True):
                    yield ImageSpan(int(own[first]), int(own[end - 1]) + 1, run, first)


def _processor_for(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ImageProcessor | None:
    if (spec := checkpoint.spec).vision is None:
        return None
    from aioinfer.layers.tower import config_of
    from aioinfer.models.registry import FAMILIES

    kind = FAMILIES[spec.model_type].vision
    assert kind is not None
    vision = kind(
        config_of(spec.vision.settings), lambda id: tokenizer.backend.id_to_token(id) or f"<{id}>"
    )
    return ImageProcessor(vision, checkpoint.image_processor)
