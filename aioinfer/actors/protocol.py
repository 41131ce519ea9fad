"""What rank 0 tells every rank, itself included, and what they answer."""

from msgspec import Struct

from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.checkpoint.identity import FileIdentity
from aioinfer.checkpoint.tensors import TensorIndex
from aioinfer.config.server import Config
from aioinfer.specs.messages import Limits, Masks, Step, StepResult
from aioinfer.specs.parallel import ParallelState


class _Message(Struct, frozen=True, array_like=True, tag=True):
    pass


class Open(_Message, frozen=True):
    config: Config
    parallel: ParallelState
    guest: bool = False
    """The process is an application's, and not ours to tune."""


class Reopen(_Message, frozen=True):
    """For rank 0, whose peers have been replaced. It keeps its weights, and answers `Opened`."""

    epoch: int


class Opened(_Message, frozen=True):
    device_name: str
    is_gpu: bool
    backend: str
    memory: int
    """The bytes that the rank may use."""
    capability: int | None = None


class Connect(_Message, frozen=True):
    store_fd: int
    """The file at which the ranks meet, or else rank 0's socket that listens at `address`."""
    address: tuple[str, int] | None = None


class Connected(_Message, frozen=True):
    uses_symm_mem: bool = False
    symm_mem_report: str = ""
    """Its timings, or why it is not used. Empty unless it was asked for."""


class Measure(_Message, frozen=True):
    pass


class Measured(_Message, frozen=True):
    """Of an all-reduce over every rank."""

    latency: float
    bytes_per_second: float


class Load(_Message, frozen=True):
    spec: bytes
    """`Checkpoint.encoded_spec`."""
    tensors: TensorIndex | None
    arena_fd: int
    fingerprint: str = ""
    """Of the weights' files, for other hosts to compare theirs with."""
    capability: int | None = None
    """The lowest of any rank's GPU, since all must compute in one type."""
    arena_tokens: int = 0
    limits: Limits | None = None
    """After a restart, the sizes that the engine already works with."""
    files: dict[str, FileIdentity] = {}
    """The files of `tensors` on the rank's host, as they were when the server started."""


class Loaded(_Message, frozen=True):
    limits: Limits
    fallbacks: list[str] = []
    """The kernels that run in torch because ours failed, and `cuda_graphs` if those are lost."""


class ReadAdapter(_Message, frozen=True):
    """Done beside the steps, on a thread of its own."""

    id: int
    adapter: AdapterSpec


class AdapterRead(_Message, frozen=True):
    id: int
    problem: str | None


class DropAdapter(_Message, frozen=True):
    id: int


class Flush(_Message, frozen=True):
    """No step follows yet, so the last one's result is due."""


class Ping(_Message, frozen=True):
    """Answered by a rank's event loop, whatever its device's thread is doing."""


class Heartbeat(_Message, frozen=True):
    phase: str = "starting"
    ticks: int = 0
    busy: bool = True
    """It has work in hand."""
    waiting: bool = False
    """That work is held up by other ranks."""
    steps: int = 0
    step_seconds: float = 0


class Failed(_Message, frozen=True):
    kind: str
    """The name of an error in `aioinfer.errors`, or nothing if this was unforeseen."""
    message: str
    heartbeat: Heartbeat


Work = Open | Reopen | Connect | Measure | Load | Step | Masks | Flush | ReadAdapter | DropAdapter
Command = Work | Ping
Answer = Opened | Connected | Measured | Loaded
Report = Answer | StepResult | AdapterRead | Heartbeat | Failed


# Between hosts, each link carries the same commands and reports, and these besides.


class Hello(_Message, frozen=True):
    """A host's first frame. It and `Farewell` keep their form, so that versions can be compared."""

    host: int
    name: str
    facts: dict[str, str]
    """What must be the same on every host."""


class Farewell(_Message, frozen=True):
    """Either side's last frame. A clean stop has no message."""

    kind: str = ""
    message: str = ""


class Prompt(_Message, frozen=True):
    """For the other host's arena, ahead of the step that names it."""

    id: int
    tokens: bytes


class Relayed(_Message, frozen=True):
    rank: int
    report: Report


class Lost(_Message, frozen=True):
    rank: int
    ending: str


class Leaving(_Message, frozen=True):
    """The host has been told to stop, and stays until the running requests have ended."""


ToHost = Command | Prompt | Farewell
FromHost = Hello | Relayed | Lost | Leaving | Farewell
