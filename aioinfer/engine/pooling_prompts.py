"""Tokenizes the inputs of embeddings and classifications, and the pairs that are scored."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from aioinfer.engine.lora import Adapters
from aioinfer.engine.request import MAX_PROMPT_TOKENS, check_choices, check_size
from aioinfer.errors import RequestError
from aioinfer.loader import Checkpoint
from aioinfer.loader.media_settings import NO_SETTINGS, MediaSettings
from aioinfer.multimodal.prompts import ChatPrompter, Prompt
from aioinfer.text.chat import Conversation, Message
from aioinfer.text.embedding import TextTemplate
from aioinfer.text.framing import Frame
from aioinfer.text.prompts import Prompter, Truncation
from aioinfer.text.reranking import (
    PairTemplate,
    RenderPair,
    RerankPrompt,
    is_written_out,
    no_place_for_instruction,
)
from aioinfer.text.tokenizer import Tokenizer

Text = str | Message
"""One side of a pair. A side is a `Message` only if it has media."""


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    field: str = "input"
    """The name of the API's field that holds the texts, for error messages."""
    adapter: str | None = None
    truncation: Truncation | None = None
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    """The query and the document are each cut to their limit before `truncation` applies."""
    instruction: str | None = None
    """The instruction for a reranker whose prompt has a place for one."""
    add_special_tokens: bool = True
    activate: bool | None = None
    """Whether to normalise a vector, or turn logits into scores. None is the model's default."""
    priority: int = 0
    cache_salt: str = ""
    media_settings: MediaSettings = NO_SETTINGS


class PoolingPrompter:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        prompter: Prompter,
        chats: ChatPrompter,
        adapters: Adapters,
    ) -> None:
        self._spec = checkpoint.spec
        self._pooler = checkpoint.pooler
        self._tokenizer = tokenizer
        self._prompter = prompter
        self._chats = chats
        self._adapters = adapters
        # A reranker that is served as an embedding model reads each side alone.
        settings = None if self._spec.head is None else self._pooler.pair_template
        self._pair_template = PairTemplate.of(tokenizer, settings) if settings else None
        settings = self._pooler.text_template
        self._text_template = TextTemplate(tokenizer, settings) if settings else None

    async def for_inputs(self, inputs: list[Any], params: PoolingParams) -> list[Prompt]:
        """`inputs` are all strings, all lists of token ids, one conversation, or one `Prompt`.

        Token ids get no special tokens, but truncation keeps any that are at their ends.
        """
        check_choices(len(inputs), params.field)
        frame = self._frame(1, params)
        if isinstance(inputs[0], Prompt):
            return [_uncut(inputs[0], frame, params)]
        if isinstance(conversation := inputs[0], Conversation):
            if conversation.media:
                self._check_takes_media(params)
                prompt = await self._chats.prompt(conversation, False, None, params.media_settings)
                return [_uncut(prompt, frame, params)]
            inputs = [await self._prompter.to_text(conversation)]
        elif isinstance(inputs[0], str) and self._text_template:
            return await self._singles(inputs, params)
        if isinstance(inputs[0], str):
            framed = [(frame, text) for text in await self._encode(inputs, params)]
        else:
            framed = [frame.found_in(tokens) for tokens in inputs]
        return [_framed(found, text, params.truncation) for found, text in framed]

    async def for_pairs(
        self, queries: Sequence[Text], texts: Sequence[Text], params: PoolingParams
    ) -> tuple[list[Prompt], list[int]]:
        """Return the prompts, and where each one's second text starts if the model marks that.

        A reranker has a prompt for each pair. An embedding model has one for each query, and then
        one for each text.
        """
        check_choices(len(texts), params.field)
        plain = [[x for x in side if isinstance(x, str)] for side in (queries, texts)]
        has_media = sum(map(len, plain)) < len(queries) + len(texts)
        if self._spec.head is None and (has_media or self._text_template):
            if params.instruction:
                raise no_place_for_instruction()
            return await self._singles(await self._sides(queries, texts, params), params), []
        is_preformatted = self._pooler.qwen3_prompt and not has_media and is_written_out(*plain)
        if self._pair_template and not is_preformatted:
            return await self._templated(self._pair_template, queries, texts, params), []
        if has_media:
            self._check_takes_media(params)
            raise RequestError(
                "A pair with an image needs a template for the roles `query` and `document`. "
                "Start the server with --chat-template.",
                params.field,
            )
        return await self._framed_pairs(plain[0], plain[1], params, is_preformatted)

    async def _framed_pairs(
        self, queries: list[str], texts: list[str], params: PoolingParams, is_preformatted: bool
    ) -> tuple[list[Prompt], list[int]]:
        frame, encoded = await self._encode_pairs(queries, texts, params, is_preformatted)
        if self._spec.head is None:
            return [_framed(frame, text, params.truncation) for text in encoded], []
        pairs = []
        size = 0
        for index, text in enumerate(encoded[len(queries) :]):
            pair = [encoded[index % len(queries)], text]
            pairs.append(params.truncation.inside(frame, pair) if params.truncation else pair)
            size += sum(map(len, pairs[-1]))
            check_size(size, MAX_PROMPT_TOKENS, "tokens or more", params.field)
        has_segment_ids = frame.marks_second is not None and self._spec.segments > 1
        segments = [frame.second_segment(query) for query, _ in pairs if has_segment_ids]
        return [Prompt(frame.around(pair)) for pair in pairs], segments

    async def _templated(
        self,
        template: PairTemplate,
        queries: Sequence[Text],
        texts: Sequence[Text],
        params: PoolingParams,
    ) -> list[Prompt]:
        render = template.renderer(params.instruction)
        # vLLM's templates rely on an added BOS, and sentence-transformers adds nothing.
        frame = self._frame(1, params) if template.is_from_flag else Frame(([], []))
        pairs = [(index % len(queries), len(queries) + index) for index in range(len(texts))]
        sides = await self._sides(queries, texts, params)
        return await self._rendered(sides, pairs, render, frame, params)

    async def _singles(self, texts: Sequence[Text], params: PoolingParams) -> list[Prompt]:
        """An embedder's prompts. Each text is rendered as the document of a pair with no query."""
        render = self._text_template or str
        pairs = [(0, 1 + index) for index in range(len(texts))]
        frame = self._frame(1, params)
        return await self._rendered(["", *texts], pairs, lambda _, x: render(x), frame, params)

    async def _rendered(
        self,
        sides: Sequence[Text],
        pairs: list[tuple[int, int]],
        render: RenderPair,
        frame: Frame,
        params: PoolingParams,
    ) -> list[Prompt]:
        """Render and tokenize pairs, which are indices into `sides`."""
        messages = [Message("user", x) if isinstance(x, str) else x for x in sides]
        pairs_with_media = [pair for pair in pairs if any(messages[index].media for index in pair)]
        prompts: list[Prompt] = []
        size = 0
        with self._chats.pixels.reserve() as reservation:
            media_prompts = self._chats.prompts_of(
                messages, pairs_with_media, render, reservation, params.media_settings
            )
            for first, second in pairs:
                query = sides[first]
                document = sides[second]
                if isinstance(query, str) and isinstance(document, str):
                    tokens = await self._prompter.from_pair(
                        render, (query, document), frame, params.truncation, params.field
                    )
                    prompts.append(Prompt(tokens))
                else:
                    self._check_takes_media(params)
                    with _blaming(params.field):
                        prompts.append(_uncut(await anext(media_prompts), frame, params))
                size += len(prompts[-1].tokens)
                check_size(size, MAX_PROMPT_TOKENS, "tokens or more", params.field)
        return prompts

    def _check_takes_media(self, params: PoolingParams) -> None:
        if not self._chats.modalities:
            message = (
                "The request has an image or other media, and this model is served for text alone."
            )
            raise RequestError(message, params.field)

    async def _sides(
        self, queries: Sequence[Text], texts: Sequence[Text], params: PoolingParams
    ) -> list[Text]:
        """The queries and then the texts, each cut to its own limit."""
        limits = (queries, params.max_query_tokens), (texts, params.max_document_tokens)
        return [await self._shortened(limit, x, params) for side, limit in limits for x in side]

    async def _shortened(self, max_tokens: int | None, text: Text, params: PoolingParams) -> Text:
        """As in vLLM, images all stay, and their tokens are not counted."""
        if not max_tokens:
            return text
        cut = Truncation(max_tokens, "right")
        if isinstance(text, str):
            return await self._prompter.shortened(text, cut, params.field)
        content = await self._prompter.shortened(text.content, cut, params.field)
        media = [replace(image, at=min(image.at, len(content))) for image in text.media]
        return replace(text, content=content, media=media)

    async def _encode_pairs(
        self, queries: list[str], texts: list[str], params: PoolingParams, is_preformatted: bool
    ) -> tuple[Frame, list[list[int]]]:
        """Return the special tokens around a pair, and the tokens of all queries, then texts."""
        frame = self._frame(1 if self._spec.head is None else 2, params)
        max_tokens = [params.max_query_tokens, params.max_document_tokens]
        if self._pooler.qwen3_prompt and not is_preformatted:
            prompt = RerankPrompt(self._tokenizer, params.instruction)
            labels = await self._encode([prompt.query(""), prompt.document("")], params)
            max_tokens = [
                limit and limit + len(x) for limit, x in zip(max_tokens, labels, strict=True)
            ]
            queries = await asyncio.to_thread(list, map(prompt.query, queries))
            texts = await asyncio.to_thread(list, map(prompt.document, texts))
            frame = prompt.frame
        elif params.instruction:
            raise no_place_for_instruction()
        encoded = await self._encode(queries, params, max_tokens[0])
        return frame, encoded + await self._encode(texts, params, max_tokens[1])

    async def _encode(
        self, texts: list[str], params: PoolingParams, max_tokens: int | None = None
    ) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self._pooler.lowercase else texts
        if not max_tokens:
            return await self._prompter.unframed(texts, params.truncation, params.field)
        cut = Truncation(max_tokens, "right")
        return [*map(cut.apply, await self._prompter.unframed(texts, cut, params.field))]

    def _frame(self, texts: int, params: PoolingParams) -> Frame:
        if not params.add_special_tokens:
            return Frame(([],) * (texts + 1))
        frame = self._frames[texts - 1]
        adapter = params.adapter
        if adapter and self._adapters[adapter].on_backbone and self._spec.head == "tokens":
            # The adapter was trained with an embedding tokenizer, which adds BOS and EOS.
            tokenizer = self._tokenizer.pretrained
            return frame.between(tokenizer.bos_token_id, tokenizer.eos_token_id)
        return frame

    @cached_property
    def _frames(self) -> list[Frame]:
        return [Frame.of(self._tokenizer, texts) for texts in (1, 2)]


def _framed(frame: Frame, text: list[int], truncation: Truncation | None) -> Prompt:
    return Prompt(frame.around(truncation.inside(frame, [text]) if truncation else [text]))


def _uncut(prompt: Prompt, frame: Frame, params: PoolingParams) -> Prompt:
    """Frame a prompt that has media, and so must fit whole."""
    with _blaming(params.field):
        return prompt.within(frame).uncut(params.truncation)


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    """Errors about media name chat's field, `messages`, which this request may not have."""
    try:
        yield
    except RequestError as error:
        if error.param == "messages":
            error.param = field
        raise
