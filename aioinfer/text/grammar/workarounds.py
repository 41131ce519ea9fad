"""Rewrites what llguidance accepts, but then enforces wrongly or cannot follow to its end.

`allOf` can merge any two parts of a schema, so each rewrite looks at all of them.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction

from llguidance import LLMatcher, LLTokenizer

from aioinfer.text.grammar.lark import one_of
from aioinfer.text.grammar.raw_strings import pattern_terminal
from aioinfer.text.grammar.scalars import is_number
from aioinfer.text.json_schema import Schema

_SMALLEST_STEP = 1e-15


def exclude_whole_bounds(nodes: Sequence[Schema]) -> None:
    """Add an inclusive bound beside an exclusive integer one, if the range is shorter than 1.

    llguidance admits the excluded integer in such a range: 0 in (0, 0.5], for example.
    """
    sides = (
        (1, "exclusiveMinimum", "minimum", ("maximum", "exclusiveMaximum")),
        (-1, "exclusiveMaximum", "maximum", ("minimum", "exclusiveMinimum")),
    )
    for sign, exclusive, inclusive, opposites in sides:
        limits = sorted(sign * x[key] for x in nodes for key in opposites if is_number(x.get(key)))
        for node in nodes:
            if not is_number(node.get(exclusive)) or (bound := sign * node[exclusive]) % 1:
                continue
            index = bisect_right(limits, bound)
            if index < len(limits) and limits[index] < bound + 1:
                above = max(math.nextafter(bound, math.inf), bound + _SMALLEST_STEP)
                node[inclusive] = sign * max(above, sign * node.get(inclusive, sign * above))


def make_multiples_whole(nodes: Sequence[Schema]) -> None:
    """Give every integer a whole `multipleOf`, if the schema has one such as 0.7 anywhere.

    llguidance does not notice when a range has no integer that is a multiple of a fraction. It
    merges two steps into their least common multiple, which is whole if either step is.
    """
    fractional = (node for node in nodes if isinstance(node.get("multipleOf"), float))
    if all(_whole_step(node) == 1 for node in fractional):  # every integer fits a step such as 0.01
        return
    for node in nodes:
        types = node.get("type")
        types = types if isinstance(types, list) else [types]
        if "integer" in types and "number" not in types:
            node["multipleOf"] = _whole_step(node)


def _whole_step(node: Schema) -> int:
    """Return the smallest positive integer that is a multiple of the node's `multipleOf`."""
    return Fraction(str(node.get("multipleOf", 1))).numerator


def name_patterned_keys(
    nodes: Sequence[Schema], names: Collection[str], spend: Callable[[int], None]
) -> None:
    """Turn a pattern that matches nothing but some of `names` into properties of those names.

    After the named properties, llguidance would offer a comma for one more key of the pattern,
    though none is left. `spend` is called with the number of names that are tried.
    """
    for node in nodes:
        patterns = node.get("patternProperties", {})
        for pattern in list(patterns):
            spend(len(names))
            if (keys := _only_matches(pattern, names)) is not None:
                values = patterns.pop(pattern)
                properties = node.setdefault("properties", {})
                for key in keys:
                    properties[key] = {"allOf": [properties.get(key, True), values]}
        if not patterns:
            node.pop("patternProperties", None)


def _only_matches(pattern: str, names: Collection[str]) -> list[str] | None:
    """Return the names that the pattern matches, or None if it matches any other string."""
    tokenizer = LLTokenizer("byte")
    terminal = pattern_terminal(pattern)
    matcher = LLMatcher(tokenizer, f"start: {terminal}", log_level=0)
    if matcher.is_error():
        return None
    keys = []
    for name in sorted(names):
        tokens = [*name.encode(), tokenizer.eos_token]
        if matcher.validate_tokens(tokens) == len(tokens):
            keys.append(name)
    rest = f"{terminal} & ~{one_of(keys)}" if keys else terminal
    others = LLMatcher(tokenizer, f"start: KEY\nKEY: {rest}", log_level=0)
    others.compute_bitmask()
    return keys if others.is_error() else None
