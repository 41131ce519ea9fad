"""The Responses API's tools, as the plain functions that models are trained on.

A namespace's member is the function `namespace__name`. A custom tool, which takes free text, is a
function of one string. A search for tools that the client runs is the function `tool_search`. A
hosted tool is left out, since no tool runs on this server.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import orjson
from msgspec import UNSET, Meta, Struct, UnsetType

from aioinfer.api.tools import MAX_TOOLS, ToolName, announcement
from aioinfer.engine.request import OutputSpec
from aioinfer.errors import RequestError
from aioinfer.text.chat import Tool

TOOL_SEARCH = "tool_search"

_CALLABLE = ("function", "custom", TOOL_SEARCH)
_RUN_BY_CLIENTS = ("apply_patch", "computer", "local_shell", "shell")
"""These tool types are refused, since only OpenAI's models know their schemas.

Leaving one out instead would make the client wait for a call that never comes.
"""
_DEFAULT_NAMESPACE = "functions"


class ResponseToolFormat(Struct, omit_defaults=True):
    """A custom tool's grammar is shown to the model, and is not enforced."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponseTool(Struct):
    type: str = "function"
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | UnsetType | None = None
    strict: bool | UnsetType | None = None
    format: ResponseToolFormat | UnsetType | None = UNSET
    tools: "list[ResponseTool] | UnsetType | None" = UNSET
    execution: Literal["server", "client"] | UnsetType | None = UNSET
    defer_loading: bool | UnsetType | None = UNSET
    allowed_callers: list[str] | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        """Keep only the fields that OpenAI's schema has for this type: the response echoes them."""
        self.format = self.format or UNSET
        self.tools = self.tools or UNSET
        if self.type not in ("function", TOOL_SEARCH):
            self.description = self.description or ""
            self.parameters = self.strict = UNSET
        if self.type == "namespace":
            self.tools = self.tools or []

    @property
    def is_hosted(self) -> bool:
        """Whether OpenAI's servers run the tool.

        OpenAI keeps adding types, so a tool of an unknown type counts as hosted if it has no name.
        """
        if self.type == TOOL_SEARCH:
            return self.execution != "client"
        if "direct" not in (self.allowed_callers or ["direct"]):  # only hosted code may call it
            return True
        is_known = self.type.startswith((*_CALLABLE, "namespace", *_RUN_BY_CLIENTS))
        return self.name is None and not is_known and self.execution != "client"


ResponseTools = Annotated[list[ResponseTool], Meta(max_length=MAX_TOOLS)]


class ResponseToolChoice(Struct, omit_defaults=True):
    """A `function` or `custom` choice has a name. `allowed_tools` has a mode and such choices."""

    type: str
    name: ToolName | None = None
    namespace: ToolName | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ResponseToolChoice] | None" = None

    def __post_init__(self) -> None:
        if self.type == "allowed_tools":
            self.mode = self.mode or "auto"
            self.tools = self.tools or []


@dataclass(frozen=True)
class Callee:
    """A tool as its client knows it, and the function that stands for it."""

    name: str
    namespace: str | None
    type: str
    function: Tool
    is_deferred: bool = False


class Toolset:
    """A request's tools, with the mapping between the client's names and the model's functions."""

    def __init__(
        self,
        tools: Iterable[ResponseTool],
        added: Iterable[ResponseTool] = (),
        found: Iterable[ResponseTool] = (),
    ) -> None:
        """`added` come from `additional_tools` items, and `found` from the results of searches.

        Both may redefine a tool of `tools`.
        """
        listed = [*_callees(tools)]
        declared = {each.function.name: each for each in listed}
        if len(declared) < len(listed):
            raise RequestError("Two of `tools` have the same name.", "tools")
        declared |= {each.function.name: each for each in _callees(added)}
        self._callees = declared | {each.function.name: each for each in _callees(found)}
        if len(self._callees) > MAX_TOOLS:
            raise RequestError(f"`tools` has over {MAX_TOOLS}, with its namespaces'.", "tools")
        self.functions = [each.function for each in self._callees.values()]
        self.shown = self.functions
        """The functions that are described at the start of the prompt."""
        self._undescribed: set[str] = set()
        if any(each.type == TOOL_SEARCH for each in declared.values()):
            self.shown = [each.function for each in declared.values() if not each.is_deferred]
            self._undescribed = self._callees.keys() - {tool.name for tool in self.shown}

    def announce(self, found: Iterable[ResponseTool]) -> str:
        """The text of a tool search's result.

        Found tools are described there, so that the prompt before it stays in the prefix cache.
        """
        lines = []
        for tool in (each.function for each in _callees(found)):
            lines.append(announcement(tool.name, tool if tool.name in self._undescribed else None))
            self._undescribed.discard(tool.name)
        return "\n".join(lines) or "No tool was found."

    def callee(self, function_name: str) -> Callee:
        """Find the tool that the model called. It may omit the namespace, or make a name up."""
        if callee := self._callees.get(function_name):
            return callee
        namesakes = [each for each in self._callees.values() if each.name == function_name]
        if len(namesakes) == 1:
            return namesakes[0]
        return Callee(function_name, None, "function", Tool(name=function_name))

    def narrow(self, spec: OutputSpec, choice: ResponseToolChoice) -> OutputSpec:
        if choice.type == "allowed_tools":
            names = [name for each in choice.tools or () for name in self._named_by(each)]
            return replace(spec, allowed=names, tool_choice=choice.mode or "auto")
        if choice.type == "namespace":
            return replace(spec, allowed=self._named_by(choice), tool_choice="required")
        if not (names := self._named_by(choice)):
            raise RequestError(
                f"`tool_choice` forces a tool of the type {choice.type[:40]!r}, and no tool runs "
                "on this server. Choose a function or a custom tool.",
                "tool_choice",
            )
        return replace(spec, only_tool=names[0], tool_choice="required")

    def _named_by(self, choice: ResponseToolChoice) -> list[str]:
        if choice.type == "namespace":
            return [name for name, each in self._callees.items() if each.namespace == choice.name]
        is_hosted_search = choice.type == TOOL_SEARCH and TOOL_SEARCH not in self._callees
        if choice.type not in _CALLABLE or is_hosted_search:
            return []
        name = function_name(_name_of(choice, "tool_choice"), choice.namespace)
        return [self.callee(name).function.name]


def function_name(name: str, namespace: str | None) -> str:
    if namespace in (None, "", _DEFAULT_NAMESPACE):
        return name
    return f"{namespace}__{name}"


def _callees(tools: Iterable[ResponseTool]) -> Iterator[Callee]:
    for tool in tools:
        if tool.type == "namespace":
            namespace = _name_of(tool, "tools")
            members = (member for member in tool.tools or () if not member.is_hosted)
            # The namespace's description goes before that of its first member.
            for index, member in enumerate(members):
                yield _callee(member, namespace, None if index else tool.description)
        elif not tool.is_hosted:
            yield _callee(tool, None, None)


def _callee(tool: ResponseTool, namespace: str | None, preface: str | None) -> Callee:
    if tool.type not in _CALLABLE:
        raise RequestError(
            f"`tools` has a tool of the type {tool.type[:40]!r}, which is not supported. Send it "
            "as a function, with its `parameters`.",
            "tools",
        )
    name = _name_of(tool, "tools")
    is_custom = tool.type == "custom"
    function = Tool(
        name=function_name(name, namespace),
        description="\n\n".join(filter(None, (preface, tool.description))) or None,
        parameters=_custom_tool_schema(tool) if is_custom else tool.parameters or None,
        strict=bool(tool.strict),
    )
    return Callee(name, namespace, tool.type, function, bool(tool.defer_loading))


def _name_of(tool: ResponseTool | ResponseToolChoice, field: str) -> str:
    if tool.type == TOOL_SEARCH:
        return TOOL_SEARCH
    if tool.name is None:
        raise RequestError(f"`{field}` has a {tool.type} with no `name` beside its `type`.", field)
    return tool.name


def _custom_tool_schema(tool: ResponseTool) -> dict[str, Any]:
    about = "The tool's whole input, as plain text."
    if (form := tool.format) and form.definition:
        about += f" It must match this {form.syntax or 'lark'} grammar:\n{form.definition}"
    text = {"type": "string", "description": about}
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class CustomInput:
    """Extracts a custom tool's text from `{"input": "..."}` while those arguments are streamed."""

    _OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
    _MAX_OPENING_LENGTH = 256
    _WHOLE_CHARACTERS = re.compile(
        r"""(?: [^"\\]+ | \\["\\/bfnrt]
              | \\u[dD][89abAB][0-9a-fA-F]{2} (?: \\u[0-9a-fA-F]{4} | (?=[^\\]|\\[^u]) )
              | \\u(?![dD][89abAB])[0-9a-fA-F]{4} )*""",
        re.VERBOSE,
    )

    def __init__(self) -> None:
        self._unread = ""
        self._is_inside = False

    def feed(self, piece: str) -> str:
        self._unread += piece
        if not self._is_inside:
            if not (opening := self._OPENING.match(self._unread, 0, self._MAX_OPENING_LENGTH)):
                return ""
            self._unread = self._unread[opening.end() :]
            self._is_inside = True
        run = self._WHOLE_CHARACTERS.match(self._unread)
        assert run
        self._unread = self._unread[run.end() :]
        text: str = json.loads(f'"{run[0]}"', strict=False)
        return text.encode(errors="replace").decode()  # replaces a lone surrogate

    def finish(self) -> str:
        """Return the text of arguments that had another form than `feed` reads.

        That is their `input`, or their only string, or else the whole JSON.
        """
        if self._is_inside:
            return ""
        try:
            arguments = orjson.loads(self._unread)
        except orjson.JSONDecodeError:
            return self._unread
        values = [*arguments.values()] if "input" not in arguments else [arguments["input"]]
        return values[0] if len(values) == 1 and isinstance(values[0], str) else self._unread
