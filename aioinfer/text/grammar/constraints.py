"""What a reply must be."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from aioinfer.errors import RequestError
from aioinfer.text.chat import Tool
from aioinfer.text.formats import Thinking

Schema = dict[str, Any]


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
    """In Lark, or in GBNF."""


Output = JsonObject | JsonSchema | Regex | Choice | ContextFree


class Constraint(Struct, frozen=True, kw_only=True):
    output: Output | None = None
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "required"] = "auto"
    """With "required" and tools, `output` is not used."""
    single_call: bool = False
    thinking: Thinking = "never"
    calls_in_thought: bool = True
    """A call that starts in the thought is enforced like any other, and may end the reply."""
    is_continuation: bool = False
    """The reply is not a chat's, and has none of the model's marks."""
    prefill: str = ""
    """What the prompt has of the answer. The output goes on from there, if it has begun."""
    field: str = "response_format"
    """Of the request, for errors to name. Those about one tool's schema name `tools`."""

    def refusal(self, reason: str) -> RequestError:
        return RequestError(f"`{self.field}` cannot be enforced: {reason}.", self.field)
