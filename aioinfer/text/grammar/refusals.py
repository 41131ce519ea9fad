"""Refuses what llguidance cannot enforce, in words that point into the client's own schema."""

from dataclasses import dataclass

import orjson
from llguidance import LLMatcher

from aioinfer.text.json_schema import Schema

NOT_SERIALIZABLE = "it is nested too deeply, or has a count beyond 64 bits"
"""The reason to give when orjson cannot serialize a schema."""


class SchemaError(Exception):
    """The message is a clause that says why a schema cannot be enforced."""


@dataclass(frozen=True)
class Strictness:
    """Decides whether a keyword that cannot be enforced is an error, or is dropped."""

    strict: bool

    def refuse(self, reason: str) -> None:
        """Raise SchemaError if strict. Otherwise return, and the caller drops the keyword."""
        if self.strict:
            raise SchemaError(reason)

    def checked(self, kind: str, keywords: Schema, path: str) -> Schema:
        """Return `keywords` if llguidance accepts them for the type `kind`, or else refuse them.

        They are compiled alone, because llguidance's errors name neither the keyword nor its place.
        """
        if keywords and (problem := schema_problem({"type": kind} | keywords)):
            self.refuse(f"{' with '.join(f'`{key}`' for key in keywords)} at {path}: {problem}")
            return {}
        return keywords


def schema_problem(schema: Schema) -> str:
    """Return llguidance's error for a schema, or "" if it has none."""
    try:
        text = orjson.dumps({"grammars": [{"json_schema": schema}]}).decode()
    except orjson.JSONEncodeError:
        return NOT_SERIALIZABLE
    return short_error(LLMatcher.validate_grammar(text))


def short_error(error: str) -> str:
    """Shorten an llguidance error, which may quote the input or advise on llguidance's options."""
    if error.startswith("oneOf constraints"):
        return "the branches of `oneOf` may overlap (use `anyOf`, or give each a constant tag)"
    if "regex parse error" in error and "\nerror: " in error:
        error = error.rpartition("\nerror: ")[2]
    return error.strip().partition("\n")[0][:300].rstrip(".")
