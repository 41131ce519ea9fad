"""The server's health, summed up from the states of its replicas."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from aioinfer.replicas.state import ReplicaState

Status = Literal["starting", "ready", "recovering", "draining", "failing"]
ModelStatus = Literal[
    "unloaded", "loading", "ready", "sleeping", "waking", "recovering", "failing", "failed"
]


class RankHealth(Struct):
    rank: int
    phase: str


class ReplicaHealth(Struct):
    replica: int
    status: Status
    ranks: list[int]
    restarts: int


class ModelHealth(Struct):
    """One model of a server that has several. The counts are since the server's start."""

    name: str
    status: ModelStatus
    devices: list[int]
    problem: str | None
    held_requests: int
    """The requests that wait for the model to load or wake."""
    loads: int = 0
    wakes: int = 0
    sleeps: int = 0
    failures: int = 0
    restarts: int = 0


class Health(Struct, omit_defaults=True):
    status: Status
    ranks: list[RankHealth]
    problem: str | None = None
    fallbacks: list[str] = []
    """The kernels that run in torch because ours failed, and `cuda_graphs` if those are lost."""
    at_fault: list[int] = []
    """The ranks that the problem is blamed on."""
    restarts: int = 0
    replicas: list[ReplicaHealth] = []
    """Empty if there is only one replica."""
    models: list[ModelHealth] = []
    """Empty if one model has the server to itself."""

    def summary(self) -> str:
        if self.status == "starting":
            return f"starting: {', '.join(dict.fromkeys(rank.phase for rank in self.ranks))}"
        if self.status in ("ready", "recovering") and self.problem:
            return f"{self.status}: {self.problem}"
        return self.problem or self.status


def health_of(states: Sequence[ReplicaState], otherwise: Status, can_heal: bool) -> Health:
    """`otherwise` is a healthy replica's status. If the server `can_heal`, one such is enough."""
    size = len(states[0].heartbeats)
    replicas = [
        ReplicaHealth(
            index,
            _status(state, otherwise),
            [*range(index * size, (index + 1) * size)],
            state.restarts,
        )
        for index, state in enumerate(states)
    ]
    order: list[Status] = ["failing", "recovering", otherwise]
    status = (max if can_heal else min)((each.status for each in replicas), key=order.index)
    problems = [each.problem for each in states] + [each.recovering_from for each in states]
    beats = (beat for state in states for beat in state.heartbeats)
    return Health(
        status,
        [RankHealth(rank, beat.phase) for rank, beat in enumerate(beats)],
        next(filter(None, problems), None),
        sorted({name for state in states for name in state.fallbacks}),
        [index * size + rank for index, state in enumerate(states) for rank in state.blamed],
        sum(state.restarts for state in states),
        replicas if len(replicas) > 1 else [],
    )


def _status(state: ReplicaState, otherwise: Status) -> Status:
    return "failing" if state.problem else "recovering" if state.recovering_from else otherwise
