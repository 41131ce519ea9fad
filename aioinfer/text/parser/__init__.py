"""Splits a reply into thoughts, text and tool calls, the same way however it arrives."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from aioinfer.text.chat import Tool
from aioinfer.text.events import Arguments, Event, Text
from aioinfer.text.formats import Formats, ReasoningFormat, Thinking
from aioinfer.text.parser.calls import CallReader
from aioinfer.text.parser.channels import read_channels, thinking_in
from aioinfer.text.parser.output import Output
from aioinfer.text.parser.reader import SPACE, Reader, Reading
from aioinfer.text.stops import StopFinder

_LINE_BREAKS = re.compile(r"[\r\n]*")


@dataclass(frozen=True)
class ReplyFormat:
    """What the replies to one request may hold."""

    formats: Formats
    tools: Sequence[Tool]
    thinking: Thinking
    single_call: bool = False
    only_calls: bool = False
    """A grammar sees to it, so what is cut off before it shows as a call is still not text."""
    calls_in_thought: bool = True
    """Calls count that end both the thought and the reply."""

    @property
    def is_plain(self) -> bool:
        formats = self.formats
        return self.thinking == "never" and not (
            self.tools or formats.answer or formats.has_channels
        )

    @cached_property
    def by_name(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.tools}

    @cached_property
    def openers(self) -> tuple[str, ...]:
        forms = self.formats.tools.forms if self.tools else ()
        return tuple(dict.fromkeys(form.opener for form in forms if form.opener))


class Parser:
    """`stops` gets the reply from the start of its answer, so a thought cannot set it off."""

    def __init__(self, reply: ReplyFormat, stops: StopFinder | None = None) -> None:
        shows_thoughts = reply.formats.reasoning is not None
        self._only_calls = reply.only_calls
        self._stops = stops
        self._reader = reader = Reader()
        self._out = out = Output(reply.single_call, shows_thoughts and reply.thinking == "inside")
        if reply.formats.has_channels:
            tools = reply.by_name
            self._reading = read_channels(reader, out, reply.thinking, shows_thoughts, tools, stops)
        else:
            self._reading = _ReplyReader(reader, out, reply).read(stops)
        self._is_plain = False

    @property
    def is_thinking(self) -> bool:
        """True from the end of a think block's opener to the end of its closer."""
        return self._out.is_thinking

    @property
    def in_text(self) -> bool:
        """What comes next is the answer's text, unless it proves to be a mark."""
        return self._is_plain or self._out.in_text

    @property
    def calls(self) -> int:
        """How many have started."""
        return self._out.calls

    @property
    def in_call(self) -> bool:
        """A call's arguments are unfinished. `finish` closes their JSON, but leaves this true."""
        return self._out.in_call

    @property
    def done(self) -> bool:
        """The single call has ended, and whatever follows is dropped."""
        return self._out.done

    def feed(self, text: str) -> list[Event]:
        if self._is_plain:
            text = self._stops.feed(text, self._reader.ended) if self._stops else text
            return [Text(text)] if text else []
        out = self._out
        if out.done:
            return []
        self._reader.add(text)
        try:
            next(self._reading)
        except StopIteration:
            self._is_plain = True
        events, out.events = out.events, []
        return events

    def finish(self) -> list[Event]:
        self._reader.ended = True
        return self.feed("")

    def break_off(self) -> list[Event]:
        """End a reply that was cut short. No part of a mark shows, and no cut call looks whole."""
        self._reader.is_cut = True
        return [
            event
            for event in self.finish()
            if not (isinstance(event, Arguments) and self.in_call)
            and not (isinstance(event, Text) and self._only_calls)
        ]


def thinking_at(prompt_tail: str, formats: Formats) -> Thinking:
    """`prompt_tail` is the prompt's last tokens, decoded with the special ones."""
    if formats.has_channels:
        return thinking_in(prompt_tail)
    if (reasoning := formats.reasoning) is None:
        return "never"
    if prompt_tail.rstrip().endswith(reasoning.closer):
        return "never"
    _, opener, thought = prompt_tail.rpartition(reasoning.opener)
    if not opener or reasoning.closer in thought:
        return "may"
    in_earlier_turn = formats.turn_end in thought if formats.turn_end else bool(thought.strip())
    return "may" if in_earlier_turn else "inside"


class _ReplyReader:
    """A thought, and then text with calls in it."""

    def __init__(self, reader: Reader, out: Output, reply: ReplyFormat) -> None:
        self._reader = reader
        self._out = out
        self._reply = reply
        self._forms = reply.formats.tools.forms if reply.tools else ()

    def read(self, stops: StopFinder | None) -> Reading[None]:
        """Returns as soon as all that is still to come can only be text."""
        reader, out, reply = self._reader, self._out, self._reply
        if reply.formats.reasoning and reply.thinking != "never":
            yield from self._read_thought(reply.formats.reasoning)
        marks, answer = reply.openers, reply.formats.answer
        if answer and (yield from self._takes_first(answer[0])):
            out.set_thinking(False)
            yield from reader.span(SPACE)
            marks += answer[1:] if answer[1] else ()
        reader.stop_at(stops)
        if any(form.bare for form in self._forms):
            yield from self._read_bare_calls()
        while marks and (mark := (yield from reader.copy_until(marks, out.prose))):
            if mark not in reply.openers:
                yield from reader.take(mark)
                out.set_thinking(False)
            elif (text := (yield from self._read_calls(mark, out))) and not reader.is_cut_here:
                out.prose(text)
            elif text:  # a call that was cut off, which the whitespace before it goes with
                out.set_thinking(False)
        if not marks:
            yield from reader.copy(SPACE, out.prose)
        out.flush()
        if rest := reader.take_rest():
            out.events.append(Text(rest))

    def _takes_first(self, mark: str) -> Reading[bool]:
        """With the whitespace before it, which is otherwise left for the text."""
        reader = self._reader
        with reader.keeping() as start:
            spaces = yield from reader.span(SPACE)
            found = yield from reader.take(mark)
            if reader.position == start + len(spaces):
                reader.rewind(start)
        return found

    def _read_thought(self, reasoning: ReasoningFormat) -> Reading[None]:
        reader, out = self._reader, self._out
        if out.is_thinking:  # a space may continue a thought that the prompt began
            yield from reader.span(_LINE_BREAKS)
        if (yield from self._takes_first(reasoning.opener)):
            out.set_thinking(True)
        marks = (reasoning.closer, *(self._reply.openers if self._reply.calls_in_thought else ()))
        tried = 0  # text before this is not tried for calls again, which keeps the cost linear
        while out.is_thinking and (mark := (yield from reader.copy_until(marks, out.prose))):
            if mark == reasoning.closer:
                yield from reader.take(mark)
                out.set_thinking(False)
                yield from reader.span(SPACE)
            elif reader.position < tried:
                yield from reader.take(mark)
                out.prose(mark)
            else:
                tried = yield from self._read_last_calls(reasoning.closer)

    def _read_last_calls(self, closer: str) -> Reading[int]:
        """Some models call without leaving their thought. If anything follows, it was a draft.

        Returns how far it looked.
        """
        reader, aside = self._reader, self._out.aside()
        with reader.keeping() as start:
            while (yield from self._read_calls(None, aside)) is None:
                yield from reader.span(SPACE)
                end = reader.position
            furthest = reader.position
            if aside.calls and not aside.in_call:
                reader.rewind(end)
                yield from reader.take(closer)
                yield from reader.span(SPACE)
                if not ((yield from reader.peek()) or reader.is_cut):
                    self._out.adopt(aside)
                    return furthest
            reader.rewind(start)
        return max(furthest, start + 1)

    def _read_bare_calls(self) -> Reading[None]:
        reader = self._reader
        yield from reader.copy(SPACE, self._out.prose)
        calls = CallReader(reader, self._out, self._reply.by_name)
        with reader.keeping() as start:
            self._out.in_marks = True
            if (yield from calls.read_any(form for form in self._forms if form.bare)) is not None:
                reader.rewind(start)
            self._out.in_marks = False

    def _read_calls(self, opener: str | None, out: Output) -> Reading[str | None]:
        """Those that start with `opener`, or with any. Return the text that was none."""
        forms = [x for x in self._forms if x.opener and opener in (x.opener, None)]
        out.in_marks = True
        text = yield from CallReader(self._reader, out, self._reply.by_name).read_any(forms)
        out.in_marks = False
        return text
