"""Builds a request's struct from Python values, and names the field that is wrong."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from aioinfer.api.unsupported import refuse_unsupported
from aioinfer.errors import RequestError

S = TypeVar("S", bound=msgspec.Struct)

MAX_DEPTH = 64
_SCALARS = frozenset((int, float, bool, type(None)))


def from_python(kind: type[S], fields: Mapping[str, Any]) -> S:
    """Check and convert `fields` as an HTTP body would be. Arrays and tensors count as lists."""
    plain = {name: _plain(value, name, MAX_DEPTH - 1) for name, value in fields.items()}
    try:
        body = msgspec.convert(plain, kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid_field(str(error)) from None
    refuse_unsupported(body)
    return body


def check_text(text: str, field: str) -> str:
    """Python's strings can hold lone surrogates, which no tokenizer takes."""
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise RequestError(f"`{field}` has half of a surrogate pair.", field)
    return text


def invalid_field(message: str) -> RequestError:
    """Turn msgspec's validation message into an error that names the field."""
    reason, _, path = message.partition(" - at ")
    missing = re.fullmatch(r"Object missing required field `(\w+)`", reason)
    parts = [path.rpartition("$")[2].strip("`."), missing[1] if missing else ""]
    field = ".".join(filter(None, parts))
    if not field:
        return RequestError(f"The body must be a JSON object. {reason[:200]}.")
    problem = "is required" if missing else f"is invalid: {reason[:200]}"
    return RequestError(f"`{field}` {problem}.", re.split(r"[.\[]", field)[0])


def _plain(value: Any, field: str, depth: int) -> Any:
    """Copy a value into the types that JSON has, so that the caller may go on changing its own."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, str):
        return check_text(str.__str__(value), field)
    if not depth:
        raise RequestError(f"`{field}` is nested more than {MAX_DEPTH} deep.", field)
    if isinstance(value, Mapping):
        items = value.items()
        return {_plain(key, field, 1): _plain(each, field, depth - 1) for key, each in items}
    if isinstance(value, list | tuple | range):
        if _SCALARS.issuperset(map(type, value)):  # token ids
            return list(value)
        return [_plain(each, field, depth - 1) for each in value]
    try:
        simpler = value.tolist() if hasattr(value, "tolist") else msgspec.to_builtins(value)
    except TypeError:
        message = f"`{field}` holds a {type(value).__name__}, which a request cannot carry."
        raise RequestError(message, field) from None
    return _plain(simpler, field, depth - 1)
