"""Collects the rules of a Lark grammar for llguidance, and the grammars that they refer to.

Its lexer takes the longest match and never goes back. So free text must exclude whatever another
rule could start with, and a `lazy` rule wins as soon as it matches.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import orjson

from aioinfer.text.formats import any_of
from aioinfer.text.grammar.constraints import Schema
from aioinfer.text.grammar.refusals import BEYOND_JSON, SchemaError

MAX_SCHEMA_BYTES = 512 * 1024
"""All of a request's schemas, without their annotations. Also the size of a list of choices."""
MAX_STEPS = 200_000
"""Of writing a request's schemas out as rules, which multiplies their unions."""

# Forcing would call back into Python, for the tokens of text that has no alternative.
_PRELUDE = ('%llguidance {"no_forcing": true}', "ANY: /(?s:.*)/", r"SPACE: /\s*/", r"BLANK: /\s+/")


class Lark:
    def __init__(self, marker_ids: Mapping[str, int], tokens: Collection[str]) -> None:
        """The parser takes a mark of `tokens` only as its token, and never spelled out."""
        self._ids = marker_ids
        self._tokens = any_of(frozenset(marker_ids.keys() & tokens))
        marks = sorted(marker_ids, key=len, reverse=True)
        self._pieces = re.compile("(" + "|".join([*map(re.escape, marks), r"\s"]) + ")")
        self._rules = list(_PRELUDE)
        self._parts: list[dict[str, Any]] = []
        self._names: dict[tuple[str, str | bytes], str] = {}
        self._numbers = count()
        self._room = MAX_SCHEMA_BYTES
        self._steps = 0

    def write(self, start: str) -> str:
        top = {"lark_grammar": "\n".join([*self._rules, f"start: {start}"])}
        return orjson.dumps({"grammars": [top, *self._parts]}).decode()

    def literal(self, text: str) -> str:
        """A mark is its token if it has one, since the model has never seen it spelled out.

        Whitespace stands alone, or the lexer could not tell a separator from what starts with one.
        """
        pieces = filter(None, self._pieces.split(text))
        return " ".join(f"<[{self._ids[x]}]>" if x in self._ids else quoted(x) for x in pieces)

    def has_token(self, mark: str) -> bool:
        return bool(self._tokens.search(mark))

    def up_to(self, text: str, mark: str) -> str:
        """A match of the terminal `text`, if any, and then `mark` at its first possible place.

        A token matches both as itself and as text, and llguidance prefers the former.
        """
        token = self._tokens.search(mark)
        head = mark[: token.start()] if token else mark
        body = " ".join(filter(None, (text and f"({text})", head and quoted(head))))
        if not token:
            return self.lazy(body)
        return f"{body and self.terminal(body)} {self.literal(mark[token.start() :])}"

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._rules.append(f"{name}{options}: {body}")
        return name

    def rule(self, *alternatives: str) -> str:
        return self._named("", " | ".join(alternatives))

    def lazy(self, body: str) -> str:
        return self._named("[lazy]", body)

    def terminal(self, body: str) -> str:
        if ("terminal", body) not in self._names:
            self._names["terminal", body] = self.define(self.new_name().upper(), body)
        return self._names["terminal", body]

    def part(self, kind: str, grammar: str | Schema) -> str:
        key = (kind, orjson.dumps(grammar))
        if key not in self._names:
            self._parts.append({"name": f"part{len(self._parts)}", kind: grammar})
            self._names[key] = f"@{self._parts[-1]['name']}"
        return self._names[key]

    def make_room(self, schema: Schema) -> None:
        try:
            size = len(orjson.dumps(schema))
        except orjson.JSONEncodeError:
            raise SchemaError(BEYOND_JSON) from None
        if size > self._room:
            raise SchemaError(f"a request's schemas may take {MAX_SCHEMA_BYTES:,} bytes in all")
        self._room -= size

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise SchemaError("the request's schemas have too many combinations of their unions")

    @contextmanager
    def unmetered(self) -> Iterator[None]:
        """For the small schema that stands in for one that was too much."""
        steps, self._steps = self._steps, 0
        yield
        self._steps = steps

    def _named(self, options: str, body: str) -> str:
        if (options, body) not in self._names:
            self._names[options, body] = self.define(self.new_name(), body, options)
        return self._names[options, body]


def quoted(text: str) -> str:
    return orjson.dumps(text).decode().replace("\x7f", r"\u007f")


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(quoted, texts))})"
