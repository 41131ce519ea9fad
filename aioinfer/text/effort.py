"""Translates a request's reasoning effort into the variables and levels that a template has.

The APIs ask in two variables, `reasoning_effort` and `enable_thinking`. A template's own are found
by rendering one message with each candidate, and seeing which of them change the prompt.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

EFFORT, ENABLE = "reasoning_effort", "enable_thinking"
LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

Render = Callable[[dict[str, Any]], str]
"""From variables to a prompt, which is empty if the template refuses them."""

_CODE = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_NAME = re.compile(r"(?<![\w.'\"</])[a-z_]*(?:think|reason|effort)[a-z_]*")
_NEGATED = re.compile(r"(^|_)(no|disable|skip)")
_MODES = (("enabled", "disabled"), ("thinking", "chat"), ("think", "no_think"), ("on", "off"))
_UNKNOWN_LEVEL = "probelevel"


class Switch(NamedTuple):
    name: str
    on: object
    off: object


@dataclass(frozen=True)
class EffortControls:
    switch: Switch | None = None
    level_name: str = EFFORT
    levels: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: str, render: Render) -> Self:
        found = _NAME.findall(" ".join(_CODE.findall(source)))
        names = list(dict.fromkeys([ENABLE, EFFORT, *found]))
        switch = _find_switch([name for name in names if "effort" not in name], source, render)
        thinking = {switch.name: switch.on} if switch else {}
        for name in names:
            if "effort" in name and (levels := _find_levels(name, thinking, source, render)):
                return cls(switch, name, levels)
        return cls(switch)

    def translate(self, variables: dict[str, Any]) -> dict[str, Any]:
        """A variable that is given under the template's own name is left as it is."""
        effort, enabled = variables.get(EFFORT), variables.get(ENABLE)
        if effort == "none" and enabled is None:
            enabled = False
        own: dict[str, Any] = {}
        if self.switch and isinstance(enabled, bool):
            own[self.switch.name] = self.switch.on if enabled else self.switch.off
        if enabled is False and not self.switch and (effort is None or "none" in self.levels):
            effort = "none"
        if self.levels and effort in LEVELS:
            own[self.level_name] = self._nearest(effort)
        return own | variables | ({EFFORT: own[EFFORT]} if EFFORT in own else {})

    def _nearest(self, effort: str) -> str:
        """A tie goes to the higher level, and a request to think never becomes `none`."""
        levels = [level for level in self.levels if level != "none" or effort == "none"]
        wanted = LEVELS.index(effort)
        return min(reversed(levels), key=lambda x: abs(LEVELS.index(x) - wanted), default=effort)


def is_about_effort(variable: str) -> bool:
    return _NAME.fullmatch(variable) is not None


def _find_switch(names: list[str], source: str, render: Render) -> Switch | None:
    modes = [pair for pair in _MODES if any(_has_literal(source, mode) for mode in pair)]
    for name in names:
        flags = (False, True) if _NEGATED.search(name) else (True, False)
        pairs: list[tuple[object, object]] = [(-1, 0)] if "budget" in name else [flags, *modes]
        for on, off in pairs:
            thinking, direct = render({name: on}), render({name: off})
            is_only_printed = thinking.replace(str(on), "") == direct.replace(str(off), "")
            if thinking and direct and thinking != direct and not is_only_printed:
                return Switch(name, on, off)
    return None


def _find_levels(
    name: str, thinking: dict[str, Any], source: str, render: Render
) -> tuple[str, ...]:
    unknown = render(thinking | {name: _UNKNOWN_LEVEL})
    prompts = {level: render(thinking | {name: level}) for level in LEVELS}
    if _UNKNOWN_LEVEL in unknown.lower():  # gpt-oss prints any word, and was trained on these three
        levels = {"low", "medium", "high"} | {x for x in LEVELS if _has_literal(source, x)}
    else:
        levels = {level for level, prompt in prompts.items() if prompt and prompt != unknown}
        if levels and unknown:  # every other word gives one more level, which the prompt may name
            words = set(re.findall("[a-z]+", unknown.lower()))
            named = {x for x in LEVELS if x in words and _has_literal(source, x)}
            levels |= named - levels or {"medium"}
    return tuple(level for level in LEVELS if level in levels)


def _has_literal(source: str, word: str) -> bool:
    return f"'{word}'" in source or f'"{word}"' in source
