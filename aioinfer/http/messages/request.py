"""Anthropic's request: its turns and blocks as a `Conversation`, and its settings as options."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json

from aioinfer.engine.structured_outputs import OutputSpec
from aioinfer.errors import RequestError
from aioinfer.http.core.options import CountOrAll, Fraction, Int64, Options, Short
from aioinfer.http.core.tools import MAX_TOOLS, ToolName
from aioinfer.text.chat import Conversation, Message, Tool, ToolCall
from aioinfer.text.grammar import JsonSchema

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


class MessagesTool(Struct):
    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        if self.type not in (None, "custom"):
            raise RequestError(
                f"`tools` has one of the type {str(self.type)[:60]!r}. Server tools and those that "
                "Anthropic defines are not supported. Send tools with an `input_schema`.",
                "tools",
            )
        if self.name is None:
            raise RequestError("`tools` has one with no `name`.", "tools")
        return Tool(
            name=self.name,
            description=self.description,
            parameters=self.input_schema,
            strict=bool(self.strict),
        )


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class MessagesThinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class MessagesFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class MessagesOutputConfig(Struct):
    format: MessagesFormat | None = None
    effort: Short | None = None


class MessagesPrompt(Struct, kw_only=True):
    """Unknown fields, such as `cache_control` and `metadata`, are ignored."""

    model: str | None = None
    messages: Annotated[list[MessagesTurn], Meta(min_length=1, max_length=8192)]
    system: Content = None
    tools: Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: MessagesThinking | None = None
    output_config: MessagesOutputConfig | None = None
    output_format: MessagesFormat | None = None
    """The older place of `output_config.format`."""
    chat_template_kwargs: dict[str, Any] | None = None
    mcp_servers: Any = None
    container: Any = None

    def conversation(self) -> Conversation:
        for name in "mcp_servers", "container":
            if getattr(self, name):
                raise RequestError(f"`{name}` is not supported: no tool runs on the server.", name)
        messages = to_messages(self.system, self.messages)
        if messages[-1:] == [Message("assistant", "")]:  # a prefill of nothing
            messages.pop()
        if not messages:
            raise RequestError("`messages` has no content.", "messages")
        is_prefilled = messages[-1].role == "assistant"
        if messages[-1].tool_calls:
            raise RequestError("`messages` ends with a tool_use. Add its tool_result.", "messages")
        if is_prefilled and self._format()[0]:  # its grammar would start again after the prefill
            raise RequestError(
                "An output format cannot follow a prefill. Remove the last turn.", "messages"
            )
        return Conversation(
            messages=messages,
            tools=[tool.to_tool() for tool in self.tools or ()],
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            variables=self._variables() | (self.chat_template_kwargs or {}),
        )

    def output_spec(self, tools: Sequence[Tool]) -> OutputSpec:
        choice = self.tool_choice or MessagesToolChoice("auto")
        if choice.type == "tool" and choice.name is None:
            raise RequestError("`tool_choice` is of the type tool, and has no name.", "tool_choice")
        format, field = self._format()
        return OutputSpec(
            output=JsonSchema(format.schema) if format else None,
            output_field=field,
            tools=tools,
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            only_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
        )

    def _format(self) -> tuple[MessagesFormat | None, str]:
        if not (self.output_config and self.output_config.format):
            return self.output_format, "output_format"
        if self.output_format:
            raise RequestError(
                "`output_config.format` and `output_format` are both set. Send one.",
                "output_format",
            )
        return self.output_config.format, "output_config.format"

    def _variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config and self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return variables


class MessagesRequest(MessagesPrompt, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    """A cap, which may be more than fits."""
    stream: bool | None = None
    stop_sequences: Annotated[list[Short], Meta(max_length=64)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Fraction | None = None
    top_k: CountOrAll | None = None
    seed: Int64 | None = None
    priority: Int64 | None = None
    cache_salt: Short | None = None

    def options(self) -> Options:
        return Options(
            model=self.model,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            priority=self.priority,
            cache_salt=self.cache_salt,
        )
