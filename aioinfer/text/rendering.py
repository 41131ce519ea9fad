"""Renders a conversation by its model's chat template."""

import re
import secrets
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

from msgspec import json
from msgspec.structs import replace

from aioinfer.errors import RequestError
from aioinfer.specs.media import Marks, Modality
from aioinfer.text.chat import Conversation, Message, Tool
from aioinfer.text.quoting import Quoting
from aioinfer.text.tokenizer import Tokenizer
from aioinfer.text.turns import Turn, for_template

# `apply_chat_template` would take these as its own arguments, and not pass them to the template.
_RESERVED_VARIABLES = re.compile(
    r"self|chat_template|conversations?|messages|tools|tokenize|tokenizer_kwargs|return_\w+"
    r"|add_generation_prompt|continue_final_message|padding|truncation|max_length"
)


def render(
    conversation: Conversation, tokenizer: Tokenizer, defaults: dict[str, Any] | None = None
) -> str:
    """Render a prompt for `tokenizer.encode`, with shields in the marks that are only quoted.

    `defaults` are the server's template variables, which the conversation's own override.
    """
    if conversation.media:
        raise RequestError("Media can only be part of a request for a reply.", "messages")
    conversation = _prepared(conversation, tokenizer, defaults or {})
    try:
        return _apply(conversation, tokenizer, *_turns(conversation, tokenizer))
    except RequestError:
        # The gpt-oss template refuses marks in an assistant's text, but accepts them shielded.
        messages = [_with_quoted_text(each, tokenizer.quoting) for each in conversation.messages]
        if messages == conversation.messages:
            raise
    conversation = replace(conversation, messages=messages)
    return _apply(conversation, tokenizer, *_turns(conversation, tokenizer))


def render_around_media(
    conversation: Conversation,
    tokenizer: Tokenizer,
    defaults: dict[str, Any],
    marks: Mapping[Modality, Marks],
) -> tuple[list[str], list[int]]:
    """Render a prompt, and split it at the media. Return the texts and each item's index.

    A user's item goes to the template as a content part, if the template takes those. Any other
    item is written into its turn's text as its `mark`, which contains its `placeholder`. A
    placeholder that is already in an assistant's text stands for no item.
    """
    modalities = [item.modality for item in conversation.media]
    # Each item passes through the rewriting of the turns as a nonce and its index.
    nonce = secrets.token_hex(16)
    numbers = count()
    messages = [
        each.with_media_as(lambda _: f"{nonce}{next(numbers)};") for each in conversation.messages
    ]
    conversation = _prepared(replace(conversation, messages=messages), tokenizer, defaults)
    encoded = json.encode([*_turns(conversation, tokenizer), conversation.variables]).decode()
    for modality, each in marks.items():
        encoded = encoded.replace(each.placeholder, nonce + modality)
    turns, tools, variables = json.decode(encoded)
    conversation = replace(conversation, variables=variables)
    as_parts = {name for name, each in marks.items() if _takes(tokenizer, name, each.placeholder)}
    unplaced: dict[str, deque[int]] = {each.placeholder: deque() for each in marks.values()}
    for turn in turns:
        content = turn["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not any(nonce in part.get("text", "") for part in parts):
            continue
        *before, last = parts
        pieces = re.split(rf"{nonce}(\d+);", last["text"])
        shown = [modalities[int(number)] for number in pieces[1::2]]
        for number, modality in zip(pieces[1::2], shown, strict=True):
            unplaced[marks[modality].placeholder].append(int(number))
        if shown and turn["role"] == "user" and as_parts.issuperset(shown):
            turn["content"] = [*before, *_with_media_between(pieces[::2], shown)]
        else:
            pieces[1::2] = [marks[modality].mark for modality in shown]
            last["text"] = "".join(pieces)
            turn["content"] = last["text"] if isinstance(content, str) else parts
    rendered = _apply(conversation, tokenizer, turns, tools)
    pieces = re.split(f"({'|'.join(map(re.escape, unplaced))})", rendered)
    found = Counter(pieces[1::2])
    for modality, each in marks.items():
        if found[each.placeholder] != len(unplaced[each.placeholder]):
            raise RequestError(f"The chat template does not show each {modality} once.", "messages")
    texts = pieces[::2]
    for modality, each in marks.items():
        texts = [text.replace(nonce + modality, each.placeholder) for text in texts]
    return texts, [unplaced[placeholder].popleft() for placeholder in pieces[1::2]]


def _with_media_between(texts: list[str], modalities: list[Modality]) -> Iterator[dict[str, str]]:
    for index, text in enumerate(texts):
        if index:
            yield {"type": modalities[index - 1]}
        if text:
            yield {"type": "text", "text": text}


def _takes(tokenizer: Tokenizer, modality: Modality, placeholder: str) -> bool:
    """Whether the template renders a content part of this kind as `placeholder`."""
    turn = {"role": "user", "content": [*_with_media_between(["", "probe"], [modality])]}
    try:
        return placeholder in _apply(Conversation(messages=[]), tokenizer, [turn], None)
    except RequestError:
        return False


def _prepared(
    conversation: Conversation, tokenizer: Tokenizer, defaults: dict[str, Any]
) -> Conversation:
    """Shield the marks that the conversation quotes, and work out the template's variables."""
    quoting = tokenizer.quoting
    translate = tokenizer.capabilities.effort.translate
    with refusing():
        variables = {name: quoting.quote_json(x) for name, x in conversation.variables.items()}
        return replace(
            conversation,
            messages=[_quoted_message(message, quoting) for message in conversation.messages],
            tools=[_quoted_tool(tool, quoting) for tool in conversation.tools],
            variables=translate(defaults) | translate(variables),
        )


def _quoted_message(message: Message, quoting: Quoting) -> Message:
    """Shield the marks in a message. An assistant's text and reasoning keep their tokens.

    A call's arguments are shielded later, once `for_template` has parsed them.
    """
    if message.role != "assistant":
        message = replace(_with_quoted_text(message, quoting), tool_calls=())
    calls = [
        replace(call, id=quoting.quote(call.id), name=quoting.quote(call.name))
        for call in message.tool_calls
    ]
    return replace(
        message,
        name=message.name and quoting.quote(message.name),
        tool_calls=calls,
        tool_call_id=message.tool_call_id and quoting.quote(message.tool_call_id),
    )


def _with_quoted_text(message: Message, quoting: Quoting) -> Message:
    content, reasoning = map(quoting.quote, (message.content, message.reasoning))
    return replace(message, content=content, reasoning=reasoning)


def _quoted_tool(tool: Tool, quoting: Quoting) -> Tool:
    return replace(
        tool,
        name=quoting.quote(tool.name),
        description=tool.description and quoting.quote(tool.description),
        parameters=quoting.quote_json(tool.parameters),
    )


def _turns(conversation: Conversation, tokenizer: Tokenizer) -> tuple[list[Turn], list[Any] | None]:
    if conversation.tools and tokenizer.formats.refusal:
        raise RequestError(tokenizer.formats.refusal, "tools")
    with refusing():
        return for_template(
            conversation.messages,
            conversation.tools,
            tokenizer.formats.tools,
            tokenizer.capabilities,
            tokenizer.quoting,
        )


def _apply(
    conversation: Conversation, tokenizer: Tokenizer, turns: list[Turn], tools: list[Any] | None
) -> str:
    if not tokenizer.pretrained.chat_template:
        raise RequestError(
            "This model has no chat template. Use /v1/completions, or start with --chat-template.",
            "messages",
        )
    if name := next(filter(_RESERVED_VARIABLES.fullmatch, conversation.variables), None):
        raise RequestError(
            f"`chat_template_kwargs` cannot set {name[:40]!r}.", "chat_template_kwargs"
        )
    with refusing():
        text = tokenizer.pretrained.apply_chat_template(
            turns,
            tools=tools,
            tokenize=False,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **conversation.variables,
        )
    assert isinstance(text, str)
    return tokenizer.capabilities.stand_ins.resolve(text, tokenizer.formats.tools.head)


@contextmanager
def refusing() -> Iterator[None]:
    """Turn any error of a chat template into a RequestError."""
    try:
        yield
    except Exception as error:  # a template is a program, and these messages broke it
        raise RequestError(
            f"The chat template refuses these messages: {str(error)[:500]}", "messages"
        ) from None
