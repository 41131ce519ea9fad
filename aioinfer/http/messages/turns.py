"""Anthropic's turns and content blocks, and their translation to `Message`s."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct, json

from aioinfer.errors import RequestError
from aioinfer.text.chat import Message, ToolCall

# Claude Code's first block differs in every request, and would spoil the prefix cache.
_BILLING = "x-anthropic-billing-header"
_TYPES = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class TurnBlock(Struct):
    """One struct for every type, so that one that is not supported can be refused in words."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[TurnBlock] | dict[str, Any] | None" = None
    is_error: bool | None = None
    status: str | None = None


Content = str | list[TurnBlock] | None


class MessagesTurn(Struct):
    role: Literal["system", "user", "assistant"]
    content: Content = None


def to_messages(system: Content, turns: Sequence[MessagesTurn]) -> list[Message]:
    """Turns in a row with the same role are one turn. A system turn stays where it is."""
    if isinstance(system, list) and system and (system[0].text or "").startswith(_BILLING):
        system = system[1:]
    instructions = _text(_blocks(system, _TYPES["system"], "system", "`system`"), "system")
    messages = [Message("system", instructions)] if instructions else []
    for role, run in groupby(turns, lambda turn: turn.role):
        place = f"A turn of the {role}"
        blocks = [b for turn in run for b in _blocks(turn.content, _TYPES[role], "messages", place)]
        if role == "assistant":
            messages.append(_assistant(blocks))
        elif role == "user":
            messages += _user(blocks)
        elif text := _text(blocks):
            messages.append(Message("system", text))
    return messages


def _assistant(blocks: list[TurnBlock]) -> Message:
    """A redacted thought is left out: only its maker can read it."""
    thoughts = [block.thinking for block in blocks if block.type == "thinking" and block.thinking]
    calls = tuple(
        ToolCall(
            block.id or "",
            _required(block.name, block, "name"),
            json.encode(block.input or {}).decode(),
        )
        for block in blocks
        if block.type == "tool_use"
    )
    return Message("assistant", _text(blocks), reasoning="\n".join(thoughts), tool_calls=calls)


def _user(blocks: list[TurnBlock]) -> Iterator[Message]:
    """Results come first, since templates look for them right after their calls."""
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        if isinstance(result.content, dict):
            raise RequestError("A tool_result's `content` must be a string or a list.", "messages")
        text = _text(_blocks(result.content, ("text",), "messages", "A tool_result"))
        failed = result.is_error or result.status == "failed"  # for which no template has a key
        yield Message("tool", f"Error: {text}" if failed else text, tool_call_id=result.tool_use_id)
    if (text := _text(blocks)) or not results:
        yield Message("user", text)


def _blocks(content: Content, types: Sequence[str], field: str, place: str) -> list[TurnBlock]:
    if not isinstance(content, list):
        return [TurnBlock("text", content)] if content else []
    for block in content:
        if block.type not in types:
            raise RequestError(
                f"{place} has a block of the type {block.type[:60]!r}, which is not supported "
                f"there. Send only these: {', '.join(types)}.",
                field,
            )
    return content


def _text(blocks: list[TurnBlock], field: str = "messages") -> str:
    texts = (_required(b.text, b, "text", field) for b in blocks if b.type == "text")
    return "\n".join(filter(None, texts))


def _required(value: str | None, block: TurnBlock, key: str, field: str = "messages") -> str:
    if value is None:
        raise RequestError(f"`{field}` has a {block.type} block with no `{key}`.", field)
    return value
