"""The parts of a request that its response repeats: tools, the text's format, and reasoning."""

from typing import Any, Literal

from msgspec import Struct

from aioinfer.errors import RequestError
from aioinfer.http.core.options import Short
from aioinfer.http.core.tools import ToolName
from aioinfer.text.chat import Tool


class ResponseTool(Struct):
    type: str = "function"
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        return Tool(
            name=_function_name(self.type, self.name, "tools"),
            description=self.description,
            parameters=self.parameters,
            strict=bool(self.strict),
        )


class ResponseToolChoice(Struct, omit_defaults=True):
    """A `function` has a name. `allowed_tools` has a mode, and a list of functions."""

    type: str
    name: ToolName | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ResponseToolChoice] | None" = None

    def __post_init__(self) -> None:
        if self.type == "allowed_tools":
            self.mode, self.tools = self.mode or "auto", self.tools or []

    def function_name(self) -> str:
        return _function_name(self.type, self.name, "tool_choice")


class ResponseTextFormat(Struct, omit_defaults=True):
    """A schema is enforced whatever `strict` says."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema":  # clients expect a name in the response
            self.name = self.name or "response"


class ResponseTextSettings(Struct):
    format: ResponseTextFormat | None = None
    verbosity: Short | None = None

    def __post_init__(self) -> None:
        self.format = self.format or ResponseTextFormat("text")


class ResponseReasoningSettings(Struct):
    effort: Short | None = None


def _function_name(kind: str, name: str | None, field: str) -> str:
    if kind != "function":
        raise RequestError(
            f"`{field}` has a tool of the type {kind[:40]!r}. Only functions are supported.", field
        )
    if name is None:
        raise RequestError(f"`{field}` has a function with no `name` beside its `type`.", field)
    return name
