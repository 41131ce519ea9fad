"""What a working thread is doing, for an event loop to read. Deadlines run on lack of progress."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from aioinfer.errors import UnavailableError

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Progress:
    """A counter of finished work. No lock is needed: readers ask only whether it has changed."""

    phase: str = "starting"
    ticks: int = 0
    waiting: bool = False
    """True while this rank is blocked on other ranks, so that their hang is not blamed on it."""
    on_phase_end: Callable[[str, float], None] | None = None
    """Called with the name of each phase that ends, and the seconds that it took."""
    stopped: bool = False
    _cleanups: list[Callable[[], object]] = field(default_factory=list)
    _entered: float = field(default_factory=time.monotonic)

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            now = time.monotonic()
            if self.on_phase_end is not None:
                self.on_phase_end(self.phase, now - self._entered)
            self.phase = phase
            self._entered = now
        self.tick()

    def tick(self) -> None:
        if self.stopped:
            raise UnavailableError(f"Stopped while {self.phase}.")
        self.ticks += 1

    def stop(self) -> None:
        """Make the working thread's next `tick` raise. Another thread calls this."""
        self.stopped = True
        for cleanup in self._cleanups.copy():
            cleanup()

    @contextmanager
    def on_stop(self, cleanup: Callable[[], object]) -> Iterator[None]:
        """Have `stop` call `cleanup`, since the process may exit before the work has unwound."""
        self._cleanups.append(cleanup)
        try:
            yield
        finally:
            self._cleanups.remove(cleanup)


def log_phase(phase: str, seconds: float) -> None:
    log.log(
        logging.INFO if seconds >= 0.05 else logging.DEBUG,
        "%s: %.1f s",
        phase.capitalize(),
        seconds,
    )
