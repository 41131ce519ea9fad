"""Collects the rules of a Lark grammar for llguidance, and the subgrammars that they refer to.

llguidance's lexer takes the longest match and never backtracks. So free text must exclude whatever
another rule could start with. A `lazy` rule instead wins as soon as it matches.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import orjson

from aioinfer.text.grammar.refusals import NOT_SERIALIZABLE, SchemaError
from aioinfer.text.json_schema import Schema
from aioinfer.text.syntax import any_of

MAX_SCHEMA_BYTES = 512 * 1024
"""The limit for all of a request's schemas without annotations, and for a list of choices."""
MAX_STEPS = 200_000
"""The limit on the work of writing a request's schemas as rules, which multiplies their unions."""

# Forcing is off, because it would call back into Python to tokenize text with no alternative.
_PRELUDE = ('%llguidance {"no_forcing": true}', "ANY: /(?s:.*)/", r"SPACE: /\s*/", r"BLANK: /\s+/")


class Lark:
    def __init__(self, marker_ids: Mapping[str, int], tokens: Collection[str]) -> None:
        """`tokens` are the marks that the parser accepts only as their token, and never spelled."""
        self._ids = marker_ids
        self._tokens = any_of(frozenset(marker_ids.keys() & tokens))
        marks = sorted(marker_ids, key=len, reverse=True)
        self._pieces = re.compile("(" + "|".join([*map(re.escape, marks), r"\s"]) + ")")
        self._rules = list(_PRELUDE)
        self._subgrammars: list[dict[str, Any]] = []
        self._names: dict[tuple[str, str | bytes], str] = {}
        self._numbers = count()
        self._bytes_left = MAX_SCHEMA_BYTES
        self._steps = 0

    def write(self, start: str) -> str:
        """Return the whole grammar as JSON, with `start` as the body of its start rule."""
        top = {"lark_grammar": "\n".join([*self._rules, f"start: {start}"])}
        return orjson.dumps({"grammars": [top, *self._subgrammars]}).decode()

    def literal(self, text: str) -> str:
        """Return a rule body for `text`, with each mark as its token, as the model learned it.

        Each whitespace character is a terminal of its own, or the lexer could not tell a separator
        from text that starts with one.
        """
        pieces = filter(None, self._pieces.split(text))
        return " ".join(
            f"<[{self._ids[piece]}]>" if piece in self._ids else quoted(piece) for piece in pieces
        )

    def has_token(self, mark: str) -> bool:
        return bool(self._tokens.search(mark))

    def split_after_tokens(self, mark: str) -> tuple[str, str]:
        """Split `mark` after the last of its tokens, or at its start if it has none."""
        end = max((token.end() for token in self._tokens.finditer(mark)), default=0)
        return mark[:end], mark[end:]

    def up_to(self, text: str, mark: str) -> str:
        """Return a rule for the terminal `text`, if any, and then `mark` at its first occurrence.

        A mark's token matches both as itself and as text, and llguidance prefers the former.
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
        """Add a subgrammar, such as a JSON Schema, and return the reference to it."""
        key = (kind, orjson.dumps(grammar))
        if key not in self._names:
            self._subgrammars.append({"name": f"part{len(self._subgrammars)}", kind: grammar})
            self._names[key] = f"@{self._subgrammars[-1]['name']}"
        return self._names[key]

    def count_size(self, schema: Schema) -> None:
        """Count a schema against MAX_SCHEMA_BYTES."""
        try:
            size = len(orjson.dumps(schema))
        except orjson.JSONEncodeError:
            raise SchemaError(NOT_SERIALIZABLE) from None
        if size > self._bytes_left:
            raise SchemaError(f"a request's schemas may take {MAX_SCHEMA_BYTES:,} bytes in all")
        self._bytes_left -= size

    def spend(self, steps: int) -> None:
        """Count work against MAX_STEPS."""
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise SchemaError("the request's schemas have too many combinations of their unions")

    @contextmanager
    def unmetered(self) -> Iterator[None]:
        """Leave work uncounted, for the small schema that replaces one past the limit."""
        steps = self._steps
        self._steps = 0
        yield
        self._steps = steps

    def _named(self, options: str, body: str) -> str:
        if (options, body) not in self._names:
            self._names[options, body] = self.define(self.new_name(), body, options)
        return self._names[options, body]


def quoted(text: str) -> str:
    """Return a text as a Lark string."""
    return orjson.dumps(text).decode().replace("\x7f", r"\u007f")


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(quoted, texts))})"
