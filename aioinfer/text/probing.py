"""Finds a chat template's capabilities, by having it render probe conversations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aioinfer.config.model import ModelConfig
from aioinfer.text.capabilities import TemplateCapabilities
from aioinfer.text.effort import EffortControls, is_about_effort
from aioinfer.text.formats import MAGISTRAL
from aioinfer.text.syntax import JSON, ToolFormat
from aioinfer.text.tool_fitting import ToolFitter
from aioinfer.text.turns import Turn, as_template_takes

USER = {"role": "user", "content": "probe-user"}
ANSWER = {"role": "assistant", "content": "probe-answer"}
_SYSTEM = {"role": "system", "content": "probe-system"}
_LATER = {"role": "system", "content": "probe-later"}
_RESULT = {"role": "tool", "name": "probe_tool", "content": "probe-result"}
ARGUMENTS = {"a": "probe-value", "b": "two words"}
_PROPERTIES = {key: {"type": "string", "description": "A"} for key in ARGUMENTS}
PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["a"]}
_FUNCTION = {"name": "probe_tool", "description": "probe-about", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": _FUNCTION}]
_HARD_SCHEMA = {
    "$defs": {"A": True},
    "properties": {"a": {"$ref": "#/$defs/A"}, "b": {"type": ["array", "null"]}, "c": True},
    "required": ["d"],
}
"""A schema that only a template which prints JSON shows whole. Some templates sort its keys."""
SHORT_ID = "probe0001"
INDEXED_ID = "functions.probe_tool:0"


class ProbedTemplate:
    """A chat template, and the `capabilities` found so far, which later probes build on."""

    def __init__(self, pretrained: Any, config: ModelConfig) -> None:
        templates = pretrained.chat_template or ""
        self.source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._pretrained = pretrained
        defaults = config.default_chat_template_kwargs or {}
        self._variables = {name: x for name, x in defaults.items() if not is_about_effort(name)}
        content_format = config.chat_template_content_format
        as_parts = {"auto": (False, True), "string": (False,), "openai": (True,)}[content_format]
        candidates = [
            TemplateCapabilities(content_as_parts=parts, needs_tool_list=needs_list)
            for parts in as_parts
            for needs_list in (False, True)
        ]
        for self.capabilities in candidates:
            if self.shows("probe-user", [USER]):
                break
        else:
            self.capabilities = candidates[0]
        effort = EffortControls.of(self.source, lambda each: self.render([USER], **each))
        self._variables = effort.translate(defaults)
        self.record(effort=effort, needs_thought=not self.render([USER, ANSWER, USER]))

    def record(self, **capabilities: Any) -> None:
        self.capabilities = replace(self.capabilities, **capabilities)

    def render(self, turns: list[Turn], tools: list[Any] | None = None, **variables: Any) -> str:
        """Render a prompt. Returns "" if the template refuses the conversation."""
        turns = [as_template_takes(turn, self.capabilities) for turn in turns]
        tools = tools or ([] if self.capabilities.needs_tool_list else None)
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": True}
        options = self._variables | options | variables
        try:
            return str(self._pretrained.apply_chat_template(turns, **options))
        except Exception:  # a template is a program, and may raise anything
            return ""

    def shows(self, text: str, turns: list[Turn], tools: list[Any] | None = None) -> bool:
        """Whether the rendered prompt contains `text`."""
        return text in self.render(turns, tools)


def tool_loop(ids: Sequence[str], as_text: bool, **answer: str) -> list[Turn]:
    """Build a question, an assistant's turn with one call for each id, and the results."""
    function = {
        "name": "probe_tool",
        "arguments": JSON.spell(ARGUMENTS) if as_text else ARGUMENTS,
    }
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    turn = {"role": "assistant", "content": "", "tool_calls": calls, **answer}
    return [USER, turn, *(_RESULT | {"tool_call_id": id} for id in ids)]


def probe_turns(template: ProbedTemplate) -> None:
    """Record which roles, orders of turns and kinds of reasoning the template accepts."""
    # Some templates refuse a later system message, some drop it, and some move it to the top.
    between = template.render([_SYSTEM, USER, ANSWER, _LATER, USER])
    doubled = template.render([_SYSTEM, _LATER, USER])
    first_system = template.shows("probe-system", [_SYSTEM, USER])
    answered = template.render([_SYSTEM, USER, ANSWER])
    template.record(
        first_system=first_system,
        later_system="probe-later" in between.partition("probe-answer")[2]
        and "probe-later" in doubled.partition("probe-system")[2],
        system_in_last_user=first_system and bool(answered) and "probe-system" not in answered,
        any_order=all(map(template.render, ([USER, USER], [ANSWER, USER]))),
        empty_answers=bool(template.render([USER, ANSWER | {"content": ""}, USER])),
        answer_alone=bool(template.render([ANSWER])),
        without_user=all(template.shows("probe-system", [_SYSTEM], x) for x in (None, TOOLS)),
    )
    thought = ANSWER | {"reasoning": "probe-thought"}
    template.record(thought_as="block")
    if not template.shows(MAGISTRAL.opener + "probe-thought", [USER, thought, USER]):
        template.record(thought_as="reasoning")


def probe_tools(template: ProbedTemplate, form: ToolFormat, arguments_as_text: bool) -> None:
    """Record how the template takes tools, calls and results."""

    def shows(ids: list[str], **answer: str) -> bool:
        text = template.render(tool_loop(ids, arguments_as_text, **answer), TOOLS)
        return min(text.count("probe-value"), text.count("probe-result")) >= len(ids)

    bare_tool = {"type": "function", "function": _FUNCTION | {"parameters": {"type": "object"}}}
    result = _RESULT | {"tool_call_id": SHORT_ID}
    if template.shows("probe-about", [USER], TOOLS):
        needs_properties = not template.render([USER], [bare_tool])
        template.record(tools_as="argument", needs_properties=needs_properties)
        _probe_schemas(template)
    elif template.shows("probe-about", [_SYSTEM | {"tools": "probe-about"}, USER]):
        template.record(tools_as="system_key")
    if not shows([SHORT_ID]):
        # A template that prints any role also shows results, but its model has never seen one.
        knows_tools = template.capabilities.tools_as != "text" or "tool_calls" in template.source
        is_shown = template.shows("probe-result", [USER, ANSWER, result])
        template.record(writes_results=knows_tools and is_shown)
        return

    is_short = form.name == "mistral" or not shows(["call_probe_0001"])
    template.record(
        writes_calls=True,
        writes_results=True,
        results_without_calls=all(
            template.shows("probe-result", [*before, result]) for before in ([USER], [USER, ANSWER])
        ),
        several_calls=shows([SHORT_ID, "probe0002"]),
        text_beside_calls=shows([SHORT_ID], content="probe-answer"),
        arguments_as_text=arguments_as_text,
        ids="indexed" if "{name}:{index}" in form.call else "short" if is_short else "any",
    )
    _probe_calls(template, form, arguments_as_text)
    with_thought = tool_loop([SHORT_ID], arguments_as_text, thinking="probe-thought")
    if template.capabilities.thought_as != "block" and template.shows(
        "probe-thought", with_thought, TOOLS
    ):
        template.record(thought_as="thinking")
    template.record(thought_beside_text=shows([SHORT_ID], content="A", reasoning="B"))


def _probe_schemas(template: ProbedTemplate) -> None:
    """Give the template a ToolFitter, unless it prints a schema's JSON whole."""

    def render(function: dict[str, Any]) -> str:
        return template.render([USER], [{"type": "function", "function": function}])

    prompt = render(_FUNCTION | {"parameters": _HARD_SCHEMA})
    if "".join(JSON.spell(_HARD_SCHEMA).split()) not in "".join(prompt.split()):
        template.record(fitter=ToolFitter(render))


def _probe_calls(template: ProbedTemplate, form: ToolFormat, arguments_as_text: bool) -> None:
    """Record the quirks in how the template renders a call and its result."""
    id = INDEXED_ID if template.capabilities.ids == "indexed" else SHORT_ID
    turns = tool_loop([id], arguments_as_text, content="probe-answer")
    prompt = template.render(turns, TOOLS)
    template.record(
        tools_in_first_user=not template.shows("probe-value", [*turns[1:], USER], TOOLS),
        shows_ids=prompt.count(id) >= 2,
        parses_results="content_json" in template.source,
        results_inside_turn="probe-answer" in prompt.partition("probe-result")[2]
        and f"{form.head}probe_tool" in prompt,
    )
    if not arguments_as_text and "None" not in form.arguments.spell({"a": None}):
        turns[1]["tool_calls"][0]["function"]["arguments"] = {"a": None}
        with_null = template.render(turns, TOOLS)
        template.record(misspells_null=with_null.count("None") > prompt.count("None"))
