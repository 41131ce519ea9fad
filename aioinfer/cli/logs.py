"""One line for each event on stderr: for a person, for the journal, or as JSON."""

import logging
import os
import sys
from datetime import UTC, datetime

import orjson

_SYSLOG_LEVELS = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}
# So that no text from a user can forge a line or steer a terminal.
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}
_JSON_ESCAPES = {code: f"\\u{code:04x}" for code in _ESCAPES}  # orjson leaves those from 127 up


class _Formatter(logging.Formatter):
    def __init__(self, style: str, rank: int) -> None:
        super().__init__()
        self._as = style
        self._rank = rank

    def format(self, record: logging.LogRecord) -> str:
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as == "json":
            fields = {
                "time": datetime.fromtimestamp(record.created, UTC),
                "level": record.levelname.lower(),
                "rank": self._rank,
                "message": record.getMessage().encode(errors="backslashreplace").decode(),
                **getattr(record, "fields", {}),
            }
            line = orjson.dumps(fields | ({"traceback": trace} if trace else {})).decode()
            return line.translate(_JSON_ESCAPES)

        if self._as == "journal":  # it adds the time itself
            prefix = f"<{_SYSLOG_LEVELS.get(record.levelno, 3)}>"
        else:
            level = f"{record.levelname} " if record.levelno != logging.INFO else ""
            prefix = f"{self.formatTime(record, '%m-%d %H:%M:%S')} {level}"
        if self._rank:
            prefix += f"[rank {self._rank}] "
        lines = [record.getMessage(), *trace.splitlines()]
        return "\n".join(prefix + line.translate(_ESCAPES) for line in lines)


def configure_logging(level: str, style: str, rank: int = 0) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Formatter("journal" if style == "text" and _to_journal() else style, rank)
    )
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, _number(level)), force=True)
    logging.getLogger("aioinfer").setLevel(_number(level))
    logging.captureWarnings(True)


def _number(level: str) -> int:
    return logging.getLevelNamesMapping()[level.upper()]


def _to_journal() -> bool:
    if "JOURNAL_STREAM" not in os.environ:
        return False
    status = os.fstat(sys.stderr.fileno())
    return os.environ["JOURNAL_STREAM"] == f"{status.st_dev}:{status.st_ino}"
