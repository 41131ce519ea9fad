"""Finds out what a chat template does by itself, by having it render probe conversations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aioinfer.config import Config
from aioinfer.text.formats import JSON, MAGISTRAL, ToolFormat
from aioinfer.text.turns import TemplateCapabilities, Turn, as_template_takes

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
SHORT_ID, INDEXED_ID = "probe0001", "functions.probe_tool:0"


class ProbedTemplate:
    """`can` is what has been found out so far, which later probes build on."""

    def __init__(self, pretrained: Any, config: Config) -> None:
        templates = pretrained.chat_template or ""
        self.source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._pretrained = pretrained
        self._variables = config.default_chat_template_kwargs or {}
        stated = config.chat_template_content_format
        as_parts = {"auto": (False, True), "string": (False,), "openai": (True,)}[stated]
        ways = [
            TemplateCapabilities(content_as_parts=parts, needs_tool_list=needs_list)
            for parts in as_parts
            for needs_list in (False, True)
        ]
        for self.can in ways:
            if self.shows("probe-user", [USER]):
                return
        self.can = ways[0]

    def note(self, **capabilities: Any) -> None:
        self.can = replace(self.can, **capabilities)

    def render(self, turns: list[Turn], tools: list[Any] | None = None) -> str:
        """Nothing, where the template refuses."""
        turns = [as_template_takes(turn, self.can) for turn in turns]
        tools = tools or ([] if self.can.needs_tool_list else None)
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": True}
        try:
            return str(self._pretrained.apply_chat_template(turns, **self._variables | options))
        except Exception:  # a template is a program, and may raise anything
            return ""

    def shows(self, text: str, turns: list[Turn], tools: list[Any] | None = None) -> bool:
        return text in self.render(turns, tools)


def tool_loop(ids: Sequence[str], as_text: bool, **answer: str) -> list[Turn]:
    function = {
        "name": "probe_tool",
        "arguments": JSON.spell(ARGUMENTS) if as_text else ARGUMENTS,
    }
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    turn = {"role": "assistant", "content": "", "tool_calls": calls, **answer}
    return [USER, turn, *(_RESULT | {"tool_call_id": id} for id in ids)]


def probe_turns(template: ProbedTemplate) -> None:
    # Some refuse a later system message, some drop it, and some move it to the top.
    between = template.render([_SYSTEM, USER, ANSWER, _LATER, USER])
    doubled = template.render([_SYSTEM, _LATER, USER])
    first_system = template.shows("probe-system", [_SYSTEM, USER])
    answered = template.render([_SYSTEM, USER, ANSWER])
    template.note(
        first_system=first_system,
        later_system="probe-later" in between.partition("probe-answer")[2]
        and "probe-later" in doubled.partition("probe-system")[2],
        system_in_last_user=first_system and bool(answered) and "probe-system" not in answered,
        any_order=all(map(template.render, ([USER, USER], [ANSWER, USER]))),
        empty_answers=bool(template.render([USER, ANSWER | {"content": ""}, USER])),
        without_user=all(template.shows("probe-system", [_SYSTEM], x) for x in (None, TOOLS)),
    )
    thought = ANSWER | {"reasoning": "probe-thought"}
    template.note(thought_as="block")
    if not template.shows(MAGISTRAL.opener + "probe-thought", [USER, thought, USER]):
        template.note(thought_as="reasoning")


def probe_tools(template: ProbedTemplate, form: ToolFormat, arguments_as_text: bool) -> None:
    def shows(ids: list[str], **answer: str) -> bool:
        text = template.render(tool_loop(ids, arguments_as_text, **answer), TOOLS)
        return min(text.count("probe-value"), text.count("probe-result")) >= len(ids)

    bare_tool = {"type": "function", "function": _FUNCTION | {"parameters": {"type": "object"}}}
    result = _RESULT | {"tool_call_id": SHORT_ID}
    if template.shows("probe-about", [USER], TOOLS):
        needs_properties = not template.render([USER], [bare_tool])
        template.note(tools_as="argument", needs_properties=needs_properties)
    elif template.shows("probe-about", [_SYSTEM | {"tools": "probe-about"}, USER]):
        template.note(tools_as="system_key")
    if not shows([SHORT_ID]):
        # A template that prints any role shows results too, to a model that has never seen one.
        knows_tools = template.can.tools_as != "text" or "tool_calls" in template.source
        is_shown = template.shows("probe-result", [USER, ANSWER, result])
        template.note(writes_results=knows_tools and is_shown)
        return

    is_short = form.name == "mistral" or not shows(["call_probe_0001"])
    template.note(
        writes_calls=True,
        writes_results=True,
        results_without_calls=template.shows("probe-result", [USER, ANSWER, result]),
        several_calls=shows([SHORT_ID, "probe0002"]),
        text_beside_calls=shows([SHORT_ID], content="probe-answer"),
        arguments_as_text=arguments_as_text,
        ids="indexed" if "{index}" in form.call else "short" if is_short else "any",
    )
    pondered = tool_loop([SHORT_ID], arguments_as_text, thinking="probe-thought")
    if template.can.thought_as != "block" and template.shows("probe-thought", pondered, TOOLS):
        template.note(thought_as="thinking")
    template.note(thought_beside_text=shows([SHORT_ID], content="A", reasoning="B"))
