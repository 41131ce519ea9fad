"""Turns the `response_template` of a tokenizer's config into our own formats.

transformers' parser returns a call only once it has closed, and has no grammar for one, so it
cannot serve replies. It only checks our guess: a format is accepted if transformers parses a call
written in it.
"""

import re
from dataclasses import replace
from re import _constants, _parser  # type: ignore[attr-defined]
from typing import Any, Self

from aioinfer.text.probing import ARGUMENTS
from aioinfer.text.syntax import JSON, PYTHON, Literals, ReasoningFormat, Tags, ToolFormat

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
        try:
            field = self._fields["tool_calls"]
            forms = _candidates(field, *self._marks(field))
        except _MALFORMED:
            return None
        return next(filter(self.reads, forms), None)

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
    """Return the formats that the `tool_calls` field may describe."""
    kind = field.get("content")
    options = field.get("content_args", {})
    transform = field.get("transform") or {}
    function = transform.get("function", transform)
    sources = function if isinstance(function, dict) else {}
    name, arguments = (str(sources.get(key, key)).strip("{}") for key in ("name", "arguments"))
    listed = f"{opener}[{{calls}}]{closer}"
    if kind == "python-call-list":
        forms = [ToolFormat("", "{name}{arguments}", listed, ", ", PYTHON)]
    elif f"{{{name}}}" in opener:
        call = opener.replace(f"{{{name}}}", "{name}") + "{arguments}" + closer
        forms = [ToolFormat("", call, arguments=_syntax(kind, options))]
    else:
        keys = (name.removeprefix("content."), arguments.removeprefix("content."))
        forms = [
            ToolFormat("", opener + "{object}" + closer, object_keys=keys),
            ToolFormat("", "{object}", listed, ", ", object_keys=keys),
        ]
    is_bare = not opener.strip() or opener.startswith("{name}")
    return [replace(x, name="its own", bare=is_bare, known_names=is_bare) for x in forms]


def _syntax(kind: str | None, options: dict[str, Any]) -> Literals | Tags:
    """Return the syntax of arguments for one of transformers' content parsers."""
    if kind == "xml-inline":
        tags = Tags(_shortest_match(options["tag_pattern"]))
    elif kind == "kv-lines":
        between = options.get("kv_sep", ":")
        after = options.get("line_sep", "\n")
        tags = Tags(f"{{key}}{between} {{value}}{after}")
    else:
        [(quote, _)] = options.get("string_delims") or [("", "")]
        return replace(
            JSON, raw_quote=quote, bare_keys="always" if options.get("unquoted_keys") else "never"
        )
    if not (tags.closer and tags.key_closer):
        raise ValueError("nothing ends a value")
    return tags


def _mark(field: dict[str, Any], side: str) -> str:
    if (pattern := field.get(f"{side}_pattern")) is not None:
        return _shortest_match(pattern).lstrip() if side == "open" else _shortest_match(pattern)
    literal = field.get(side, "")
    return str(literal[0] if isinstance(literal, list) else literal)


def _shortest_match(pattern: str) -> str:
    """Return a short text that `pattern` matches, with `{name}` in place of each named group."""
    tree = _parser.parse(pattern)
    names = {number: name for name, number in tree.state.groupdict.items()}

    def text_of(items: Any) -> str:
        text = ""
        for kind, value in items:
            match kind:
                case _constants.LITERAL:
                    text += chr(value)
                case _constants.SUBPATTERN:
                    text += f"{{{names[value[0]]}}}" if value[0] in names else text_of(value[3])
                case _constants.BRANCH:
                    text += next(filter(None, map(text_of, value[1])), "")
                case _constants.MAX_REPEAT | _constants.MIN_REPEAT:
                    text += text_of(value[2]) * value[0]
                case _constants.IN:
                    text += text_of(value[:1]) or " "
        return text

    return text_of(tree)
