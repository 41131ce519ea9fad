"""Decodes a JSON body into a struct, within limits on its depth and its number of values."""

import asyncio
import re
from json import detect_encoding
from typing import TypeVar

import msgspec
import numpy as np

from aioinfer.api.fields import MAX_DEPTH, invalid_field
from aioinfer.api.unsupported import refuse_unsupported
from aioinfer.errors import RequestError

T = TypeVar("T")

MAX_CONTAINERS = 1 << 18
MAX_VALUES = 1 << 22
_LARGE = 1 << 18  # bytes


async def decode(body: bytes | bytearray, kind: type[T]) -> T:
    if len(body) > _LARGE:  # most of the work on a large body releases the GIL
        return await asyncio.to_thread(_decode, body, kind)
    return _decode(body, kind)


def _decode(body: bytes | bytearray, kind: type[T]) -> T:
    try:
        if (encoding := detect_encoding(body)) != "utf-8":
            body = body.decode(encoding).encode()
    except UnicodeError:
        raise RequestError("The body is not JSON in UTF-8.") from None
    if len(body) > _LARGE or body.count(b"[") + body.count(b"{") > MAX_DEPTH:
        _Outline(body).check()
    try:
        # As in vLLM, 64.0 and "64" are accepted for an integer.
        decoded = msgspec.json.decode(body, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid_field(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _malformed(body, str(error)) from None
    if isinstance(decoded, msgspec.Struct):
        refuse_unsupported(decoded)
    return decoded


def _malformed(body: bytes | bytearray, message: str) -> RequestError:
    outline = _Outline(body)
    try:
        body.decode()
    except UnicodeDecodeError as error:
        return outline.error(error.start, "is not UTF-8")
    if lone := _lone_surrogate(body):  # msgspec may report this as truncated input
        return outline.error(lone.start(1), "has half of a surrogate pair")
    at = re.search(r"\(byte (\d+)\)", message)
    return outline.error(int(at[1]) if at else len(body), f"is not valid JSON: {message}")


def _lone_surrogate(body: bytes | bytearray) -> re.Match[bytes] | None:
    high, low = rb"\\ud[89ab]..", rb"\\ud[c-f].."
    pattern = rb"(%b(?!%b)|(?<!%b)%b)" % (high, low, high, low)
    return re.search(pattern, bytes(body).replace(b"\\\\", b"__"), re.IGNORECASE)


class _Outline:
    """The brackets, colons and commas outside a body's strings, found without decoding it."""

    def __init__(self, body: bytes | bytearray) -> None:
        self._text = body.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        characters = np.frombuffer(self._text, np.uint8)
        outside = characters * ~np.logical_xor.accumulate(characters == ord('"'))
        self._values = np.count_nonzero(outside == ord(","))
        self._colons = outside == ord(":")
        outside |= 0x20  # square brackets become curly
        self._opens = outside == ord("{")
        self._closes = outside == ord("}")

    def check(self) -> None:
        containers = max(np.count_nonzero(self._opens), np.count_nonzero(self._closes))
        if containers > MAX_CONTAINERS or self._values > MAX_VALUES:
            raise RequestError(
                f"The body has over {MAX_CONTAINERS:,} arrays and objects, or over "
                f"{MAX_VALUES:,} values. Split it."
            )
        brackets = np.flatnonzero(self._opens | self._closes)
        too_deep = np.where(self._opens[brackets], 1, -1).cumsum() > MAX_DEPTH
        if too_deep.any():
            offset = int(brackets[too_deep.argmax()])
            raise self.error(offset, f"is nested more than {MAX_DEPTH} deep")

    def error(self, offset: int, problem: str) -> RequestError:
        """Return an error that names the top-level field in which the byte at `offset` lies."""
        change = self._opens[:offset].view(np.int8) - self._closes[:offset].view(np.int8)
        colons = np.flatnonzero(self._colons[:offset] & (change.cumsum(dtype=np.int8) == 1))
        end = int(colons[-1]) if len(colons) else 0
        if key := re.search(rb'"(\w+)"\s*$', self._text[max(0, end - 200) : end]):
            return RequestError(f"`{key[1].decode()}` {problem}.", key[1].decode())
        return RequestError(f"The body {problem}.")
