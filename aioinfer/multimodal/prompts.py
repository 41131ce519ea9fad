"""Turns a conversation, with or without images, into prompt tokens and the spans of its images."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from aioinfer.config.model import ModelConfig
from aioinfer.errors import ContextLengthError, RequestError
from aioinfer.multimodal.budget import PixelBudget, Reservation
from aioinfer.multimodal.crops import Crop, ImageSpan
from aioinfer.multimodal.errors import MediaError
from aioinfer.multimodal.processing import ProcessedImage, ProcessorCache, Recipe
from aioinfer.multimodal.sources import Sources
from aioinfer.multimodal.threads import MAX_MEDIUM_COST, MediaThreads
from aioinfer.specs.messages import Limits
from aioinfer.text.chat import Conversation, Image, Message
from aioinfer.text.framing import Frame
from aioinfer.text.prompts import Prompter, Truncation
from aioinfer.text.tokenizer import Tokenizer

_OMITTED_IMAGE = "[An image is left out here, since this model reads only text.]"
_FIELD = "mm_processor_kwargs"
MAX_COUNTED_TOKENS = 1 << 21
"""The limit on image tokens in a prompt that is only counted, and never run."""


class Prompt(NamedTuple):
    tokens: list[int]
    images: tuple[ImageSpan, ...] = ()

    def within(self, frame: Frame) -> "Prompt":
        """Add those of a frame's special tokens that the prompt lacks."""
        present, text = frame.found_in(self.tokens)
        shift = len(frame.parts[0]) - len(present.parts[0])
        images = (replace(x, start=x.start + shift, end=x.end + shift) for x in self.images)
        return Prompt(frame.around([text]), tuple(images))


class ChatPrompter:
    """Builds the prompts of the chat APIs. `Prompter` does the text, and this class adds images."""

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe | None,
        tokenizer: Tokenizer,
        prompter: Prompter,
        limits: Limits,
        pixels: PixelBudget,
    ) -> None:
        self._config = config
        self._prompter = prompter
        self._limits = limits
        self.pixels = pixels
        self.threads = MediaThreads()
        self._sources = Sources(config, self.threads)
        self._cache = ProcessorCache(self.threads)
        self._recipe = recipe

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
        """Build a prompt to run. `image_settings` is the request's `mm_processor_kwargs`."""
        if not (conversation := self._with_usable_images(conversation)).images:
            encode = self._prompter.from_conversation
            return Prompt(await encode(conversation, add_special_tokens, truncation))
        recipe = self._recipe_for(image_settings)
        with self.pixels.reserve() as reservation:
            images = await self._process(conversation.images, recipe, reservation, {})
            text, runs = await self._expand(conversation, images)
            [tokens] = await self._prompter.from_prompts([text], add_special_tokens, None)
        if truncation and len(tokens) > truncation.tokens:
            raise RequestError("A prompt with images cannot be truncated.", "messages")
        return Prompt(tokens, tuple(self._spans(tokens, runs)))

    async def prompts_of(
        self,
        texts: Sequence[Message],
        groups: Sequence[Sequence[int]],
        render: Callable[..., str],
        reservation: Reservation,
        image_settings: dict[str, Any] | None,
    ) -> AsyncIterator[Prompt]:
        """Yield what `render` makes of each group of texts, with no special tokens added.

        A group has indices into `texts`. A text in many groups, as a query is, is fetched once.
        """
        recipe = self._recipe_for(image_settings)
        vision = recipe.vision
        before, _, after = vision.mark.partition(vision.placeholder)
        # Each image passes through the template as a nonce and its index.
        nonce = secrets.token_hex(16)
        numbers = count()
        images: list[ProcessedImage] = []
        crops: dict[bytes, Crop] = {}
        marked: dict[int, str] = {}
        for num_earlier, group in enumerate(groups):
            self._check_count(num_images := sum(len(texts[index].images) for index in group))
            for index in group:
                if index not in marked:
                    images += await self._process(texts[index].images, recipe, reservation, crops)
                    text = texts[index].with_images_as(lambda _: f"{nonce}{next(numbers)};")
                    marked[index] = text.content
            if num_earlier:
                self.pixels.check_batch(reservation.size)
            rendered = await asyncio.to_thread(render, *map(marked.get, group))
            pieces = re.split(rf"{nonce}(\d+);", rendered)
            shown = [images[int(number)] for number in pieces[1::2]]
            if len(shown) != num_images:
                raise RequestError("The chat template does not show each image once.", "messages")
            wrapped = [each._replace(text=before + each.text + after) for each in shown]
            joined, runs = self._join(pieces[::2], wrapped)
            [tokens] = await self._prompter.from_prompts([joined], False, None)
            yield Prompt(tokens, tuple(self._spans(tokens, runs)))

    async def encode_for_counting(
        self,
        conversation: Conversation,
        add_special_tokens: bool,
        image_settings: dict[str, Any] | None = None,
    ) -> list[int]:
        """Tokenize a conversation for a route that counts tokens.

        The model's length is no limit.
        """
        if not (conversation := self._with_usable_images(conversation)).images:
            return await self._prompter.encode_for_counting(conversation, add_special_tokens)
        recipe = self._recipe_for(image_settings)
        with self.pixels.reserve() as reservation:
            images = await self._process(conversation.images, recipe, reservation, None)
        text, _ = await self._expand(conversation, images)
        return await self._prompter.encode_for_counting(text, add_special_tokens)

    def close(self) -> None:
        self.threads.close()

    def _with_usable_images(self, conversation: Conversation) -> Conversation:
        """For a text-only model, replace each image by a note, or else refuse the request."""
        if self.has_vision or not conversation.images:
            return conversation
        if not self._config.omit_images:
            raise RequestError(
                "The request has an image, and this model is served for text alone. To put a note "
                "in each image's place, start the server with --omit-images.",
                "messages",
            )
        messages = [each.with_images_as(lambda _: _OMITTED_IMAGE) for each in conversation.messages]
        return replace(conversation, messages=messages)

    def _recipe_for(self, settings: dict[str, Any] | None) -> Recipe:
        assert self._recipe is not None
        if not settings:
            return self._recipe
        if not self._config.trust_request_mm_kwargs:
            raise RequestError(
                f"`{_FIELD}` changes what an image costs, so a request may send it only if the "
                "server was started with --trust-request-mm-kwargs.",
                _FIELD,
            )
        try:
            return self._recipe.with_settings(settings)
        except ValueError as error:
            raise RequestError(f"`{_FIELD}` {error}.", _FIELD) from None

    def _check_count(self, num_images: int) -> None:
        if num_images > (limit := self._config.max_images):
            raise RequestError(
                f"The request has {num_images} images, and --limit-mm-per-prompt allows {limit}.",
                "messages",
            )

    async def _process(
        self,
        sources: Sequence[Image],
        recipe: Recipe,
        reservation: Reservation,
        distinct: dict[bytes, Crop] | None,
    ) -> list[ProcessedImage]:
        """Process the images one at a time, so that an overlong request is refused early.

        `distinct` gathers the request's crops, each of which is charged once. Without it, the
        prompt is only counted, and the results hold no crops.
        """
        self._check_count(len(sources))
        keep = distinct is not None
        distinct = {} if distinct is None else distinct
        images: list[ProcessedImage] = []
        num_tokens = 0
        processed_bytes = 0
        limits = self._limits
        for number, image in enumerate(sources, 1):
            # Once a request's images add up to a large one, it leaves the small lane to others.
            min_cost = min(processed_bytes // 3, MAX_MEDIUM_COST)  # a pixel has three bytes
            try:
                processed = await self._load(image.url, recipe, reservation, min_cost)
            except MediaError as error:
                raise RequestError(f"Image {number} {error}.", "messages") from None
            processed_bytes += processed.nbytes
            num_tokens += sum(crop.tokens for crop in processed.crops)
            if num_tokens > (limits.max_length if keep else MAX_COUNTED_TOKENS):
                excess = f"the first {number} image(s) alone take {num_tokens}"
                raise ContextLengthError(limits.max_length, excess, "messages")
            crops = processed.crops if keep else []
            if any(crop.is_whole and crop.tokens > limits.max_num_batched_tokens for crop in crops):
                raise RequestError(
                    f"Image {number} must be computed in one step, and has more tokens than "
                    f"--max-num-batched-tokens {limits.max_num_batched_tokens}.",
                    "messages",
                )
            for crop in crops:
                if crop.digest not in distinct:
                    reservation.grow(len(crop.inputs))
                    distinct[crop.digest] = crop
            images.append(ProcessedImage(processed.text, [distinct[crop.digest] for crop in crops]))
        return images

    async def _load(
        self, url: str, recipe: Recipe, reservation: Reservation, min_cost: int
    ) -> ProcessedImage:
        """Fetch and process one image. The file's bytes count against the budget meanwhile."""
        data = await self._sources.read(url, reservation.grow)
        processed = await self._cache.process(data, recipe, min_cost)
        reservation.shrink(len(data))
        return processed

    async def _expand(
        self, conversation: Conversation, images: list[ProcessedImage]
    ) -> tuple[str, list[Crop | int]]:
        """Render the prompt, with each image's tokens in place of its placeholder."""
        assert self._recipe is not None
        vision = self._recipe.vision
        texts, order = await self._prompter.around_images(
            conversation, vision.placeholder, vision.mark
        )
        return self._join(texts, [images[index] for index in order])

    def _join(self, texts: list[str], images: list[ProcessedImage]) -> tuple[str, list[Crop | int]]:
        """Put an image's tokens between each two texts.

        Also return where the prompt's image tokens come from, in order: a crop, or a number of
        tokens that the texts hold and that stand for no image.
        """
        assert self._recipe is not None
        parts: list[str] = []
        runs: list[Crop | int] = []
        for text, image in zip(texts, images, strict=False):
            parts += text, image.text
            runs += text.count(self._recipe.vision.image_token), *image.crops
        return "".join([*parts, texts[-1]]), runs

    def _spans(self, tokens: list[int], runs: Sequence[Crop | int]) -> Iterator[ImageSpan]:
        """Match the prompt's image tokens to `runs`, and yield a span for each unbroken stretch."""
        assert self._recipe is not None
        positions = np.flatnonzero(np.array(tokens) == self._recipe.vision.config.image_token_id)
        for run in runs:
            size = run if isinstance(run, int) else run.tokens
            run_positions, positions = np.split(positions, [size])
            if len(run_positions) < size:
                raise RequestError("The tokenizer lacks this model's image token.", "messages")
            if isinstance(run, Crop):
                firsts = [0, *(np.flatnonzero(np.diff(run_positions) > 1) + 1).tolist()]
                for first, end in zip(firsts, [*firsts[1:], size], strict=True):
                    yield ImageSpan(
                        int(run_positions[first]), int(run_positions[end - 1]) + 1, run, first
                    )
