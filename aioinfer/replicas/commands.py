"""Commands that a replica's first rank runs and answers. To add one, write a subclass here."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Union

import msgspec

from aioinfer.actors.calls import CallInterruptedError
from aioinfer.actors.commands import AnyRankCommand, Command
from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.errors import AioinferError, typed
from aioinfer.replicas.state import ReplicaState

if TYPE_CHECKING:
    from aioinfer.replicas.actor import ReplicaActor

T = TypeVar("T")


class ReplicaCommand(Command[T], frozen=True):
    """Runs as a task on the replica's event loop. A fault of the replica cancels the task."""

    async def run(self, replica: "ReplicaActor") -> T:
        raise NotImplementedError


class CallRanks(ReplicaCommand[list[bytes]], frozen=True):
    """Passes a command on to every rank. The answer holds each rank's answer, as msgpack."""

    command: AnyRankCommand

    async def run(self, replica: "ReplicaActor") -> list[bytes]:
        leader = replica.core.leader
        if not leader.is_running.is_set():
            raise CallInterruptedError
        return [msgspec.msgpack.encode(each) for each in await leader.call(self.command)]


class Recover(ReplicaCommand[None], frozen=True):
    """The supervisor's permission, after `Interrupted`, to replace the workers."""

    async def run(self, replica: "ReplicaActor") -> None:
        try:
            await replica.core.lifecycle.recover()
        except Exception as error:
            replica.core.leader.fail(typed(error))


class ReportState(ReplicaCommand[ReplicaState], frozen=True):
    async def run(self, replica: "ReplicaActor") -> ReplicaState:
        return replica.core.state()


class ResetPrefixCache(ReplicaCommand[None], frozen=True):
    async def run(self, replica: "ReplicaActor") -> None:
        replica.engine.reset_prefix_cache()


class LoadAdapter(ReplicaCommand[str | None], frozen=True):
    """The replica uses the id, in decimal, as the adapter's name. The answer is any problem."""

    id: int
    adapter: AdapterSpec

    async def run(self, replica: "ReplicaActor") -> str | None:
        adapters = replica.engine.adapters
        name = str(self.id)
        if name in adapters:
            return None
        replica.adapter_loads[self.id] = asyncio.current_task()
        try:
            folder = str(Path(self.adapter.file).parent)
            adapters.publish(await adapters.prepare_checked(name, folder, self.adapter))
        except AioinferError as error:
            return str(error)
        finally:
            replica.adapter_loads.pop(self.id, None)
        return None


class UnloadAdapter(ReplicaCommand[None], frozen=True):
    id: int

    async def run(self, replica: "ReplicaActor") -> None:
        if load := replica.adapter_loads.get(self.id):
            load.cancel()
        replica.engine.adapters.withdraw(str(self.id))


if TYPE_CHECKING:
    AnyReplicaCommand = ReplicaCommand[Any]
else:
    AnyReplicaCommand = Union[*ReplicaCommand.__subclasses__()]
