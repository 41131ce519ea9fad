"""Reads flags' values from text. Each ValueError continues "--flag "."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import orjson

OPENING_QUOTES = "\u2018\u201c\u201e\u201a\u2019\u201d"
CLOSING_QUOTES = "\u2019\u201d\u2018\u201c"
_STRAIGHT = {0x201C: '"', 0x201D: '"', 0x201E: '"', 0xA0: " ", 0x202F: " "}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
_NUMBER = r"[-+]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?"
_MULTIPLES = {letter: 1000**power for power, letter in enumerate("kmgt", 1)}
_MULTIPLES |= {letter: 1024**power for power, letter in enumerate("KMGT", 1)}


def single(given: Any) -> str:
    if not isinstance(given, str):
        raise ValueError("needs a value" if given is None else "takes a single value")
    if "\0" in given or re.search("[\ud800-\udfff]", given):  # Python's stand-ins for bad bytes
        raise ValueError("is not UTF-8 text")
    return given


def tidy(text: str) -> str:
    """Strip the spaces and typographic quotes that pasting leaves around a value."""
    text = text.strip()
    quoted = len(text) > 1 and text[0] in OPENING_QUOTES and text[-1] in CLOSING_QUOTES
    return text[1:-1] if quoted else text


def boolean(given: Any) -> bool:
    if (value := _BOOLEANS.get(tidy(single(given)).lower())) is None:
        raise ValueError(f"must be true or false, and is {given!r}")
    return value


def integer(text: str) -> int:
    """`32k` is 32,000 and `32K` is 32,768."""
    if match := re.fullmatch(rf"({_NUMBER})([kmgtKMGT]?)", text.replace("_", "")):
        value = Decimal(match[1]) * _MULTIPLES.get(match[2], 1)
        if match[2] or value == int(value):
            return int(value)
    raise ValueError(f"must be a whole number such as 4096, 4k or 4K, and is {text!r}")


def number(text: str) -> float:
    if not re.fullmatch(_NUMBER, text.replace("_", "")):
        raise ValueError(f"must be a number such as 0.5 or 30, and is {text!r}")
    return float(text.replace("_", ""))


def choice(text: str, choices: Sequence[object]) -> object:
    for each in choices:
        if str(each) == text.lower():
            return each
    raise ValueError(f"must be one of {', '.join(map(str, choices))}, and is {text!r}")


def names(given: Any) -> tuple[str, ...]:
    """Read a list of strings, from separate words or from one JSON list."""
    items = [tidy(single(each)) for each in (given if isinstance(given, list) else [given])]
    if items and items[0].startswith("["):
        listed = _json(" ".join(items))
        if not all(isinstance(each, str) for each in listed):
            raise ValueError("takes a list of strings")
        items = [single(each) for each in listed]
    if not all(items):
        raise ValueError("has an empty value")
    return tuple(items)


def adapters(given: Any) -> tuple[str | dict[str, Any] | None, ...]:
    """Read `name=path` texts and JSON objects, from words, one JSON list or a file's mappings."""
    items = given if isinstance(given, list) else [given]
    if items and isinstance(items[0], str) and tidy(items[0]).startswith("["):
        items = _json(" ".join(tidy(single(each)) for each in items))
    return tuple(
        json_object(item)
        if isinstance(item, dict) or tidy(single(item)).startswith("{")
        else tidy(item)
        for item in items
    )


def keys(given: Any) -> tuple[str, ...]:
    """Read API keys as they were written, less the outer spaces, which no header can carry."""
    listed = given if isinstance(given, list) else [given]
    items = tuple(single(each or "").strip() for each in listed)
    if not (items and all(items)):
        raise ValueError("is empty. Give a key, or remove it to serve without one")
    if not all(each.isprintable() for each in items):
        raise ValueError("holds a line break or an invisible character, which clients cannot send")
    return items


def json_object(given: Any) -> dict[str, Any] | None:
    if isinstance(given, str):
        text = tidy(single(given))
        given = None if text in ("", "None") else _json(text)
    if not isinstance(given, dict | None):
        raise ValueError("""takes a JSON object, such as '{"name": 1}'""")
    try:
        orjson.dumps(given)  # a value that orjson accepts also fits a message between ranks
    except TypeError as error:
        raise ValueError(f"holds a value that cannot be used: {error}") from None
    return given


def counts(given: Any) -> dict[str, Any] | None:
    """A JSON object, or vLLM's older `image=4,video=0`."""
    if isinstance(given, str) and re.fullmatch(r"(\s*\w+\s*=\s*\d+\s*,?)+", given):
        return dict(re.findall(r"(\w+)\s*=\s*(\d+)", given))
    return json_object(given)


def json_value(text: str) -> Any:
    """Read a value of no known type: as JSON if it is valid JSON, and otherwise as text."""
    text = tidy(single(text))
    if text.startswith(("{", "[")) and text != "[ngram]":  # vLLM's older name for that method
        return _json(text)
    with suppress(ValueError):
        return orjson.loads(text.lower() if text.lower() in ("true", "false") else text)
    return number(text) if re.fullmatch(_NUMBER, text) and not text.isdigit() else text


def _json(text: str) -> Any:
    with suppress(ValueError):
        return orjson.loads(text)
    try:
        return orjson.loads(text.translate(_STRAIGHT))
    except orjson.JSONDecodeError as error:
        reason = f"is not valid JSON: {error.msg}, at character {error.pos + 1} of {text[:200]!r}"
        if '"' not in text:
            reason += ". It needs double quotes inside, and for a shell plain single ones around it"
        raise ValueError(reason) from None
