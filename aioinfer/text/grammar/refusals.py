"""Refuses what llguidance cannot enforce, in words that point into the client's own schema."""

from dataclasses import dataclass

import orjson
from llguidance import LLMatcher

from aioinfer.text.grammar.constraints import Schema

BEYOND_JSON = "it is nested too deeply, or has a count beyond 64 bits"
"""Why orjson will not write a schema."""


class SchemaError(Exception):
    """Says why a schema cannot be enforced, as a clause."""


@dataclass(frozen=True)
class Judge:
    """Unless `strict`, `refuse` returns, and its caller drops the keyword."""

    strict: bool

    def refuse(self, reason: str) -> None:
        if self.strict:
            raise SchemaError(reason)

    def tried(self, kind: str, keywords: Schema, at: str) -> Schema:
        """Tried alone, because llguidance's errors name neither the keyword nor the place."""
        if keywords and (problem := problem_with({"type": kind} | keywords)):
            self.refuse(f"{' with '.join(f'`{key}`' for key in keywords)} at {at}: {problem}")
            return {}
        return keywords


def problem_with(schema: Schema) -> str:
    """What llguidance has against a schema, or nothing."""
    try:
        text = orjson.dumps({"grammars": [{"json_schema": schema}]}).decode()
    except orjson.JSONEncodeError:
        return BEYOND_JSON
    return brief(LLMatcher.validate_grammar(text))


def brief(error: str) -> str:
    """llguidance's errors quote the input at length, and some give advice on its own options."""
    if error.startswith("oneOf constraints"):
        return "the branches of `oneOf` may overlap (use `anyOf`, or give each a constant tag)"
    if "regex parse error" in error and "\nerror: " in error:
        error = error.rpartition("\nerror: ")[2]
    return error.strip().partition("\n")[0][:300].rstrip(".")
