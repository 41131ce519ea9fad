"""Renders a conversation by its model's chat template."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from msgspec import json
from msgspec.structs import replace

from aioinfer.errors import RequestError
from aioinfer.text.chat import Conversation
from aioinfer.text.tokenizer import Tokenizer
from aioinfer.text.turns import Turn, for_template

# As keywords of transformers' renderer, these would not reach the template but steer the call.
_RESERVED = re.compile(
    r"self|chat_template|conversations?|messages|tools|tokenize|tokenizer_kwargs|return_\w+"
    r"|add_generation_prompt|continue_final_message|padding|truncation|max_length"
)


def render(conversation: Conversation, tokenizer: Tokenizer) -> str:
    if conversation.images:
        raise RequestError("An image can only be part of a request for a reply.", "messages")
    return _apply(conversation, tokenizer, *_turns(conversation, tokenizer))


def render_around_images(
    conversation: Conversation, tokenizer: Tokenizer, placeholder: str, mark: str
) -> tuple[list[str], list[int]]:
    """The texts between the images' placeholders, and which image each of those stands for.

    A user's image goes to the template as a part, if it takes those. Any other is put into its
    turn's text as the `mark`. A placeholder that somebody typed stays text.
    """
    nonce, numbers, order = secrets.token_hex(16), count(), list[int]()
    messages = [
        each.with_images_as(lambda _: f"{nonce}{next(numbers)};") for each in conversation.messages
    ]
    conversation, typed = replace(conversation, messages=messages), f"{nonce}typed"
    shown = json.encode([*_turns(conversation, tokenizer), conversation.variables]).decode()
    turns, tools, variables = json.decode(shown.replace(placeholder, typed))
    conversation = replace(conversation, variables=variables)
    takes_parts = _takes_images(tokenizer, placeholder)
    for turn in turns:
        content = turn["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not any(nonce in part.get("text", "") for part in parts):
            continue
        *before, last = parts
        pieces = re.split(rf"{nonce}(\d+);", last["text"])
        order += map(int, pieces[1::2])
        if takes_parts and turn["role"] == "user" and len(pieces) > 1:
            turn["content"] = [*before, *_with_images_between(pieces[::2])]
        else:
            last["text"] = mark.join(pieces[::2])
            turn["content"] = last["text"] if isinstance(content, str) else parts
    texts = _apply(conversation, tokenizer, turns, tools).split(placeholder)
    if len(texts) != len(order) + 1:
        raise RequestError("The chat template does not show each image once.", "messages")
    return [text.replace(typed, placeholder) for text in texts], order


def _with_images_between(texts: list[str]) -> Iterator[dict[str, str]]:
    for index, text in enumerate(texts):
        if index:
            yield {"type": "image"}
        if text:
            yield {"type": "text", "text": text}


def _takes_images(tokenizer: Tokenizer, placeholder: str) -> bool:
    turn = {"role": "user", "content": [*_with_images_between(["", "probe"])]}
    try:
        return placeholder in _apply(Conversation(messages=[]), tokenizer, [turn], None)
    except RequestError:
        return False


def _turns(conversation: Conversation, tokenizer: Tokenizer) -> tuple[list[Turn], list[Any] | None]:
    form, can = tokenizer.formats.tools, tokenizer.capabilities
    with _refusing():
        return for_template(conversation.messages, conversation.tools, form, can)


def _apply(
    conversation: Conversation, tokenizer: Tokenizer, turns: list[Turn], tools: list[Any] | None
) -> str:
    if not tokenizer.pretrained.chat_template:
        raise RequestError(
            "This model has no chat template. Use /v1/completions, or start with --chat-template.",
            "messages",
        )
    if name := next(filter(_RESERVED.fullmatch, conversation.variables), None):
        raise RequestError(
            f"`chat_template_kwargs` cannot set {name[:40]!r}.", "chat_template_kwargs"
        )
    with _refusing():
        text = tokenizer.pretrained.apply_chat_template(
            turns,
            tools=tools,
            tokenize=False,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **conversation.variables,
        )
    assert isinstance(text, str)
    return text


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template is a program, and these messages broke it
        raise RequestError(
            f"The chat template refuses these messages: {str(error)[:500]}", "messages"
        ) from None
