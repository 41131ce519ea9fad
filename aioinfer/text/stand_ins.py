"""Placeholders for what a chat template would misspell or misplace, replaced after rendering."""

import re
import secrets
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StandIns:
    null: int = field(default_factory=lambda: 10**17 + secrets.randbelow(10**17))
    """Stands for JSON's null, which some templates print as None. All print a number as it is."""

    def with_nulls(self, value: Any) -> Any:
        """Replace every None in a JSON value by the stand-in."""
        if isinstance(value, dict):
            return {key: self.with_nulls(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.with_nulls(item) for item in value]
        return self.null if value is None else value

    def name_with_text(self, name: str, text: str) -> str:
        """Hide `text` in a call's name. `resolve` later moves it to just before the call."""
        return f"{self.null}({text}{self.null}){name}"

    def resolve(self, prompt: str, call_head: str) -> str:
        """Replace the stand-ins. `call_head` is what the template writes before a call's name."""
        if str(self.null) not in prompt:
            return prompt
        carried = re.compile(rf"(?s)({re.escape(call_head)})?{self.null}\((.*?){self.null}\)")
        # The template repeats a call's name beside its result, and there the text is dropped.
        prompt = carried.sub(lambda found: found[2] + found[1] if found[1] else "", prompt)
        return prompt.replace(str(self.null), "null")
