"""Tells whether a reply's text is inside Markdown code, where a call is only shown."""

import re

_SIGNS = re.compile(r"(?P<run>`+|^[ \t]*~{3,})(?P<ends_line>[ \t\r]*$)?|\n", re.MULTILINE)
_MIN_FENCE = 3
_TAIL = 256  # characters


class Prose:
    """The text since the last call. Each token only adds to a list, which is read at a mark."""

    def __init__(self) -> None:
        self.unread: list[str] = []
        self.tail = ""
        """The end of the text, as of the last `catch_up`."""
        self._run = ""  # of backticks or tildes, which opened the code that is still open
        self._is_first_line = False

    @property
    def is_in_code(self) -> bool:
        return bool(self._run)

    def catch_up(self) -> None:
        """Call this only before a mark, so that no run of backticks is read in two parts."""
        text = "".join(self.unread)
        self.unread.clear()
        self.tail = (self.tail + text)[-_TAIL:]
        for sign in _SIGNS.finditer(text):
            if sign["run"] is None:
                self._is_first_line = False
                if len(self._run) < _MIN_FENCE:  # a stray backtick spoils only its own line
                    self._run = ""
            elif not self._run:
                self._run = sign["run"].lstrip()
                self._is_first_line = True
            elif self._closes(sign["run"].lstrip(), sign["ends_line"] is not None):
                self._run = ""

    def _closes(self, run: str, ends_line: bool) -> bool:
        if self._is_first_line:
            return run == self._run
        return ends_line and run.startswith(self._run)
