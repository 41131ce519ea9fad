"""Anthropic's turns and content blocks, and their translation to `Message`s."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct, json
from msgspec.structs import replace

from aioinfer.api.notes import FILE_HINT, FILE_NOTE, hosted_note
from aioinfer.api.scheduling import ShortStr
from aioinfer.api.tools import announcement
from aioinfer.errors import RequestError
from aioinfer.text.chat import MediaItem, Message, Tool, ToolCall

# Claude Code's first system block starts with this. It differs in every request, so it is dropped
# to keep the prefix cache useful.
_BILLING = "x-anthropic-billing-header"
_SIGNATURE_PREFIX = "thought:"
_READABLE = ("text", "document", "search_result")
_FILE_SOURCES = ("base64", "url", "file")
_HOSTED_ENDINGS = ("_tool_use", "_tool_result", "_tool_listing")
_TYPES = {
    "system": ("text",),
    "user": (*_READABLE, "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use", "fallback"),
}


class DocumentSource(Struct):
    type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[TurnBlock] | None" = None


class ImageTransformations(Struct):
    oversized_image: str | None = None


class TurnBlock(Struct):
    """A content block of any type.

    One struct serves all, so that an unsupported type gets a clear error.
    """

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
    signature: str | None = None
    tool_name: str | None = None
    title: str | None = None
    context: str | None = None
    source: DocumentSource | str | None = None
    transformations: ImageTransformations | None = None


Content = str | list[TurnBlock] | None


class TurnOutputConfig(Struct):
    effort: ShortStr | None = None


class MessagesTurn(Struct):
    role: Literal["system", "user", "assistant"]
    content: Content = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnOutputConfig | None = None

    def check(self) -> None:
        if self.role != "system" and (self.clear_at or self.output_config):
            message = "Only a system turn of `messages` may have `clear_at` or `output_config`."
            raise RequestError(message, "messages")
        if self.content is None and not self.output_config:
            raise RequestError(f"`messages` has a {self.role} turn with no `content`.", "messages")


def signature_of(thinking: str) -> str:
    """Encode hidden thinking in its signature, which the client sends back in the next turn."""
    return _SIGNATURE_PREFIX + b64encode(thinking.encode()).decode()


def to_messages(
    system: Content,
    turns: Sequence[MessagesTurn],
    deferred: Mapping[str, Tool],
    omit_files: bool = False,
) -> list[Message]:
    """Translate Anthropic's turns. Consecutive turns with the same role are merged.

    A system turn stays where it is, and a deferred tool is described where it is first referred to.
    The prompt before that place is then unchanged, and still hits the prefix cache.
    """
    undescribed = dict(deferred)
    if isinstance(system, list) and system and (system[0].text or "").startswith(_BILLING):
        system = system[1:]
    instructions = _text(_blocks(system, _TYPES["system"], "system", "`system`"), "system")
    messages = [Message("system", instructions)] if instructions else []
    for role, run in groupby(_visible_turns(turns, omit_files), lambda turn: turn.role):
        place = f"A turn of the {role}"
        blocks = [b for turn in run for b in _blocks(turn.content, _TYPES[role], "messages", place)]
        if role == "assistant":
            messages.append(_assistant(blocks))
        elif role == "user":
            messages += _user(blocks, undescribed)
        elif text := _text(blocks):
            messages.append(Message("system", text))
    return messages


def _visible_turns(turns: Sequence[MessagesTurn], omit_files: bool) -> Iterator[MessagesTurn]:
    """The turns that have not been cleared, with notes in place of what the model cannot read."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        turn.check()
        if index < last_user and turn.clear_at == "next_user_message":
            continue
        content = turn.content
        if isinstance(content, list):
            content = [_with_notes(block, omit_files) for block in content]
        yield MessagesTurn(turn.role, content)


def _with_notes(block: TurnBlock, omit_files: bool) -> TurnBlock:
    if block.type.endswith(_HOSTED_ENDINGS):
        return TurnBlock("text", hosted_note(block.type))
    if block.type == "tool_result" and isinstance(block.content, list):
        return replace(block, content=[_with_notes(each, omit_files) for each in block.content])
    is_file = isinstance(block.source, DocumentSource) and block.source.type in _FILE_SOURCES
    if omit_files and block.type == "document" and is_file:
        return replace(block, source=DocumentSource("text", FILE_NOTE))
    return block


def _assistant(blocks: list[TurnBlock]) -> Message:
    """Redacted thinking is left out, since only the provider that wrote it can read it."""
    thinking = filter(None, (_thinking_of(block) for block in blocks if block.type == "thinking"))
    calls = tuple(
        ToolCall(
            block.id or "",
            _required(block.name, block, "name"),
            json.encode(block.input or {}).decode(),
        )
        for block in blocks
        if block.type == "tool_use"
    )
    return Message("assistant", _text(blocks), reasoning="\n".join(thinking), tool_calls=calls)


def _thinking_of(block: TurnBlock) -> str:
    signature = block.signature or ""
    if block.thinking or not signature.startswith(_SIGNATURE_PREFIX):
        return block.thinking or ""
    try:
        return b64decode(signature.removeprefix(_SIGNATURE_PREFIX), validate=True).decode()
    except ValueError:
        raise RequestError("A thinking block's `signature` was changed.", "messages") from None


def _user(blocks: list[TurnBlock], undescribed: dict[str, Tool]) -> Iterator[Message]:
    """Tool results go before the user's text, since templates expect them after the calls."""
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        if isinstance(result.content, dict):
            raise RequestError("A tool_result's `content` must be a string or a list.", "messages")
        types = *_READABLE, "image", "tool_reference"
        inner = _blocks(result.content, types, "messages", "A tool_result")
        parts = _parts(
            _announce_tool(b, undescribed) if b.type == "tool_reference" else b for b in inner
        )
        if result.is_error or result.status == "failed":  # no template has a key for an error
            first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {first}")
        yield Message.of("tool", parts, tool_call_id=result.tool_use_id)
    if (parts := _parts(blocks)) or not results:
        yield Message.of("user", parts)


def _parts(blocks: Iterable[TurnBlock]) -> list[str | MediaItem]:
    return [*filter(None, (_image(b) if b.type == "image" else _text([b]) for b in blocks))]


def _image(block: TurnBlock) -> MediaItem:
    if block.transformations and block.transformations.oversized_image == "error":
        message = "An image's `oversized_image` cannot be `error`: large ones are scaled down."
        raise RequestError(message, "messages")
    match block.source:
        case DocumentSource(type="base64", data=str(data)):
            return MediaItem(f"data:;base64,{data}")
        case DocumentSource(type="url", url=str(url)):
            return MediaItem(url)
    raise RequestError("An image's `source` must be `base64` with `data`, or a `url`.", "messages")


def _announce_tool(reference: TurnBlock, undescribed: dict[str, Tool]) -> TurnBlock:
    name = _required(reference.tool_name, reference, "tool_name")
    return TurnBlock("text", announcement(name, undescribed.pop(name, None)))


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
    texts = (
        _required(block.text, block, "text", field) if block.type == "text" else _document(block)
        for block in blocks
        if block.type in _READABLE
    )
    return "\n".join(filter(None, texts))


def _document(block: TurnBlock) -> str:
    """The text of a document or a search result, below its title, address and context."""
    source = block.source
    address = None
    if isinstance(source, str) and not isinstance(block.content, dict):
        content = block.content
        address = source
    elif isinstance(source, DocumentSource) and source.type in ("text", "content"):
        content = source.data if source.type == "text" else source.content
    else:
        raise RequestError(
            f"A {block.type!r} block's `source` must be text. PDFs, files and URLs are not read. "
            f"{FILE_HINT}.",
            "messages",
        )
    text = _text(_blocks(content, ("text",), "messages", f"A {block.type}"))
    return "\n".join(filter(None, (block.title, address, block.context, text)))


def _required(value: str | None, block: TurnBlock, key: str, field: str = "messages") -> str:
    if value is None:
        raise RequestError(f"`{field}` has a {block.type} block with no `{key}`.", field)
    return value
