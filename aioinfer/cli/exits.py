"""How a process ends or starts over."""

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from aioinfer.errors import AioinferError, ConfigError, UnavailableError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def hold_stop_signals() -> None:
    """Until there is a handler. Without one they would kill, or as PID 1 be lost."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def release_stop_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def code_for(error: AioinferError) -> int:
    if isinstance(error, ConfigError):
        return os.EX_CONFIG
    return os.EX_TEMPFAIL if isinstance(error, UnavailableError) else os.EX_SOFTWARE


def leave(code: int) -> NoReturn:
    """A normal exit can hang or abort while a thread is inside gloo or NCCL."""
    _flush()
    os._exit(code)


def start_over(environment: Mapping[str, str], keep: list[int]) -> NoReturn:
    """Run the same command in the same process, with no descriptor but `keep` and stdio."""
    hold_stop_signals()
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(OSError):  # gloo's and NCCL's sockets would survive the exec
            os.set_inheritable(int(name), int(name) <= 2 or int(name) in keep)
    _flush()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
