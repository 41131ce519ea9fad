"""What a working thread is doing, for an event loop to read. Deadlines run on lack of progress."""

from dataclasses import dataclass


@dataclass(slots=True)
class Progress:
    """Written by one thread and read by another, so it needs no lock."""

    phase: str = "starting"
    ticks: int = 0
    waiting: bool = False
    """Blocked on other ranks, and so not to blame while one of them is stuck."""

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.ticks += 1

    def tick(self) -> None:
        self.ticks += 1
