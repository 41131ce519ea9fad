"""Reads gpt-oss's replies: messages whose headers say whether they think, answer or call."""

import re
from collections.abc import Mapping

from aioinfer.text.chat import Tool
from aioinfer.text.formats import CALL, CHANNEL, END, MESSAGE, RETURN, START, Thinking
from aioinfer.text.parser.calls import read_json_arguments
from aioinfer.text.parser.output import Output
from aioinfer.text.parser.reader import SPACE, Reader, Reading
from aioinfer.text.stops import StopFinder

_HEADER_STARTS = (START, CHANNEL, MESSAGE, "to=functions.")
_BODY_ENDS = (END, CALL, RETURN, START, CHANNEL)  # the last two, if the model forgets to end it
_RECIPIENT = re.compile(r"to=functions\.([^<]*)")


def thinking_in(prompt_tail: str) -> Thinking:
    """The prompt ends in a header, in a thought or in an answer."""
    _, started, message = prompt_tail.rpartition(START)
    header, opened, body = message.partition(MESSAGE)
    if not (started and opened) or END in body:
        return "may"
    return "inside" if f"{CHANNEL}analysis" in header else "never"


def read_channels(
    reader: Reader,
    out: Output,
    thinking: Thinking,
    shows_thoughts: bool,
    tools: Mapping[str, Tool],
    stops: StopFinder | None,
) -> Reading[None]:
    """Unless `shows_thoughts`, the analysis channel is text like the others."""
    header = {"may": None, "inside": f"{CHANNEL}analysis", "never": ""}[thinking]
    while header is not None or (header := (yield from _read_header(reader, out))) is not None:
        recipient = _RECIPIENT.search(header) if tools else None
        name = recipient[1].strip().removesuffix(" json").removesuffix(" code") if recipient else ""
        if not name and shows_thoughts and f"{CHANNEL}analysis" in header:
            out.is_thinking = True
        else:
            reader.stop_at(stops)
        if name:
            out.in_marks = True
            out.start_call(name)
            yield from reader.span(SPACE)
            yield from read_json_arguments(reader, out)
        end = yield from reader.copy_until(_BODY_ENDS, out.prose)
        if end not in (END, START, CHANNEL):
            out.flush()
        if end in (END, CALL, RETURN):
            yield from reader.take(end)
        out.set_thinking(out.is_thinking and not end)
        header = None


def _read_header(reader: Reader, out: Output) -> Reading[str | None]:
    """None at the reply's end, and empty if the model goes on without a header."""
    out.in_marks = True
    with reader.keeping() as start:
        for mark in _HEADER_STARTS:
            if (found := (yield from reader.take_words(mark))) or reader.is_cut_here:
                break
            reader.rewind(start)
    header = ""
    if found:
        if mark != MESSAGE:
            rest, _ = yield from reader.span_until((MESSAGE,))
            header = mark + rest
            if not (yield from reader.take(MESSAGE)):
                return None
    elif not (yield from reader.peek()):
        return None
    out.in_marks = False
    return header
