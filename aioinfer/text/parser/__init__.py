"""Splits a reply into thoughts, text and tool calls, the same way however it arrives."""

import re
from collections.abc import Mapping, Sequence

from aioinfer.text.chat import Tool
from aioinfer.text.events import Arguments, Event, Text
from aioinfer.text.formats import Formats, ReasoningFormat, Thinking, ToolFormat
from aioinfer.text.parser.json_calls import read_named_call, read_object_call
from aioinfer.text.parser.output import Output
from aioinfer.text.parser.reader import SPACE, SPACES, Reader, Reading
from aioinfer.text.parser.xml_calls import FUNCTION, read_xml_call

_AFTER_CALL = re.compile(f"[{SPACES}}},;]*")
_LINE_BREAKS = re.compile(r"[\r\n]*")


class Parser:
    def __init__(
        self, formats: Formats, tools: Sequence[Tool], thinking: Thinking, single_call: bool = False
    ) -> None:
        reasoning = None if thinking == "never" else formats.reasoning
        self._reader = Reader()
        self._out = Output(single_call, reasoning is not None and thinking == "inside")
        by_name = {tool.name: tool for tool in tools}
        self._reading = _read_reply(self._reader, self._out, reasoning, formats.tools, by_name)
        self._opener = formats.tools.opener if tools else ""
        self._is_plain = False

    @property
    def is_thinking(self) -> bool:
        """True from the end of a think block's opener to the end of its closer."""
        return self._out.is_thinking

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
        """End a reply in which a call may have been cut short. No such call is to look whole, or
        to show as text.
        """
        return [
            event
            for event in self.finish()
            if not (isinstance(event, Arguments) and self.in_call)
            and not (isinstance(event, Text) and self._opener and self._opener in event.text)
        ]


def thinking_at(prompt_tail: str, formats: Formats) -> Thinking:
    """`prompt_tail` is the prompt's last tokens, decoded with the special ones."""
    if (reasoning := formats.reasoning) is None:
        return "never"
    if prompt_tail.rstrip().endswith(reasoning.closer):
        return "never"
    _, opener, thought = prompt_tail.rpartition(reasoning.opener)
    if not opener or reasoning.closer in thought:
        return "may"
    in_earlier_turn = formats.turn_end in thought if formats.turn_end else bool(thought.strip())
    return "may" if in_earlier_turn else "inside"


def _read_reply(
    reader: Reader,
    out: Output,
    reasoning: ReasoningFormat | None,
    form: ToolFormat,
    tools: Mapping[str, Tool],
) -> Reading[None]:
    """Returns as soon as all that is still to come can only be text."""
    if reasoning:
        yield from _read_thought(reader, out, reasoning)
    if reasoning or tools:
        yield from reader.copy(SPACE, out.prose)
    if not tools:
        out.flush()
        if rest := reader.take_rest():
            out.events.append(Text(rest))
        return
    if form.bare and (yield from reader.sees("{")):
        yield from _read_calls(reader, out, form, tools)
    openers = (form.opener, FUNCTION) if form.xml else (form.opener,)  # the first may be forgotten
    while (yield from reader.copy_until(openers, out.prose)):
        yield from _read_calls(reader, out, form, tools)
    out.flush()


def _read_thought(reader: Reader, out: Output, reasoning: ReasoningFormat) -> Reading[None]:
    if out.is_thinking:  # a space may continue a thought that the prompt began
        yield from reader.span(_LINE_BREAKS)
    yield from reader.copy(SPACE, out.prose)
    if (yield from reader.take(reasoning.opener)):
        out.set_thinking(True)
    if out.is_thinking and (yield from reader.copy_until((reasoning.closer,), out.prose)):
        yield from reader.take(reasoning.closer)
        out.set_thinking(False)


def _read_calls(
    reader: Reader, out: Output, form: ToolFormat, tools: Mapping[str, Tool]
) -> Reading[None]:
    """From an opener to its closer."""
    reader.keep()
    is_marked = yield from reader.take(form.opener)
    yield from reader.span(SPACE)
    is_list = is_marked and (yield from reader.take("["))
    yield from reader.span(SPACE)
    while True:
        if (yield from reader.sees("{")):
            found = yield from read_object_call(reader, out, None if is_marked else tools)
        elif form.xml and (yield from reader.sees(FUNCTION)):
            found = yield from read_xml_call(reader, out, tools, is_marked)
        else:
            found = form.named and not is_list and (yield from read_named_call(reader, out))
        if not found:
            out.prose(reader.release())
            return
        yield from reader.span(_AFTER_CALL)
        if not ((yield from reader.sees("{")) or (form.xml and (yield from reader.sees(FUNCTION)))):
            break
        reader.keep()
    if is_list:
        yield from reader.take("]")
        yield from reader.span(SPACE)
    yield from reader.take(form.closer)
