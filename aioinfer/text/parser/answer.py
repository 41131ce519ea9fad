"""Reads a reply that is an optional thought, and then text with tool calls in it."""

import re
from collections.abc import Sequence

from aioinfer.text.events import Text
from aioinfer.text.parser.calls import CallReader
from aioinfer.text.parser.markdown import CodeTracker
from aioinfer.text.parser.output import DamagedCallError, EventWriter
from aioinfer.text.parser.reader import SPACE, Reader, Reading
from aioinfer.text.parser.reply import ReplyFormat
from aioinfer.text.stops import StopFinder
from aioinfer.text.syntax import ReasoningFormat, ToolFormat

LINE_BREAKS = re.compile(r"[\r\n]*")


class AnswerReader:
    def __init__(self, reader: Reader, out: EventWriter, reply: ReplyFormat) -> None:
        self._reader = reader
        self._out = out
        self._reply = reply
        self._code = CodeTracker()
        # A call before this position has already proved to be text. Not reading it again keeps the
        # cost linear.
        self._tried_until = 0

    def read(self, stops: StopFinder | None) -> Reading[None]:
        """Read the reply. Returns as soon as the rest of it can only be text."""
        reader = self._reader
        out = self._out
        reply = self._reply
        if reply.formats.reasoning and reply.thinking != "never":
            yield from self._read_thought(reply.formats.reasoning)
        closers: tuple[str, ...] = ()
        if (answer := reply.formats.answer) and (yield from self._take_after_spaces(answer[0])):
            out.set_thinking(False)
            yield from reader.take_while(SPACE)
            closers = answer[1:] if answer[1] else ()
        reader.stop_at(stops)
        self._code = CodeTracker()
        self._tried_until = 0
        yield from reader.copy_while(SPACE, self._write)
        yield from self._read_bare_calls()
        openers = reply.openers
        if reply.has_output and not (yield from self._main_opener_is_next()):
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
        self._code.unread.append(text)
        self._out.prose(text)

    def _is_quoted(self, mark: str) -> bool:
        """Whether `mark` is only mentioned, or starts a call whose opener has proved to be text."""
        self._code.catch_up()
        if self._reader.is_at_mention:
            return True
        origins = (form.origin for form in self._reply.forms if form.opener == mark)
        return any(form and self._code.tail.rstrip().endswith(form.opener) for form in origins)

    def _take_after_spaces(self, mark: str) -> Reading[bool]:
        """Take `mark` and the whitespace before it. Without the mark, leave the whitespace."""
        reader = self._reader
        with reader.checkpoint() as start:
            spaces = yield from reader.take_while(SPACE)
            found = yield from reader.take(mark)
            if reader.position == start + len(spaces):
                reader.rewind(start)
        return found

    def _main_opener_is_next(self) -> Reading[bool]:
        opener = self._reply.formats.tools.opener
        return bool(opener) and (yield from self._reader.lookahead(self._reader.take(opener)))

    def _read_thought(self, reasoning: ReasoningFormat) -> Reading[None]:
        """Read the thought, if the reply starts with one.

        Some models call a tool without closing their thought. Such a call counts only if it ends
        the reply. If anything follows it, the model was only drafting it.
        """
        reader = self._reader
        out = self._out
        reply = self._reply
        if out.is_thinking:  # a space may continue a thought that the prompt began
            yield from reader.take_while(LINE_BREAKS)
        if (yield from self._take_after_spaces(reasoning.opener)):
            out.set_thinking(True)
        elif reasoning.closes_unopened and not out.is_thinking:
            yield from self._take_after_spaces(reasoning.closer)
        # The grammar of a structured output enforces no call in a thought.
        has_calls = reply.calls_in_thought and not (reply.has_output or reply.only_calls)
        marks = (reasoning.closer, *(reply.openers if has_calls else ()))
        write = self._write if len(marks) > 1 else out.prose
        while out.is_thinking and (mark := (yield from reader.copy_until(marks, write))):
            is_quoted = self._is_quoted(mark)
            if mark == reasoning.closer and not is_quoted:
                yield from reader.take(mark)
                out.set_thinking(False)
                yield from reader.take_while(SPACE)
            elif is_quoted or not (yield from self._try_last_calls(reasoning.closer)):
                yield from reader.take(mark)
                write(mark)

    def _read_answer_closer(self, closer: str) -> Reading[bool]:
        """Take the mark that closes the answer. Return False if it is part of the text instead."""
        reader = self._reader
        with reader.checkpoint() as start:
            yield from reader.take(closer)
            may_be_text = self._reply.has_output or self._code.is_in_code
            if may_be_text and not (yield from reader.is_at_end()):
                reader.rewind(start)
                return False
        self._out.set_thinking(False)
        return True

    def _read_bare_calls(self) -> Reading[None]:
        """Read calls in the forms that have no opener, which count only at the answer's start."""
        reader = self._reader
        out = self._out
        forms = [form for form in self._reply.forms if form.bare]
        out.in_marks = bool(forms)
        with reader.checkpoint() as start:
            text = yield from self._call_reader(out).read_any(
                form for form in forms if not form.origin
            )
            if text is not None:
                reader.rewind(start)
                yield from self._try_unopened_calls([form for form in forms if form.origin])
        out.in_marks = False

    def _read_calls(self, opener: str) -> Reading[bool]:
        """Read what starts with `opener`.

        Return whether anything was consumed, as calls or text.
        """
        reader = self._reader
        out = self._out
        forms = [form for form in self._reply.forms if form.opener == opener]
        out.in_marks = True
        # A call in Markdown code is only shown, unless the model forgot to close the code.
        if self._code.is_in_code:
            blocks = self._reply.formats.blocks
            found = yield from self._try_last_calls(blocks.ending if blocks else "")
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
            self._code = CodeTracker()
        out.in_marks = False
        return found

    def _try_last_calls(self, closer: str) -> Reading[bool]:
        """Read calls that count only if the reply ends after them, or after them and `closer`.

        Otherwise the calls are text, and no mark in their values counts. Return whether any call
        was read, in either way.
        """
        reader = self._reader
        scratch = self._out.scratch()
        forms = [form for form in self._reply.forms if form.opener]
        ends: list[int] = []

        def read() -> Reading[bool]:
            calls = self._call_reader(scratch)
            while (yield from reader.attempt(_read_any_call(calls, forms))):
                ends.append(reader.position)
                yield from reader.take_while(SPACE)
            yield from reader.take(closer)
            return bool(ends) and (yield from reader.is_at_end()) and not reader.is_cut

        if not (yield from self._adopt_or_rewind(read(), scratch)) and ends:
            self._out.prose(reader.take_to(ends[-1]))
        return bool(ends)

    def _try_unopened_calls(self, forms: Sequence[ToolFormat]) -> Reading[bool]:
        """Read calls that lack their opener, which count if they are closed or end the reply."""
        reader = self._reader
        scratch = self._out.scratch()

        def read() -> Reading[bool]:
            calls = self._call_reader(scratch)
            if not (yield from _read_any_call(calls, forms)):
                return False
            if calls.is_closed:
                return True
            starts_line = self._code.tail[-1:] in ("", "\n") and not forms[0].bare
            return starts_line and (yield from reader.is_at_end()) and not reader.is_cut

        return (yield from self._adopt_or_rewind(read(), scratch))

    def _adopt_or_rewind(self, reading: Reading[bool], scratch: EventWriter) -> Reading[bool]:
        """Run `reading`, which writes calls to `scratch`. Keep them if they count, or rewind."""
        reader = self._reader
        if reader.position < self._tried_until:
            return False
        with reader.checkpoint() as start:
            try:
                found = yield from reading
            except DamagedCallError:
                found = False
            if found:
                self._out.adopt(scratch)
                self._code = CodeTracker()
            else:
                reader.rewind(start)
                self._tried_until = reader.furthest
        return found

    def _call_reader(self, out: EventWriter) -> CallReader:
        return CallReader(self._reader, out, self._reply.by_name, self._reply.has_grammar)


def _read_any_call(calls: CallReader, forms: Sequence[ToolFormat]) -> Reading[bool]:
    return (yield from calls.read_any(forms)) is None
