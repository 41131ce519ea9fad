"""A conversation, with or without images, as a prompt's tokens and the spans that features fill."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from aioinfer.config.images import max_images
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ContextLengthError, RequestError
from aioinfer.loader import Checkpoint
from aioinfer.multimodal.budget import PixelBudget, Reservation
from aioinfer.multimodal.crops import Crop, ImageSpan
from aioinfer.multimodal.processing import ImageProcessor, Processed, Recipe
from aioinfer.multimodal.sources import ImageError, Sources
from aioinfer.multimodal.threads import MEDIUM, ImageThreads
from aioinfer.specs.messages import Limits
from aioinfer.text.chat import Conversation
from aioinfer.text.prompts import Prompter, Truncation
from aioinfer.text.tokenizer import Tokenizer

_NOTE = "[An image is left out here, since this model reads only text.]"
_SETTINGS = "mm_processor_kwargs"
_MAX_COUNTED = 1 << 21  # image tokens of a prompt that is only counted


class Prompt(NamedTuple):
    tokens: list[int]
    images: tuple[ImageSpan, ...] = ()


class ChatPrompter:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        prompter: Prompter,
        limits: Limits,
        pixels: PixelBudget,
    ) -> None:
        self._config = config
        self._prompter = prompter
        self._limits = limits
        self.pixels = pixels
        self._threads = ImageThreads()
        self._sources = Sources(config, self._threads)
        self._processor = ImageProcessor(self._threads)
        self._recipe = recipe_for_checkpoint(checkpoint, tokenizer)

    @property
    def has_vision(self) -> bool:
        return self._recipe is not None

    async def prompt(
        self,
        conversation: Conversation,
        add_special_tokens: bool,
        truncation: Truncation | None,
        image_settings: dict[str, Any] | None = None,
    ) -> Prompt:
        """`image_settings` is the request's `mm_processor_kwargs`."""
        if not (conversation := self._as_seen(conversation)).images:
            encode = self._prompter.from_conversation
            return Prompt(await encode(conversation, add_special_tokens, truncation))
        recipe = self._recipe_for(image_settings)
        with self.pixels.reserve() as held:
            images = await self._process(conversation, recipe, held, keep=True)
            text, runs = await self._expand(conversation, images)
            [tokens] = await self._prompter.from_prompts([text], add_special_tokens, None)
        if truncation and len(tokens) > truncation.tokens:
            raise RequestError("A prompt with images cannot be truncated.", "messages")
        return Prompt(tokens, tuple(self._spans(tokens, runs)))

    async def count_out(
        self,
        conversation: Conversation,
        add_special_tokens: bool,
        image_settings: dict[str, Any] | None = None,
    ) -> list[int]:
        """Tokens that are not for the model, and so may be more than it can take."""
        if not (conversation := self._as_seen(conversation)).images:
            return await self._prompter.count_out(conversation, add_special_tokens)
        recipe = self._recipe_for(image_settings)
        with self.pixels.reserve() as held:
            images = await self._process(conversation, recipe, held, keep=False)
        text, _ = await self._expand(conversation, images)
        return await self._prompter.count_out(text, add_special_tokens)

    def close(self) -> None:
        self._threads.close()

    def _as_seen(self, conversation: Conversation) -> Conversation:
        if self.has_vision or not conversation.images:
            return conversation
        if not self._config.omit_images:
            raise RequestError(
                "The request has an image, and this model is served for text alone. To put a note "
                "in each image's place, start the server with --omit-images.",
                "messages",
            )
        messages = [each.with_images_as(lambda _: _NOTE) for each in conversation.messages]
        return replace(conversation, messages=messages)

    def _recipe_for(self, settings: dict[str, Any] | None) -> Recipe:
        assert self._recipe is not None
        if not settings:
            return self._recipe
        if not self._config.trust_request_mm_kwargs:
            raise RequestError(
                f"`{_SETTINGS}` changes what an image costs, so a request may send it only if the "
                "server was started with --trust-request-mm-kwargs.",
                _SETTINGS,
            )
        try:
            return self._recipe.with_settings(settings)
        except ValueError as error:
            raise RequestError(f"`{_SETTINGS}` {error}.", _SETTINGS) from None

    async def _process(
        self, conversation: Conversation, recipe: Recipe, held: Reservation, keep: bool
    ) -> list[Processed]:
        """One at a time, so that a request which is too long is refused before it costs more."""
        if (count := len(conversation.images)) > (most := max_images(self._config)):
            message = f"The request has {count} images, and --limit-mm-per-prompt allows {most}."
            raise RequestError(message, "messages")
        images: list[Processed] = []
        distinct: dict[bytes, Crop] = {}
        tokens = made_bytes = 0
        limits = self._limits
        for number, image in enumerate(conversation.images, 1):
            try:  # a request that has had a small image's worth leaves that lane to others
                made = await self._load(image.url, recipe, held, min(made_bytes // 3, MEDIUM))
            except ImageError as error:
                raise RequestError(f"Image {number} {error}.", "messages") from None
            made_bytes += made.nbytes
            tokens += sum(crop.tokens for crop in made.crops)
            if tokens > (limits.max_length if keep else _MAX_COUNTED):
                excess = f"the first {number} image(s) alone take {tokens}"
                raise ContextLengthError(limits.max_length, excess, "messages")
            crops = made.crops if keep else []
            if any(x.is_whole and x.tokens > limits.max_num_batched_tokens for x in crops):
                raise RequestError(
                    f"Image {number} must be computed in one step, and has more tokens than "
                    f"--max-num-batched-tokens {limits.max_num_batched_tokens}.",
                    "messages",
                )
            for crop in crops:
                if crop.digest not in distinct:
                    held.grow(len(crop.inputs))
                    distinct[crop.digest] = crop
            images.append(Processed(made.text, [distinct[crop.digest] for crop in crops]))
        return images

    async def _load(self, url: str, recipe: Recipe, held: Reservation, min_cost: int) -> Processed:
        """The file counts against the budget too, while it arrives and waits for a thread."""
        data = await self._sources.read(url, held.grow)
        made = await self._processor.process(data, recipe, min_cost)
        held.shrink(len(data))
        return made

    async def _expand(
        self, conversation: Conversation, images: list[Processed]
    ) -> tuple[str, list[Crop | int]]:
        """The text, and what its image tokens are in turn: a crop's, or so many of a user's own."""
        assert self._recipe is not None
        vision = self._recipe.vision
        texts, order = await self._prompter.around_images(
            conversation, vision.placeholder, vision.mark
        )
        parts, runs = list[str](), list[Crop | int]()
        for text, index in zip(texts, order, strict=False):
            parts += text, images[index].text
            runs += text.count(vision.image_token), *images[index].crops
        return "".join([*parts, texts[-1]]), runs

    def _spans(self, tokens: list[int], runs: Sequence[Crop | int]) -> Iterator[ImageSpan]:
        assert self._recipe is not None
        places = np.flatnonzero(np.array(tokens) == self._recipe.vision.config.image_token_id)
        for run in runs:
            count = run if isinstance(run, int) else run.tokens
            own, places = places[:count], places[count:]
            if len(own) < count:
                raise RequestError("The tokenizer lacks this model's image token.", "messages")
            if isinstance(run, Crop):
                firsts = [0, *(np.flatnonzero(np.diff(own) > 1) + 1).tolist()]
                for first, end in zip(firsts, [*firsts[1:], count], strict=True):
                    yield ImageSpan(int(own[first]), int(own[end - 1]) + 1, run, first)


def recipe_for_checkpoint(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Recipe | None:
    if (spec := checkpoint.spec).vision is None:
        return None
    from aioinfer.layers.vision_encoder import config_of
    from aioinfer.models.registry import FAMILIES

    kind = FAMILIES[spec.model_type].vision
    assert kind is not None
    vision = kind(
        config_of(spec.vision.settings), lambda id: tokenizer.backend.id_to_token(id) or f"<{id}>"
    )
    return Recipe(vision, spec.vision, checkpoint.image_processor)
