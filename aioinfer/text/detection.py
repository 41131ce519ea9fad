"""Detects a chat template's tool-call and reasoning formats, by rendering probe conversations."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

import orjson

from aioinfer.config.model import ModelConfig
from aioinfer.text.capabilities import TemplateCapabilities
from aioinfer.text.chat import Tool
from aioinfer.text.derivation import Replies, derive_blocks, derive_calls, derive_reasoning
from aioinfer.text.events import by_kind
from aioinfer.text.formats import (
    ANALYSIS,
    CHANNEL,
    HARMONY,
    HERMES,
    REASONING_FORMATS,
    TOOL_FORMATS,
    Formats,
)
from aioinfer.text.parser import Parser, ReplyFormat
from aioinfer.text.parser_flags import REASONING_PARSERS, TOOL_PARSERS, check_derived_names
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
from aioinfer.text.syntax import Blocks, ReasoningFormat, ToolFormat, words_of

log = logging.getLogger(__name__)

_GRANITE_ANSWER = ("<response>", "</response>")
_FROM_TEMPLATE = "as the chat template writes them"


class _DetectedFormat(NamedTuple):
    form: ToolFormat
    origin: str
    """Where the format came from, in words for the log."""
    arguments_as_text: bool = False
    """Whether the template takes a call's arguments as a JSON string, and not as a dict."""
    are_inside_text: bool = False
    """Whether calls stand between the marks of the reply's text, and not beside them."""


def detect(pretrained: Any, config: ModelConfig) -> tuple[Formats, TemplateCapabilities]:
    """Find the formats and the capabilities of a transformers tokenizer's chat template."""
    template = ProbedTemplate(pretrained, config)
    response_template = ResponseTemplate.of(pretrained)
    is_usable = template.shows("probe-user", [USER])
    if is_usable:
        probe_turns(template)
    replies = Replies(template)
    own_reasoning = derive_reasoning(replies)
    if response_template and not own_reasoning:
        own_reasoning = response_template.reasoning_format()
    reasoning = own_reasoning or _first_in(template.source, REASONING_FORMATS)
    blocks, reasoning = derive_blocks(replies, reasoning)
    found = _find_tool_format(replies, reasoning, blocks, response_template, config)
    refusal = "" if found else _refusal(template, response_template)
    check_derived_names(config, is_usable, found is not None, reasoning is not None, refusal)

    thinks = True
    if from_flag := REASONING_PARSERS[config.chosen_reasoning_parser]:
        named = _first_in(template.source, from_flag) or from_flag[0]
        if named is ANALYSIS or not (reasoning and reasoning.opener == named.opener):
            reasoning = named
            thinks = _first_in(template.source, [named]) is not None
    tools = found.form if found else HERMES
    answer = response_template.answer() if response_template else None
    if tools is HARMONY or reasoning is ANALYSIS:
        tools = HARMONY
        reasoning = ANALYSIS
        answer = None
        blocks = None
    elif config.enable_reasoning and "".join(_GRANITE_ANSWER) in template.source:
        answer = _GRANITE_ANSWER
    elif blocks and found and found.are_inside_text:
        answer = (blocks.opener, blocks.closer)
        blocks = None

    ending = replies.default_prompt
    if reasoning:
        ending = ending.partition(reasoning.opener)[0]
    formats = Formats(
        tools,
        reasoning if config.enable_reasoning else None,
        turn_end=ending.strip().partition("\n")[0],
        answer=answer,
        blocks=blocks,
        refusal=refusal,
    )
    added = pretrained.backend_tokenizer.get_added_tokens_decoder().values()
    formats = formats.with_tokens(token.content for token in added)
    if reasoning and not thinks:
        formats = replace(
            formats, thinks=bool({reasoning.opener, reasoning.closer} & formats.tokens)
        )
    if is_usable:
        if found:
            probe_tools(template, found.form, found.arguments_as_text)
        _log_formats(template, formats, found)
    return formats, template.capabilities


def _log_formats(template: ProbedTemplate, formats: Formats, found: _DetectedFormat | None) -> None:
    calls = f"{formats.tools.name}, described to the model in its system message"
    if found:
        calls = f"{formats.tools.name}, {found.origin}"
    elif formats.refusal:
        calls = "refused"
        log.warning("Requests with tools will be refused. %s", formats.refusal)
    elif template.shows("probe-about", [USER], TOOLS):
        log.warning(
            "The chat template takes tools but writes no calls, so the model is asked for Hermes' "
            "form, which it may not know. If it writes another, name that with --tool-call-parser."
        )
    reasoning = formats.reasoning
    marks = f"{reasoning.opener} ... {reasoning.closer}" if reasoning else "none"
    log.info("Tool calls: %s. Reasoning: %s.", calls, marks)


def _refusal(template: ProbedTemplate, response_template: ResponseTemplate | None) -> str:
    """Say why tools are refused, for a model with no known format. Returns "" if it has none."""
    if example := next(_rendered_calls(template), None):
        cause = f"Its chat template writes one as {example[0][:300]!r}"
    elif response_template and response_template.has_calls:
        cause = "Its response_template matches no known format, and its chat template writes none"
    else:
        return ""
    return (
        f"This model's tool calls cannot be read back with their exact values. {cause}. Start the "
        "server with a --tool-call-parser or a --chat-template that fits the model."
    )


def _find_tool_format(
    replies: Replies,
    reasoning: ReasoningFormat | None,
    blocks: Blocks | None,
    response_template: ResponseTemplate | None,
    config: ModelConfig,
) -> _DetectedFormat | None:
    """Take the format from the flag, else from the chat template, else from `response_template`."""
    template = replies.template
    if from_flag := TOOL_PARSERS[config.tool_call_parser]:
        rendered = list(_rendered_calls(template))
        found = _format_that_parses(from_flag, rendered, "as --tool-call-parser says")
        if rendered and not found:
            log.warning(
                "The chat template writes tool calls that --tool-call-parser %s cannot read. "
                "Leave the flag out, unless the model differs from its template.",
                config.tool_call_parser,
            )
        return found or _DetectedFormat(from_flag[0], "as --tool-call-parser says")
    found = None
    if CHANNEL in template.source:  # no pattern describes the headers of Harmony's messages
        found = _format_that_parses([HARMONY], _rendered_calls(template), _FROM_TEMPLATE)
    found = found or _derived_format(replies, reasoning, blocks) or _written_format(template)
    if (
        response_template
        and response_template.has_calls
        and not (found and response_template.reads(found.form))
        and (form := response_template.tool_format())
    ):
        origin = "as the checkpoint's response_template has them"
        parsed = _format_that_parses([form], _rendered_calls(template), origin)
        return parsed or _DetectedFormat(form, origin)
    return found


def _derived_format(
    replies: Replies, reasoning: ReasoningFormat | None, blocks: Blocks | None
) -> _DetectedFormat | None:
    """Derive the template's format, if one reads its awkward values back.

    A written format with the same marks takes its place, for its name and its variants.
    """
    for derived in derive_calls(replies, reasoning, blocks):
        twins = [form for form in TOOL_FORMATS if derived.is_written_as(form, exactly=False)]
        twins.sort(key=lambda form: not derived.is_written_as(form, exactly=True))
        if form := next(filter(derived.is_read_by, [*twins, derived.form]), None):
            are_inside_text = blocks is not None and derived.blocks is None
            return _DetectedFormat(form, _FROM_TEMPLATE, derived.arguments_as_text, are_inside_text)
    return None


def _written_format(template: ProbedTemplate) -> _DetectedFormat | None:
    """Find a written format, for a template that garbles awkward values or writes no calls."""
    if rendered := list(_rendered_calls(template)):
        return _format_that_parses(TOOL_FORMATS, rendered, _FROM_TEMPLATE)
    form = _mentioned_in(template.source)
    return _DetectedFormat(form, "as the chat template mentions them") if form else None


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
    forms: Sequence[ToolFormat], rendered: Iterable[tuple[str, bool]], origin: str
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


def _first_in(source: str, forms: Sequence[ReasoningFormat]) -> ReasoningFormat | None:
    """Return the first of the formats that a template's source has a mark of."""
    return next((x for x in forms if x.opener in source or x.closer in source), None)
