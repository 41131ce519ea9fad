"""Starts a server on a free loopback port, waits until it is ready, and stops it again."""

import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from aioinfer.capacity.client import ServerError, Target

_READY = re.compile(r"Ready at (http://[\d.]+:\d+)")
_STOP_SECONDS = 20
_REPLY_SECONDS = 900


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
        """The server's warnings that it is not on the fast path."""
        return [line for line in _read(self.log).splitlines() if "SLOWER" in line]

    def _ranks(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


@contextmanager
def serve(
    model: str,
    *flags: str,
    env: Mapping[str, str] | None = None,
    patience: float = 900,
    program: Sequence[str] = ("-m", "aioinfer"),
) -> Iterator[Server]:
    """Raises `ServerError`, with the end of the log, unless the server starts and stops cleanly."""
    command = [sys.executable, *program, model, "--port", "0", *flags]
    with launch(command, _announced_url, env, patience, must_end_cleanly=True) as server:
        yield server


@contextmanager
def launch(
    command: Sequence[str],
    url_if_ready: Callable[[Path], str | None],
    env: Mapping[str, str] | None = None,
    patience: float = 900,
    must_end_cleanly: bool = False,
) -> Iterator[Server]:
    """Any server. `url_if_ready` is given its log, and is asked until it answers."""
    with tempfile.NamedTemporaryFile(prefix="aioinfer-", suffix=".log") as file:
        log, began = Path(file.name), time.perf_counter()
        process = subprocess.Popen(command, stdout=file, stderr=file, env=env)
        try:
            url = _wait_until_ready(process, lambda: url_if_ready(log), patience)
            seconds = time.perf_counter() - began
            yield Server(Target(url), seconds, psutil.Process(process.pid), log)
        except (ServerError, psutil.Error) as error:
            raise _with_log(str(error), log) from error
        finally:
            _stop(process)
        if must_end_cleanly and process.returncode:
            raise _with_log(f"The server ended with status {process.returncode}", log)


def post(url: str, body: object) -> Any:
    """Send JSON, and return the reply's JSON."""
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=_REPLY_SECONDS) as reply:
        return json.load(reply)


def _announced_url(log: Path) -> str | None:
    ready = _READY.search(_read(log))
    return ready[1] if ready else None


def _wait_until_ready(
    process: subprocess.Popen[bytes], url_if_ready: Callable[[], str | None], patience: float
) -> str:
    deadline = time.monotonic() + patience
    while not (url := url_if_ready()):
        if process.poll() is not None:
            raise ServerError(f"The server ended with status {process.returncode} while starting")
        if time.monotonic() > deadline:
            raise ServerError(f"The server was not ready within {patience:.0f} s")
        time.sleep(0.02)
    return url


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Also its children: one that is left behind would share the cores with the next server."""
    if process.poll() is not None:
        return
    children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()


def _read(log: Path) -> str:
    return log.read_text(errors="replace")


def _with_log(message: str, log: Path) -> ServerError:
    return ServerError("\n  ".join([f"{message}. Its log ends:", *_read(log).splitlines()[-30:]]))
