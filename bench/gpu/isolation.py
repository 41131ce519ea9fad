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
from contextlib import suppress
from pathlib import Path

import msgspec

from bench.gpu.parts import Options, Part
from bench.report import Row

ROOT = Path(__file__).parents[2]
_KILL_SECONDS = 3  # a process that is stuck in the driver may never be reaped


class Outcome(msgspec.Struct, frozen=True):
    name: str
    ok: bool
    seconds: float
    rows: list[Row]


def run_part(part: Part, options: Options) -> Outcome:
    began = time.monotonic()
    with tempfile.TemporaryDirectory(
        prefix="aioinfer-bench-", ignore_cleanup_errors=True
    ) as folder:
        file = Path(folder, "rows")
        file.touch()
        arguments = [part.function, msgspec.json.encode(options).decode(), str(file)]
        problem = _supervise(arguments, _environment(options, folder), options.seconds)
        whole_lines, _, _ = file.read_bytes().rpartition(b"\n")
    rows = msgspec.json.Decoder(Row).decode_lines(whole_lines)
    if problem:
        rows.append(Row(part.name, problem=problem))
    return Outcome(part.name, not any(row.problem for row in rows), time.monotonic() - began, rows)


def _supervise(arguments: list[str], env: dict[str, str], seconds: float) -> str | None:
    command = [sys.executable, "-m", __name__, *arguments]
    process = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True)
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return f"it was killed at its limit of {seconds:.0f} s"
    finally:
        # The whole group: a server that the part left behind would keep the GPU's memory.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_KILL_SECONDS)
    if status < 0:
        return f"it died of signal {-status} ({signal.strsignal(-status)})"
    return f"it ended with status {status}" if status else None


def _environment(options: Options, folder: str) -> dict[str, str]:
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    env["TMPDIR"] = folder  # a part that is killed cannot tidy up
    env.pop("TRITON_INTERPRET", None)
    if options.toy:  # a second thread only slows tiny operations down
        env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return env


def _work(function: str, options: str, path: str) -> None:
    with Path(path).open("ab", buffering=0) as file:
        try:
            for row in pkgutil.resolve_name(function)(msgspec.json.decode(options, type=Options)):
                file.write(msgspec.json.encode(row) + b"\n")
        except Exception as error:
            traceback.print_exc()
            row = Row(function, problem=f"{type(error).__name__}: {error}")
            file.write(msgspec.json.encode(row) + b"\n")


if __name__ == "__main__":
    _work(*sys.argv[1:])
