"""What a working thread is doing, for an event loop to read. Deadlines run on lack of progress."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from aioinfer.errors import UnavailableError

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Progress:
    """Written by one thread and read by another, so it needs no lock."""

    phase: str = "starting"
    ticks: int = 0
    waiting: bool = False
    """Blocked on other ranks, and so not to blame while one of them is stuck."""
    on_phase_end: Callable[[str, float], None] | None = None
    """Told of each phase, and the seconds that it took."""
    stopped: bool = False
    """Set from outside, to end the work at its next sign of progress."""
    _entered: float = field(default_factory=time.monotonic)

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            now = time.monotonic()
            if self.on_phase_end is not None:
                self.on_phase_end(self.phase, now - self._entered)
            self.phase, self._entered = phase, now
        self.tick()

    def tick(self) -> None:
        if self.stopped:
            raise UnavailableError(f"Stopped while {self.phase}.")
        self.ticks += 1


def log_phase(phase: str, seconds: float) -> None:
    log.log(
        logging.INFO if seconds >= 0.05 else logging.DEBUG,
        "%s: %.1f s",
        phase.capitalize(),
        seconds,
    )
