"""Matches the names of modules as PEFT does, against untrusted regular expressions.

`re` cannot be interrupted and holds the GIL, so it runs only patterns that cannot backtrack.
"""

import math
import re
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TypeVar

import regex  # type: ignore[import-untyped]

T = TypeVar("T")

_MAX_LENGTH = 4096
_MAX_COPIES = 4096
_MATCH_SECONDS = 0.5
_TOTAL_SECONDS = 3
_PLAIN = re.compile(r"\^?(?:[\w.]|\\\.)*\$?")


class PatternError(Exception):
    """A pattern cannot be used. The message is a clause, for the caller to put in a sentence."""


def look_up(values: Mapping[str, T], modules: Collection[str], default: T) -> dict[str, T]:
    """For each module, the value of the first pattern that matches its name from a dot onwards."""
    found: dict[str, T] = {}
    deadline = time.thread_time() + _TOTAL_SECONDS
    left = list(modules)
    for pattern, value in values.items():
        try:
            matches = _compile(pattern)
            for module in left:
                if matches(module):
                    found[module] = value
                if time.thread_time() > deadline:
                    raise TimeoutError
        except TimeoutError:
            raise PatternError(f"{pattern!r:.80} takes too long to match. Simplify it") from None
        if not (left := [module for module in left if module not in found]):
            break
    return found | {module: values.get(module, default) for module in left}


def _compile(pattern: str) -> Callable[[str], object]:
    if len(pattern) > _MAX_LENGTH or _copies(pattern) > _MAX_COPIES:
        raise PatternError(f"{pattern!r:.80} is too long or repeats too much. Simplify it")
    whole = rf"(.*\.)?({pattern})$"
    try:
        compiled = re.compile(whole)  # PEFT's engine decides what is valid
        if _PLAIN.fullmatch(pattern):
            return compiled.match
        bounded = regex.compile(whole, cache_pattern=False)
    except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
        reason = getattr(error, "msg", "it is nested too deeply")
        raise PatternError(f"{pattern!r:.80} is not a regular expression: {reason}") from None
    return partial(bounded.match, timeout=_MATCH_SECONDS, concurrent=True)


def _copies(pattern: str) -> int:
    """Bound how often `regex` will unroll a repeated group, since compiling has no time limit."""
    counts = [re.sub(r"\D", "", count) for count in re.findall(r"\{([^{},]*)", pattern)]
    return math.prod(int(count[:12] or 0) + 1 for count in counts) << pattern.count("+")
