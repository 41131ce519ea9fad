"""One line for each event on stderr: for a person, for the journal, or as JSON."""

import logging
import os
import select
import sys
import threading
from datetime import UTC, datetime

import orjson

from aioinfer.base.log_context import MODEL_NAME

_MAX_UNWRITTEN = 1 << 20  # bytes
_WARNING_WAIT = 0.05  # seconds
_EXIT_WAIT = 1.0
_SYSLOG_LEVELS = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}
# Control characters are escaped, so that no user's text can forge a line or steer a terminal.
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}
_JSON_ESCAPES = {code: f"\\u{code:04x}" for code in _ESCAPES}  # orjson leaves those from 127 up


class _Formatter(logging.Formatter):
    def __init__(self, style: str, rank: int) -> None:
        super().__init__()
        self._output = style
        self._rank = rank

    def format(self, record: logging.LogRecord) -> str:
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        model = MODEL_NAME.get()
        if self._output == "json":
            fields = {
                "time": datetime.fromtimestamp(record.created, UTC),
                "level": record.levelname.lower(),
                "rank": self._rank,
                "message": record.getMessage().encode(errors="backslashreplace").decode(),
                **({"model": model} if model else {}),
                **getattr(record, "fields", {}),
            }
            line = orjson.dumps(fields | ({"traceback": trace} if trace else {})).decode()
            return line.translate(_JSON_ESCAPES)

        if self._output == "journal":  # the journal adds the time itself
            prefix = f"<{_SYSLOG_LEVELS.get(record.levelno, 3)}>"
        else:
            level = f"{record.levelname} " if record.levelno != logging.INFO else ""
            prefix = f"{self.formatTime(record, '%m-%d %H:%M:%S')} {level}"
        if self._rank:
            prefix += f"[rank {self._rank}] "
        if model:
            prefix += f"[{model.translate(_ESCAPES)}] "
        lines = [record.getMessage(), *trace.splitlines()]
        return "\n".join(prefix + line.translate(_ESCAPES) for line in lines)


class _Writer(logging.Handler):
    """Writes on a thread of its own, so that a reader who has stopped holds up nothing."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._fd = fd
        self._changed = threading.Condition()
        self._unwritten = bytearray()
        self._dropped = 0
        self._is_open = True
        self._is_stuck = False
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        line = self._line(record)
        with self._changed:
            if len(self._unwritten) > _MAX_UNWRITTEN:
                self._dropped += 1
            else:
                self._unwritten += line
                self._changed.notify_all()
        if record.levelno >= logging.WARNING:  # a crash may be next
            self._wait(_WARNING_WAIT)

    def flush(self) -> None:
        self._is_stuck = False
        self._wait(_EXIT_WAIT)

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify_all()
        super().close()

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _wait(self, seconds: float) -> None:
        with self._changed:
            if not self._is_stuck:
                self._is_stuck = not self._changed.wait_for(lambda: not self._unwritten, seconds)

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten or not self._is_open)
                if not self._unwritten:
                    return
                # Write whole lines of up to PIPE_BUF bytes, which never mix with another rank's.
                size = self._unwritten.rfind(b"\n", 0, select.PIPE_BUF) + 1
                piece = self._unwritten[: size or self._unwritten.index(b"\n") + 1]
            try:
                written = os.write(self._fd, piece)
            except OSError:  # there is nowhere to say so
                written = len(piece)
            with self._changed:
                del self._unwritten[:written]
                if self._dropped and not self._unwritten:
                    message = (
                        f"{self._dropped} lines were dropped, since the log was not being read."
                    )
                    note = {"msg": message, "levelno": logging.WARNING, "levelname": "WARNING"}
                    self._unwritten += self._line(logging.makeLogRecord(note))
                    self._dropped = 0
                if not self._unwritten:
                    self._is_stuck = False
                self._changed.notify_all()


def configure_logging(level: str, style: str, rank: int = 0) -> None:
    handler = _Writer(2)
    handler.setFormatter(
        _Formatter("journal" if style == "text" and _to_journal() else style, rank)
    )
    flush_logs()
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, _number(level)), force=True)
    logging.getLogger("aioinfer").setLevel(_number(level))
    logging.captureWarnings(True)


def flush_logs() -> None:
    """Write out the log before an exit or an exec, unless its reader has stopped reading."""
    for handler in logging.getLogger().handlers:
        handler.flush()


def _number(level: str) -> int:
    return logging.getLevelNamesMapping()[level.upper()]


def _to_journal() -> bool:
    if "JOURNAL_STREAM" not in os.environ:
        return False
    status = os.fstat(sys.stderr.fileno())
    return os.environ["JOURNAL_STREAM"] == f"{status.st_dev}:{status.st_ino}"
