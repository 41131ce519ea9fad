"""Notices that peers have stopped making progress, and works out which of them are to blame.

Every liveness check is a `Watchdog`: a leader's on its ranks, the supervisor's on each replica,
and a host's on the host that it has joined.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from aioinfer.actors.protocol import Heartbeat
from aioinfer.config.model import ModelConfig

_WARNING_SHARE = 1 / 3  # of the deadline, after which /health shows a problem


class Symptom(StrEnum):
    SILENT = "not answering (stopped, or stuck holding the GIL)"
    STUCK = "stuck"
    WAITING = "waiting for a transfer that does not complete"


UNREACHABLE = "not answering (cut off, stopped or powered down)"
"""How `Symptom.SILENT` is worded for a whole host."""


@dataclass(frozen=True)
class Stall:
    seconds: float
    ranks: Sequence[int]
    """The ranks that stopped, without the ranks that are only waiting for them."""
    symptom: Symptom


class Watchdog:
    """Time is counted in the watcher's own sleeps, so a pause of the watcher blames no peer."""

    def __init__(self, peers: int, config: ModelConfig, is_serving: Callable[[], bool]) -> None:
        """The deadline is `--step-timeout` while `is_serving`, and `--startup-timeout` before."""
        self._peers = peers
        self._config = config
        self._is_serving = is_serving
        self.reset()

    def reset(self) -> None:
        """Start counting afresh, for peers that have been replaced."""
        self.heartbeats = [Heartbeat()] * self._peers
        self._silences = [0.0] * self._peers
        self._standstill = 0.0

    def hear(self, peer: int = 0) -> None:
        """Note a sign of life that says nothing about progress."""
        self._silences[peer] = 0

    def record(self, peer: int, heartbeat: Heartbeat) -> None:
        if heartbeat.ticks != self.heartbeats[peer].ticks:
            self._standstill = 0
        self.heartbeats[peer] = heartbeat
        self.hear(peer)

    async def until_stalled(
        self,
        ping: Callable[[], None] = lambda: None,
        expects_progress: Callable[[], bool] = lambda: False,
    ) -> Stall:
        """Return once a peer is silent, or all peers stand still, for longer than the deadline."""
        interval = self._config.watch_interval
        while True:
            ping()
            await asyncio.sleep(interval)
            self.advance(interval, expects_progress())
            if stall := self.stall(longer_than=self._timeout):
                return stall

    def warning(self) -> Stall | None:
        """Return a stall that has used up a good part of the deadline."""
        return self.stall(longer_than=self._timeout * _WARNING_SHARE)

    def advance(self, seconds: float, expects_progress: bool) -> None:
        """Peers that owe no answer may stand still, but may never be silent."""
        self._silences = [silence + seconds for silence in self._silences]
        self._standstill = self._standstill + seconds if expects_progress else 0

    def stall(self, longer_than: float) -> Stall | None:
        seconds = max(self._standstill, *self._silences)
        if seconds <= longer_than:
            return None
        everyone = range(self._peers)
        silent = [rank for rank in everyone if self._silences[rank] > longer_than / 2]
        busy = [rank for rank in everyone if self.heartbeats[rank].busy]
        if silent:
            return Stall(seconds, silent, Symptom.SILENT)
        if stuck := [rank for rank in busy if not self.heartbeats[rank].waiting]:
            return Stall(seconds, stuck, Symptom.STUCK)
        return Stall(seconds, busy or everyone, Symptom.WAITING)

    @property
    def _timeout(self) -> float:
        return self._config.step_timeout if self._is_serving() else self._config.startup_timeout
