"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """However the text is cut, the same text is let through and the same stop is found."""

    __slots__ = ("_include", "_stops", "found", "held", "is_active")

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops = stops
        self._include = include
        self.held = ""
        """Text that may yet become a stop."""
        self.found: str | None = None
        self.is_active = True
        """False while the reply is shorter than `min_tokens`."""

    def feed(self, text: str, is_last: bool = False) -> str:
        """Return the text that is now certain."""
        if not self.is_active:
            return text
        text = self.held + text
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found, self.held = text[start:end], ""
            return text[: end if self._include else start]
        certain = len(text) if is_last else min(_start_of_partial(text, x) for x in self._stops)
        self.held = text[certain:]
        return text[:certain]


def _start_of_partial(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
