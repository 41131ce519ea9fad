"""A batch's output, which is also all of its state: each result is a line, written as it comes."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Self

import msgspec
from msgspec import Raw, Struct

from aioinfer.cli.batch.lines import ID_PREFIX, Line
from aioinfer.errors import ConfigError, UnavailableError
from aioinfer.http.core.errors import describe

_START = b'{"id":"' + ID_PREFIX.encode()


class _Response(Struct):
    status_code: int
    request_id: str
    body: Raw


class _Error(Struct):
    code: str
    message: str
    line: int


class _Result(Struct):
    id: str
    custom_id: str | int | None
    response: _Response | None
    error: _Error | None


class Results:
    """The output file. An earlier run's successes are kept, and its failures are tried again."""

    def __init__(self, path: Path, ids: Container[str]) -> None:
        self._path = path.resolve()
        self._ids = ids
        self._files = ExitStack()
        self.done: set[str] = set()

    def __enter__(self) -> Self:
        if self._path.exists() and not self._path.is_file():
            raise ConfigError(f"{self._path} is not a file, and a batch resumes from its results.")
        with self._writing(), ExitStack() as files:
            self._file = self._lock(files.enter_context(self._path.open("a+b")))
            if sum(map(len, self._successes())) < os.fstat(self._file.fileno()).st_size:
                self._file = files.enter_context(self._without_failures())
            self._files = files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._writing(), self._files:
            os.fsync(self._file.fileno())

    def succeed(self, line: Line, body: object) -> None:
        self._write(_Result(line.id, line.custom_id, _response(line, 200, body), None))

    def fail(self, line: Line, error: Exception) -> None:
        status, body = describe(error)
        response = None if line.problem else _response(line, status, body)
        code = body.error.code or ("invalid_request" if status < 500 else "server_error")
        reason = _Error(code, body.error.message, line.number)
        self._write(_Result(line.id, line.custom_id, response, reason))

    def _write(self, result: _Result) -> None:
        with self._writing():
            self._file.write(msgspec.json.encode(result) + b"\n")
            self._file.flush()

    def _successes(self) -> Iterator[bytes]:
        self._file.seek(0)
        self.done.clear()
        for number, text in enumerate(self._file, 1):
            if not text.endswith(b"\n") and _START.startswith(text[: len(_START)].rstrip(b"\0")):
                return  # the last line was cut short when a run was killed
            try:
                result = msgspec.json.decode(text, type=_Result)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                raise self._foreign(number, "is not a batch's result") from None
            if result.error is None:
                if result.id not in self._ids:
                    raise self._foreign(number, "answers another request, or another model")
                self.done.add(result.id)
                yield text

    def _without_failures(self) -> IO[bytes]:
        """Replace the file atomically with a copy of its successes, and return the open copy."""
        fd, name = tempfile.mkstemp(dir=self._path.parent, prefix=f".{self._path.name}.")
        copy = self._lock(os.fdopen(fd, "wb"))
        try:
            copy.writelines(self._successes())
            copy.flush()
            os.fsync(fd)
            shutil.copymode(self._path, name)
            Path(name).replace(self._path)
        finally:
            Path(name).unlink(missing_ok=True)
        return copy

    def _lock(self, file: IO[bytes]) -> IO[bytes]:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UnavailableError(f"Another batch is writing {self._path}.") from None
        return file

    def _foreign(self, number: int, why: str) -> ConfigError:
        return ConfigError(f"{self._path}, line {number} {why}. Remove it, or give -o a new file.")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"{self._path} cannot be written: {error.strerror}.") from None


def _response(line: Line, status: int, body: object) -> _Response:
    return _Response(status, line.id.removeprefix(ID_PREFIX), Raw(msgspec.json.encode(body)))
