"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class _Stop:
    """Knuth, Morris and Pratt's search, whose table grows only as far as the text has matched."""

    __slots__ = ("_borders", "matched", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self.matched = 0
        """How much of it the text so far ends with."""
        self._borders = [0, 0]  # for each length, its longest proper prefix that is a suffix too

    def end_in(self, text: str) -> int | None:
        """Where its first match ends."""
        at = 0 if self.matched else text.find(self.text[0])
        while 0 <= at < len(text):
            self.matched = self._after(self.matched, text[at])
            at += 1
            if self.matched == len(self.text):
                return at
            if self.matched == len(self._borders):
                self._borders.append(self._after(self._borders[-1], self.text[self.matched - 1]))
            if not self.matched:
                at = text.find(self.text[0], at)
        return None

    def _after(self, matched: int, character: str) -> int:
        while matched and self.text[matched] != character:
            matched = self._borders[matched]
        return matched + (self.text[matched] == character)


class StopFinder:
    """However the text is cut, the same text is let through and the same stop is found."""

    __slots__ = ("_include", "_stops", "found", "held", "is_active")

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops = [*map(_Stop, stops)]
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
        before, stops = len(self.held), self._stops
        matches = [(before + end, -len(x.text)) for x in stops if (end := x.end_in(text))]
        text = self.held + text
        if matches or is_last:
            for stop in stops:
                stop.matched = 0
        if matches:
            end, back = min(matches)
            self.found, self.held = text[end + back : end], ""
            return text[: end if self._include else end + back]
        certain = len(text) - max(stop.matched for stop in stops)
        self.held = text[certain:]
        return text[:certain]
