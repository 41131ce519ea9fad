"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class _Stop:
    """Searches for one stop string by Knuth-Morris-Pratt, and builds the table only as needed."""

    __slots__ = ("_borders", "matched", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self.matched = 0
        """The length of the stop string's longest prefix that the text so far ends with."""
        # For each prefix of the stop string, the length of its longest proper prefix that is also
        # its suffix.
        self._borders = [0, 0]

    def end_in(self, text: str) -> int | None:
        """Consume the next piece of text. Return the offset in it where a match ends, if any."""
        position = 0 if self.matched else text.find(self.text[0])
        while 0 <= position < len(text):
            self.matched = self._advance(self.matched, text[position])
            position += 1
            if self.matched == len(self.text):
                return position
            if self.matched == len(self._borders):
                self._borders.append(self._advance(self._borders[-1], self.text[self.matched - 1]))
            if not self.matched:
                position = text.find(self.text[0], position)
        return None

    def _advance(self, matched: int, character: str) -> int:
        while matched and self.text[matched] != character:
            matched = self._borders[matched]
        return matched + 1 if self.text[matched] == character else 0


class StopFinder:
    """Finds the first stop string. The result does not depend on how the text is split."""

    __slots__ = ("_include", "_stops", "found", "held", "is_active")

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops = [*map(_Stop, stops)]
        self._include = include
        self.held = ""
        """Text that is held back because it may be the start of a stop string."""
        self.found: str | None = None
        self.is_active = True
        """False while the reply is shorter than `min_tokens`."""

    def feed(self, text: str, is_last: bool = False) -> str:
        """Return the text that is now safe to send."""
        if not self.is_active:
            return text
        stops = self._stops
        # The match that ends first wins, and of those the longest.
        matches = [(end, -len(stop.text)) for stop in stops if (end := stop.end_in(text))]
        text = self.held + text
        if matches or is_last:
            for stop in stops:
                stop.matched = 0
        if matches:
            end, negative_length = min(matches)
            end += len(self.held)
            start = end + negative_length
            self.found = text[start:end]
            self.held = ""
            return text[: end if self._include else start]
        safe_length = len(text) - max(stop.matched for stop in stops)
        self.held = text[safe_length:]
        return text[:safe_length]
