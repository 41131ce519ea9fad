"""Finds out a chat template's formats and capabilities, by having it write conversations."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

import orjson

from aioinfer.config.model import ModelConfig
from aioinfer.text.chat import Tool
from aioinfer.text.events import by_kind
from aioinfer.text.formats import (
    ANALYSIS,
    HARMONY,
    HERMES,
    REASONING_FORMATS,
    TOOL_FORMATS,
    Formats,
    ReasoningFormat,
    ToolFormat,
    words_of,
)
from aioinfer.text.parser import Parser, ReplyFormat
from aioinfer.text.parser_flags import TOOL_PARSERS, named_reasoning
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
from aioinfer.text.turns import TemplateCapabilities

log = logging.getLogger(__name__)

_GRANITE_ANSWER = ("<response>", "</response>")


class _Finding(NamedTuple):
    form: ToolFormat
    origin: str
    """For the log."""
    arguments_as_text: bool = False


def detect(pretrained: Any, config: ModelConfig) -> tuple[Formats, TemplateCapabilities]:
    template = ProbedTemplate(pretrained, config)
    shipped = ResponseTemplate.of(pretrained)
    found = _find_tool_format(template, shipped, config)
    tools = found.form if found else HERMES
    reasoning = _find_reasoning_format(template.source, shipped, config)
    if tools is HARMONY or reasoning is ANALYSIS:
        tools, reasoning = HARMONY, ANALYSIS
    answer = shipped.answer() if shipped and tools is not HARMONY else None
    if config.enable_reasoning and "".join(_GRANITE_ANSWER) in template.source:
        answer = _GRANITE_ANSWER

    ending = template.render([USER]).partition(USER["content"])[2]
    if reasoning:
        ending = ending.partition(reasoning.opener)[0]
    turn_end = ending.strip().partition("\n")[0]
    formats = Formats(tools, reasoning if config.enable_reasoning else None, turn_end, answer)
    added = pretrained.backend_tokenizer.get_added_tokens_decoder().values()
    formats = formats.with_tokens(token.content for token in added)
    if reasoning and not (shipped and shipped.reasoning_format()):
        marks = (reasoning.opener, reasoning.closer)
        thinks = any(mark in template.source or mark in formats.tokens for mark in marks)
        formats = replace(formats, thinks=thinks)
    if not template.shows("probe-user", [USER]):
        return formats, template.can
    probe_turns(template)
    # A template that teaches a format which cannot be read is better not told of the tools.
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
    return formats, template.can


def _find_tool_format(
    template: ProbedTemplate, shipped: ResponseTemplate | None, config: ModelConfig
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


def _written_calls(template: ProbedTemplate) -> Iterator[tuple[str, bool]]:
    """Stretches of text that may be a reply with one call, and whether its arguments were text."""
    answered = template.render([USER, ANSWER], TOOLS)
    prompt = template.render([USER], TOOLS)
    for as_text in False, True:
        for id in SHORT_ID, INDEXED_ID:
            text = template.render(tool_loop([id], as_text), TOOLS).partition("probe-result")[0]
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
                if form.spell([("probe_tool", ARGUMENTS)]).partition("two words")[0] in reply:
                    return _Finding(form, origin, as_text)
            return _Finding(fitting[0], origin, as_text)
    return None


def _is_read_back(form: ToolFormat, reply: str) -> bool:
    if form is not HARMONY and form.opener not in reply:  # the parser would forgive that
        return False
    alone = form if form is HARMONY else replace(form, variants=())
    tools = [Tool(name="probe_tool", parameters=PARAMETERS)]
    parser = Parser(ReplyFormat(Formats(alone, None), tools, "may"))
    _, _, calls = by_kind(parser.feed(reply) + parser.finish(), 0)
    if parser.in_call:
        return False
    found = [(call.name, orjson.loads(call.arguments)) for call in calls]
    return found == [("probe_tool", ARGUMENTS)]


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
    source: str, shipped: ResponseTemplate | None, config: ModelConfig
) -> ReasoningFormat | None:
    named = named_reasoning(config)
    if not named and shipped and (reasoning := shipped.reasoning_format()):
        return reasoning
    for each in named or REASONING_FORMATS:
        if each.opener in source or each.closer in source:
            return each
    return named[0] if named else None
