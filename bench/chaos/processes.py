"""The processes of one server under `bench.chaos`, on one host or several, all on loopback."""

import asyncio
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from signal import SIGKILL
from typing import IO, TypeVar

import psutil

from aioinfer.capacity.client import ServerError
from bench.chaos.faults import Fault, Layout

T = TypeVar("T")


async def until(found: Callable[[], T], within: float) -> T:
    """Return the last thing found, which is false if the time ran out."""
    deadline = time.monotonic() + within
    while not (value := found()) and time.monotonic() < deadline:  # noqa: ASYNC110 - no events
        await asyncio.sleep(0.02)
    return value


class Ranks:
    """Each host has a session of its own, by which its orphans, and no others, are found."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.hosts: list[subprocess.Popen[bytes]] = []
        self._logs: list[IO[bytes]] = []
        self._shared: set[Path] = set()

    @contextmanager
    def running(self, arguments: Sequence[str]) -> Iterator[None]:
        # With one heap, resident memory is what is held, and not what each thread once had.
        env = {**os.environ, "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
        env["AIOINFER_CLUSTER_SECRET"] = secrets.token_hex(16)
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        command = [sys.executable, "-m", "aioinfer", *arguments, *str(self.layout).split()]
        with ExitStack() as stack:
            for host in range(self.layout.hosts):
                log = stack.enter_context(tempfile.TemporaryFile())
                place = [*meeting, f"--node-rank={host}"] * (self.layout.hosts > 1)
                process = subprocess.Popen(
                    [*command, *place, "--host=127.0.0.1", "--port=0"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=env,
                    start_new_session=True,
                )
                stack.callback(_end, process)
                self.hosts.append(process)
                self._logs.append(log)
            yield

    def log(self, host: int = 0) -> str:
        return os.pread(self._logs[host].fileno(), 1 << 24, 0).decode(errors="replace")

    async def logged(self, pattern: str, within: float) -> re.Match[str]:
        await until(lambda: re.search(pattern, self.log()) or self.has_ended(), within)
        if match := re.search(pattern, self.log()):
            return match
        how = "ended" if self.has_ended() else f"ran for {within:g} s"
        raise ServerError(f"The server {how} without logging {pattern!r}")

    def has_ended(self) -> bool:
        return any(host.poll() is not None for host in self.hosts)

    def processes(self) -> list[psutil.Process]:
        return [process for host in self.hosts for process in _session(host)]

    async def find(self, rank: int, within: float) -> psutil.Process:
        first = psutil.Process(self.hosts[self.layout.host_of(rank)].pid)

        def worker() -> psutil.Process | None:
            name = f"aioinfer.cli.worker {rank} "
            return next((x for x in first.children(recursive=True) if name in _command(x)), None)

        if process := first if rank in self.layout.firsts else await until(worker, within):
            return process
        raise ServerError(f"Rank {rank} has no process")

    def strike(self, fault: Fault, victim: psutil.Process) -> None:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):  # another fault has ended it
            if fault.kind == "stop group":
                os.killpg(victim.pid, fault.signal)
            else:
                victim.send_signal(fault.signal)

    def note_shared_memory(self) -> None:
        """What the ranks hold or map now. Other programs have things in /dev/shm too."""
        for process in self.processes():
            home, names = Path(f"/proc/{process.pid}"), []
            with suppress(OSError):
                names += re.findall(r"/dev/shm/.*", (home / "maps").read_text())
                for fd in (home / "fd").iterdir():
                    with suppress(OSError):
                        names.append(str(fd.readlink()))
            self._shared |= {Path(name) for name in names if name.startswith("/dev/shm/")}

    async def leftovers(self, within: float) -> list[str]:
        await until(lambda: not self.processes(), within)
        left = [f"pid {each.pid} ({_command(each)[-80:]})" for each in self.processes()]
        return left + [str(path) for path in self._shared if path.exists()]


def _session(host: subprocess.Popen[bytes]) -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        with suppress(OSError, psutil.NoSuchProcess):
            if os.getsid(pid) == host.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                yield psutil.Process(pid)


def _command(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def _end(host: subprocess.Popen[bytes]) -> None:
    for process in _session(host):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(SIGKILL)
    host.wait()
