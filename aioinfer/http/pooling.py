"""What the routes that embed, classify and score have in common."""

import time
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from aioinfer.app import Model
from aioinfer.engine.request import Usage
from aioinfer.engine.vectors import How
from aioinfer.errors import RequestError
from aioinfer.http.conversation import Messages, to_conversation
from aioinfer.http.exchange import Exchange
from aioinfer.http.options import (
    CountOrAll,
    Int64,
    Prompts,
    Short,
    adapter_name,
    given,
    prompt_list,
)
from aioinfer.http.tools import Tools
from aioinfer.text.prompts import Truncation

T = TypeVar("T")


class PoolingOptions(Struct, kw_only=True):
    model: str | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    activation: bool | None = None
    normalize: bool | None = None
    priority: Int64 | None = None
    cache_salt: Short | None = None

    def how(self, model: Model, field: str) -> How:
        truncation, longest = None, model.engine.limits.max_length
        if (keep := self.truncate_prompt_tokens) is not None:
            keep = longest if keep == -1 else min(keep, longest)
            truncation = Truncation(keep, self.truncation_side or "right")
        return How(
            field=field,
            adapter=adapter_name(model, self.model),
            truncation=truncation,
            add_special_tokens=given(self.add_special_tokens, field != "messages"),
            activate=given(self.use_activation, given(self.activation, self.normalize)),
            priority=self.priority or 0,
            cache_salt=self.cache_salt or "",
        )


class InputsRequest(PoolingOptions, kw_only=True):
    """Either `input` or `messages`."""

    input: Prompts | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    chat_template: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    async def inputs(self, model: Model) -> tuple[list[Any], How]:
        if self.input is not None and self.messages is None:
            return prompt_list(self.input, "input"), self.how(model, "input")
        if self.input is not None or self.messages is None:
            raise RequestError("Send either `input` or `messages`.", "input")
        self.add_generation_prompt = bool(self.add_generation_prompt)  # nothing is to follow
        conversation = to_conversation(self.messages, self)
        return [await model.prompter.to_text(conversation)], self.how(model, "messages")


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: int = 0

    @classmethod
    def of(cls, exchange: Exchange, tokens: int) -> "PoolingUsage":
        exchange.usage = Usage(tokens, 0, 0)
        return cls(tokens, tokens)


class Listing(Struct, Generic[T]):
    id: str
    object: str
    created: int
    model: str
    data: list[T]
    usage: PoolingUsage


def listing(
    prefix: str, exchange: Exchange, model: Model, how: How, data: list[T], tokens: int
) -> Listing[T]:
    name, usage = model.name_of(how.adapter), PoolingUsage.of(exchange, tokens)
    return Listing(f"{prefix}-{exchange.id}", "list", int(time.time()), name, data, usage)
