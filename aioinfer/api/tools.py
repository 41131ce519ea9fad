"""Tools and tool calls in the format of OpenAI's chat completions."""

import secrets
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, json

from aioinfer.engine.request import OutputSpec
from aioinfer.errors import RequestError
from aioinfer.text.chat import Tool
from aioinfer.text.events import CallPiece

MAX_TOOLS = 1024

ToolName = Annotated[str, Meta(min_length=1, max_length=256)]


class FunctionDefinition(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolDefinition(Struct):
    type: str | None = None
    function: FunctionDefinition | None = None

    def to_tool(self) -> Tool:
        if self.type not in (None, "function") or (function := self.function) is None:
            raise RequestError(
                f"`tools` has one of the type {str(self.type)[:40]!r} or with no `function`. Only "
                "functions are supported.",
                "tools",
            )
        return Tool(
            name=function.name,
            description=function.description,
            parameters=function.parameters,
            strict=bool(function.strict),
        )


Tools = Annotated[list[ToolDefinition], Meta(max_length=MAX_TOOLS)]


class FunctionName(Struct):
    name: ToolName


class NamedTool(Struct):
    function: FunctionName


class AllowedTools(Struct):
    tools: list[NamedTool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(Struct):
    """Forces one function, or limits the model to a list of allowed functions."""

    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    def narrow(self, spec: OutputSpec) -> OutputSpec:
        if self.type == "function" and self.function:
            return replace(spec, tool_choice="required", only_tool=self.function.name)
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            names = [tool.function.name for tool in allowed.tools]
            return replace(spec, tool_choice=allowed.mode, allowed=names)
        raise RequestError(f"`tool_choice` has no `{self.type}`.", "tool_choice")


class Function(Struct, gc=False):
    name: str | UnsetType = UNSET
    arguments: str = ""


class Call(Struct, kw_only=True, gc=False):
    """In a stream, only a call's first piece has its id, type and name."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: Function

    @classmethod
    def of(cls, piece: CallPiece) -> "Call":
        function = Function(piece.name or UNSET, piece.arguments)
        if not piece.name:
            return cls(index=piece.index, function=function)
        return cls(index=piece.index, id=new_call_id(), type="function", function=function)


def announcement(name: str, tool: Tool | None) -> str:
    """The prompt text that a tool search leaves for a deferred tool that it found.

    `tool` is None if the prompt has described the tool already.
    """
    text = f"The tool {name} can now be called."
    if tool is None:
        return text
    described = {"name": name, "description": tool.description, "parameters": tool.parameters}
    return f"{text}\n{json.encode(described).decode()}"


def new_call_id(prefix: str = "call") -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
