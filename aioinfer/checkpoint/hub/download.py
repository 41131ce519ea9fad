"""What the Hub client leaves undone around a download: signs of progress, and its partial files."""

import fcntl
import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from aioinfer.base.bar import Bar, avoid_resource_tracker
from aioinfer.base.progress import Progress
from aioinfer.errors import UnavailableError

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 60  # as well as unlocked, since some shared file systems grant every lock


class Blobs:
    """A model's `blobs` folder. The client names each partial file anew, and resumes none."""

    def __init__(self, root: Path) -> None:
        self._folder = root / "blobs"
        self._locks = root.parent / ".locks" / root.name

    def bytes_present(self, sha256: str) -> int:
        """Of the whole file, or else of a neighbour's download that is still under way."""
        whole = _size(self._folder / sha256)
        partials = self._partials(sha256) if self._is_locked(sha256) else []
        return max([whole, *map(_size, partials)])

    def bytes_arriving(self) -> int:
        return sum(map(_size, self._partials("*")))

    def remove_abandoned(self, sha256: str) -> None:
        """Those of a process that was killed."""
        if not self._is_locked(sha256):
            for partial in self._partials(sha256):
                with suppress(OSError):
                    if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                        partial.unlink()

    def remove_own(self) -> None:
        """The client would at its next piece, but by then this process may have exited."""
        with suppress(OSError, psutil.Error):
            held = {Path(file.path) for file in psutil.Process().open_files()}
            for partial in self._partials("*"):
                if partial.resolve() in held:
                    partial.unlink(missing_ok=True)

    def _partials(self, sha256: str) -> list[Path]:
        return list(self._folder.glob(f"{sha256}.*.incomplete"))

    def _is_locked(self, sha256: str) -> bool:
        try:
            with (self._locks / f"{sha256}.lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


@contextmanager
def tracked(blobs: Blobs, progress: Progress) -> Iterator[Any]:
    """Yield the client's `tqdm_class`.

    Each piece is progress. So is waiting for a neighbour's download, or for a rate limit to end.
    """
    avoid_resource_tracker()
    done, rate_limit = threading.Event(), _RateLimit()

    def watch() -> None:
        seen = blobs.bytes_arriving()
        with suppress(UnavailableError):  # a stop, which the threads that fetch report
            while not done.wait(0.5):
                if (size := blobs.bytes_arriving()) != seen or time.monotonic() < rate_limit.end:
                    seen = size
                    progress.tick()

    class Ticking(Bar):
        def __init__(self, **options: Any) -> None:
            options.pop("name", None)  # the Hub's own option, which tqdm rejects
            super().__init__(**options | {"leave": False})
            stack.callback(self.close)  # the client leaves that to the garbage collector

        def update(self, n: float | None = 1) -> bool | None:
            if n:
                progress.tick()
            return super().update(n)

    with ExitStack() as stack:
        stack.enter_context(rate_limit.listening())
        stack.enter_context(progress.on_stop(blobs.remove_own))
        watcher = threading.Thread(target=watch, name="download-watcher", daemon=True)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(done.set)
        yield Ticking


class _RateLimit(logging.Handler):
    """The client sleeps until the Hub's limit is reset, and says so only in its log."""

    end = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.match(r"Rate limited\. Waiting ([\d.]+)s", record.getMessage()):
            seconds, now = float(found[1]), time.monotonic()
            if now >= self.end:  # each file's thread is told the same
                log.warning(
                    "The Hub limits the rate of requests, and asks for a wait of %.0f s. With "
                    "HF_TOKEN set, its limit is higher.",
                    seconds,
                )
            self.end = max(self.end, now + seconds)

    @contextmanager
    def listening(self) -> Iterator[None]:
        source = logging.getLogger("huggingface_hub.utils._http")
        if not source.isEnabledFor(logging.WARNING):  # and it stays silent to all others
            source.setLevel(logging.WARNING)
            source.addHandler(logging.NullHandler())
            source.propagate = False
        source.addHandler(self)
        try:
            yield
        finally:
            source.removeHandler(self)


def _size(path: Path) -> int:
    with suppress(OSError):  # a download may have ended meanwhile
        return path.stat().st_size
    return 0
