"""Has a chat template write replies, with placeholders that are easy to find again."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from aioinfer.text.json_schema import JSON_TYPES
from aioinfer.text.probing import USER, ProbedTemplate
from aioinfer.text.syntax import JSON

NAME = "probe_tool"
OTHER_NAME = "probe_other"
TEXT = "probe-answer"
THOUGHT = "probe-thought"

Call = tuple[str, dict[str, Any]]

# The keys are in order, since some templates sort them.
PLAIN_ARGUMENTS = {"probe_a": "probe-first", "probe_b": "probe-second", "probe_c": 86420}
AWKWARD_TEXT = "say \"it's\" <b>&amp;</b> in C:\\dir,\n\tthen {x: [\u00e9]} = 'y' too"
AWKWARD_ARGUMENTS = {
    "code": AWKWARD_TEXT,
    "digits": "12",
    "empty": "",
    "flag": True,
    "nested": {"none": [], "points": [{"label": "7", "x": 1.5}, {"label": "a b", "x": 2.5}]},
    "number": -3,
    "padded": "\n x \n",
}


def _schema_of(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: _schema_of(value[key]) for key in value}}
    if isinstance(value, list):
        return {"type": "array", "items": _schema_of(value[0] if value else "")}
    return {"type": JSON_TYPES[type(value)]}


PARAMETERS = {NAME: _schema_of(PLAIN_ARGUMENTS | AWKWARD_ARGUMENTS), OTHER_NAME: _schema_of({})}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}
    for name, parameters in PARAMETERS.items()
]


class CallStyle(NamedTuple):
    """How a template is given calls."""

    arguments_as_text: bool
    has_indexed_ids: bool
    """Whether an id holds the tool's name, since Kimi K2's template prints only the id."""

    def id(self, name: str, index: int) -> str:
        return f"functions.{name}:{index}" if self.has_indexed_ids else f"probe000{index}"


CALL_STYLES = [
    CallStyle(as_text, indexed) for as_text in (False, True) for indexed in (False, True)
]


class Replies:
    """Renders what follows a user's message, with thinking switched on."""

    def __init__(self, template: ProbedTemplate) -> None:
        self.template = template
        switch = template.capabilities.effort.switch
        self._variables = {switch.name: switch.on} if switch else {}

    @cached_property
    def prompt(self) -> str:
        """The text up to where the model starts to write."""
        return self.prompt_with()

    @cached_property
    def default_prompt(self) -> str:
        """The prompt of a request that does not say whether to think."""
        return self.template.render([USER]).partition(USER["content"])[2]

    @cached_property
    def around_text(self) -> tuple[str, str]:
        """What stands before and after the text of a reply that has nothing else."""
        before, _, after = self.write(TEXT).partition(TEXT)
        return before, after

    @cached_property
    def around_text_with_tools(self) -> tuple[str, str]:
        """The same in a request with tools, for which a checkpoint may have another template."""
        turn = {"role": "assistant", "content": TEXT}
        text = self._after_user([turn], _TOOLS, add_generation_prompt=False)
        before, _, after = text.partition(TEXT)
        return before, after

    @cached_property
    def with_thought(self) -> str:
        """A reply with a thought and text."""
        return self.write(TEXT, THOUGHT)

    def prompt_with(self, **variables: Any) -> str:
        return self._after_user([], None, add_generation_prompt=True, **variables)

    def write(
        self,
        text: str = "",
        thought: str = "",
        calls: Sequence[Call] = (),
        style: CallStyle = CALL_STYLES[0],
    ) -> str:
        """Render a whole reply. Returns "" if the template refuses it."""
        turn: dict[str, Any] = {"role": "assistant", "content": text}
        if thought:
            turn["reasoning"] = thought
        if thought and self.template.capabilities.thought_as != "block":
            turn["thinking"] = thought
        for index, (name, arguments) in enumerate(calls):
            given = JSON.spell(arguments) if style.arguments_as_text else arguments
            function = {"name": name, "arguments": given}
            call = {"id": style.id(name, index), "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(call)
        return self._after_user([turn], _TOOLS if calls else None, add_generation_prompt=False)

    def _after_user(self, turns: list[Any], tools: list[Any] | None, **variables: Any) -> str:
        text = self.template.render([USER, *turns], tools, **self._variables | variables)
        return text.partition(USER["content"])[2]
