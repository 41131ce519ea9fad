"""The parser's settings for one request."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from aioinfer.text.chat import Tool
from aioinfer.text.formats import Formats, Thinking
from aioinfer.text.syntax import ToolFormat


@dataclass(frozen=True)
class ReplyFormat:
    """What the replies to one request may contain."""

    formats: Formats
    tools: Sequence[Tool]
    thinking: Thinking
    single_call: bool = False
    """The first call ends the reply, as with `parallel_tool_calls: false`."""
    only_calls: bool = False
    """A grammar forces calls, so a reply that is cut before a call starts still has no text."""
    calls_in_thought: bool = True
    """A call inside the thought counts if it ends the reply."""
    has_grammar: bool = False
    """A grammar constrains the reply, so calls and values must be found exactly where it has them.
    """
    has_output: bool = False
    """The answer is either calls or a structured output, in which all marks are text."""
    lead: str = ""
    """The start of the reply's first mark, or all of it, which the prompt already has."""

    @property
    def is_plain(self) -> bool:
        """Whether replies can only be text, and so need no parser."""
        formats = self.formats
        return self.thinking == "never" and not (
            self.tools or formats.answer or formats.blocks or formats.has_channels
        )

    @cached_property
    def by_name(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.tools}

    @cached_property
    def forms(self) -> tuple[ToolFormat, ...]:
        """The forms of calls that the parser looks for."""
        if not self.tools:
            return ()
        own = self.formats.tools
        return (*own.forms, own.unopened) if own.unopened and not self.has_grammar else own.forms

    @cached_property
    def openers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(form.opener for form in self.forms if form.opener))
