"""A child process that runs one rank, as its parent holds it."""

import asyncio
import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import aioinfer
from aioinfer.config.server import Config

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
FD_SOCKET_VARIABLE = "AIOINFER_FD_SOCKET"
"""Names the socket over which a shared device's process gets its ranks' descriptors."""


class WorkerProcess:
    """The worker dies with the thread that starts it, so use one that lasts as the server does."""

    def __init__(
        self,
        rank: int,
        config: Config,
        shared_fds: Sequence[int],
        environment: Mapping[str, str],
        cpus: set[int],
        role: Literal["rank", "replica", "device"] = "rank",
    ) -> None:
        self.socket, theirs = socket.socketpair()
        lifeline, our_end = os.pipe()
        self._lifeline = os.fdopen(our_end, "wb")
        arguments = [rank, os.getpid(), theirs.fileno(), config.log_level, config.log_format, role]
        # Blocked signals stay blocked across exec, until the worker has set them to be ignored.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "aioinfer.cli.worker", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), lifeline, *shared_fds],
                env={**environment, "PYTHONPATH": _python_path(environment)},
            )
            _kill_when_cut(lifeline, self._process.pid)
            with suppress(OSError):  # the cgroup may have lost those CPUs meanwhile
                os.sched_setaffinity(self._process.pid, cpus)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
            os.close(lifeline)
        self.pid = self._process.pid
        self.was_killed = False

    def kill(self) -> None:
        self.was_killed = True
        self._process.kill()
        self._lifeline.close()

    async def end(self, within: float) -> str | None:
        """Reap the process and say how it ended, or return None if it is still running."""
        deadline = asyncio.get_running_loop().time() + within
        while (status := self._process.poll()) is None:
            if asyncio.get_running_loop().time() > deadline:
                return None
            await asyncio.sleep(0.005)
        if status >= 0:
            return f"exited with status {status}"
        name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
        return f"was killed by {name}"


def _kill_when_cut(pipe: int, pid: int) -> None:
    """Have the kernel kill the worker when the pipe's other end closes, as it does at our death.

    The worker also calls `die_with`, but only after its imports, in which it may be stuck.
    """
    with suppress(OSError):  # a sandbox's kernel may lack this
        fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _python_path(environment: Mapping[str, str]) -> str:
    """Workers must run the code that rank 0 runs, also from a checkout that is not installed."""
    paths = environment.get("PYTHONPATH", "").split(os.pathsep)
    home = Path(aioinfer.__file__).parent.parent
    if home.name not in ("site-packages", "dist-packages"):
        paths.append(str(home))
    return os.pathsep.join(filter(None, paths))
