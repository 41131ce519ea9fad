"""vLLM's forms of a prompt and of a conversation, and their way to token ids."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NotRequired, TypedDict

from msgspec import Struct

from aioinfer.api.chat import ChatRequest
from aioinfer.api.chat_messages import to_conversation
from aioinfer.api.fields import check_text, from_python
from aioinfer.api.options import Options, or_default
from aioinfer.api.scheduling import ShortStr
from aioinfer.app.assembly import Model
from aioinfer.errors import RequestError
from aioinfer.library.batching import run_together
from aioinfer.library.keywords import check_keywords
from aioinfer.library.media import converted, items_of, lift_objects, with_objects
from aioinfer.library.whisper import whisper_prompt
from aioinfer.loader.media_settings import NO_SETTINGS, MediaSettings
from aioinfer.multimodal.prompts import ChatPrompter, Prompt
from aioinfer.text.chat import Conversation, MediaItem


class _PromptExtras(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None
    mm_processor_kwargs: dict[str, Any] | None
    media_io_kwargs: dict[str, Any] | None
    multi_modal_uuids: Any
    """No effect, since media are recognised by their content."""
    cache_salt: str


class TextPrompt(_PromptExtras):
    prompt: str


class TokensPrompt(_PromptExtras):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt

_TOKENIZATION_KEYS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")


class _PromptFields(Struct):
    prompt: str | None = None
    prompt_token_ids: list[int] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    cache_salt: ShortStr | None = None


@dataclass(slots=True)
class RawPrompt:
    """A text or token ids that no chat template touches."""

    content: str | list[int]
    text: str | None = None
    media: Sequence[MediaItem] = ()
    media_settings: MediaSettings = NO_SETTINGS
    cache_salt: str | None = None

    @classmethod
    def of(cls, given: Any) -> "RawPrompt":
        if isinstance(given, str):
            return cls(check_text(given, "prompt"), given)
        stated = given if isinstance(given, Mapping) else {"prompt_token_ids": given}
        check_keywords(stated, TokensPrompt.__annotations__)
        plain = {name: stated[name] for name in _PromptFields.__struct_fields__ if name in stated}
        fields = from_python(_PromptFields, plain)
        content = fields.prompt if fields.prompt_token_ids is None else fields.prompt_token_ids
        if content is None:
            raise RequestError("A prompt needs `prompt` or `prompt_token_ids`.", "prompt")
        media = items_of(stated.get("multi_modal_data") or {})
        settings = MediaSettings(fields.mm_processor_kwargs, fields.media_io_kwargs)
        return cls(content, fields.prompt, media, settings, fields.cache_salt)

    @property
    def has_media(self) -> bool:
        return bool(self.media)

    async def tokenize(self, model: Model, options: Options) -> Prompt:
        if not self.media:
            [tokens] = await _encode([self.content], model, options)
            return Prompt(tokens)
        add_special_tokens = or_default(options.add_special_tokens, True)
        prompt = await self.with_media(model, add_special_tokens, options.media_settings)
        return prompt.uncut(options.truncation(model))

    async def with_media(
        self, model: Model, add_special_tokens: bool, settings: MediaSettings
    ) -> Prompt:
        """`settings` are the call's. The prompt's own take their place."""
        settings = MediaSettings(*map(or_default, self.media_settings, settings))
        items = await converted(self.media)
        if model.checkpoint.spec.encoder_tokens:
            return await whisper_prompt(model, self.content, items)
        return await model.chats.raw_prompt(self.content, items, add_special_tokens, settings)


@dataclass(slots=True)
class ChatPrompt:
    conversation: Conversation
    objects: dict[str, MediaItem]
    """The conversation's media that are Python objects, by the URLs that stand for them."""
    chats: ChatPrompter
    text: str | None = None
    """The rendered conversation, once it has been tokenized."""
    cache_salt: None = None

    @classmethod
    def of(
        cls, model: Model, chats: ChatPrompter, fields: Mapping[str, Any], messages: Any
    ) -> "ChatPrompt":
        """`fields` are those of a chat completion that the template reads."""
        objects: dict[str, MediaItem] = {}
        body = from_python(ChatRequest, {**fields, "messages": lift_objects(messages, objects)})
        conversation = to_conversation(body.messages, body, omit_files=model.config.omit_images)
        return cls(conversation, objects, chats)

    @property
    def has_media(self) -> bool:
        return bool(self.conversation.media)

    async def tokenize(self, model: Model, options: Options) -> Prompt:
        conversation = self.conversation
        prompt = await self.chats.prompt(
            await with_objects(conversation, self.objects) if self.objects else conversation,
            bool(options.add_special_tokens),  # a template writes its own BOS
            options.truncation(model),
            options.media_settings,
        )
        [self.text] = await model.prompter.to_texts([prompt.tokens], skip_special_tokens=False)
        return prompt


Source = RawPrompt | ChatPrompt


async def tokenize_all(sources: list[Source], model: Model, options: Options) -> list[list[int]]:
    """Tokenize prompts that have no media. Raw prompts of one kind go to the thread together."""
    contents = [source.content for source in sources if isinstance(source, RawPrompt)]
    if len({isinstance(content, str) for content in contents}) == 1:
        return await _encode(contents, model, options)
    prompts = await run_together(source.tokenize(model, options) for source in sources)
    return [prompt.tokens for prompt in prompts]


async def _encode(contents: list[Any], model: Model, options: Options) -> list[list[int]]:
    add_special_tokens = or_default(options.add_special_tokens, True)
    return await model.prompter.from_prompts(
        contents, add_special_tokens, options.truncation(model)
    )


def as_prompts(given: Any) -> Sequence[Any]:
    """Return a list of prompts, from one prompt or from any iterable of them."""
    if isinstance(given, str | Mapping) or getattr(given, "ndim", None) == 0:
        return [given]
    if not isinstance(given, Iterable):
        raise RequestError(f"`prompts` cannot be a {type(given).__name__}.", "prompts")
    items = given.tolist() if hasattr(given, "tolist") else list(given)
    return [items] if items and isinstance(items[0], Integral) else items


def as_conversations(given: Iterable[Any]) -> Sequence[Any]:
    """Return a list of conversations, from one conversation or from any iterable of them."""
    if isinstance(given, str | Mapping):
        raise RequestError("`messages` must be a list of messages, or a list of such.", "messages")
    items = list(given)
    return [items] if items and isinstance(items[0], Mapping) else items


def tokenization_fields(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the request fields for `tokenization_kwargs`, which may use transformers' names."""
    fields = dict(given or {})
    check_keywords(fields, (*_TOKENIZATION_KEYS, "truncation", "max_length"))
    max_length = fields.pop("max_length", None)
    if fields.pop("truncation", max_length is not None) not in (False, None, "do_not_truncate"):
        return {"truncate_prompt_tokens": max_length or -1, "truncation_side": "right"} | fields
    return fields
