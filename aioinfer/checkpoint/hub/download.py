"""Reports a download's progress to the start-up deadline."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from aioinfer.base.bar import Bar, avoid_resource_tracker
from aioinfer.base.progress import Progress
from aioinfer.errors import UnavailableError

log = logging.getLogger(__name__)

_WARNING_SECONDS = 30
_MAX_PAUSE_SECONDS = 330  # the Hub's rate limits are reset every five minutes
_STOP_SECONDS = 2


@contextmanager
def tracked(blobs: Path, progress: Progress) -> Iterator[Any]:
    """Yield a `tqdm_class` for the Hub client, which is about to download into the folder `blobs`.

    The client waits silently for a rate limit to end, and for another process that is downloading
    the same file. So a pause counts as progress until `blobs` has been unchanged for longer than
    any rate limit lasts.
    """
    avoid_resource_tracker()
    done = threading.Event()

    class TickingBar(Bar):
        def __init__(self, **options: Any) -> None:
            options.pop("name", None)  # the Hub client's own option, which tqdm rejects
            super().__init__(**options | {"leave": False})
            stack.callback(self.close)  # the client leaves closing to the garbage collector

        def update(self, n: float | None = 1) -> bool | None:
            if n:
                progress.tick()
            return super().update(n)

    with ExitStack() as stack:
        # After a stop, the next chunk's tick raises, and the client then deletes its partial file.
        stack.enter_context(progress.on_stop(lambda: done.wait(_STOP_SECONDS)))
        watcher = threading.Thread(
            target=_watch, args=(blobs, progress, done), name="download-watcher", daemon=True
        )
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(done.set)
        yield TickingBar


def _watch(blobs: Path, progress: Progress, done: threading.Event) -> None:
    last_size = None
    changed_at = time.monotonic()
    has_warned = False
    with suppress(UnavailableError):  # a stop, which the downloading threads report
        while not done.wait(0.5):
            if (size := _total_size(blobs)) != last_size:
                last_size = size
                changed_at = time.monotonic()
            pause = time.monotonic() - changed_at
            if pause < _MAX_PAUSE_SECONDS:
                progress.tick()
            if pause > _WARNING_SECONDS and not has_warned:
                has_warned = True
                log.warning(
                    "The download has stood still for %.0f s. The Hub may be limiting the rate of "
                    "requests. With HF_TOKEN set, its limit is higher.",
                    pause,
                )


def _total_size(folder: Path) -> int:
    total = 0
    for path in folder.glob("*"):
        with suppress(OSError):  # the client renames a file when it is complete
            total += path.stat().st_size
    return total
