"""Builds an Anthropic message from a generation's deltas, and the events that stream it."""

import msgspec
from msgspec import Raw
from msgspec.json import encode

from aioinfer.api.tools import new_call_id
from aioinfer.engine.generation import Generation
from aioinfer.engine.request import Delta
from aioinfer.http.messages import output
from aioinfer.http.messages.output import framed
from aioinfer.http.messages.turns import signature_of
from aioinfer.text.events import Arguments, CallStart, Event, Thought


class Builder:
    def __init__(
        self,
        id: str,
        model: str,
        generation: Generation,
        shows_thinking: bool,
        length_reason: output.StopReason,
    ) -> None:
        self._id = id
        self._model = model
        self._generation = generation
        self._shows_thinking = shows_thinking
        self._length_reason = length_reason
        self._has_started = False
        self._content: list[output.Block] = []
        self._ending = output.MessageEnding()
        # The open content block, the kind of parser event that extends it, its text so far, and the
        # encoded bytes before and after the text in each of its delta events.
        self._block: output.Block | None = None
        self._kind: type[Event] | None = None
        self._pieces: list[str] = []
        self._num_sent_pieces = 0
        self._head = self._tail = b""

    @property
    def message(self) -> output.MessageReply:
        """The message so far, with only the blocks that have ended."""
        return output.MessageReply(
            id=self._id,
            model=self._model,
            content=self._content,
            stop_reason=self._ending.stop_reason,
            stop_sequence=self._ending.stop_sequence,
            usage=output.MessageUsage.of(self._generation.usage),
        )

    def add(self, delta: Delta) -> bytes:
        """Add a delta to the message, and return the encoded events for it, which may be none."""
        events = []
        # Message_start waits for the first delta, which brings the number of cached tokens.
        if not self._has_started:
            self._has_started = True
            events.append(framed(output.MessageStart(self.message)))
        for part in delta.parts:
            if type(part) is not self._kind:
                events += self._flush(), self._close(), self._open(part)
            if not isinstance(part, CallStart):
                self._pieces.append(part.text)
        events.append(self._flush())
        if delta.finish_reason:
            events.append(self._end(delta))
        return b"".join(events)

    def _open(self, part: Event) -> bytes:
        piece: output.TextPiece | output.ThinkingPiece | output.InputPiece
        if isinstance(part, CallStart):
            self._block = output.ToolUseBlock(new_call_id("toolu"), part.name, Raw(b"{}"))
            self._kind = Arguments
            piece = output.InputPiece()
        elif isinstance(part, Thought):
            self._block = output.ThinkingBlock()
            self._kind = Thought
            piece = output.ThinkingPiece()
        else:
            self._block = output.TextBlock()
            self._kind = type(part)
            piece = output.TextPiece()
        index = len(self._content)
        self._pieces = []
        self._num_sent_pieces = 0
        self._head, _, self._tail = framed(output.BlockDelta(index, piece)).rpartition(b'""')
        return framed(output.BlockStart(index, self._block))

    def _flush(self) -> bytes:
        """Return one delta event for all of the open block's text that has not been sent."""
        if self._kind is Thought and not self._shows_thinking:
            return b""
        text = "".join(self._pieces[self._num_sent_pieces :])
        self._num_sent_pieces = len(self._pieces)
        return self._head + encode(text) + self._tail if text else b""

    def _close(self) -> bytes:
        block = self._block
        index = len(self._content)
        text = "".join(self._pieces)
        last = b""
        match block:
            case None:
                return b""
            case output.TextBlock():
                block.text = text
            case output.ToolUseBlock():
                block.input = Raw(text)
            case output.ThinkingBlock():  # clients discard thinking that has no signature
                shown = self._shows_thinking
                block.thinking = text if shown else ""
                block.signature = self._id if shown else signature_of(text)
                last = framed(output.BlockDelta(index, output.SignaturePiece(block.signature)))
        self._content.append(block)
        return last + framed(output.BlockStop(index))

    def _end(self, delta: Delta) -> bytes:
        """Return the final events.

        A truncated tool call's block is never closed, since agents run a tool when its block stops.
        """
        is_cut = self._kind is Arguments and not (delta.called or _is_json("".join(self._pieces)))
        last = b"" if is_cut else self._close()
        if delta.called:
            self._ending = output.MessageEnding("tool_use")
        elif isinstance(delta.stop_reason, str):
            self._ending = output.MessageEnding("stop_sequence", delta.stop_reason)
        else:
            is_whole = delta.finish_reason == "stop"
            self._ending = output.MessageEnding("end_turn" if is_whole else self._length_reason)
        change = output.MessageDelta(self._ending, output.MessageUsage.of(self._generation.usage))
        return last + framed(change) + framed(output.MessageStop())


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
