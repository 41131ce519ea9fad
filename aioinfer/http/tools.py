"""OpenAI's tools and tool calls, as chat completions spell them."""

import secrets
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from aioinfer.errors import RequestError
from aioinfer.text.chat import Tool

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


class NamedToolChoice(Struct):
    function: FunctionName
    type: Literal["function"] = "function"


class Function(Struct, gc=False):
    name: str | UnsetType = UNSET
    arguments: str = ""


class Call(Struct, kw_only=True, gc=False):
    """In a stream, only a call's first piece has its id, type and name."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: Function


def new_call_id(prefix: str = "call") -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
