"""Starts aioinfer on a free loopback port, waits until it is ready, and stops it again."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.client import ServerError, Target

_READY = re.compile(r"Ready at (http://[\d.]+:\d+)")
_STOP_SECONDS = 20


@dataclass(frozen=True, slots=True)
class Server:
    target: Target
    ready_seconds: float
    process: psutil.Process
    log: Path

    def cpu_seconds(self) -> float:
        return sum(sum(rank.cpu_times()[:2]) for rank in self._ranks())

    def peak_resident_bytes(self) -> int:
        """The kernel's own high-water marks, so start-up counts and no spike is missed."""
        statuses = "".join(Path(f"/proc/{rank.pid}/status").read_text() for rank in self._ranks())
        return 1024 * sum(map(int, re.findall(r"VmHWM:\s+(\d+) kB", statuses)))

    def fallbacks(self) -> list[str]:
        """Its warnings that it is not on the fast path."""
        return [line for line in _read(self.log).splitlines() if "SLOWER" in line]

    def _ranks(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


@contextmanager
def serve(
    model: str, *flags: str, env: Mapping[str, str] | None = None, patience: float = 900
) -> Iterator[Server]:
    """Raises `ServerError`, with the end of the log, unless the server starts and stops cleanly."""
    command = [sys.executable, "-m", "aioinfer", model, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile(prefix="aioinfer-", suffix=".log") as file:
        log, began = Path(file.name), time.perf_counter()
        process = subprocess.Popen(command, stdout=file, stderr=file, env=env)
        try:
            url = _wait_until_ready(process, log, patience)
            seconds = time.perf_counter() - began
            yield Server(Target(url), seconds, psutil.Process(process.pid), log)
        except (ServerError, psutil.Error) as error:
            raise _with_log(str(error), log) from error
        finally:
            _stop(process)
        if process.returncode:
            raise _with_log(f"The server ended with status {process.returncode}", log)


def _wait_until_ready(process: subprocess.Popen[bytes], log: Path, patience: float) -> str:
    deadline = time.monotonic() + patience
    while not (ready := _READY.search(_read(log))):
        if process.poll() is not None:
            raise ServerError(f"The server ended with status {process.returncode} while starting")
        if time.monotonic() > deadline:
            raise ServerError(f"The server was not ready within {patience:.0f} s")
        time.sleep(0.02)
    return ready[1]


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _read(log: Path) -> str:
    return log.read_text(errors="replace")


def _with_log(message: str, log: Path) -> ServerError:
    return ServerError("\n  ".join([f"{message}. Its log ends:", *_read(log).splitlines()[-30:]]))
