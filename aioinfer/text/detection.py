"""Detects a chat template's tool-call and reasoning formats, by rendering probe conversations."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

import orjson

from aioinfer.config.model import ModelConfig
from aioinfer.text.capabilities import TemplateCapabilities
from aioinfer.text.chat import Tool
from aioinfer.text.events import by_kind
from aioinfer.text.formats import (
    ANALYSIS,
    HARMONY,
    HERMES,
    REASONING_FORMATS,
    TOOL_FORMATS,
    Formats,
)
from aioinfer.text.parser import Parser, ReplyFormat
from aioinfer.text.parser_flags import REASONING_PARSERS, TOOL_PARSERS
from aioinfer.text.probing import (
    ANSWER,
    ARGUMENTS,
    INDEXED_ID,
    PARAMETERS,
    SHORT_ID,
    TOOLS,
    USER,
    ProbedTemplate,
    probe_tools,
    probe_turns,
    tool_loop,
)
from aioinfer.text.response_template import ResponseTemplate
from aioinfer.text.syntax import ReasoningFormat, ToolFormat, words_of

log = logging.getLogger(__name__)

_GRANITE_ANSWER = ("<response>", "</response>")


class _DetectedFormat(NamedTuple):
    form: ToolFormat
    origin: str
    """Where the format came from, in words for the log."""
    arguments_as_text: bool = False
    """Whether the template takes a call's arguments as a JSON string, and not as a dict."""


def detect(pretrained: Any, config: ModelConfig) -> tuple[Formats, TemplateCapabilities]:
    """Find the formats and the capabilities of a transformers tokenizer's chat template."""
    template = ProbedTemplate(pretrained, config)
    response_template = ResponseTemplate.of(pretrained)
    found = _find_tool_format(template, response_template, config)
    tools = found.form if found else HERMES
    reasoning = _find_reasoning_format(template.source, response_template, config)
    if tools is HARMONY or reasoning is ANALYSIS:
        tools = HARMONY
        reasoning = ANALYSIS
    answer = response_template.answer() if response_template and tools is not HARMONY else None
    if config.enable_reasoning and "".join(_GRANITE_ANSWER) in template.source:
        answer = _GRANITE_ANSWER

    ending = template.render([USER]).partition(USER["content"])[2]
    if reasoning:
        ending = ending.partition(reasoning.opener)[0]
    turn_end = ending.strip().partition("\n")[0]
    formats = Formats(tools, reasoning if config.enable_reasoning else None, turn_end, answer)
    added = pretrained.backend_tokenizer.get_added_tokens_decoder().values()
    formats = formats.with_tokens(token.content for token in added)
    if reasoning and not (response_template and response_template.reasoning_format()):
        marks = (reasoning.opener, reasoning.closer)
        thinks = any(mark in template.source or mark in formats.tokens for mark in marks)
        formats = replace(formats, thinks=thinks)
    if not template.shows("probe-user", [USER]):
        return formats, template.capabilities
    probe_turns(template)
    # If the template teaches a format that we cannot parse, it is not given the tools at all.
    if found:
        probe_tools(template, found.form, found.arguments_as_text)
    elif template.shows("probe-about", [USER], TOOLS):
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
    return formats, template.capabilities


def _find_tool_format(
    template: ProbedTemplate, response_template: ResponseTemplate | None, config: ModelConfig
) -> _DetectedFormat | None:
    """Take the format from the flag, else from `response_template`, else from the chat template."""
    rendered = list(_rendered_calls(template))
    if from_flag := TOOL_PARSERS[config.tool_call_parser]:
        found = _format_that_parses(from_flag, rendered, "as --tool-call-parser says")
        if rendered and not found:
            log.warning(
                "The chat template writes tool calls that --tool-call-parser %s cannot read. "
                "Leave the flag out, unless the model differs from its template.",
                config.tool_call_parser,
            )
        return found or _DetectedFormat(from_flag[0], "as --tool-call-parser says")
    found = _format_that_parses(TOOL_FORMATS, rendered, "as the chat template writes them")
    if not rendered and (form := _mentioned_in(template.source)):
        found = _DetectedFormat(form, "as the chat template mentions them")
    # Prefer a built-in format, which knows the model's exact whitespace and usual mistakes.
    if (
        response_template
        and response_template.has_calls
        and not (found and response_template.reads(found.form))
    ):
        if form := response_template.tool_format():
            origin = "as the checkpoint's response_template has them"
            return _format_that_parses([form], rendered, origin) or _DetectedFormat(form, origin)
        log.warning("The tool calls of the checkpoint's response_template cannot be described.")
    return found


def _rendered_calls(template: ProbedTemplate) -> Iterator[tuple[str, bool]]:
    """Yield candidates for the text of a reply with one call, as the template renders it.

    Each candidate comes with whether the template got the arguments as a JSON string.
    """
    answered = template.render([USER, ANSWER], TOOLS)
    prompt = template.render([USER], TOOLS)
    for as_text in False, True:
        for id in SHORT_ID, INDEXED_ID:
            text = template.render(tool_loop([id], as_text), TOOLS).partition("probe-result")[0]
            if "probe-value" in text:
                # Try several starts of the reply. The start matters only to calls with no opener.
                starts = [len(commonprefix([text, other])) for other in (prompt, answered)]  # noqa: RUF071
                for start in dict.fromkeys([*starts, text.find("probe-user")]):
                    yield text[start:], as_text


def _format_that_parses(
    forms: Sequence[ToolFormat], rendered: list[tuple[str, bool]], origin: str
) -> _DetectedFormat | None:
    """Find the form that parses a rendered call. Prefer one that has its whitespace too."""
    for reply, as_text in rendered:
        if matching := [form for form in forms if _parses_probe_call(form, reply)]:
            for form in matching:
                if form.spell([("probe_tool", ARGUMENTS)]).partition("two words")[0] in reply:
                    return _DetectedFormat(form, origin, as_text)
            return _DetectedFormat(matching[0], origin, as_text)
    return None


def _parses_probe_call(form: ToolFormat, reply: str) -> bool:
    # The parser tolerates a missing opener, but detection must not.
    if form is not HARMONY and form.opener not in reply:
        return False
    without_variants = form if form is HARMONY else replace(form, variants=())
    tools = [Tool(name="probe_tool", parameters=PARAMETERS)]
    parser = Parser(ReplyFormat(Formats(without_variants, None), tools, "may"))
    _, _, calls = by_kind(parser.feed(reply) + parser.finish(), 0)
    if parser.in_call:
        return False
    found = [(call.name, orjson.loads(call.arguments)) for call in calls]
    return found == [("probe_tool", ARGUMENTS)]


def _mentioned_in(source: str) -> ToolFormat | None:
    """For a template that renders no calls, guess the format by the marks in its source."""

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
    source: str, response_template: ResponseTemplate | None, config: ModelConfig
) -> ReasoningFormat | None:
    """Take the format from the flag, else from `response_template`, else from the source."""
    from_flag = REASONING_PARSERS[config.chosen_reasoning_parser]
    if not from_flag and response_template and (reasoning := response_template.reasoning_format()):
        return reasoning
    for each in from_flag or REASONING_FORMATS:
        if each.opener in source or each.closer in source:
            return each
    return from_flag[0] if from_flag else None
