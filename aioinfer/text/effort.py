"""Translates a request's reasoning effort into the variables and levels that a template has.

The APIs use two variables, `reasoning_effort` and `enable_thinking`. The template's own variables
are found by rendering one message with each candidate, and seeing which of them change the prompt.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

EFFORT = "reasoning_effort"
ENABLE = "enable_thinking"
LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

Render = Callable[[dict[str, Any]], str]
"""Renders a prompt with the given variables. Returns "" if the template refuses them."""

_JINJA_CODE = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_VARIABLE_NAME = re.compile(r"(?<![\w.'\"</])[a-z_]*(?:think|reason|effort)[a-z_]*")
_NEGATED = re.compile(r"(^|_)(no|disable|skip)")
_MODES = (("enabled", "disabled"), ("thinking", "chat"), ("think", "no_think"), ("on", "off"))
_UNKNOWN_LEVEL = "probelevel"


class Switch(NamedTuple):
    """A template variable that turns thinking on or off, and its two values."""

    name: str
    on: object
    off: object


@dataclass(frozen=True)
class EffortControls:
    """The variables by which one template controls thinking."""

    switch: Switch | None = None
    level_name: str = EFFORT
    """The variable that takes one of `levels`."""
    levels: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: str, render: Render) -> Self:
        """Probe a template.

        The candidates are the names in its `source` that are about thinking.
        """
        found = _VARIABLE_NAME.findall(" ".join(_JINJA_CODE.findall(source)))
        names = list(dict.fromkeys([ENABLE, EFFORT, *found]))
        switch = _find_switch([name for name in names if "effort" not in name], source, render)
        thinking = {switch.name: switch.on} if switch else {}
        for name in names:
            if "effort" in name and (levels := _find_levels(name, thinking, source, render)):
                return cls(switch, name, levels)
        return cls(switch)

    def translate(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Add the template's own variables for an effort. One that is already given wins."""
        effort = variables.get(EFFORT)
        enabled = variables.get(ENABLE)
        if effort == "none" and enabled is None:
            enabled = False
        translated: dict[str, Any] = {}
        if self.switch and isinstance(enabled, bool):
            translated[self.switch.name] = self.switch.on if enabled else self.switch.off
        if enabled is False and not self.switch and (effort is None or "none" in self.levels):
            effort = "none"
        if self.levels and effort in LEVELS:
            translated[self.level_name] = self._nearest(effort)
        merged = translated | variables
        if EFFORT in translated:  # the template shares the API's name, but has its own levels
            merged[EFFORT] = translated[EFFORT]
        return merged

    def _nearest(self, effort: str) -> str:
        """Return the nearest level, or the higher of two. A request to think never gets `none`."""
        levels = [level for level in self.levels if level != "none" or effort == "none"]
        wanted = LEVELS.index(effort)
        return min(
            reversed(levels), key=lambda level: abs(LEVELS.index(level) - wanted), default=effort
        )


def is_about_effort(variable: str) -> bool:
    return _VARIABLE_NAME.fullmatch(variable) is not None


def _find_switch(names: list[str], source: str, render: Render) -> Switch | None:
    """Find the first variable whose two values change the prompt by more than their own text."""
    modes = [pair for pair in _MODES if any(_has_literal(source, mode) for mode in pair)]
    for name in names:
        flags = (False, True) if _NEGATED.search(name) else (True, False)
        pairs: list[tuple[object, object]] = [(-1, 0)] if "budget" in name else [flags, *modes]
        for on, off in pairs:
            thinking = render({name: on})
            direct = render({name: off})
            is_only_printed = thinking.replace(str(on), "") == direct.replace(str(off), "")
            if thinking and direct and thinking != direct and not is_only_printed:
                return Switch(name, on, off)
    return None


def _find_levels(
    name: str, thinking: dict[str, Any], source: str, render: Render
) -> tuple[str, ...]:
    """Find the levels that the variable `name` has, by comparing each with an unknown word."""
    unknown = render(thinking | {name: _UNKNOWN_LEVEL})
    prompts = {level: render(thinking | {name: level}) for level in LEVELS}
    # The gpt-oss template prints any word, and the model was trained on these three.
    if _UNKNOWN_LEVEL in unknown.lower():
        levels = {"low", "medium", "high"} | {
            level for level in LEVELS if _has_literal(source, level)
        }
    else:
        levels = {level for level, prompt in prompts.items() if prompt and prompt != unknown}
        # All other words fall back to one default level, which the prompt may name.
        if levels and unknown:
            words = set(re.findall("[a-z]+", unknown.lower()))
            named = {level for level in LEVELS if level in words and _has_literal(source, level)}
            levels |= named - levels or {"medium"}
    return tuple(level for level in LEVELS if level in levels)


def _has_literal(source: str, word: str) -> bool:
    return f"'{word}'" in source or f'"{word}"' in source
