"""What the replies to one request may hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from aioinfer.text.chat import Tool
from aioinfer.text.formats import Formats, Thinking, ToolFormat


@dataclass(frozen=True)
class ReplyFormat:
    formats: Formats
    tools: Sequence[Tool]
    thinking: Thinking
    single_call: bool = False
    only_calls: bool = False
    """A grammar sees to it, so what is cut off before it shows as a call is still not text."""
    calls_in_thought: bool = True
    """Calls count that end both the thought and the reply."""
    has_grammar: bool = False
    """The parser must then find calls and values only where the grammar enforces them."""
    has_output: bool = False
    """The answer is either calls or a structured output, in which all marks are text."""

    @property
    def is_plain(self) -> bool:
        formats = self.formats
        return self.thinking == "never" and not (
            self.tools or formats.answer or formats.has_channels
        )

    @cached_property
    def by_name(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.tools}

    @cached_property
    def forms(self) -> tuple[ToolFormat, ...]:
        if not self.tools:
            return ()
        own = self.formats.tools
        return (*own.forms, own.unopened) if own.unopened and not self.has_grammar else own.forms

    @cached_property
    def openers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(form.opener for form in self.forms if form.opener))
