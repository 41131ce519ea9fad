"""Derives the syntax of a call's arguments, from how a template writes strings and a number.

In the text of `PLAIN_ARGUMENTS`, what differs between a string and the number is the string's
quotes or a label. What is the same before the first key and before the second opens an argument.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from aioinfer.text.derivation.marks import MARK, shared_end, shared_start
from aioinfer.text.derivation.replies import PLAIN_ARGUMENTS
from aioinfer.text.syntax import CDATA, JSON, PYTHON, Elements, Literals, Tags

Render = Callable[[dict[str, Any]], str]
"""Renders a call with the given arguments."""

_KEY_A, _KEY_B, _KEY_C = PLAIN_ARGUMENTS
_FIRST, _SECOND, _NUMBER = map(str, PLAIN_ARGUMENTS.values())
_ARGUMENTS = re.compile(
    f"(.*?){_KEY_A}(.*?){_FIRST}(.*?){_KEY_B}.*?{_SECOND}.*?{_KEY_C}(.*?){_NUMBER}(.*)", re.DOTALL
)


class _Gaps(NamedTuple):
    """The texts around the keys and the values."""

    before: str
    to_string: str
    """The text from a key to a string."""
    to_key: str
    """The text from a string to the next key."""
    to_number: str
    after: str
    """The text after the number, which is the last value."""


class Found(NamedTuple):
    syntax: Literals | Tags | Elements
    before: str
    """The call's text before its arguments."""
    after: str


def derive_arguments(call: str, render: Render) -> Found | None:
    """Find the syntax in the text of a `call` with `PLAIN_ARGUMENTS`."""
    if not (match := _ARGUMENTS.match(call)):
        return None
    gaps = _Gaps(*match.groups())
    if _KEY_A in gaps.to_key:
        return _elements(gaps, render)
    quote = gaps.to_string.removeprefix(gaps.to_number)
    if quote and gaps.to_string.startswith(gaps.to_number) and gaps.to_key.startswith(quote):
        unquoted = gaps._replace(to_string=gaps.to_number, to_key=gaps.to_key.removeprefix(quote))
        return _literals(gaps, quote, render) or _tags(unquoted, render, quotes_strings=True)
    return _tags(gaps, render)


def _literals(gaps: _Gaps, quote: str, render: Render) -> Found | None:
    key_quote = quote if gaps.to_number.startswith(quote) else ""
    before = gaps.before.removesuffix(key_quote).rstrip()
    after = gaps.after.lstrip()
    brackets = before[-1:] + after[:1]
    if brackets not in ("{}", "()"):
        return None
    assign = _with_one_space(gaps.to_number.removeprefix(key_quote))
    comma = _with_one_space(gaps.to_key.removeprefix(quote).removesuffix(key_quote))
    probe = render({_KEY_B: True, _KEY_A: 0})
    syntax = replace(
        PYTHON if brackets == "()" else JSON,
        assign=assign,
        comma=comma,
        constants=(PYTHON if "True" in probe else JSON).constants,
        sorts_keys=probe.find(_KEY_A) < probe.find(_KEY_B),
    )
    if brackets == "{}":
        syntax = replace(syntax, colon=assign, bare_keys="never" if key_quote else "always")
    if quote == "'":
        syntax = replace(syntax, quotes=PYTHON.quotes)
    elif quote != '"':
        syntax = replace(syntax, raw_quote=quote)
    return Found(syntax, before[:-1], after[1:]) if assign and comma.strip() == "," else None


def _with_one_space(text: str) -> str:
    return text.strip() + (" " if text[-1:].isspace() else "")


def _tags(gaps: _Gaps, render: Render, quotes_strings: bool = False) -> Found | None:
    opener = shared_end(gaps.before, gaps.to_key).lstrip()
    closer = gaps.to_key.removesuffix(opener)
    middle = gaps.to_string
    integer_type = "integer"
    if gaps.to_number != middle:
        start = shared_start(middle, gaps.to_number)
        end = shared_end(middle.removeprefix(start), gaps.to_number.removeprefix(start))
        label, integer_type = (
            text.removeprefix(start).removesuffix(end) for text in (middle, gaps.to_number)
        )
        if (field := {"true": "{is_string}", "string": "{type}"}.get(label)) is None:
            return None
        middle = start + field + end
    # Punctuation alone cannot end bare text, since too many values hold it.
    if not (middle.strip() and MARK.search(closer) and gaps.after.startswith(closer.rstrip())):
        return None
    has_cdata = CDATA[0] in render({_KEY_A: "<&\n"})
    tags = Tags(f"{opener}{{key}}{middle}{{value}}{closer}", has_cdata, quotes_strings)
    if "{type}" in middle:
        tags = replace(tags, integer_type=integer_type)
    return Found(tags, gaps.before.removesuffix(opener), _after(gaps.after, closer))


def _elements(gaps: _Gaps, render: Render) -> Found | None:
    key_closer = gaps.to_string
    closer, _, rest = gaps.to_key.partition(_KEY_A + key_closer)
    opener = rest.lstrip()
    if not (opener and closer.strip() and key_closer.strip() and gaps.before.endswith(opener)):
        return None
    separator = rest.removesuffix(opener)
    elements = Elements(opener=opener, closer=closer, key_closer=key_closer, separator=separator)
    listed = render({_KEY_A: [_FIRST]}).partition(elements.opening_tag(_KEY_A))[2]
    if item := re.match(rf"\s*{re.escape(opener)}([-\w]+){re.escape(key_closer + _FIRST)}", listed):
        elements = replace(elements, item=item[1])
    after = _after(gaps.after, elements.closing_tag(_KEY_C) + separator)
    return Found(elements, gaps.before.removesuffix(opener), after)


def _after(text: str, closer: str) -> str:
    """Remove the last argument's closer, and as much of the whitespace after it as is there."""
    return text.removeprefix(closer if text.startswith(closer) else closer.rstrip())
