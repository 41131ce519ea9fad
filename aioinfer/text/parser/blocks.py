"""Reads a reply whose text has marks of its own, as its thought and its calls have."""

from aioinfer.text.parser.answer import LINE_BREAKS, AnswerReader
from aioinfer.text.parser.markdown import CodeTracker
from aioinfer.text.parser.output import EventWriter
from aioinfer.text.parser.reader import Reader, Reading
from aioinfer.text.parser.reply import ReplyFormat
from aioinfer.text.stops import StopFinder


class BlockReader(AnswerReader):
    """Reads blocks in any order. Text that stands outside every block is text too."""

    def __init__(self, reader: Reader, out: EventWriter, reply: ReplyFormat) -> None:
        super().__init__(reader, out, reply)
        assert reply.formats.blocks
        self._blocks = reply.formats.blocks
        self._is_open = False  # the cursor is in a block of text

    def read(self, stops: StopFinder | None) -> Reading[None]:
        reader = self._reader
        reply = self._reply
        self._out.in_marks = True
        if reply.formats.reasoning and reply.thinking != "never":
            yield from self._read_thought(reply.formats.reasoning)
        yield from self._open_text()
        reader.stop_at(stops)
        if not self._is_open:
            yield from self._read_bare_calls()
        while mark := (yield from reader.copy_until(self._marks(), self._write)):
            if self._is_quoted(mark) or not (yield from self._read_mark(mark)):
                yield from reader.take(mark)
                self._write(mark)
            self._out.in_marks = not self._is_open
        self._out.flush()

    def _marks(self) -> tuple[str, ...]:
        blocks = self._blocks
        reply = self._reply
        if not self._is_open:
            marks = (blocks.opener, blocks.header, blocks.closer, blocks.ending, *reply.openers)
        elif reply.has_grammar:  # a grammar enforces calls only between the blocks
            marks = (blocks.closer, blocks.ending)
        else:
            marks = (blocks.closer, blocks.ending, *reply.openers)
        return tuple(filter(None, marks)) or (blocks.opener,)

    def _read_mark(self, mark: str) -> Reading[bool]:
        """Read what starts with `mark`. Return False if the mark is only text."""
        reader = self._reader
        blocks = self._blocks
        reasoning = self._reply.formats.reasoning
        if mark in (blocks.closer, blocks.ending):
            return (yield from reader.attempt(self._close_text(mark)))
        if not self._is_open:
            if (yield from self._open_text()):
                return True
            if reasoning and (yield from reader.is_next(reasoning.opener)):
                yield from self._read_thought(reasoning)
                return True
            if blocks.header and (yield from reader.attempt(self._take_last(blocks.header))):
                return True
        # The blocks' header may be longer than the opener of calls.
        if opener := max(filter(mark.startswith, self._reply.openers), key=len, default=""):
            return (yield from self._read_calls(opener))
        return not self._is_open and (yield from reader.take(blocks.header))

    def _open_text(self) -> Reading[bool]:
        reader = self._reader
        is_continued = reader.position == 0 and self._reply.lead == self._blocks.opener
        if not (yield from self._take_after_spaces(self._blocks.opener)):
            return False
        self._is_open = True
        self._out.in_marks = False
        self._code = CodeTracker()
        if not is_continued:
            yield from reader.take_while(LINE_BREAKS)
        # An empty block may stand before calls, even where a structured output would be text.
        if self._blocks.closer and (yield from reader.take(self._blocks.closer)):
            self._is_open = False
        return True

    def _close_text(self, mark: str) -> Reading[bool]:
        """Take a closer or the reply's ending, unless code or a structured output only shows it."""
        reader = self._reader
        has_output = self._reply.has_output
        yield from reader.take(mark)
        if self._is_open and (has_output or self._code.is_in_code):
            has_calls = not has_output and (yield from self._main_opener_is_next())
            if not (has_calls or (yield from self._take_last(self._blocks.ending))):
                return False
        self._is_open = False
        self._out.set_thinking(False)
        self._code = CodeTracker()
        return True

    def _take_last(self, mark: str) -> Reading[bool]:
        """Take `mark` if it comes next, and tell whether the reply then ends."""
        yield from self._reader.take(mark)
        return (yield from self._reader.is_at_end())
