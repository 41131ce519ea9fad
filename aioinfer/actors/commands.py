"""Commands that every rank runs and answers.

To add one, write a subclass of `RankCommand` in this file, and change nothing else.
`App.call_ranks` takes it to every rank of every replica on every host, and returns the answers.
"""

import os
import socket
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar, Union

import msgspec
from msgspec import Struct

from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.checkpoint.files import one_line
from aioinfer.specs.parallel import ParallelState

if TYPE_CHECKING:
    from aioinfer.distributed.collectives import Collectives
    from aioinfer.machine.device import Device
    from aioinfer.runner.model_runner import ModelRunner

T = TypeVar("T")


class RankContext(NamedTuple):
    """The parts of a rank that a command may use."""

    parallel: ParallelState
    device: "Device"
    collectives: "Collectives"
    progress: Progress
    runner: "ModelRunner | None"
    """None until the model is loaded, and during a restart."""


class Command(Struct, Generic[T], frozen=True, array_like=True, tag=True):
    """A message with a `run` method, whose return annotation is the type of the answer."""

    def decode_answer(self, encoded: bytes) -> T:
        kind = self.run.__annotations__["return"]  # type: ignore[attr-defined]
        answer: T = msgspec.msgpack.decode(encoded, type=kind)
        return answer


class RankCommand(Command[T], frozen=True):
    """Runs on the device thread, in order with the steps and under the same deadline.

    An exception in `run` is a fault of the rank. A harmless failure belongs in the answer.
    """

    runs_beside_steps: ClassVar[bool] = False
    """If true, the command gets a thread of its own and no deadline, and the steps go on."""

    def run(self, rank: RankContext) -> T:
        raise NotImplementedError


class RankInfo(Struct, frozen=True):
    global_rank: int
    hostname: str
    pid: int
    device_name: str


class IdentifyRank(RankCommand[RankInfo], frozen=True):
    def run(self, rank: RankContext) -> RankInfo:
        global_rank = rank.parallel.global_rank
        return RankInfo(global_rank, socket.gethostname(), os.getpid(), rank.device.name)


class AllReduceSpeed(Struct, frozen=True):
    latency: float
    bytes_per_second: float


class MeasureAllReduce(RankCommand[AllReduceSpeed], frozen=True):
    """Times all-reduces over a replica's ranks, of which there must be several."""

    def run(self, rank: RankContext) -> AllReduceSpeed:
        rank.progress.enter("timing collectives")
        return AllReduceSpeed(*rank.collectives.measure())


class ReadAdapter(RankCommand[str | None], frozen=True):
    """Reads an adapter's weights into host memory. The answer is the problem, if there is one."""

    runs_beside_steps: ClassVar[bool] = True

    id: int
    adapter: AdapterSpec

    def run(self, rank: RankContext) -> str | None:
        try:
            assert rank.runner is not None and rank.runner.adapters is not None
            rank.runner.adapters.read(self.id, self.adapter)
        except Exception as error:  # a bad file or a lack of memory must not end the server
            return one_line(error)
        return None


class DropAdapter(RankCommand[None], frozen=True):
    id: int

    def run(self, rank: RankContext) -> None:
        if rank.runner is not None and rank.runner.adapters is not None:
            rank.runner.adapters.drop(self.id)


if TYPE_CHECKING:
    AnyRankCommand = RankCommand[Any]
else:  # msgspec decodes a union by its members' tags
    AnyRankCommand = Union[*RankCommand.__subclasses__()]
