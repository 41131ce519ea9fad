"""Reads gpt-oss's Harmony replies, in which each message's header says what the message is."""

import re
from collections.abc import Mapping

from aioinfer.text.chat import Tool
from aioinfer.text.formats import CALL, CHANNEL, END, HARMONY, MESSAGE, RETURN, START, Thinking
from aioinfer.text.parser.calls import CallReader
from aioinfer.text.parser.output import EventWriter
from aioinfer.text.parser.reader import SPACE, Reader, Reading
from aioinfer.text.parser.reply import ReplyFormat
from aioinfer.text.stops import StopFinder
from aioinfer.text.syntax import ToolFormat

_HEADER_STARTS = (START, CHANNEL, MESSAGE, "to=")
# START and CHANNEL end a body only if the model forgot to end it.
_BODY_ENDS = (END, CALL, RETURN, START, CHANNEL)
_CALL_BODY = ToolFormat(HARMONY.name, "{name}{arguments}" + " ".join(_BODY_ENDS))
MAX_CHANNEL_MARKS = 3
"""The limit for one header, in which models sometimes repeat the mark."""
_ANYTHING = re.compile(".*", re.DOTALL)
_RECIPIENT = re.compile(r"to=(functions\.)?([^<]*)")
_AFTER_NAME = re.compile(r"\s*(?:commentary|analysis)?\s*(?:json|code)?\s*")
_CHANNEL_NAME = re.compile(rf".*?{re.escape(CHANNEL)}\s*(?:analysis|commentary|final)", re.DOTALL)


def thinking_in(prompt_tail: str) -> Thinking:
    """Tell whether the prompt ends in a header ("may"), a thought or an answer ("never")."""
    _, started, message = prompt_tail.rpartition(START)
    header, opened, body = message.partition(MESSAGE)
    if not (started and opened) or END in body:
        return "may"
    return "inside" if f"{CHANNEL}analysis" in header else "never"


def read_channels(
    reader: Reader, out: EventWriter, reply: ReplyFormat, stops: StopFinder | None
) -> Reading[None]:
    """Read all messages of a reply. With reasoning off, the analysis channel is text too."""
    tools = reply.by_name
    shows_thoughts = reply.formats.reasoning is not None
    ends: tuple[str, ...] = _BODY_ENDS
    if reply.has_grammar:  # the grammar ends a message only at END, or at the reply's end
        ends = (END, *(mark for mark in (CALL, RETURN) if mark in reply.formats.tokens))
    # The prompt may already have the first message's header.
    header = {"may": None, "inside": f"{CHANNEL}analysis", "never": ""}[reply.thinking]
    while header is not None or (header := (yield from _read_header(reader, out))) is not None:
        name = _recipient_in(header, tools)
        if not name and shows_thoughts and f"{CHANNEL}analysis" in header:
            out.is_thinking = True
        else:
            reader.stop_at(stops)
        if name:
            out.in_marks = True
            yield from reader.take_while(SPACE)
            calls = CallReader(reader, out, tools, reply.has_grammar)
            yield from reader.attempt(calls.read_arguments(_CALL_BODY, name, is_alone=True))
        if reply.has_output and (not header or f"{CHANNEL}final" in header):
            yield from reader.copy_while(_ANYTHING, out.prose)
        while (end := (yield from reader.copy_until(ends, out.prose))) and reader.is_at_mention:
            yield from reader.take(end)
            out.prose(end)
        if end not in (END, START, CHANNEL):
            out.flush()
        if end in (END, CALL, RETURN):
            yield from reader.take(end)
        out.set_thinking(out.is_thinking and not end)
        header = None


def _recipient_in(header: str, tools: Mapping[str, Tool]) -> str:
    """Return the tool that a message calls, or "".

    A name without the prefix `functions.` counts only if the request offers that tool.
    """
    if not (recipient := _RECIPIENT.search(header) if tools else None):
        return ""
    text = recipient[2].strip()
    offered = (
        name for name in tools if text.startswith(name) and _AFTER_NAME.fullmatch(text, len(name))
    )
    if name := max(offered, key=len, default=""):
        return name
    return text.removesuffix(" json").removesuffix(" code") if recipient[1] else ""


def _read_header(reader: Reader, out: EventWriter) -> Reading[str | None]:
    """Read a message's header. Return "" if the model skips it, and None at the reply's end."""
    out.in_marks = True
    header = ""
    for mark in _HEADER_STARTS:
        if (yield from reader.attempt(reader.take_words(mark))):
            header = yield from _read_rest_of_header(reader, mark)
            break
    if not (header or (yield from reader.peek())):
        return None
    out.in_marks = False
    return header


def _read_rest_of_header(reader: Reader, header: str) -> Reading[str]:
    if header == MESSAGE:
        return header
    with reader.checkpoint() as start:
        origin = start - len(header)
        for _ in range(MAX_CHANNEL_MARKS):
            text, end = yield from reader.take_until((MESSAGE, "{", END, START, CHANNEL))
            header += text
            if end != CHANNEL:
                break
            yield from reader.take(CHANNEL)
            header += CHANNEL
        if (yield from reader.take(MESSAGE)) or (end == "{" and "to=" in header):
            return header
        if reader.is_cut_here:
            return ""
        # The model forgot <|message|>, so the body starts after the channel's name.
        named = _CHANNEL_NAME.match(header)
        reader.rewind(origin + named.end() if named else start)
    return named[0] if named else MESSAGE
