"""The reasoning and tool-call parser: splits a streaming reply into thoughts, text and calls."""

from aioinfer.text.events import Event, Text
from aioinfer.text.formats import Formats, Thinking
from aioinfer.text.parser.answer import AnswerReader
from aioinfer.text.parser.blocks import BlockReader
from aioinfer.text.parser.channels import read_channels, thinking_in
from aioinfer.text.parser.output import DamagedCallError, EventWriter
from aioinfer.text.parser.reader import Reader
from aioinfer.text.parser.reply import ReplyFormat
from aioinfer.text.stops import StopFinder

__all__ = ["Parser", "ReplyFormat", "lead_at", "thinking_at"]


class Parser:
    """Parses one reply. Stop strings apply from the start of the answer, so no thought hits one."""

    def __init__(self, reply: ReplyFormat, stops: StopFinder | None = None) -> None:
        shows_thoughts = reply.formats.reasoning is not None
        self._only_calls = reply.only_calls
        self._stops = stops
        self._reader = reader = Reader(reply.formats.tokens)
        self._out = out = EventWriter(
            reply.single_call, shows_thoughts and reply.thinking == "inside"
        )
        reader.add(reply.lead)
        if reply.formats.has_channels:
            self._reading = read_channels(reader, out, reply, stops)
        elif reply.formats.blocks:
            self._reading = BlockReader(reader, out, reply).read(stops)
        else:
            self._reading = AnswerReader(reader, out, reply).read(stops)
        self._is_plain = False  # the rest of the reply can only be text, and needs no parsing

    @property
    def is_thinking(self) -> bool:
        """True from the end of a think block's opener to the end of its closer."""
        return self._out.is_thinking

    @property
    def in_text(self) -> bool:
        """Whether the next token is the answer's text, unless it proves to be a mark."""
        return self._is_plain or self._out.in_text

    @property
    def calls(self) -> int:
        """The number of calls that have started."""
        return self._out.calls

    @property
    def in_call(self) -> bool:
        """Whether a call's arguments are unfinished. After `finish`, they were cut or damaged."""
        return self._out.in_call

    @property
    def done(self) -> bool:
        """Whether the rest is dropped, because the only allowed call ended or a call is damaged."""
        return self._out.done

    def feed(self, text: str) -> list[Event]:
        """Parse the text of exactly one token, which tells a mark's token from its spelling."""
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
        except DamagedCallError:
            out.done = True
        events = out.events
        out.events = []
        return events

    def finish(self) -> list[Event]:
        """End a reply that the model finished, and return the events that were held back."""
        self._reader.ended = True
        return self.feed("")

    def break_off(self) -> list[Event]:
        """End a reply that was cut short, so that no partial mark shows and no cut call looks
        whole.
        """
        self._reader.is_cut = True
        return [
            event for event in self.finish() if not (isinstance(event, Text) and self._only_calls)
        ]


def thinking_at(prompt_tail: str, formats: Formats) -> Thinking:
    """Tell whether a thought is open or may open, from the prompt's last tokens as text.

    `prompt_tail` must include the special tokens.
    """
    if formats.has_channels:
        return thinking_in(prompt_tail)
    if (reasoning := formats.reasoning) is None:
        return "never"
    closes_any_message = formats.turn_end.startswith(reasoning.closer) and formats.blocks
    if prompt_tail.rstrip().endswith(reasoning.closer) and not closes_any_message:
        return "never"
    _, opener, thought = prompt_tail.rpartition(reasoning.opener)
    if not opener or reasoning.closer in thought:
        return "may"
    in_earlier_turn = formats.turn_end in thought if formats.turn_end else bool(thought.strip())
    return "may" if in_earlier_turn else "inside"


def lead_at(prompt_tail: str, formats: Formats) -> str:
    """Return what the prompt has written of the opener of the reply's first block."""
    if (blocks := formats.blocks) is None:
        return ""
    return next(filter(prompt_tail.rstrip().endswith, (blocks.opener, blocks.header)), "")
