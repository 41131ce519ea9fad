"""What rank 0 tells every replica, its own included, and what they answer."""

from msgspec import Struct

from aioinfer.actors.protocol import Heartbeat
from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.config.server import Config
from aioinfer.engine.request import Delta, Handover
from aioinfer.engine.stats import EngineState
from aioinfer.multimodal.crops import Crop
from aioinfer.replicas.identity import ReplicaIdentity
from aioinfer.specs.messages import Limits

MAX_FRAME = (1 << 32) - 1
"""Both sides are ours, and the limits on requests bound what they send."""


class _Message(Struct, frozen=True, array_like=True, tag=True):
    pass


class Open(_Message, frozen=True):
    config: Config
    index: int


class Load(_Message, frozen=True):
    """Rank 0 has fetched the checkpoint that these settings name."""

    config: Config


class Pixels(_Message, frozen=True):
    """For the `Generate` that follows. A crop is sent once, however many spans it has."""

    crop: Crop


class Generate(_Message, frozen=True):
    id: int
    """Of this one attempt, so that no late word of an earlier one can be taken for it."""
    request: bytes
    """As JSON, which holds integers of any size. It is decoded where an error harms only it."""
    handover: Handover
    spans: list[tuple[int, int, bytes, int]]
    """Each `ImageSpan`, with its crop's digest."""


class Embed(_Message, frozen=True):
    id: int
    request: bytes
    handover: Handover


class Abort(_Message, frozen=True):
    id: int


class Delivered(_Message, frozen=True):
    """The last `Updates` have been passed on, so the next may come."""


class ReadAdapter(_Message, frozen=True):
    """A replica knows an adapter by this id, in decimal, as its name."""

    id: int
    adapter: AdapterSpec


class DropAdapter(_Message, frozen=True):
    id: int


class ResetPrefixCache(_Message, frozen=True):
    pass


class Ping(_Message, frozen=True):
    """Answered with a `ReplicaState`."""


class Ready(_Message, frozen=True):
    limits: Limits
    has_vision: bool
    identity: ReplicaIdentity


class Update(Struct, array_like=True, gc=False):
    id: int
    deltas: list[Delta]
    """At most one for each choice."""
    admission: tuple[float, int] | None = None
    """With any first delta: when the request was admitted, and its cached tokens so far."""


class Updates(_Message, frozen=True):
    updates: list[Update]


class Vectors(_Message, frozen=True):
    id: int
    float32: bytes


class Refused(_Message, frozen=True):
    """A request has failed, and the replica is well."""

    id: int
    kind: str
    message: str
    param: str | None = None
    code: str | None = None


class AdapterRead(_Message, frozen=True):
    id: int
    problem: str | None


class ReplicaState(_Message, frozen=True):
    """Its ranks count from 0."""

    heartbeats: list[Heartbeat]
    worker_pids: list[int] = []
    fallbacks: list[str] = []
    problem: str | None = None
    recovering_from: str | None = None
    blamed: list[int] = []
    restarts: int = 0
    engine: EngineState | None = None


class Failed(_Message, frozen=True):
    kind: str
    message: str
    state: ReplicaState


Work = Pixels | Generate | Embed | Abort | Delivered | ReadAdapter | DropAdapter | ResetPrefixCache
Command = Work | Open | Load | Ping
Result = Updates | Vectors | Refused | AdapterRead
Report = Result | Ready | ReplicaState | Failed
