"""Finds out a chat template's formats and capabilities, by having it write conversations."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

import orjson

from aioinfer.config import Config
from aioinfer.text.chat import Tool
from aioinfer.text.events import by_kind
from aioinfer.text.formats import (
    ANALYSIS,
    HARMONY,
    HERMES,
    JSON,
    MAGISTRAL,
    REASONING_FORMATS,
    TOOL_FORMATS,
    Formats,
    ReasoningFormat,
    ToolFormat,
    words_of,
)
from aioinfer.text.parser import Parser, ReplyFormat
from aioinfer.text.parser_flags import TOOL_PARSERS, named_reasoning
from aioinfer.text.response_template import ResponseTemplate
from aioinfer.text.turns import TemplateCapabilities, Turn, as_template_takes

log = logging.getLogger(__name__)

_USER = {"role": "user", "content": "probe-user"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}
_SYSTEM = {"role": "system", "content": "probe-system"}
_LATER = {"role": "system", "content": "probe-later"}
_RESULT = {"role": "tool", "name": "probe_tool", "content": "probe-result"}
_ARGUMENTS = {"a": "probe-value", "b": "two words"}
_PROPERTIES = {key: {"type": "string", "description": "A"} for key in _ARGUMENTS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["a"]}
_FUNCTION = {"name": "probe_tool", "description": "probe-about", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_SHORT_ID, _INDEXED_ID = "probe0001", "functions.probe_tool:0"
_GRANITE_ANSWER = ("<response>", "</response>")


class _Finding(NamedTuple):
    form: ToolFormat
    origin: str
    """For the log."""
    arguments_as_text: bool = False


def detect(pretrained: Any, config: Config) -> tuple[Formats, TemplateCapabilities]:
    template = _Template(pretrained, config)
    shipped = ResponseTemplate.of(pretrained)
    found = _find_tool_format(template, shipped, config)
    tools = found.form if found else HERMES
    reasoning = _find_reasoning_format(template.source, shipped, config)
    if tools is HARMONY or reasoning is ANALYSIS:
        tools, reasoning = HARMONY, ANALYSIS
    answer = shipped.answer() if shipped and tools is not HARMONY else None
    if config.enable_reasoning and "".join(_GRANITE_ANSWER) in template.source:
        answer = _GRANITE_ANSWER

    ending = template.render([_USER]).partition(_USER["content"])[2]
    if reasoning:
        ending = ending.partition(reasoning.opener)[0]
    turn_end = ending.strip().partition("\n")[0]
    formats = Formats(tools, reasoning if config.enable_reasoning else None, turn_end, answer)
    if not template.shows("probe-user", [_USER]):
        return formats, template.can
    _probe_turns(template)
    # A template that teaches a format which cannot be read is better not told of the tools.
    if found:
        _probe_tools(template, found)
    elif template.shows("probe-about", [_USER], _TOOLS):
        log.warning(
            "The chat template has tool calls in a form that cannot be read, so the model is "
            "asked for Hermes' form, which it may not know. If it writes another, name that with "
            "--tool-call-parser."
        )
    log.info(
        "Tool calls: %s, %s. Reasoning: %s.",
        tools.name,
        found.origin if found else "described to the model in its system message",
        " ... ".join((reasoning.opener, reasoning.closer))
        if formats.reasoning and reasoning
        else "none",
    )
    return formats, template.can


class _Template:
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
            if self.shows("probe-user", [_USER]):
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


def _tool_loop(ids: Sequence[str], as_text: bool, **answer: str) -> list[Turn]:
    function = {
        "name": "probe_tool",
        "arguments": JSON.spell(_ARGUMENTS) if as_text else _ARGUMENTS,
    }
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    turn = {"role": "assistant", "content": "", "tool_calls": calls, **answer}
    return [_USER, turn, *(_RESULT | {"tool_call_id": id} for id in ids)]


def _find_tool_format(
    template: _Template, shipped: ResponseTemplate | None, config: Config
) -> _Finding | None:
    """The flag wins over the checkpoint's `response_template`, and that over the chat template."""
    written = list(_written_calls(template))
    if named := TOOL_PARSERS[config.tool_call_parser]:
        found = _read_back(named, written, "as --tool-call-parser says")
        if written and not found:
            log.warning(
                "The chat template writes tool calls that --tool-call-parser %s cannot read. "
                "Leave the flag out, unless the model differs from its template.",
                config.tool_call_parser,
            )
        return found or _Finding(named[0], "as --tool-call-parser says")
    found = _read_back(TOOL_FORMATS, written, "as the chat template writes them")
    if not written and (form := _mentioned_in(template.source)):
        found = _Finding(form, "as the chat template mentions them")
    # A format of ours knows the model's exact whitespace, and its slips.
    if shipped and shipped.has_calls and not (found and shipped.reads(found.form)):
        if form := shipped.tool_format():
            origin = "as the checkpoint's response_template has them"
            return _read_back([form], written, origin) or _Finding(form, origin)
        log.warning("The tool calls of the checkpoint's response_template cannot be described.")
    return found


def _written_calls(template: _Template) -> Iterator[tuple[str, bool]]:
    """Stretches of text that may be a reply with one call, and whether its arguments were text."""
    answered = template.render([_USER, _ANSWER], _TOOLS)
    prompt = template.render([_USER], _TOOLS)
    for as_text in False, True:
        for id in _SHORT_ID, _INDEXED_ID:
            text = template.render(_tool_loop([id], as_text), _TOOLS).partition("probe-result")[0]
            if "probe-value" in text:
                # Where the reply starts matters only to calls that no mark announces.
                starts = [len(commonprefix([text, other])) for other in (prompt, answered)]  # noqa: RUF071
                for start in dict.fromkeys([*starts, text.find("probe-user")]):
                    yield text[start:], as_text


def _read_back(
    forms: Sequence[ToolFormat], written: list[tuple[str, bool]], origin: str
) -> _Finding | None:
    """Of formats that differ only in whitespace, the one that spells the call alike."""
    for reply, as_text in written:
        if fitting := [form for form in forms if _is_read_back(form, reply)]:
            for form in fitting:
                if form.spell([("probe_tool", _ARGUMENTS)]).partition("two words")[0] in reply:
                    return _Finding(form, origin, as_text)
            return _Finding(fitting[0], origin, as_text)
    return None


def _is_read_back(form: ToolFormat, reply: str) -> bool:
    alone = form if form is HARMONY else replace(form, variants=())
    tools = [Tool(name="probe_tool", parameters=_PARAMETERS)]
    parser = Parser(ReplyFormat(Formats(alone, None), tools, "may"))
    _, _, calls = by_kind(parser.feed(reply) + parser.finish(), 0)
    return [(call.name, orjson.loads(call.arguments)) for call in calls] == [
        ("probe_tool", _ARGUMENTS)
    ]


def _mentioned_in(source: str) -> ToolFormat | None:
    """For templates that write no calls: the format of which the most is in their source."""

    def evidence(form: ToolFormat) -> int:
        words = {word for text in form.texts for word in words_of(text)}
        return sum(len(word) for word in (*words, form.hint) if len(word) > 2 and word in source)

    mentioned = [
        form
        for form in TOOL_FORMATS
        if any(mark and mark in source for mark in (form.opener, form.hint))
    ]
    return max(mentioned, key=evidence, default=None)


def _find_reasoning_format(
    source: str, shipped: ResponseTemplate | None, config: Config
) -> ReasoningFormat | None:
    named = named_reasoning(config)
    if not named and shipped and (reasoning := shipped.reasoning_format()):
        return reasoning
    for each in named or REASONING_FORMATS:
        if each.opener in source or each.closer in source:
            return each
    return named[0] if named else None


def _probe_turns(template: _Template) -> None:
    # Some refuse a later system message, some drop it, and some move it to the top.
    between = template.render([_SYSTEM, _USER, _ANSWER, _LATER, _USER])
    doubled = template.render([_SYSTEM, _LATER, _USER])
    first_system = template.shows("probe-system", [_SYSTEM, _USER])
    answered = template.render([_SYSTEM, _USER, _ANSWER])
    template.note(
        first_system=first_system,
        later_system="probe-later" in between.partition("probe-answer")[2]
        and "probe-later" in doubled.partition("probe-system")[2],
        system_in_last_user=first_system and bool(answered) and "probe-system" not in answered,
        any_order=all(map(template.render, ([_USER, _USER], [_ANSWER, _USER]))),
        empty_answers=bool(template.render([_USER, _ANSWER | {"content": ""}, _USER])),
        without_user=all(template.shows("probe-system", [_SYSTEM], x) for x in (None, _TOOLS)),
    )
    thought = _ANSWER | {"reasoning": "probe-thought"}
    template.note(thought_as="block")
    if not template.shows(MAGISTRAL.opener + "probe-thought", [_USER, thought, _USER]):
        template.note(thought_as="reasoning")


def _probe_tools(template: _Template, found: _Finding) -> None:
    def shows(ids: list[str], **answer: str) -> bool:
        text = template.render(_tool_loop(ids, found.arguments_as_text, **answer), _TOOLS)
        return min(text.count("probe-value"), text.count("probe-result")) >= len(ids)

    bare_tool = {"type": "function", "function": _FUNCTION | {"parameters": {"type": "object"}}}
    result = _RESULT | {"tool_call_id": _SHORT_ID}
    if template.shows("probe-about", [_USER], _TOOLS):
        needs_properties = not template.render([_USER], [bare_tool])
        template.note(tools_as="argument", needs_properties=needs_properties)
    elif template.shows("probe-about", [_SYSTEM | {"tools": "probe-about"}, _USER]):
        template.note(tools_as="system_key")
    if not shows([_SHORT_ID]):
        # A template that prints any role shows results too, to a model that has never seen one.
        knows_tools = template.can.tools_as != "text" or "tool_calls" in template.source
        is_shown = template.shows("probe-result", [_USER, _ANSWER, result])
        template.note(writes_results=knows_tools and is_shown)
        return

    is_short = found.form.name == "mistral" or not shows(["call_probe_0001"])
    template.note(
        writes_calls=True,
        writes_results=True,
        results_without_calls=template.shows("probe-result", [_USER, _ANSWER, result]),
        several_calls=shows([_SHORT_ID, "probe0002"]),
        text_beside_calls=shows([_SHORT_ID], content="probe-answer"),
        arguments_as_text=found.arguments_as_text,
        ids="indexed" if "{index}" in found.form.call else "short" if is_short else "any",
    )
    pondered = _tool_loop([_SHORT_ID], found.arguments_as_text, thinking="probe-thought")
    if template.can.thought_as != "block" and template.shows("probe-thought", pondered, _TOOLS):
        template.note(thought_as="thinking")
    template.note(thought_beside_text=shows([_SHORT_ID], content="A", reasoning="B"))
