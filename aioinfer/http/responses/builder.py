"""Builds a response from a generation's deltas, and writes the events that tell of each change."""

import time
from typing import Any

from msgspec.json import encode

from aioinfer.engine.request import Delta, Usage
from aioinfer.http.core.errors import describe
from aioinfer.http.core.tools import new_call_id
from aioinfer.http.responses.output import (
    Item,
    ItemStatus,
    Response,
    ResponseEvent,
    ResponseFailure,
    ResponseFunctionCall,
    ResponseIncomplete,
    ResponseMessage,
    ResponseOutputText,
    ResponseReasoning,
    ResponseReasoningText,
    ResponseUsage,
)
from aioinfer.http.responses.store import item_id
from aioinfer.text.events import Arguments, CallStart, Event, Text, Thought

_TOPICS = {Text: "output_text", Thought: "reasoning_text", Arguments: "function_call_arguments"}


class Builder:
    """A reply that is not streamed is built in the same way, and its events are not written."""

    def __init__(self, response: Response, streamed: bool) -> None:
        self.response = response
        self._streamed = streamed
        self._events: list[bytes] = []
        self._number = 0
        self._is_cut = self._called = False
        # Of the item that is open, which is the last:
        self._takes: type[Text | Thought | Arguments] | None = None
        self._pieces: list[str] = []
        self._told = 0
        self._delta_head = b""
        self._emit("response.created", response=response)
        self._emit("response.in_progress", response=response)

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def add(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            for part in delta.parts:
                if type(part) is not self._takes:
                    self._open(part)
                if not isinstance(part, CallStart):
                    self._pieces.append(part.text)
            if delta.finish_reason:
                self._is_cut, self._called = delta.finish_reason != "stop", delta.called
        self._tell_pieces()

    def finish(self, usage: Usage) -> None:
        response = self.response
        if not response.output:  # an empty reply is still the assistant's turn
            self._open(Text(""))
        # A stop string or token can also end a reply inside a call.
        is_whole = not self._is_cut and (self._called or self._takes is not Arguments)
        status: ItemStatus = "completed" if is_whole else "incomplete"
        self._close(status)
        response.status, response.usage = status, ResponseUsage.of(usage)
        if is_whole:
            response.completed_at = int(time.time())
        else:
            reason = ResponseIncomplete("max_output_tokens" if self._is_cut else None)
            response.incomplete_details = reason
        self._emit(f"response.{status}", response=response)

    def fail(self, error: Exception, usage: Usage) -> None:
        """The open item gets no `done` events, on which a client might act."""
        response, (status, body) = self.response, describe(error)
        detail = body.error
        if self._takes is not None:
            self._fill("incomplete")
        response.status, response.usage = "failed", ResponseUsage.of(usage)
        response.error = ResponseFailure(
            "invalid_prompt" if status == 400 else "server_error", detail.message
        )
        # OpenAI documents the flat fields, and its SDKs raise only where they find `error`.
        flat = {"code": detail.code, "message": detail.message, "param": detail.param}
        self._emit("error", error=detail, **flat)
        self._emit("response.failed", response=response)

    def _open(self, first: Event) -> None:
        self._close("completed")
        response, index = self.response, len(self.response.output)
        item: Item
        if isinstance(first, CallStart):
            id, self._takes = item_id("fc", response.id, index), Arguments
            item = ResponseFunctionCall(id, new_call_id(), first.name)
        elif isinstance(first, Thought):
            item, self._takes = ResponseReasoning(item_id("rs", response.id, index)), Thought
        else:
            item, self._takes = ResponseMessage(item_id("msg", response.id, index)), Text
        response.output.append(item)
        self._emit("response.output_item.added", output_index=index, item=item)
        if not isinstance(item, ResponseFunctionCall):
            item.content = [
                ResponseOutputText() if self._takes is Text else ResponseReasoningText()
            ]
            self._emit("response.content_part.added", **self._place(), part=item.content[0])
        # All that the item's deltas have in common is encoded once.
        event = ResponseEvent(type=f"response.{_TOPICS[self._takes]}.delta", **self._about_text())
        self._delta_head = _framed(event).rpartition(b'"sequence_number"')[0]

    def _tell_pieces(self) -> None:
        """Tokens that piled up share an event."""
        if self._streamed and self._told < len(self._pieces):
            text, self._told = "".join(self._pieces[self._told :]), len(self._pieces)
            self._events.append(
                b'%b"sequence_number":%d,"delta":%b}\n\n'
                % (self._delta_head, self._number, encode(text))
            )
            self._number += 1

    def _close(self, status: ItemStatus) -> None:
        if self._takes is None:
            return
        self._tell_pieces()
        item, done = self._fill(status), f"response.{_TOPICS[self._takes]}.done"
        if isinstance(item, ResponseFunctionCall):
            self._emit(done, **self._place(), name=item.name, arguments=item.arguments)
        else:
            self._emit(done, **self._about_text(), text=item.content[0].text)
            self._emit("response.content_part.done", **self._place(), part=item.content[0])
        index = len(self.response.output) - 1
        self._emit("response.output_item.done", output_index=index, item=item)
        self._takes, self._pieces, self._told = None, [], 0

    def _fill(self, status: ItemStatus) -> Item:
        item, text = self.response.output[-1], "".join(self._pieces)
        item.status = status
        if isinstance(item, ResponseFunctionCall):
            item.arguments = text
        else:
            item.content[0].text = text
        return item

    def _place(self) -> dict[str, Any]:
        output = self.response.output
        place = {"output_index": len(output) - 1, "item_id": output[-1].id}
        return place if self._takes is Arguments else place | {"content_index": 0}

    def _about_text(self) -> dict[str, Any]:
        return self._place() | ({"logprobs": []} if self._takes is Text else {})

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._streamed:
            event = ResponseEvent(type=kind, sequence_number=self._number, **fields)
            self._events.append(_framed(event))
            self._number += 1


def _framed(event: ResponseEvent) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event.type.encode(), encode(event))
