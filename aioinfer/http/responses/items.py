"""The items of `input`, and their translation to messages."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct, json
from msgspec.structs import replace

from aioinfer.api.notes import FILE_HINT, FILE_NOTE, hosted_note
from aioinfer.errors import RequestError
from aioinfer.http.responses.tools import (
    TOOL_SEARCH,
    ResponseTools,
    Toolset,
    custom_arguments,
    function_name,
)
from aioinfer.text.chat import MediaItem, Message, ToolCall

MAX_ITEMS = 8192

_TEXTS = (None, "text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
_REQUIRED = {
    "message": ("role", "content"),
    "agent_message": ("content",),
    "reasoning": (),
    "function_call": ("name",),
    "function_call_output": ("output",),
    "custom_tool_call": ("name", "input"),
    "custom_tool_call_output": ("output",),
    "tool_search_call": (),
    "tool_search_output": ("tools",),
    "additional_tools": ("tools",),
    "item_reference": ("id",),
}
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_HOSTED_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("clock_call", "clock_call_output", "program", "program_output"),
    *("multi_agent_call", "multi_agent_call_output"),
)
_FILE_PARTS = ("input_file", "input_audio")


class ResponseInputPart(Struct, omit_defaults=True):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    encrypted_content: str | None = None

    def to_part(self) -> str | MediaItem:
        if self.type != "input_image":
            return self.to_text()
        if not self.image_url:
            raise _refusal("an image with no `image_url`. No files are stored for a `file_id`")
        return MediaItem(self.image_url)

    def to_text(self) -> str:
        if self.type not in _TEXTS:
            raise _refusal(
                f"a part of the type {str(self.type)[:40]!r}. Only text and images are supported. "
                + FILE_HINT
            )
        if self.text is None and self.refusal is None:
            raise _refusal("a part with no `text`")
        return self.text or self.refusal or ""


Content = str | list[str | ResponseInputPart] | None


class ResponseInputItem(Struct, omit_defaults=True):
    """An input item of any type.

    One struct serves all, since messages and references may omit `type`.
    """

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    output: Content = None
    namespace: str | None = None
    input: str | None = None
    tools: ResponseTools | None = None

    def __post_init__(self) -> None:
        if self.type is None:
            is_reference = self.id and self.role is None and self.content is None
            self.type = "item_reference" if is_reference else "message"

    def check(self) -> None:
        if self.type in _HOSTED_ITEMS:
            return
        if self.type not in _REQUIRED:
            known = ", ".join(_REQUIRED)
            raise _refusal(f"an item of the type {str(self.type)[:40]!r}. Supported are {known}")
        for field in _REQUIRED[self.type]:
            if getattr(self, field) is None:
                raise _refusal(f"an item of the type {self.type} with no `{field}`")
        if self.encrypted_content and not (self.content or self.summary):
            raise _refusal("reasoning that another server encrypted. Leave that item out")

    def readable(self, omit_files: bool) -> "ResponseInputItem":
        """The item with placeholders for what the model cannot read.

        It is stored in this form too.
        """
        if self.type in _HOSTED_ITEMS:
            return ResponseInputItem(id=self.id, role="assistant", content=hosted_note(self.type))
        is_agent_message = self.type == "agent_message"

        def part_of(part: str | ResponseInputPart) -> str | ResponseInputPart:
            match part:
                case ResponseInputPart(type=kind) if omit_files and kind in _FILE_PARTS:
                    return FILE_NOTE
                # Codex puts plain text in `encrypted_content` for every provider but OpenAI.
                case ResponseInputPart(encrypted_content=str(text)) if is_agent_message:
                    return text
            return part

        content, output = (
            [*map(part_of, parts)] if isinstance(parts, list) else parts
            for parts in (self.content, self.output)
        )
        item = replace(self, content=content, output=output)
        return replace(item, type="message", role="user") if is_agent_message else item

    @property
    def is_from_model(self) -> bool:
        if self.type == "message":
            return self.role == "assistant"
        return self.type in ("reasoning", *_CALLS)

    def to_call(self) -> ToolCall:
        name = TOOL_SEARCH if self.type == "tool_search_call" else self.name or ""
        arguments = "" if self.arguments is None else self.arguments
        if self.type == "custom_tool_call":
            arguments = custom_arguments(self.input or "")
        elif isinstance(arguments, dict):
            arguments = json.encode(arguments).decode()
        return ToolCall(self.call_id or "", function_name(name, self.namespace), arguments)


def to_messages(items: Iterable[ResponseInputItem], toolset: Toolset) -> list[Message]:
    """Translate input items. The items of one assistant turn are merged into one message."""
    messages: list[Message] = []
    call_ids: set[str | None] = {None}  # a result with no id belongs to the next call in order
    for turn in _turns(item for item in items if item.type != "additional_tools"):
        item = turn[0]
        if item.is_from_model:
            messages.append(_from_model(turn))
            call_ids.update(call.id for call in messages[-1].tool_calls)
        elif item.type == "message":
            messages.append(
                Message.of("user" if item.role == "user" else "system", _parts(item.content))
            )
        elif item.call_id in call_ids:
            is_search = item.type == "tool_search_output"
            result = _parts(toolset.announce(item.tools or ()) if is_search else item.output)
            messages.append(Message.of("tool", result, tool_call_id=item.call_id))
        else:
            raise _refusal(
                f"an output for {str(item.call_id)[:200]!r}, and no earlier function_call has that "
                "`call_id`. Send the call too, or `previous_response_id`"
            )
    return messages


def _turns(items: Iterable[ResponseInputItem]) -> list[list[ResponseInputItem]]:
    """Group the items into turns.

    Text ends an assistant's turn unless the turn has tool calls, since nothing may come between
    calls and their results.
    """
    turns: list[list[ResponseInputItem]] = []
    has_calls = False
    for item in items:
        last = turns[-1][-1] if turns else None
        is_call = item.type in _CALLS
        is_open = last and last.is_from_model and (has_calls or is_call or last.type == "reasoning")
        if is_open and item.is_from_model:
            turns[-1].append(item)
            has_calls |= is_call
        else:
            turns.append([item])
            has_calls = is_call
    return turns


def _from_model(turn: Sequence[ResponseInputItem]) -> Message:
    def joined(kind: str) -> str:
        return "\n".join(_text(item.content or item.summary) for item in turn if item.type == kind)

    calls = [item.to_call() for item in turn if item.type in _CALLS]
    return Message("assistant", joined("message"), reasoning=joined("reasoning"), tool_calls=calls)


def _text(content: Content) -> str:
    parts = content if isinstance(content, list) else [content or ""]
    return "\n".join(part if isinstance(part, str) else part.to_text() for part in parts)


def _parts(content: Content) -> list[str | MediaItem]:
    parts = content if isinstance(content, list) else [content or ""]
    return [part if isinstance(part, str) else part.to_part() for part in parts]


def _refusal(what: str) -> RequestError:
    return RequestError(f"`input` has {what}.", "input")
