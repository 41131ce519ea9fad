"""What a reply is made of, in order. Every chat-like API is written from these."""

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
