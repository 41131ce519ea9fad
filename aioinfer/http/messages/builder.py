"""Builds a message from deltas, and with it the events that describe each change."""

import msgspec
from msgspec import Raw
from msgspec.json import encode

from aioinfer.engine.generation import Generation
from aioinfer.engine.request import Delta
from aioinfer.http.messages import wire
from aioinfer.http.messages.wire import framed
from aioinfer.http.tools import new_call_id
from aioinfer.text.events import Arguments, CallStart, Event, Thought


class Builder:
    def __init__(
        self,
        id: str,
        model: str,
        generation: Generation,
        shows_thoughts: bool,
        at_length: wire.StopReason,
    ) -> None:
        self._id = id
        self._model = model
        self._generation = generation
        self._shows_thoughts = shows_thoughts
        self._at_length = at_length
        self._has_started = False
        self._content: list[wire.Block] = []
        self._ending = wire.MessageEnding()
        # The open block: the kind of event that extends it, its text, and its deltas' framing.
        self._block: wire.Block | None = None
        self._kind: type[Event] | None = None
        self._pieces: list[str] = []
        self._sent = 0
        self._head = self._tail = b""

    @property
    def message(self) -> wire.MessageReply:
        """With the blocks that have ended."""
        return wire.MessageReply(
            id=self._id,
            model=self._model,
            content=self._content,
            stop_reason=self._ending.stop_reason,
            stop_sequence=self._ending.stop_sequence,
            usage=wire.MessageUsage.of(self._generation.usage),
        )

    def add(self, delta: Delta) -> bytes:
        """Return its events, of which there may be none."""
        events = []
        if not self._has_started:  # only now is it known how much of the prompt was cached
            self._has_started = True
            events.append(framed(wire.MessageStart(self.message)))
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
        piece: wire.TextPiece | wire.ThinkingPiece | wire.InputPiece
        if isinstance(part, CallStart):
            self._block = wire.ToolUseBlock(new_call_id("toolu"), part.name, Raw(b"{}"))
            self._kind, piece = Arguments, wire.InputPiece()
        elif isinstance(part, Thought):
            self._block, self._kind, piece = wire.ThinkingBlock(), Thought, wire.ThinkingPiece()
        else:
            self._block, self._kind, piece = wire.TextBlock(), type(part), wire.TextPiece()
        index = len(self._content)
        self._pieces, self._sent = [], 0
        self._head, _, self._tail = framed(wire.BlockDelta(index, piece)).rpartition(b'""')
        return framed(wire.BlockStart(index, self._block))

    def _flush(self) -> bytes:
        """One event for all that has piled up."""
        if self._kind is Thought and not self._shows_thoughts:
            self._pieces.clear()
        text, self._sent = "".join(self._pieces[self._sent :]), len(self._pieces)
        return self._head + encode(text) + self._tail if text else b""

    def _close(self) -> bytes:
        block, index, text, last = self._block, len(self._content), "".join(self._pieces), b""
        match block:
            case None:
                return b""
            case wire.TextBlock():
                block.text = text
            case wire.ToolUseBlock():
                block.input = Raw(text)
            case wire.ThinkingBlock():  # it proves nothing, but clients discard a block without one
                block.thinking, block.signature = text, self._id
                last = framed(wire.BlockDelta(index, wire.SignaturePiece(block.signature)))
        self._content.append(block)
        return last + framed(wire.BlockStop(index))

    def _end(self, delta: Delta) -> bytes:
        """A call that was cut short is never closed: agents run a tool when its block stops."""
        is_cut = self._kind is Arguments and not (delta.called or _is_json("".join(self._pieces)))
        last = b"" if is_cut else self._close()
        if delta.called:
            self._ending = wire.MessageEnding("tool_use")
        elif isinstance(delta.stop_reason, str):
            self._ending = wire.MessageEnding("stop_sequence", delta.stop_reason)
        else:
            is_long = delta.finish_reason == "length"
            self._ending = wire.MessageEnding(self._at_length if is_long else "end_turn")
        change = wire.MessageDelta(self._ending, wire.MessageUsage.of(self._generation.usage))
        return last + framed(change) + framed(wire.MessageStop())


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
