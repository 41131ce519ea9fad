"""Gives a request the grammar and the parser that its caller's wishes call for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from msgspec.structs import replace

from aioinfer.engine.request import Request
from aioinfer.errors import RequestError
from aioinfer.text.chat import Tool
from aioinfer.text.formats import Thinking
from aioinfer.text.grammar import Constraint, Grammars, Output
from aioinfer.text.parser import Parser, thinking_at
from aioinfer.text.tokenizer import Tokenizer

_TAIL = 1024  # tokens of a prompt, in which a think block that is still open is looked for


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What a reply is to be."""

    output: Output | None = None
    output_field: str = "response_format"
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tool: str | None = None
    """The name of the one to call, once."""
    parallel_calls: bool = True

    def callable_tools(self) -> Sequence[Tool]:
        names = [tool.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise RequestError("Two of `tools` have the same name.", "tools")
        if self.only_tool is not None:
            if self.only_tool not in names:
                message = f"`tool_choice` names {self.only_tool[:200]!r}, which is not in `tools`."
                raise RequestError(message, "tool_choice")
            return [self.tools[names.index(self.only_tool)]]
        if self.tool_choice == "required" and not self.tools:
            raise RequestError(
                "`tool_choice` requires a call, and there are no `tools`.", "tool_choice"
            )
        return () if self.tool_choice == "none" else self.tools


class Shaper:
    def __init__(self, tokenizer: Tokenizer, grammars: Grammars) -> None:
        self._tokenizer = tokenizer
        self._grammars = grammars

    async def for_text(self, request: Request, shape: Shape) -> Request:
        """A continuation is not split into parts, and is constrained from its first token."""
        if shape.output is None:
            return request
        constraint = Constraint(output=shape.output, field=shape.output_field)
        return replace(request, grammar=await self._grammars.compile(constraint))

    async def for_chat(self, request: Request, shape: Shape) -> Request:
        formats, tools = self._tokenizer.formats, shape.callable_tools()
        thinking: Thinking = "never"
        if formats.reasoning is not None:
            tail = request.prompts[0][-_TAIL:]
            thinking = thinking_at(self._tokenizer.decode(tail), formats)
        single = shape.only_tool is not None or not shape.parallel_calls
        forced = shape.only_tool is not None or shape.tool_choice == "required"
        if tools or thinking != "never":
            request = replace(request, parser=partial(Parser, formats, tools, thinking, single))
        if not (forced or shape.output is not None or any(tool.strict for tool in tools)):
            return request
        constraint = Constraint(
            output=shape.output,
            tools=tools,
            tool_choice="required" if forced else "auto",
            single_call=single,
            thinking=thinking,
            field="tools" if forced or shape.output is None else shape.output_field,
        )
        return replace(request, grammar=await self._grammars.compile(constraint))

    def close(self) -> None:
        self._grammars.close()
