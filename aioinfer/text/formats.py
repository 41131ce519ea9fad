"""How a model marks its thoughts and its tool calls."""

from dataclasses import dataclass
from typing import Literal

Thinking = Literal["may", "inside", "never"]
"""At the prompt's end: a think block may open, is open, or cannot come."""


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Whatever else a model writes between the marks, a JSON object there is always understood."""

    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    bare: bool = False
    """A reply that starts with a call needs no opener."""
    listed: bool = False
    """One opener is followed by a JSON array of all calls."""


@dataclass(frozen=True)
class Formats:
    tools: ToolFormat
    reasoning: ReasoningFormat | None


HERMES = ToolFormat(opener="<tool_call>", closer="</tool_call>")
LLAMA = ToolFormat(opener="<|python_tag|>", arguments_key="parameters", bare=True)
MISTRAL = ToolFormat(opener="[TOOL_CALLS]", listed=True)
THINK = ReasoningFormat("<think>", "</think>")
