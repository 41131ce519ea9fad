"""Builds a response from a generation's deltas, and the events that stream it."""

import time
from typing import Any

from msgspec import UNSET, DecodeError
from msgspec.json import decode, encode

from aioinfer.api.tools import new_call_id
from aioinfer.engine.request import Delta, Usage
from aioinfer.http.core.errors import describe
from aioinfer.http.core.logprobs import LogprobWriter, TokenLogprob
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

_EVENT_NAMES = {
    ResponseMessage: "output_text",
    ResponseReasoning: "reasoning_text",
    ResponseFunctionCall: "function_call_arguments",
    ResponseCustomToolCall: "custom_tool_call_input",
}


class Builder:
    """A response that is not streamed is built in the same way, but without its events."""

    def __init__(
        self, response: Response, body: ResponseRequest, toolset: Toolset, writer: LogprobWriter
    ) -> None:
        self.response = response
        self._streamed = bool(body.stream)
        self._hides_reasoning = body.include_reasoning is False
        self._toolset = toolset
        self._writer = writer
        self._events: list[bytes] = []
        self._sequence_number = 0
        self._is_cut = self._called = False
        self._pending_logprobs: list[TokenLogprob] = []
        """The logprobs of tokens that have no text yet, such as the first bytes of a character."""
        # The state of the open item, which is the last of the output.
        self._open_kind: type[Text | Thought | Arguments] | None = None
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
                self._pending_logprobs += self._text_logprobs(delta)
            for part in delta.parts:
                self._add_part(part)
            if delta.finish_reason:
                self._is_cut = delta.finish_reason != "stop"
                self._called = delta.called
        self._send_pieces()

    def finish(self, usage: Usage) -> None:
        response = self.response
        if not response.output:  # an empty reply is still the assistant's turn
            self._open(Text(""))
        # A stop string or token can also end a reply inside a call.
        is_whole = not self._is_cut and (self._called or self._open_kind is not Arguments)
        status: ItemStatus = "completed" if is_whole else "incomplete"
        is_search = isinstance(response.output[-1], ResponseToolSearchCall)
        if (self._custom or is_search) and not is_whole:
            # Send no `done` events: truncated input looks whole, and clients run an item when it is
            # done.
            self._fill(status)
        else:
            self._close(status)
        response.status = status
        response.usage = ResponseUsage.of(usage)
        if is_whole:
            response.completed_at = int(time.time())
        else:
            reason = ResponseIncomplete("max_output_tokens" if self._is_cut else UNSET)
            response.incomplete_details = reason
        self._emit(f"response.{status}", response=response)

    def fail(self, error: Exception, usage: Usage) -> None:
        """End the response as failed. The open item gets no `done` events, on which clients act."""
        response = self.response
        status, body = describe(error)
        detail = body.error
        if self._open_kind is not None:
            self._fill("incomplete")
        response.status = "failed"
        response.usage = ResponseUsage.of(usage)
        response.error = ResponseFailure(
            "invalid_prompt" if status == 400 else "server_error", detail.message
        )
        # OpenAI documents the flat fields, and its SDKs raise only where they find `error`.
        flat = {"code": detail.code, "message": detail.message, "param": detail.param}
        self._emit("error", error=detail, **flat)
        self._emit("response.failed", response=response)

    def _text_logprobs(self, delta: Delta) -> list[TokenLogprob]:
        """The logprobs of a delta's text, without reasoning, tool calls and the stop token."""
        indices = delta.text_tokens
        if indices is None:
            indices = range(len(delta.tokens))
            if delta.finish_reason == "stop" and not isinstance(delta.stop_reason, str):
                indices = indices[:-1]
        tokens = [delta.tokens[index] for index in indices]
        logprobs = [delta.logprobs[index] for index in indices]
        return self._writer.chat(tokens, logprobs).content

    def _add_part(self, part: Event) -> None:
        if self._hides_reasoning and isinstance(part, Thought):
            return
        if type(part) is not self._open_kind:
            self._open(part)
        if not isinstance(part, CallStart):
            self._pieces.append(self._custom.feed(part.text) if self._custom else part.text)
        if self._pending_logprobs and isinstance(part, Text):
            self._logprobs += self._pending_logprobs
            self._pending_logprobs = []

    def _open(self, first: Event) -> None:
        self._close("completed")
        response = self.response
        index = len(response.output)
        item: Item
        if isinstance(first, CallStart):
            item = self._call(first.name, index)
            self._open_kind = Arguments
        elif isinstance(first, Thought):
            item = ResponseReasoning(item_id("rs", response.id, index))
            self._open_kind = Thought
        else:
            item = ResponseMessage(item_id("msg", response.id, index))
            self._open_kind = Text
        response.output.append(item)
        self._emit("response.output_item.added", output_index=index, item=item)
        if isinstance(item, ResponseMessage | ResponseReasoning):
            item.content = [
                ResponseOutputText() if self._open_kind is Text else ResponseReasoningText()
            ]
            self._emit("response.content_part.added", **self._position(), part=item.content[0])
        self._delta_head = b""
        # Encode once what all of the item's delta events have in common.
        if event_name := _EVENT_NAMES.get(type(item)):
            event = ResponseEvent(type=f"response.{event_name}.delta", **self._position())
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
        """Add one delta event for the open item's unsent text. A tool search has no such events."""
        has_deltas = self._streamed and self._delta_head
        if not (has_deltas and (text := "".join(self._pieces[self._sent_pieces :]))):
            return
        logprobs = self._logprobs[self._sent_logprobs :]
        self._sent_pieces = len(self._pieces)
        self._sent_logprobs = len(self._logprobs)
        logprobs_field = b',"logprobs":%b' % encode(logprobs) if self._open_kind is Text else b""
        self._events.append(
            b'%b"sequence_number":%d,"delta":%b%b}\n\n'
            % (self._delta_head, self._sequence_number, encode(text), logprobs_field)
        )
        self._sequence_number += 1

    def _close(self, status: ItemStatus) -> None:
        if self._open_kind is None:
            return
        if self._custom:
            self._pieces.append(self._custom.finish())
        self._send_pieces()
        item = self._fill(status)
        position = self._position()
        done = f"response.{_EVENT_NAMES.get(type(item))}.done"
        if isinstance(item, ResponseFunctionCall):
            self._emit(done, **position, name=item.name, arguments=item.arguments)
        elif isinstance(item, ResponseCustomToolCall):
            self._emit(done, **position, input=item.input)
        elif not isinstance(item, ResponseToolSearchCall):
            logprobs = self._logprobs if self._open_kind is Text else UNSET
            self._emit(done, **position, text=item.content[0].text, logprobs=logprobs)
            self._emit("response.content_part.done", **position, part=item.content[0])
        self._emit("response.output_item.done", output_index=position["output_index"], item=item)
        self._open_kind = self._custom = None
        self._pieces = []
        self._logprobs = []
        self._sent_pieces = self._sent_logprobs = 0

    def _fill(self, status: ItemStatus) -> Item:
        """Write the accumulated text into the open item, and return the item."""
        item = self.response.output[-1]
        text = "".join(self._pieces)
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

    def _position(self) -> dict[str, Any]:
        output = self.response.output
        position = {"output_index": len(output) - 1, "item_id": output[-1].id}
        return position if self._open_kind is Arguments else position | {"content_index": 0}

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._streamed:
            event = ResponseEvent(type=kind, sequence_number=self._sequence_number, **fields)
            self._events.append(_framed(event))
            self._sequence_number += 1


def _framed(event: ResponseEvent) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event.type.encode(), encode(event))
