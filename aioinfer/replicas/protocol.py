"""The messages between rank 0 and a replica, rank 0's own replica included."""

from msgspec import Struct

from aioinfer.actors.protocol import Message, Ping
from aioinfer.config.server import Config
from aioinfer.engine.request import Delta, Handover
from aioinfer.multimodal.crops import Crop
from aioinfer.replicas.commands import AnyReplicaCommand
from aioinfer.replicas.identity import ReplicaIdentity
from aioinfer.replicas.state import ReplicaState
from aioinfer.specs.messages import Limits

MAX_FRAME = (1 << 32) - 1
"""Both sides are ours, and the limits on requests bound what they send."""


class HostMemory(Message, frozen=True):
    """From a replica's parent: the inherited file for tables that stay in host memory."""

    fd: int


class HostSettings(Message, frozen=True):
    """On any host but host 0, the first message: the settings that the host was started with."""

    config: Config


class Open(Message, frozen=True):
    config: Config
    index: int


class Load(Message, frozen=True):
    """Rank 0 has fetched the checkpoint that these settings name."""

    config: Config


class Pixels(Message, frozen=True):
    """A crop for the request that follows. A crop is sent once, however many spans use it."""

    crop: Crop


Spans = list[tuple[int, int, bytes, int]]
"""The fields of each `MediaSpan`, with a digest in place of the crop."""


class Generate(Message, frozen=True):
    id: int
    """Each attempt at a request has a new id, so late results of an earlier attempt are ignored."""
    request: bytes
    """JSON, which holds integers of any size. An error in decoding it fails only this request."""
    handover: Handover
    spans: Spans


class Embed(Message, frozen=True):
    id: int
    request: bytes
    handover: Handover
    spans: list[Spans]
    """The images of each prompt."""


class Abort(Message, frozen=True):
    id: int


class Delivered(Message, frozen=True):
    """Rank 0 has passed the last `Updates` on to its clients, so the next may come."""

    streams_elsewhere: int


class Call(Message, frozen=True):
    id: int
    command: AnyReplicaCommand


class Cancel(Message, frozen=True):
    """Nobody waits for a call's answer any longer."""

    id: int


class Answer(Message, frozen=True):
    id: int
    value: bytes
    """What the command returned, as msgpack."""
    error: str | None = None


class Ready(Message, frozen=True):
    limits: Limits
    has_vision: bool
    identity: ReplicaIdentity


class Update(Struct, array_like=True, gc=False):
    id: int
    deltas: list[Delta]
    """At most one delta for each choice."""
    admission: tuple[float, int] | None = None
    """Comes with a first delta: the seconds since the request's admission, and its cached tokens.

    A duration is sent because hosts do not share a clock.
    """


class Updates(Message, frozen=True):
    updates: list[Update]


class Vectors(Message, frozen=True):
    id: int
    float32: bytes


class Refused(Message, frozen=True):
    """A request has failed, and the replica is well."""

    id: int
    kind: str
    message: str
    param: str | None = None
    code: str | None = None


class Interrupted(Message, frozen=True):
    """A worker has failed. The replica has paused, and waits for the command `Recover`."""

    message: str
    state: ReplicaState


class Failed(Message, frozen=True):
    """The replica has a fault that only a new first rank can cure."""

    kind: str
    message: str
    state: ReplicaState


Work = Pixels | Generate | Embed | Abort | Delivered | Call | Cancel
ToReplica = HostMemory | Work | HostSettings | Open | Load | Ping
Result = Updates | Vectors | Refused
ActorReport = Result | Answer | Interrupted
Report = ActorReport | Ready | ReplicaState | Failed
"""A `ReplicaState` is the answer to a `Ping`."""
