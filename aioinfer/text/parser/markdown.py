"""Tells whether a reply's text is inside Markdown code, where a call is only shown."""

import re

_DELIMITER_OR_NEWLINE = re.compile(
    r"(?P<run>`+|^[ \t]*~{3,})(?P<ends_line>[ \t\r]*$)?|\n", re.MULTILINE
)
MIN_FENCE_LENGTH = 3
_TAIL_CHARACTERS = 256


class CodeTracker:
    """Tracks code spans and fences in the text since the last call.

    To keep tokens cheap, their text is only appended to `unread`, which is scanned at the next
    mark.
    """

    def __init__(self) -> None:
        self.unread: list[str] = []
        self.tail = ""
        """The end of the text, as of the last `catch_up`."""
        self._delimiter = ""  # the backticks or tildes that opened the current code, if any
        self._is_first_line = False

    @property
    def is_in_code(self) -> bool:
        return bool(self._delimiter)

    def catch_up(self) -> None:
        """Scan `unread`. Call this only at a mark, so that no run of backticks is split in two."""
        text = "".join(self.unread)
        self.unread.clear()
        self.tail = (self.tail + text)[-_TAIL_CHARACTERS:]
        for match in _DELIMITER_OR_NEWLINE.finditer(text):
            if match["run"] is None:
                self._is_first_line = False
                if len(self._delimiter) < MIN_FENCE_LENGTH:  # inline code ends with its line
                    self._delimiter = ""
            elif not self._delimiter:
                self._delimiter = match["run"].lstrip()
                self._is_first_line = True
            elif self._closes(match["run"].lstrip(), match["ends_line"] is not None):
                self._delimiter = ""

    def _closes(self, run: str, ends_line: bool) -> bool:
        if self._is_first_line:
            return run == self._delimiter
        return ends_line and run.startswith(self._delimiter)
