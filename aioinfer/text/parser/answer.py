"""Reads a reply that is a thought, and then text with calls in it."""

import re
from collections.abc import Sequence

from aioinfer.text.events import Text
from aioinfer.text.formats import ReasoningFormat, ToolFormat
from aioinfer.text.parser.calls import CallReader
from aioinfer.text.parser.output import DamagedCallError, Output
from aioinfer.text.parser.quoting import Prose
from aioinfer.text.parser.reader import SPACE, Reader, Reading
from aioinfer.text.parser.reply import ReplyFormat
from aioinfer.text.stops import StopFinder

_LINE_BREAKS = re.compile(r"[\r\n]*")


class AnswerReader:
    def __init__(self, reader: Reader, out: Output, reply: ReplyFormat) -> None:
        self._reader = reader
        self._out = out
        self._reply = reply
        self._prose = Prose()
        self._tried = 0  # doubtful calls before this are not tried, which keeps the cost linear

    def read(self, stops: StopFinder | None) -> Reading[None]:
        """Returns as soon as all that is still to come can only be text."""
        reader, out, reply = self._reader, self._out, self._reply
        if reply.formats.reasoning and reply.thinking != "never":
            yield from self._read_thought(reply.formats.reasoning)
        closers: tuple[str, ...] = ()
        if (answer := reply.formats.answer) and (yield from self._takes_first(answer[0])):
            out.set_thinking(False)
            yield from reader.span(SPACE)
            closers = answer[1:] if answer[1] else ()
        reader.stop_at(stops)
        self._prose = Prose()
        self._tried = 0
        yield from reader.copy(SPACE, self._write)
        yield from self._read_bare_calls()
        openers = reply.openers
        if reply.has_output and not (yield from self._sees_own_opener()):
            openers = ()
        marks = openers + closers
        while marks and (mark := (yield from reader.copy_until(marks, self._write))):
            read = self._read_calls if mark in openers else self._read_answer_closer
            if self._is_quoted(mark) or not (yield from read(mark)):
                yield from reader.take(mark)
                self._write(mark)
        out.flush()
        if rest := reader.take_rest():
            out.events.append(Text(rest))

    def _write(self, text: str) -> None:
        self._prose.unread.append(text)
        self._out.prose(text)

    def _is_quoted(self, mark: str) -> bool:
        """Whether `mark` is only mentioned, or starts a call whose opener has proved to be text."""
        self._prose.catch_up()
        if self._reader.is_at_mention:
            return True
        origins = (form.origin for form in self._reply.forms if form.opener == mark)
        return any(x and self._prose.tail.rstrip().endswith(x.opener) for x in origins)

    def _takes_first(self, mark: str) -> Reading[bool]:
        """With the whitespace before it, which is otherwise left for the text."""
        reader = self._reader
        with reader.keeping() as start:
            spaces = yield from reader.span(SPACE)
            found = yield from reader.take(mark)
            if reader.position == start + len(spaces):
                reader.rewind(start)
        return found

    def _sees_own_opener(self) -> Reading[bool]:
        opener = self._reply.formats.tools.opener
        return bool(opener) and (yield from self._reader.look(self._reader.take(opener)))

    def _read_thought(self, reasoning: ReasoningFormat) -> Reading[None]:
        """Some models call without leaving their thought. If anything follows, it was a draft."""
        reader, out, reply = self._reader, self._out, self._reply
        if out.is_thinking:  # a space may continue a thought that the prompt began
            yield from reader.span(_LINE_BREAKS)
        if (yield from self._takes_first(reasoning.opener)):
            out.set_thinking(True)
        # The grammar of a structured output enforces no call in a thought.
        has_calls = reply.calls_in_thought and not (reply.has_output or reply.only_calls)
        marks = (reasoning.closer, *(reply.openers if has_calls else ()))
        write = self._write if len(marks) > 1 else out.prose
        while out.is_thinking and (mark := (yield from reader.copy_until(marks, write))):
            is_quoted = self._is_quoted(mark)
            if mark == reasoning.closer and not is_quoted:
                yield from reader.take(mark)
                out.set_thinking(False)
                yield from reader.span(SPACE)
            elif is_quoted or not (yield from self._try_last_calls(reasoning.closer)):
                yield from reader.take(mark)
                write(mark)

    def _read_answer_closer(self, closer: str) -> Reading[bool]:
        reader = self._reader
        with reader.keeping() as start:
            yield from reader.take(closer)
            may_be_text = self._reply.has_output or self._prose.is_in_code
            if may_be_text and not (yield from reader.is_at_end()):
                reader.rewind(start)
                return False
        self._out.set_thinking(False)
        return True

    def _read_bare_calls(self) -> Reading[None]:
        reader, out = self._reader, self._out
        forms = [form for form in self._reply.forms if form.bare]
        out.in_marks = bool(forms)
        with reader.keeping() as start:
            text = yield from self._call_reader(out).read_any(x for x in forms if not x.origin)
            if text is not None:
                reader.rewind(start)
                yield from self._try_unopened_calls([form for form in forms if form.origin])
        out.in_marks = False

    def _read_calls(self, opener: str) -> Reading[bool]:
        """Return whether anything was read, as calls or as text."""
        reader, out = self._reader, self._out
        forms = [form for form in self._reply.forms if form.opener == opener]
        out.in_marks = True
        if self._prose.is_in_code:  # unless the model forgot to close it, the call is only shown
            found = yield from self._try_last_calls("")
        elif forms[0].origin:
            found = yield from self._try_unopened_calls(forms)
        elif text := (yield from self._call_reader(out).read_any(forms)):
            found = True
            if reader.is_cut_here:  # a call was cut off, and the whitespace before it goes too
                out.set_thinking(False)
            else:
                self._write(text)
        else:
            found = True
            self._prose = Prose()
        out.in_marks = False
        return found

    def _try_last_calls(self, closer: str) -> Reading[bool]:
        """Calls count only if the reply ends after them, or after them and `closer`.

        Otherwise they are text, in whose values no mark counts. Return whether any was read.
        """
        reader, aside = self._reader, self._out.aside()
        forms = [form for form in self._reply.forms if form.opener]
        ends: list[int] = []

        def read() -> Reading[bool]:
            calls = self._call_reader(aside)
            while (yield from reader.attempt(_found_any(calls, forms))):
                ends.append(reader.position)
                yield from reader.span(SPACE)
            yield from reader.take(closer)
            return bool(ends) and (yield from reader.is_at_end()) and not reader.is_cut

        if not (yield from self._try(read(), aside)) and ends:
            self._out.prose(reader.take_to(ends[-1]))
        return bool(ends)

    def _try_unopened_calls(self, forms: Sequence[ToolFormat]) -> Reading[bool]:
        """Calls without their opener count if they are closed, or are the reply's last lines."""
        reader, aside = self._reader, self._out.aside()

        def read() -> Reading[bool]:
            calls = self._call_reader(aside)
            if not (yield from _found_any(calls, forms)):
                return False
            if calls.is_closed:
                return True
            starts_line = self._prose.tail[-1:] in ("", "\n") and not forms[0].bare
            return starts_line and (yield from reader.is_at_end()) and not reader.is_cut

        return (yield from self._try(read(), aside))

    def _try(self, reading: Reading[bool], aside: Output) -> Reading[bool]:
        """`reading` holds calls back in `aside`. Go back if it finds that they are text."""
        reader = self._reader
        if reader.position < self._tried:
            return False
        with reader.keeping() as start:
            try:
                found = yield from reading
            except DamagedCallError:
                found = False
            if found:
                self._out.adopt(aside)
                self._prose = Prose()
            else:
                reader.rewind(start)
                self._tried = reader.furthest
        return found

    def _call_reader(self, out: Output) -> CallReader:
        return CallReader(self._reader, out, self._reply.by_name, self._reply.has_grammar)


def _found_any(calls: CallReader, forms: Sequence[ToolFormat]) -> Reading[bool]:
    return (yield from calls.read_any(forms)) is None
