"""Finds our own formats for the `response_template` of a tokenizer's config.

transformers' parser returns a call only once it has closed, and has no grammar for one, so it
cannot serve replies. It only checks our guess: a format is accepted if transformers parses a call
written in it.
"""

import re
from dataclasses import replace
from typing import Any, Self

from aioinfer.text.formats import OWN_FORMAT, TOOL_FORMATS
from aioinfer.text.probing import ARGUMENTS
from aioinfer.text.syntax import PYTHON, ReasoningFormat, ToolFormat

_PROBE_CALL = ("probe_tool", ARGUMENTS)
_THOUGHT_FIELDS = ("thinking", "reasoning_content", "reasoning")
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, re.error)


class ResponseTemplate:
    def __init__(self, pretrained: Any, fields: dict[str, dict[str, Any]]) -> None:
        self._pretrained = pretrained
        self._fields = fields
        self.has_calls = "tool_calls" in fields

    @classmethod
    def of(cls, pretrained: Any) -> Self | None:
        template = getattr(pretrained, "response_template", None)
        fields = template.get("fields") if isinstance(template, dict) else None
        return cls(pretrained, fields) if isinstance(fields, dict) else None

    def reads(self, form: ToolFormat) -> bool:
        """Whether transformers parses a call that is written in `form` or one of its variants."""
        for variant in form.forms:
            try:
                reply = variant.spell([_PROBE_CALL])
                [call] = self._pretrained.parse_response(reply, prefix="")["tool_calls"]
                function = call.get("function", call)
                if (function["name"], function["arguments"]) == _PROBE_CALL:
                    return True
            except _MALFORMED:
                continue
        return False

    def tool_format(self) -> ToolFormat | None:
        """Return a format made of the field's literal marks, or else a written one that fits."""
        try:
            field = self._fields["tool_calls"]
            forms = _candidates(field, *self._marks(field))
        except _MALFORMED:
            forms = []
        plain = {replace(form, variants=()): form for form in (*forms, *TOOL_FORMATS)}
        return next((form for main, form in plain.items() if self.reads(main)), None)

    def reasoning_format(self) -> ReasoningFormat | None:
        for name in _THOUGHT_FIELDS:
            if (marks := self._plain_marks(name)) and all(marks):
                return ReasoningFormat(*marks)
        return None

    def answer(self) -> tuple[str, str] | None:
        """Return the marks around the answer's text, if it has an opener."""
        marks = self._plain_marks("content")
        return marks if marks and marks[0] else None

    def _plain_marks(self, name: str) -> tuple[str, str] | None:
        try:
            opener, closer = self._marks(self._fields[name])
        except _MALFORMED:
            return None
        return opener.strip(), closer.strip()

    def _marks(self, field: dict[str, Any]) -> tuple[str, str]:
        """Return a field's opener and closer. The closer stops before EOS, which no reply shows."""
        opener = _mark(field, "open")
        closer = _mark(field, "close")
        eos = self._pretrained.eos_token
        return opener, closer.partition(eos)[0] if eos else closer


def _candidates(field: dict[str, Any], opener: str, closer: str) -> list[ToolFormat]:
    """Return the formats that a `tool_calls` field with literal marks may describe."""
    transform = field.get("transform") or {}
    function = transform.get("function", transform)
    sources = function if isinstance(function, dict) else {}
    name, arguments = (
        str(sources.get(key, key)).strip("{}").removeprefix("content.")
        for key in ("name", "arguments")
    )
    listed = f"{opener}[{{calls}}]{closer}"
    forms = [
        ToolFormat("", opener + "{object}" + closer, object_keys=(name, arguments)),
        ToolFormat("", "{object}", listed, ", ", object_keys=(name, arguments)),
        ToolFormat("", "{name}{arguments}", listed, ", ", PYTHON),
    ]
    is_bare = not opener.strip()
    return [replace(x, name=OWN_FORMAT, bare=is_bare, known_names=is_bare) for x in forms]


def _mark(field: dict[str, Any], side: str) -> str:
    if field.get(f"{side}_pattern") is not None:
        raise ValueError("a regular expression does not say what the model writes")
    literal = field.get(side, "")
    return str(literal[0] if isinstance(literal, list) else literal)
