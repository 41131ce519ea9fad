"""Notices that the group has stopped making progress, and works out which rank is to blame."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from aioinfer.actors.protocol import Heartbeat


class Symptom(StrEnum):
    SILENT = "not answering (stopped, or stuck holding the GIL)"
    STUCK = "stuck"
    WAITING = "waiting for a transfer that does not complete"


@dataclass(frozen=True)
class Stall:
    seconds: float
    ranks: Sequence[int]
    """Those that stopped, and not those waiting for them."""
    symptom: Symptom


class Watchdog:
    """Time passes only by `advance`, so a pause of rank 0 itself is held against nobody."""

    def __init__(self, ranks: int) -> None:
        self.heartbeats = [Heartbeat()] * ranks
        self._silences = [0.0] * ranks
        self._standstill = 0.0

    def reset(self) -> None:
        """For ranks that start anew."""
        self.heartbeats = [Heartbeat()] * len(self.heartbeats)
        self._silences, self._standstill = [0.0] * len(self.heartbeats), 0

    def record(self, rank: int, heartbeat: Heartbeat) -> None:
        if heartbeat.ticks != self.heartbeats[rank].ticks:
            self._standstill = 0
        self.heartbeats[rank] = heartbeat
        self._silences[rank] = 0

    def advance(self, seconds: float, expecting: bool) -> None:
        """`expecting` says whether the ranks owe an answer. An idle group is never late."""
        self._silences = [silence + seconds for silence in self._silences]
        self._standstill = self._standstill + seconds if expecting else 0

    def stall(self, longer_than: float) -> Stall | None:
        seconds = max(self._standstill, *self._silences)
        if seconds <= longer_than:
            return None
        everyone = range(len(self.heartbeats))
        silent = [rank for rank in everyone if self._silences[rank] > longer_than / 2]
        busy = [rank for rank in everyone if self.heartbeats[rank].busy]
        if silent:
            return Stall(seconds, silent, Symptom.SILENT)
        if stuck := [rank for rank in busy if not self.heartbeats[rank].waiting]:
            return Stall(seconds, stuck, Symptom.STUCK)
        return Stall(seconds, busy or everyone, Symptom.WAITING)
