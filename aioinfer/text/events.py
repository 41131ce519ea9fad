"""The events that a parsed reply consists of. Every chat-like API builds its response from them."""

from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct


class _Event(Struct, frozen=True, gc=False, array_like=True, tag=True):
    pass


class Text(_Event, frozen=True):
    text: str


class Thought(_Event, frozen=True):
    text: str


class CallStart(_Event, frozen=True):
    name: str


class Arguments(_Event, frozen=True):
    """A piece of the latest call's JSON object."""

    text: str


Event = Text | Thought | CallStart | Arguments


class CallPiece(Struct, gc=False):
    """The part of one tool call that a batch of events holds."""

    index: int
    name: str
    """The tool's name, or "" if the call began in earlier events."""
    arguments: str = ""


def by_kind(events: Iterable[Event], earlier_calls: int) -> tuple[str, str, list[CallPiece]]:
    """Group events into text, reasoning and calls, for an API that keeps no order between them.

    `earlier_calls` is the number of calls that the reply started before these events.
    """
    text = ""
    thought = ""
    calls: list[CallPiece] = []
    for event in events:
        match event:
            case Text():
                text += event.text
            case Thought():
                thought += event.text
            case CallStart():
                calls.append(CallPiece(calls[-1].index + 1 if calls else earlier_calls, event.name))
            case Arguments():
                calls = calls or [CallPiece(earlier_calls - 1, "")]
                calls[-1].arguments += event.text
    return text, thought, calls


def merged(events: Iterable[Event]) -> list[Event]:
    """Join adjacent events of the same kind."""
    result: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is CallStart:
            result += run
        else:
            result.append(
                kind("".join(event.text for event in run if not isinstance(event, CallStart)))
            )
    return result
