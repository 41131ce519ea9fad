"""vLLM's forms of a prompt and of a conversation, and their way to token ids."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NotRequired, TypedDict

from msgspec import Struct

from aioinfer.api.fields import check_text, from_python
from aioinfer.api.options import Options, or_default
from aioinfer.api.scheduling import ShortStr
from aioinfer.app.assembly import Model
from aioinfer.errors import RequestError
from aioinfer.library.keywords import check_keywords
from aioinfer.multimodal.prompts import ChatPrompter, Prompt
from aioinfer.text.chat import Conversation


class _PromptExtras(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None
    mm_processor_kwargs: dict[str, Any] | None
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
    cache_salt: ShortStr | None = None


@dataclass(slots=True)
class RawPrompt:
    """A text or token ids that no chat template touches."""

    text: str | None
    tokens: list[int] | None = None
    media: Sequence[Any] = ()
    media_settings: dict[str, Any] | None = None
    cache_salt: str | None = None

    @classmethod
    def of(cls, given: Any) -> "RawPrompt":
        if isinstance(given, str):
            return cls(check_text(given, "prompt"))
        stated = given if isinstance(given, Mapping) else {"prompt_token_ids": given}
        check_keywords(stated, TokensPrompt.__annotations__)
        plain = {name: stated[name] for name in _PromptFields.__struct_fields__ if name in stated}
        fields = from_python(_PromptFields, plain)
        if fields.prompt is None and fields.prompt_token_ids is None:
            raise RequestError("A prompt needs `prompt` or `prompt_token_ids`.", "prompt")
        if stated.get("multi_modal_data"):
            raise RequestError("`multi_modal_data` is not supported.", "multi_modal_data")
        return cls(
            fields.prompt,
            fields.prompt_token_ids,
            (),
            fields.mm_processor_kwargs,
            fields.cache_salt,
        )

    @property
    def has_media(self) -> bool:
        return bool(self.media)

    async def tokenize(self, model: Model, options: Options) -> Prompt:
        [tokens] = await model.prompter.from_prompts(
            [or_default(self.tokens, self.text)],
            or_default(options.add_special_tokens, True),
            options.truncation(model),
        )
        return Prompt(tokens)


@dataclass(slots=True)
class ChatPrompt:
    conversation: Conversation
    chats: ChatPrompter
    text: str | None = None
    """The rendered conversation, once it has been tokenized."""
    cache_salt: None = None

    @property
    def has_media(self) -> bool:
        return bool(self.conversation.images)

    async def tokenize(self, model: Model, options: Options) -> Prompt:
        prompt = await self.chats.prompt(
            self.conversation,
            bool(options.add_special_tokens),  # a template writes its own BOS
            options.truncation(model),
            options.media_settings,
        )
        [self.text] = await model.prompter.to_texts([prompt.tokens], skip_special_tokens=False)
        return prompt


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
