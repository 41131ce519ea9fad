"""Finds out a chat template's formats by reading it, and its habits by trying it."""

from dataclasses import replace
from typing import Any

from aioinfer.config import Config
from aioinfer.text.formats import (
    HERMES,
    LLAMA,
    MAGISTRAL,
    MISTRAL,
    QWEN_XML,
    THINK,
    Formats,
    ReasoningFormat,
    TemplateCapabilities,
    ToolFormat,
)
from aioinfer.text.parser_flags import TOOL_PARSERS, named_reasoning

_Turn = dict[str, Any]

_USER = {"role": "user", "content": "probe-user"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}
_SYSTEM = {"role": "system", "content": "probe-system"}
_LATER = {"role": "system", "content": "probe-later"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_FUNCTION = {"name": "probe_tool", "description": "probe-about", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


def detect(pretrained: Any, config: Config) -> tuple[Formats, TemplateCapabilities]:
    templates = pretrained.chat_template or ""
    source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
    tools = TOOL_PARSERS[config.tool_call_parser] or _tool_format(source)
    reasoning = named_reasoning(config) or _reasoning_format(source)
    template = _Template(pretrained, config.default_chat_template_kwargs or {})
    formats = Formats(tools or HERMES, reasoning if config.enable_reasoning else None)
    if not (prompt := template.render([_USER]) if source else ""):
        return formats, TemplateCapabilities()

    ending = prompt.partition(_USER["content"])[2]
    if reasoning:
        ending = ending.partition(reasoning.opener)[0]
    formats = replace(formats, turn_end=ending.strip().partition("\n")[0])
    capabilities = TemplateCapabilities(
        first_system="probe-system" in template.render([_SYSTEM, _USER]),
        later_system=_keeps_later_systems(template),
        thinking_blocks=_takes_thinking_blocks(template),
    )
    # A template that teaches a format which cannot be parsed is better not told of the tools.
    return formats, _with_tool_capabilities(
        capabilities, template, tools
    ) if tools else capabilities


class _Template:
    def __init__(self, pretrained: Any, variables: dict[str, Any]) -> None:
        self._pretrained = pretrained
        self._variables = variables

    def render(self, turns: list[_Turn], tools: list[Any] | None = None) -> str:
        """Nothing, where the template refuses."""
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": True}
        try:
            return str(self._pretrained.apply_chat_template(turns, **self._variables | options))
        except Exception:  # a template is a program, and may raise anything
            return ""


def _tool_format(source: str) -> ToolFormat | None:
    if MISTRAL.opener in source:
        return MISTRAL
    if HERMES.opener in source and "<arg_key>" not in source:  # which is GLM's own format
        return QWEN_XML if "<parameter=" in source else HERMES
    if LLAMA.opener in source or ("<|start_header_id|>" in source and '"parameters"' in source):
        return LLAMA
    return None


def _reasoning_format(source: str) -> ReasoningFormat | None:
    known = (THINK, MAGISTRAL)
    return next((each for each in known if each.opener in source or each.closer in source), None)


def _keeps_later_systems(template: _Template) -> bool:
    """Some refuse them, some drop them, and some move them to the top."""
    between = template.render([_SYSTEM, _USER, _ANSWER, _LATER, _USER])
    doubled = template.render([_SYSTEM, _LATER, _USER])
    return (
        "probe-later" in between.partition("probe-answer")[2]
        and "probe-later" in doubled.partition("probe-system")[2]
    )


def _takes_thinking_blocks(template: _Template) -> bool:
    blocks = [{"type": "thinking", "thinking": "probe-thought"}, {"type": "text", "text": "A"}]
    text = template.render([_USER, {"role": "assistant", "content": blocks}, _USER])
    return MAGISTRAL.opener + "probe-thought" in text


def _with_tool_capabilities(
    capabilities: TemplateCapabilities, template: _Template, form: ToolFormat
) -> TemplateCapabilities:
    def shows(ids: list[str], content: str = "") -> bool:
        function = {"name": "probe_tool", "arguments": {"a": "probe-value"}}
        calls = [{"id": id, "type": "function", "function": function} for id in ids]
        result = {"role": "tool", "name": "probe_tool", "content": "probe-result"}
        turns: list[_Turn] = [_USER, {"role": "assistant", "content": content, "tool_calls": calls}]
        text = template.render(turns + [result | {"tool_call_id": id} for id in ids], _TOOLS)
        return min(text.count("probe-value"), text.count("probe-result")) >= len(ids)

    return replace(
        capabilities,
        lists_tools="probe-about" in template.render([_USER], _TOOLS),
        writes_calls=shows(["probe0001"]),
        several_calls=shows(["probe0001", "probe0002"]),
        text_beside_calls=shows(["probe0001"], "probe-answer"),
        short_ids=form is MISTRAL or not shows(["call_probe_0001"]),
    )
