"""The constraints that a request can put on its replies."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from aioinfer.errors import RequestError
from aioinfer.text.chat import Tool
from aioinfer.text.formats import Thinking
from aioinfer.text.json_schema import Schema
from aioinfer.text.syntax import ReasoningFormat


class JsonObject(Struct, frozen=True, tag=True):
    """Any JSON object."""


class JsonSchema(Struct, frozen=True, tag=True):
    schema: Schema | bool


class Regex(Struct, frozen=True, tag=True):
    pattern: str


class Choice(Struct, frozen=True, tag=True):
    options: Sequence[str]


class ContextFree(Struct, frozen=True, tag=True):
    text: str
    """A grammar in Lark or in GBNF."""


Output = JsonObject | JsonSchema | Regex | Choice | ContextFree


class Constraint(Struct, frozen=True, kw_only=True):
    """Everything that a reply's grammar depends on. Its JSON is the key of the grammar cache."""

    output: Output | None = None
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "required"] = "auto"
    """With "required" and any tools, `output` is ignored."""
    single_call: bool = False
    thinking: Thinking = "never"
    calls_in_thought: bool = True
    """A call that starts in the thought is enforced like any other, and may end the reply."""
    is_continuation: bool = False
    """The reply continues a plain prompt, and so has none of the chat format's marks."""
    prefill: str = ""
    """The start of the answer, which the prompt already has."""
    lead: str = ""
    """The start of the reply's first mark, or all of it, which the prompt has before `prefill`."""
    reasoning: ReasoningFormat | None = None
    """The marks of this reply's thought, if they are not the model's usual ones."""
    field: str = "response_format"
    """The request's field that errors name. An error in one tool's schema names `tools`."""

    def refusal(self, reason: str) -> RequestError:
        return RequestError(f"`{self.field}` cannot be enforced: {reason}.", self.field)
