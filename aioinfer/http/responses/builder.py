"""Builds a response from a generation's deltas, and writes the events that tell of each change."""

import time
from typing import Any

from msgspec import UNSET, DecodeError
from msgspec.json import decode, encode

from aioinfer.engine.request import Delta, Usage
from aioinfer.http.core.errors import describe
from aioinfer.http.core.logprobs import LogprobWriter, TokenLogprob
from aioinfer.http.core.tools import new_call_id
from aioinfer.http.responses.output import (
    Item,
    ItemStatus,
    Response,
    ResponseCustomToolCall,
    ResponseEvent,
    ResponseFailure,
    ResponseFunctionCall,
    ResponseIncomplete,
    ResponseMessage,
    ResponseOutputText,
    ResponseReasoning,
    ResponseReasoningText,
    ResponseToolSearchCall,
    ResponseUsage,
)
from aioinfer.http.responses.request import ResponseRequest
from aioinfer.http.responses.store import item_id
from aioinfer.http.responses.tools import TOOL_SEARCH, CustomInput, Toolset
from aioinfer.text.events import Arguments, CallStart, Event, Text, Thought

_TOPICS = {
    ResponseMessage: "output_text",
    ResponseReasoning: "reasoning_text",
    ResponseFunctionCall: "function_call_arguments",
    ResponseCustomToolCall: "custom_tool_call_input",
}


class Builder:
    """A reply that is not streamed is built in the same way, and its events are not written."""

    def __init__(
        self, response: Response, body: ResponseRequest, toolset: Toolset, writer: LogprobWriter
    ) -> None:
        self.response = response
        self._streamed = bool(body.stream)
        self._hides_thoughts = body.include_reasoning is False
        self._toolset = toolset
        self._writer = writer
        self._events: list[bytes] = []
        self._number = 0
        self._is_cut = self._called = False
        self._unplaced: list[TokenLogprob] = []
        """Of tokens whose text has yet to come, as a part of a character's has."""
        # Of the item that is open, which is the last:
        self._takes: type[Text | Thought | Arguments] | None = None
        self._custom: CustomInput | None = None
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._sent_pieces = self._sent_logprobs = 0
        self._delta_head = b""
        self._emit("response.created", response=response)
        self._emit("response.in_progress", response=response)

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def add(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if delta.logprobs:
                self._unplaced += self._text_logprobs(delta)
            for part in delta.parts:
                self._add_part(part)
            if delta.finish_reason:
                self._is_cut, self._called = delta.finish_reason != "stop", delta.called
        self._send_pieces()

    def finish(self, usage: Usage) -> None:
        response = self.response
        if not response.output:  # an empty reply is still the assistant's turn
            self._open(Text(""))
        # A stop string or token can also end a reply inside a call.
        is_whole = not self._is_cut and (self._called or self._takes is not Arguments)
        status: ItemStatus = "completed" if is_whole else "incomplete"
        is_search = isinstance(response.output[-1], ResponseToolSearchCall)
        if (self._custom or is_search) and not is_whole:
            # A cut input looks like a whole one, and clients run an item when it is done.
            self._fill(status)
        else:
            self._close(status)
        response.status, response.usage = status, ResponseUsage.of(usage)
        if is_whole:
            response.completed_at = int(time.time())
        else:
            reason = ResponseIncomplete("max_output_tokens" if self._is_cut else UNSET)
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

    def _text_logprobs(self, delta: Delta) -> list[TokenLogprob]:
        """Thoughts, calls and the token that ends a reply are no part of its text."""
        indices = delta.text_tokens
        if indices is None:
            has_end = delta.finish_reason == "stop" and not isinstance(delta.stop_reason, str)
            indices = range(len(delta.tokens) - has_end)
        tokens, scores = [delta.tokens[n] for n in indices], [delta.logprobs[n] for n in indices]
        return self._writer.chat(tokens, scores).content

    def _add_part(self, part: Event) -> None:
        if self._hides_thoughts and isinstance(part, Thought):
            return
        if type(part) is not self._takes:
            self._open(part)
        if not isinstance(part, CallStart):
            self._pieces.append(self._custom.feed(part.text) if self._custom else part.text)
        if self._unplaced and isinstance(part, Text):
            self._logprobs += self._unplaced
            self._unplaced = []

    def _open(self, first: Event) -> None:
        self._close("completed")
        response, index = self.response, len(self.response.output)
        item: Item
        if isinstance(first, CallStart):
            item, self._takes = self._call(first.name, index), Arguments
        elif isinstance(first, Thought):
            item, self._takes = ResponseReasoning(item_id("rs", response.id, index)), Thought
        else:
            item, self._takes = ResponseMessage(item_id("msg", response.id, index)), Text
        response.output.append(item)
        self._emit("response.output_item.added", output_index=index, item=item)
        if isinstance(item, ResponseMessage | ResponseReasoning):
            item.content = [
                ResponseOutputText() if self._takes is Text else ResponseReasoningText()
            ]
            self._emit("response.content_part.added", **self._place(), part=item.content[0])
        self._delta_head = b""
        if topic := _TOPICS.get(type(item)):  # all that its deltas have in common is encoded once
            event = ResponseEvent(type=f"response.{topic}.delta", **self._place())
            self._delta_head = _framed(event).rpartition(b'"sequence_number"')[0]

    def _call(self, name: str, index: int) -> Item:
        callee = self._toolset.callee(name)
        if callee.type == TOOL_SEARCH:
            return ResponseToolSearchCall(item_id("tsc", self.response.id, index), new_call_id())
        is_custom = callee.type == "custom"
        self._custom = CustomInput() if is_custom else None
        kind = ResponseCustomToolCall if is_custom else ResponseFunctionCall
        id = item_id("ctc" if is_custom else "fc", self.response.id, index)
        return kind(id, new_call_id(), callee.name, namespace=callee.namespace or UNSET)

    def _send_pieces(self) -> None:
        """Tokens that piled up share an event. A search for tools has no such events."""
        has_deltas = self._streamed and self._delta_head
        if not (has_deltas and (text := "".join(self._pieces[self._sent_pieces :]))):
            return
        logprobs = self._logprobs[self._sent_logprobs :]
        self._sent_pieces, self._sent_logprobs = len(self._pieces), len(self._logprobs)
        scored = b',"logprobs":%b' % encode(logprobs) if self._takes is Text else b""
        self._events.append(
            b'%b"sequence_number":%d,"delta":%b%b}\n\n'
            % (self._delta_head, self._number, encode(text), scored)
        )
        self._number += 1

    def _close(self, status: ItemStatus) -> None:
        if self._takes is None:
            return
        if self._custom:
            self._pieces.append(self._custom.finish())
        self._send_pieces()
        item, place = self._fill(status), self._place()
        done = f"response.{_TOPICS.get(type(item))}.done"
        if isinstance(item, ResponseFunctionCall):
            self._emit(done, **place, name=item.name, arguments=item.arguments)
        elif isinstance(item, ResponseCustomToolCall):
            self._emit(done, **place, input=item.input)
        elif not isinstance(item, ResponseToolSearchCall):
            logprobs = self._logprobs if self._takes is Text else UNSET
            self._emit(done, **place, text=item.content[0].text, logprobs=logprobs)
            self._emit("response.content_part.done", **place, part=item.content[0])
        self._emit("response.output_item.done", output_index=place["output_index"], item=item)
        self._takes, self._custom, self._pieces, self._logprobs = None, None, [], []
        self._sent_pieces = self._sent_logprobs = 0

    def _fill(self, status: ItemStatus) -> Item:
        item, text = self.response.output[-1], "".join(self._pieces)
        item.status = status
        match item:
            case ResponseFunctionCall():
                item.arguments = text
            case ResponseCustomToolCall():
                item.input = text
            case ResponseToolSearchCall():
                try:
                    item.arguments = decode(text, type=dict[str, Any])
                except (DecodeError, RecursionError):
                    item.arguments = text
            case ResponseReasoning():
                item.content = [ResponseReasoningText(text)]
            case ResponseMessage():
                item.content = [ResponseOutputText(text, logprobs=self._logprobs)]
        return item

    def _place(self) -> dict[str, Any]:
        output = self.response.output
        place = {"output_index": len(output) - 1, "item_id": output[-1].id}
        return place if self._takes is Arguments else place | {"content_index": 0}

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._streamed:
            event = ResponseEvent(type=kind, sequence_number=self._number, **fields)
            self._events.append(_framed(event))
            self._number += 1


def _framed(event: ResponseEvent) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event.type.encode(), encode(event))
