"""How a model marks its thoughts and its tool calls."""

from dataclasses import dataclass
from typing import Literal

Thinking = Literal["may", "inside", "never"]
"""At the prompt's end: a think block may open, is open, or cannot come."""

ARGUMENTS_MARK = "[ARGS]"
ID_MARK = "[CALL_ID]"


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
    named: bool = False
    """The opener may also be followed by `name[ARGS]{...}`."""
    xml: bool = False
    """The opener may also be followed by `<function=name>` and its `<parameter=key>`s."""

    @property
    def marks(self) -> tuple[str, ...]:
        return (self.opener, self.closer, *((ARGUMENTS_MARK, ID_MARK) if self.named else ()))


@dataclass(frozen=True)
class Formats:
    tools: ToolFormat
    reasoning: ReasoningFormat | None
    turn_end: str = ""
    """What the template writes after a user's words, where that is known."""


@dataclass(frozen=True, kw_only=True)
class TemplateCapabilities:
    """What a chat template does by itself. The rest is done for it, or kept from it."""

    first_system: bool = True
    later_system: bool = True
    """It shows a system message where it stands, also one that is not the first message."""
    thinking_blocks: bool = False
    """It takes reasoning as a block of `content`, not as a key of the message."""
    lists_tools: bool = False
    writes_calls: bool = False
    """And their results."""
    several_calls: bool = True
    text_beside_calls: bool = True
    short_ids: bool = False
    """A call's id must be nine letters and digits."""


HERMES = ToolFormat(opener="<tool_call>", closer="</tool_call>")
LLAMA = ToolFormat(opener="<|python_tag|>", arguments_key="parameters", bare=True)
MISTRAL = ToolFormat(opener="[TOOL_CALLS]", listed=True, named=True)
QWEN_XML = ToolFormat(opener="<tool_call>", closer="</tool_call>", xml=True)
THINK = ReasoningFormat("<think>", "</think>")
MAGISTRAL = ReasoningFormat("[THINK]", "[/THINK]")
