"""The one conversation type, which every chat-like API translates to, and its rendering."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, json

from aioinfer.errors import RequestError
from aioinfer.text.tokenizer import Tokenizer
from aioinfer.text.turns import for_template

# As keywords of transformers' renderer, these would not reach the template but steer the call.
_RESERVED = re.compile(
    r"self|chat_template|conversations?|messages|tools|tokenize|tokenizer_kwargs|return_\w+"
    r"|add_generation_prompt|continue_final_message|padding|truncation|max_length"
)


class Tool(Struct, frozen=True, kw_only=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    """A JSON Schema."""
    strict: bool = False


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """As a client sent them back, so perhaps not JSON."""


class Message(Struct, frozen=True):
    role: str
    content: str
    name: str | None = None
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None


class Conversation(Struct, frozen=True, kw_only=True):
    messages: list[Message]
    tools: Sequence[Tool] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: dict[str, Any] = {}
    """More for the template to read."""

    @property
    def size(self) -> int:
        """About how many characters it renders to."""
        size = len(json.encode(self.variables)) if self.variables else 0
        if self.tools:  # with indentation or tags, and instructions on how to call them
            size += 2 * len(json.encode(self.tools)) + 512
        longest_call = 0  # a result repeats its call's name and id
        for message in self.messages:
            size += len(message.content) + len(message.name or "") + len(message.reasoning) + 16
            for call in message.tool_calls:
                size += len(call.id) + len(call.name) + len(call.arguments) + 64
                longest_call = max(longest_call, len(call.id) + len(call.name))
            if message.role == "tool":
                size += longest_call + len(message.tool_call_id or "") + 48
        return size


def render(conversation: Conversation, tokenizer: Tokenizer) -> str:
    if not tokenizer.pretrained.chat_template:
        raise RequestError(
            "This model has no chat template. Use /v1/completions, or start with --chat-template.",
            "messages",
        )
    for name in filter(_RESERVED.fullmatch, conversation.variables):
        raise RequestError(
            f"`chat_template_kwargs` cannot set {name[:40]!r}.", "chat_template_kwargs"
        )
    try:
        messages, tools = for_template(
            conversation.messages, conversation.tools, tokenizer.formats.tools, tokenizer.habits
        )
        text = tokenizer.pretrained.apply_chat_template(
            messages,
            tools=list(tools) if tools else None,
            tokenize=False,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **conversation.variables,
        )
    except Exception as error:  # a template is a program, and these messages broke it
        raise RequestError(
            f"The chat template refuses these messages: {str(error)[:500]}", "messages"
        ) from None
    assert isinstance(text, str)
    return text
