"""Runs a part in a process of its own, so that a crash, a hang or a CUDA fault ends only that part.

The part writes each row to a file as a line of JSON, so the rows before a fault are kept.
"""

import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from bench import ROOT
from bench.gpu.parts import Options, Part
from bench.report import Row

_KILL_SECONDS = 3  # a process that is stuck in the driver may never be reaped
_POLL_SECONDS = 1


class Outcome(msgspec.Struct, frozen=True):
    name: str
    ok: bool = True
    """No row has failed."""
    seconds: float = 0
    rows: list[Row] = []
    finished: bool = False
    device: str = ""


def run_part(part: Part, options: Options, start: Outcome) -> Iterator[Outcome]:
    """Yield the outcome so far, whenever it has grown. A new row replaces one of its name."""
    began = time.monotonic()

    def outcome(rows: list[Row], finished: bool = False) -> Outcome:
        names = {row.name for row in rows}
        rows = [row for row in start.rows if row.name not in names] + rows
        ok, seconds = not any(row.problem for row in rows), time.monotonic() - began
        return replace(start, ok=ok, seconds=seconds, rows=rows, finished=finished)

    options = replace(options, done=frozenset(row.name for row in start.rows))
    with tempfile.TemporaryDirectory(prefix="aioinfer-bench-", ignore_cleanup_errors=True) as name:
        folder, seen, status = Path(name), 0, None
        with _process(part, options, folder) as process:
            while status is None and (left := began + options.seconds - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(min(left, _POLL_SECONDS))
                if len(rows := _rows_in(folder)) > seen:
                    seen = len(rows)
                    yield outcome(rows)
        rows = _rows_in(folder)
    if status is None and options.seconds < part.seconds:  # the command's time is up, not its own
        yield outcome(rows)
        return
    if problem := _problem(status, options.seconds):
        rows.append(Row(part.name, problem=problem))
    yield outcome(rows, finished=True)


@contextmanager
def _process(part: Part, options: Options, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    (folder / "options").write_bytes(msgspec.json.encode(options))
    (folder / "rows").touch()
    command = [sys.executable, "-m", __name__, part.function, str(folder)]
    env = _environment(options, folder)
    process = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True)
    try:
        yield process
    finally:
        # A server that the part left behind would keep the GPU's memory. The tests' servers are
        # in groups of their own.
        if process.poll() is None:
            for descendant in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_KILL_SECONDS)


def _rows_in(folder: Path) -> list[Row]:
    whole_lines, _, _ = (folder / "rows").read_bytes().rpartition(b"\n")
    return msgspec.json.Decoder(Row).decode_lines(whole_lines)


def _problem(status: int | None, seconds: float) -> str | None:
    if status is None:
        return f"it was killed at its limit of {seconds:.0f} s"
    if status < 0:
        return f"it died of signal {-status} ({signal.strsignal(-status)})"
    return f"it ended with status {status}" if status else None


def _environment(options: Options, folder: Path) -> dict[str, str]:
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    env["TMPDIR"] = str(folder)  # a part that is killed cannot tidy up
    env.pop("TRITON_INTERPRET", None)
    if options.toy:  # a second thread only slows tiny operations down
        env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return env


def _work(function: str, folder: Path) -> None:
    options = msgspec.json.decode((folder / "options").read_bytes(), type=Options)
    with (folder / "rows").open("ab", buffering=0) as file:
        try:
            for row in pkgutil.resolve_name(function)(options):
                file.write(msgspec.json.encode(row) + b"\n")
        except Exception as error:
            traceback.print_exc()
            problem = f"{type(error).__name__}: {error}"
            row = Row(function, problem=problem, detail=traceback.format_exc())
            file.write(msgspec.json.encode(row) + b"\n")


if __name__ == "__main__":
    _work(sys.argv[1], Path(sys.argv[2]))
