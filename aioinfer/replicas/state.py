"""What /health and /metrics know of one replica."""

from msgspec import Struct

from aioinfer.actors.protocol import Heartbeat
from aioinfer.engine.stats import EngineState


class ReplicaState(Struct, frozen=True, array_like=True, tag=True):
    """Ranks are counted from 0 within the replica."""

    heartbeats: list[Heartbeat]
    worker_pids: list[int] = []
    """The workers on the host of the replica's first rank."""
    fallbacks: list[str] = []
    problem: str | None = None
    blamed: list[int] = []
    engine: EngineState | None = None
    recovering_from: str | None = None
    """The supervisor fills in this field and the next."""
    restarts: int = 0
