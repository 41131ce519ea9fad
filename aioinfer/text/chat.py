"""The one conversation type, which every chat-like API translates to, and its rendering."""

from typing import Any

import jinja2
from msgspec import Struct

from aioinfer.errors import RequestError
from aioinfer.text.tokenizer import Tokenizer


class Message(Struct, frozen=True):
    role: str
    content: str
    name: str | None = None


class Conversation(Struct, frozen=True, kw_only=True):
    messages: list[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_arguments: dict[str, Any] = {}

    @property
    def size(self) -> int:
        """In characters."""
        return sum(len(message.content) for message in self.messages)


def render(conversation: Conversation, tokenizer: Tokenizer) -> str:
    if not tokenizer.pretrained.chat_template:
        raise RequestError("This model has no chat template. Use /v1/completions.", "messages")
    messages = [
        {"role": each.role, "content": each.content} | ({"name": each.name} if each.name else {})
        for each in conversation.messages
    ]
    try:
        text = tokenizer.pretrained.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **conversation.template_arguments,
        )
    except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise RequestError(
            f"The chat template refuses these messages: {error}", "messages"
        ) from None
    assert isinstance(text, str)
    return text
