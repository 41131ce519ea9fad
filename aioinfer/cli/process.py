"""The life of a process of our own: its tuning, its signals, its loop, and its exit or exec."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import uvloop

from aioinfer.actors.process import STOP_SIGNALS
from aioinfer.actors.transport import next_fallback
from aioinfer.cli.listeners import Listeners
from aioinfer.cli.logs import flush_logs
from aioinfer.cli.systemd import Notifier
from aioinfer.errors import AioinferError, ConfigError, TransportError, UnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")

SWITCH_INTERVAL = 1e-4  # the device's thread retakes the GIL after every torch call
GC_THRESHOLD = 10_000  # above what a large step holds at once, so that it causes no collection
_REPEAT_SECONDS = 0.1  # a parent such as make forwards a signal that the whole group got


def tune_for_start() -> None:
    gc.disable()  # imports make no garbage, and collections would add a tenth to their time
    sys.setswitchinterval(SWITCH_INTERVAL)
    # By default OpenMP spins for milliseconds, which is ruinous once another program wants a core.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    raise_file_limit()


def raise_file_limit() -> None:
    """Each stream is a descriptor, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def tune_for_serving() -> None:
    gc.freeze()  # torch's million objects would make each full collection a visible pause
    gc.set_threshold(GC_THRESHOLD)
    gc.enable()


def hold_stop_signals() -> None:
    """Block the stop signals until they have a handler, or they would kill, or as PID 1 be lost."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def release_stop_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


class StopSignals:
    """The stop signals that this process receives. Create this on a running event loop."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[None] = asyncio.Queue()
        self._last = 0.0
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # by nohup
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        release_stop_signals()

    @property
    def came(self) -> bool:
        return self._last > 0

    async def wait(self, *others: asyncio.Future[Any], within: float | None = None) -> None:
        """Wait for the next signal, the time limit, or the end of any of `others`."""
        signalled = asyncio.create_task(self._queue.get())
        await asyncio.wait([signalled, *others], timeout=within, return_when="FIRST_COMPLETED")
        if not signalled.cancel() and any(other.done() for other in others):
            self._queue.put_nowait(None)  # both at once: the signal is for the next wait

    def _on_signal(self) -> None:
        if time.monotonic() - self._last > _REPEAT_SECONDS:
            self._last = time.monotonic()
            self._queue.put_nowait(None)


def run(
    part: Callable[[Notifier], Awaitable[T]],
    environment: Mapping[str, str],
    listeners: Listeners | None = None,
) -> T:
    """Return after a clean stop. `environment` is the one that the process was started with."""
    notifier = Notifier()
    try:
        return uvloop.new_event_loop().run_until_complete(part(notifier))
    except AioinferError as error:
        notifier.notify(STATUS=error)
        fallback = next_fallback(environment, str(error))
        if not (isinstance(error, TransportError) and fallback):
            raise
        log.error("%s", error)
        log.warning("Starting over with %s, %s.", fallback, fallback.cost)
        inherited, sockets = (listeners.environment, listeners.sockets) if listeners else ({}, ())
        reexec(
            {**environment, **inherited, fallback.variable: fallback.value},
            keep=[each.fileno() for each in sockets],
        )


def exit_code(error: AioinferError) -> int:
    if isinstance(error, ConfigError):
        return os.EX_CONFIG
    return os.EX_TEMPFAIL if isinstance(error, UnavailableError) else os.EX_SOFTWARE


def exit_now(code: int) -> NoReturn:
    """Exit without cleanup, which can hang or abort while a thread is inside gloo or NCCL."""
    _flush()
    os._exit(code)


def reexec(environment: Mapping[str, str], keep: list[int]) -> NoReturn:
    """Run the same command in the same process, with no descriptor but `keep` and stdio."""
    hold_stop_signals()
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(OSError):  # gloo's and NCCL's sockets would survive the exec
            os.set_inheritable(int(name), int(name) <= 2 or int(name) in keep)
    _flush()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _flush() -> None:
    flush_logs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
