"""Turns a conversation, with or without media, into prompt tokens and the spans of its crops."""

import asyncio
import copy
import re
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from itertools import chain, count, zip_longest
from typing import Any, NamedTuple

from msgspec.structs import replace

from aioinfer.base.fairness import CLIENT
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ContextLengthError, RequestError
from aioinfer.loader.media_settings import NO_SETTINGS, MediaSettings, SettingsError, has_pyav
from aioinfer.multimodal.budget import MediaBudget, Reservation
from aioinfer.multimodal.crops import Crop, MediaSpan
from aioinfer.multimodal.errors import MediaError, TooManyTokensError
from aioinfer.multimodal.layout import Layout
from aioinfer.multimodal.placeholders import split_at_placeholders
from aioinfer.multimodal.processing import ProcessorCache
from aioinfer.multimodal.recipes import Job, Processed, Recipes, VideoRecipe
from aioinfer.multimodal.sources import Sources
from aioinfer.multimodal.threads import MAX_MEDIUM_COST, MediaThreads
from aioinfer.multimodal.video import Frames
from aioinfer.specs.media import Marks, Modality
from aioinfer.specs.messages import Limits
from aioinfer.text.chat import Conversation, MediaItem, Message
from aioinfer.text.framing import Frame
from aioinfer.text.prompts import Prompter, Truncation
from aioinfer.text.tokenizer import Tokenizer

MAX_COUNTED_TOKENS = 1 << 21
"""The limit on media tokens in a prompt that is only counted, and never run."""
_OMIT_HINT = " To put a note in its place, start the server with --omit-images."


class _Words(NamedTuple):
    one: str
    many: str
    note: str
    """Stands in the prompt for an item that the model cannot take, with --omit-images."""


FILE_NOTE = "[A file is left out here, since this model cannot read it.]"
_WORDS: dict[Modality, _Words] = {
    "image": _Words(
        "an image", "images", "[An image is left out here, since this model reads only text.]"
    ),
    "video": _Words("a video", "videos", FILE_NOTE),
    "audio": _Words("audio", "audio clips", FILE_NOTE),
}


class Prompt(NamedTuple):
    tokens: list[int]
    media: tuple[MediaSpan, ...] = ()

    def within(self, frame: Frame) -> "Prompt":
        """Add those of a frame's special tokens that the prompt lacks."""
        present, text = frame.found_in(self.tokens)
        shift = len(frame.parts[0]) - len(present.parts[0])
        media = (replace(x, start=x.start + shift, end=x.end + shift) for x in self.media)
        return Prompt(frame.around([text]), tuple(media))

    def uncut(self, truncation: Truncation | None) -> "Prompt":
        """Return a prompt with media, which must fit whole."""
        if truncation and len(self.tokens) > truncation.tokens:
            raise RequestError(
                "A prompt with images or other media cannot be truncated.", "messages"
            )
        return self


class ChatPrompter:
    """Builds the prompts of the chat APIs. `Prompter` does the text, and this class adds media."""

    def __init__(
        self,
        config: ModelConfig,
        recipes: Recipes | None,
        tokenizer: Tokenizer,
        prompter: Prompter,
        limits: Limits,
        pixels: MediaBudget,
    ) -> None:
        self._config = config
        self._prompter = prompter
        self._limits = limits
        self.pixels = pixels
        self.threads = MediaThreads()
        self._sources = Sources(config, self.threads)
        self._cache = ProcessorCache()
        self.recipes = recipes
        self.modalities = frozenset(recipes or ())

    @property
    def has_vision(self) -> bool:
        return "image" in self.modalities

    async def prompt(
        self,
        conversation: Conversation,
        add_special_tokens: bool,
        truncation: Truncation | None,
        settings: MediaSettings = NO_SETTINGS,
    ) -> Prompt:
        """Build a prompt to run."""
        if not (conversation := self._with_usable_media(conversation, settings)).media:
            encode = self._prompter.from_conversation
            return Prompt(await encode(conversation, add_special_tokens, truncation))
        recipes = self._recipes_for(settings)
        with self.pixels.reserve() as reservation:
            items = await self._process(conversation.media, recipes, reservation, {})
            layout = await self._lay_out(conversation, items, recipes)
            [tokens] = await self._prompter.from_prompts([layout.text], add_special_tokens, None)
        return Prompt(tokens, layout.spans(tokens)).uncut(truncation)

    async def raw_prompt(
        self,
        prompt: str | list[int],
        sources: Sequence[MediaItem],
        add_special_tokens: bool,
        settings: MediaSettings,
    ) -> Prompt:
        """Build a prompt from text or token ids that hold a placeholder for each of `sources`.

        The token ids around the placeholders stay as they are.
        """
        self._check_served(sources)
        recipes = self._recipes_for(settings)
        marks = _marks_of(sources, recipes)
        encode = self._prompter.from_prompts
        placeholders: list[Any] = [each.placeholder for each in marks.values()]
        if not isinstance(prompt, str):
            placeholders = await encode(placeholders, False, None)
        pieces, ordered = split_at_placeholders(prompt, sources, marks, placeholders)
        with self.pixels.reserve() as reservation:
            items = await self._process(ordered, recipes, reservation, {})
            if isinstance(prompt, str):
                layout = Layout(pieces, items, marks.values())
                [tokens] = await encode([layout.text], add_special_tokens, None)
            else:
                layout = Layout([""] * len(pieces), items, marks.values())
                runs = await encode([item.text for item in items], False, None)
                tokens = [*chain(*chain(*zip_longest(pieces, runs, fillvalue=[])))]
        return Prompt(tokens, layout.spans(tokens))

    def with_prompter(self, prompter: Prompter) -> "ChatPrompter":
        """Return a copy that renders by another template, and shares the threads and caches."""
        other = copy.copy(self)
        other._prompter = prompter
        return other

    async def prompts_of(
        self,
        texts: Sequence[Message],
        groups: Sequence[Sequence[int]],
        render: Callable[..., str],
        reservation: Reservation,
        settings: MediaSettings,
    ) -> AsyncIterator[Prompt]:
        """Yield what `render` makes of each group of texts, with no special tokens added.

        A group has indices into `texts`. A text in many groups, as a query is, is fetched once.
        """
        recipes = self._recipes_for(settings)
        # Each item passes through the template as a nonce and its index.
        nonce = secrets.token_hex(16)
        numbers = count()
        items: list[Processed] = []
        crops: dict[bytes, Crop] = {}
        marked: dict[int, str] = {}
        for num_earlier, group in enumerate(groups):
            sources = [source for index in group for source in texts[index].media]
            self._check_served(sources)
            self._check_counts(sources)
            for index in group:
                if index not in marked:
                    own = texts[index].media
                    processed = await self._process(own, recipes, reservation, crops)
                    items += map(_with_mark, processed, (recipes[x.modality].marks for x in own))
                    text = texts[index].with_media_as(lambda _: f"{nonce}{next(numbers)};")
                    marked[index] = text.content
            if num_earlier:
                self.pixels.check_batch(reservation.size)
            rendered = await asyncio.to_thread(render, *map(marked.get, group))
            pieces = re.split(rf"{nonce}(\d+);", rendered)
            shown = [items[int(number)] for number in pieces[1::2]]
            if len(shown) != len(sources):
                raise RequestError("The chat template does not show each image once.", "messages")
            layout = Layout(pieces[::2], shown, _marks_of(sources, recipes).values())
            [tokens] = await self._prompter.from_prompts([layout.text], False, None)
            yield Prompt(tokens, layout.spans(tokens))

    async def encode_for_counting(
        self,
        conversation: Conversation,
        add_special_tokens: bool,
        settings: MediaSettings = NO_SETTINGS,
    ) -> list[int]:
        """Tokenize a conversation for a route that counts tokens.

        The model's length is no limit, except to each single video.
        """
        if not (conversation := self._with_usable_media(conversation, settings)).media:
            return await self._prompter.encode_for_counting(conversation, add_special_tokens)
        recipes = self._recipes_for(settings)
        with self.pixels.reserve() as reservation:
            items = await self._process(conversation.media, recipes, reservation, None)
        layout = await self._lay_out(conversation, items, recipes)
        return await self._prompter.encode_for_counting(layout.text, add_special_tokens)

    def close(self) -> None:
        self.threads.close()

    def _with_usable_media(
        self, conversation: Conversation, settings: MediaSettings
    ) -> Conversation:
        """Replace each item that the model cannot take by a note, or else refuse the request."""
        if settings.media_io_kwargs:
            self._check_trust("media_io_kwargs")
        if not (sources := conversation.media):
            return conversation
        if not self._config.omit_images:
            self._check_served(sources, _OMIT_HINT)
            return conversation
        return replace(conversation, messages=[*map(self._with_notes, conversation.messages)])

    def _with_notes(self, message: Message) -> Message:
        content = ""
        kept = []
        start = 0
        for item in message.media:
            content += message.content[start : item.at]
            start = item.at
            if item.modality in self.modalities:
                kept.append(replace(item, at=len(content)))
            else:
                content += _WORDS[item.modality].note
        return replace(message, content=content + message.content[start:], media=kept)

    def _check_served(self, sources: Iterable[MediaItem], hint: str = "") -> None:
        if (item := next((x for x in sources if x.modality not in self.modalities), None)) is None:
            return
        words = _WORDS[item.modality]
        served = f"without {words.many}" if self.modalities else "for text alone"
        if self.modalities and item.modality != "image" and not has_pyav():
            hint = f" A model that takes {words.many} needs `aioinfer[media]` installed.{hint}"
        message = f"The request has {words.one}, and this model is served {served}.{hint}"
        raise RequestError(message, "messages")

    def _check_trust(self, field: str) -> None:
        if not self._config.trust_request_mm_kwargs:
            raise RequestError(
                f"`{field}` changes what an image or a video costs, so a request may send it only "
                "if the server was started with --trust-request-mm-kwargs.",
                field,
            )

    def _recipes_for(self, settings: MediaSettings) -> Recipes:
        assert self.recipes is not None
        if not any(settings):
            return self.recipes
        self._check_trust("media_io_kwargs" if settings.media_io_kwargs else "mm_processor_kwargs")
        try:
            return self.recipes.with_settings(settings)
        except SettingsError as error:
            raise RequestError(f"`{error.field}` {error}.", error.field) from None

    def _check_counts(self, sources: Iterable[MediaItem]) -> None:
        for modality, number in Counter(source.modality for source in sources).items():
            if number > (limit := self._config.max_items(modality)):
                raise RequestError(
                    f"The request has {number} {_WORDS[modality].many}, and --limit-mm-per-prompt "
                    f"allows {limit}.",
                    "messages",
                )

    async def _process(
        self,
        sources: Sequence[MediaItem],
        recipes: Recipes,
        reservation: Reservation,
        distinct: dict[bytes, Crop] | None,
    ) -> list[Processed]:
        """Process the items one at a time, so that an overlong request is refused early.

        `distinct` gathers the request's crops, each of which is charged once. Without it, the
        prompt is only counted, and the results hold no crops.
        """
        self._check_counts(sources)
        keep = distinct is not None
        distinct = {} if distinct is None else distinct
        items: list[Processed] = []
        numbers: Counter[Modality] = Counter()
        num_tokens = 0
        processed_bytes = 0
        limits = self._limits
        for source in sources:
            numbers[source.modality] += 1
            name = f"{source.modality.capitalize()} {numbers[source.modality]}"
            # Once a request's images add up to a large one, it leaves the small lane to others.
            min_cost = min(processed_bytes // 3, MAX_MEDIUM_COST)  # a pixel has three bytes
            processed = await self._load(source, name, recipes, reservation, min_cost)
            processed_bytes += processed.nbytes
            num_tokens += sum(crop.tokens for crop in processed.crops)
            if num_tokens > (limits.max_length if keep else MAX_COUNTED_TOKENS):
                kinds = " and ".join(f"{number} {kind}(s)" for kind, number in numbers.items())
                excess = f"the first {kinds} alone take {num_tokens}"
                raise ContextLengthError(limits.max_length, excess, "messages")
            crops = processed.crops if keep else []
            if any(crop.is_whole and crop.tokens > limits.max_num_batched_tokens for crop in crops):
                raise RequestError(
                    f"{name} must be computed in one step, and has more tokens than "
                    f"--max-num-batched-tokens {limits.max_num_batched_tokens}.",
                    "messages",
                )
            for crop in crops:
                if crop.digest not in distinct:
                    reservation.grow(len(crop.inputs))
                    distinct[crop.digest] = crop
            items.append(Processed(processed.text, [distinct[crop.digest] for crop in crops]))
        return items

    async def _load(
        self,
        source: MediaItem,
        name: str,
        recipes: Recipes,
        reservation: Reservation,
        min_cost: int,
    ) -> Processed:
        """Fetch and process one item. Its file and decoder count against the budget meanwhile."""
        max_length = self._limits.max_length
        job = Job(self.threads, reservation, CLIENT.get().cache_scope, max_length, min_cost)
        try:
            with reservation.temporarily():
                recipe = recipes[source.modality]
                if (data := source.data) is None:
                    data = await self._sources.read(source.url, source.modality, reservation.grow)
                elif isinstance(data, Frames) and isinstance(recipe, VideoRecipe):
                    return await recipe.from_frames(data, job)
                return await self._cache.process(data, recipe, job)
        except MediaError as error:
            raise RequestError(f"{name} {error}.", "messages") from None
        except TooManyTokensError as error:
            excess = f"{name.lower()} alone takes {error.num_tokens}"
            cure = "Send a shorter or smaller video, or take fewer frames with --media-io-kwargs"
            raise ContextLengthError(max_length, excess, "messages", cure) from None

    async def _lay_out(
        self, conversation: Conversation, items: list[Processed], recipes: Recipes
    ) -> Layout:
        marks = _marks_of(conversation.media, recipes)
        texts, order = await self._prompter.around_media(conversation, marks)
        return Layout(texts, [items[index] for index in order], marks.values())


def _marks_of(sources: Iterable[MediaItem], recipes: Recipes) -> dict[Modality, Marks]:
    return {source.modality: recipes[source.modality].marks for source in sources}


def _with_mark(item: Processed, marks: Marks) -> Processed:
    """Add what a chat template would write around the item's placeholder."""
    return item._replace(text=marks.mark.replace(marks.placeholder, item.text))
