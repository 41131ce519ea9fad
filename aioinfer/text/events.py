"""What a reply is made of, in order. Every chat-like API is written from these."""

from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct


class Text(Struct, frozen=True, gc=False):
    text: str


class Thought(Struct, frozen=True, gc=False):
    text: str


class CallStart(Struct, frozen=True, gc=False):
    name: str


class Arguments(Struct, frozen=True, gc=False):
    """A piece of the latest call's JSON object."""

    text: str


Event = Text | Thought | CallStart | Arguments


def merged(events: Iterable[Event]) -> list[Event]:
    """Neighbouring pieces of one kind become one."""
    whole: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is CallStart:
            whole += run
        else:
            whole.append(kind("".join(x.text for x in run if not isinstance(x, CallStart))))
    return whole
