"""Commands that every rank runs and answers.

To add one, write a subclass of `RankCommand` in this file, and change nothing else.
`App.call_ranks` takes it to every rank of every replica on every host, and returns the answers.
"""

import os
import socket
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar, Union

import msgspec
from msgspec import Struct

from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.checkpoint.files import one_line
from aioinfer.checkpoint.update import Update, UpdateCheck
from aioinfer.errors import UnavailableError
from aioinfer.specs.disk import DiskResult, DiskScope, DiskWork
from aioinfer.specs.messages import Transfers
from aioinfer.specs.parallel import ParallelState

if TYPE_CHECKING:
    from aioinfer.distributed.collectives import Collectives
    from aioinfer.machine.device import Device
    from aioinfer.runner.rank_model import RankModel

T = TypeVar("T")


class RankContext(NamedTuple):
    """The parts of a rank that a command may use."""

    parallel: ParallelState
    device: "Device"
    collectives: "Collectives"
    progress: Progress
    model: "RankModel | None"
    """None until the model is loaded."""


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
            assert rank.model is not None and rank.model.adapters is not None
            rank.model.adapters.read(self.id, self.adapter)
        except Exception as error:  # a bad file or a lack of memory must not end the server
            return one_line(error)
        return None


class DropAdapter(RankCommand[None], frozen=True):
    id: int

    def run(self, rank: RankContext) -> None:
        if rank.model is not None and rank.model.adapters is not None:
            rank.model.adapters.drop(self.id)


WeightsPlace = Literal["device", "host", "nowhere"]


class SetMemory(RankCommand[str | None], frozen=True):
    """Puts a rank to sleep, or wakes it. The answer says where room was lacking, if it was."""

    weights: WeightsPlace
    has_runner: bool
    """Whether the rank has its KV cache and graphs, which need the weights on the device."""

    def run(self, rank: RankContext) -> str | None:
        assert rank.model is not None
        try:
            if self.has_runner:
                rank.model.wake()
                return None
            rank.model.drop_runner()
            if self.weights == "device":
                rank.model.restore_weights()
            else:
                rank.model.free_weights(keeps_values=self.weights == "host")
        except UnavailableError as error:
            return str(error)
        return None


class CheckUpdate(RankCommand[UpdateCheck], frozen=True):
    update: Update

    def run(self, rank: RankContext) -> UpdateCheck:
        assert rank.model is not None
        try:
            return rank.model.check_update(self.update)
        except Exception as error:  # a bad file must not end the server
            return UpdateCheck(problem=f"{one_line(error)}.")


class LoadUpdate(RankCommand[str | None], frozen=True):
    """The answer is the problem, if there is one. The weights are then in no state to serve."""

    update: Update | None
    """None for the start's checkpoint."""

    def run(self, rank: RankContext) -> str | None:
        assert rank.model is not None
        try:
            rank.model.load(self.update)
        except Exception as error:  # the weights before the update may still be loadable
            return f"{one_line(error)}."
        return None


class OpenDisk(RankCommand[bytes | None], frozen=True):
    """See `DiskRanks` for this command and the next two."""

    generation: int

    def run(self, rank: RankContext) -> bytes | None:
        if rank.model is None or rank.model.runner is None:
            return None
        return rank.model.disk.open(rank.model.runner, self.generation, rank.progress.tick)


class RunTransfers(RankCommand[int], frozen=True):
    transfers: Transfers | None

    def run(self, rank: RankContext) -> int:
        runner = rank.model.runner if rank.model else None
        if runner is None or runner.host_cache is None:
            return 0
        if self.transfers is not None:
            runner.host_cache.start(self.transfers)
        return runner.host_cache.transferred()


class UseDisk(RankCommand[DiskResult], frozen=True):
    runs_beside_steps: ClassVar[bool] = True

    scope: DiskScope
    work: DiskWork

    def run(self, rank: RankContext) -> DiskResult:
        assert rank.model is not None
        return rank.model.disk.run(self.scope, self.work)


if TYPE_CHECKING:
    AnyRankCommand = RankCommand[Any]
else:  # msgspec decodes a union by its members' tags
    AnyRankCommand = Union[*RankCommand.__subclasses__()]
