"""The messages between a replica's leader and its ranks, the leader's own rank included."""

from msgspec import Struct

from aioinfer.actors.commands import AnyRankCommand
from aioinfer.checkpoint.identity import FileIdentity
from aioinfer.checkpoint.tensors import TensorIndex
from aioinfer.config.server import Config
from aioinfer.specs.messages import Limits, Masks, Step, StepResult
from aioinfer.specs.parallel import ParallelState


class Message(Struct, frozen=True, array_like=True, tag=True):
    pass


class Open(Message, frozen=True):
    config: Config
    parallel: ParallelState
    guest: bool = False
    """Whether the process is an application's, whose settings the rank must leave alone."""
    host_memory_fd: int | None = None
    """The inherited file for tables that stay in host memory, which the host's replicas share."""


class Reopen(Message, frozen=True):
    """Tells a host's first rank to leave its old peers, keep its weights and answer `Opened`."""

    epoch: int


class Opened(Message, frozen=True):
    device_name: str
    is_gpu: bool
    backend: str
    memory: int
    """The bytes that the rank may use."""
    capability: int | None = None


class Connect(Message, frozen=True):
    store_fd: int
    """The file at which the ranks meet or, with an `address`, the leader's listening socket."""
    address: tuple[str, int] | None = None


class Connected(Message, frozen=True):
    uses_symm_mem: bool = False
    symm_mem_report: str = ""
    """Symmetric memory's timings, or why it is not used. Empty unless a flag asked for it."""


class Load(Message, frozen=True):
    spec: bytes
    """`Checkpoint.encoded_spec`."""
    tensors: TensorIndex | None
    arena_fd: int
    fingerprint: str = ""
    """A hash of the weight files, with which other hosts compare their copies."""
    capability: int | None = None
    """The lowest compute capability among the ranks, since all must compute in one dtype."""
    arena_tokens: int = 0
    limits: Limits | None = None
    """After a restart, the sizes that the engine already works with."""
    files: dict[str, FileIdentity] = {}
    """The files of `tensors` on the rank's host, as they were when the server started."""


class Loaded(Message, frozen=True):
    limits: Limits
    fallbacks: list[str] = []
    """The kernels that run in torch because ours failed, and `cuda_graphs` if those are lost."""


class Call(Message, frozen=True):
    id: int
    command: AnyRankCommand


class Answer(Message, frozen=True):
    id: int
    value: bytes
    """What the command returned, as msgpack."""


class Flush(Message, frozen=True):
    """No step follows yet, so the last step's result is due now."""


class Ping(Message, frozen=True):
    """A rank's event loop answers with a `Heartbeat`, whatever the device thread is doing."""


class Heartbeat(Message, frozen=True):
    phase: str = "starting"
    ticks: int = 0
    busy: bool = True
    """Whether the rank has unfinished work."""
    waiting: bool = False
    """Whether that work is blocked on other ranks."""
    steps: int = 0
    step_seconds: float = 0
    sizes: tuple[int, int] = (0, 0)
    """The bytes of the rank's weights and of its KV cache, while the model is awake."""


class Failed(Message, frozen=True):
    kind: str
    """The name of a class in `aioinfer.errors`, or empty for an unforeseen error."""
    message: str
    heartbeat: Heartbeat


Work = Open | Reopen | Connect | Load | Step | Masks | Flush | Call
ToRank = Work | Ping
StartupAnswer = Opened | Connected | Loaded
Report = StartupAnswer | StepResult | Answer | Heartbeat | Failed
