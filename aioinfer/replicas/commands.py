"""Commands that a replica's first rank runs and answers. To add one, write a subclass here."""

import asyncio
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, Union

import msgspec

from aioinfer.actors.calls import CallInterruptedError
from aioinfer.actors.commands import AnyRankCommand, Command, LoadUpdate, RankCommand, SetMemory
from aioinfer.base.fairness import CLIENT, Client
from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.checkpoint.update import Update
from aioinfer.errors import AioinferError, RequestError, UnavailableError, typed
from aioinfer.replicas.state import ReplicaState
from aioinfer.text.chat import Conversation
from aioinfer.text.prompts import Truncation

if TYPE_CHECKING:
    from aioinfer.replicas.actor import ReplicaActor
    from aioinfer.replicas.replica import Replica

T = TypeVar("T")

_DELIVERY_POLL = 0.002  # seconds


class ReplicaCommand(Command[T], frozen=True):
    """Runs as a task on the replica's event loop. A fault of the replica cancels the task."""

    ends_with_caller: ClassVar[bool] = False
    """Whether the task is also cancelled when its caller is."""

    async def run(self, replica: "ReplicaActor") -> T:
        raise NotImplementedError


class CallRanks(ReplicaCommand[list[bytes]], frozen=True):
    """Passes a command on to every rank. The answer holds each rank's answer, as msgpack."""

    command: AnyRankCommand

    async def run(self, replica: "ReplicaActor") -> list[bytes]:
        return [msgspec.msgpack.encode(each) for each in await _call_ranks(replica, self.command)]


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


class SaveKVCache(ReplicaCommand[None], frozen=True):
    seconds: float

    async def run(self, replica: "ReplicaActor") -> None:
        await replica.engine.save_kv_cache(self.seconds)


class ResetCaches(ReplicaCommand[None], frozen=True):
    running: bool
    """Whether running sequences give up their blocks, and are computed again."""
    encoder: bool

    async def run(self, replica: "ReplicaActor") -> None:
        if self.running:
            replica.engine.preempt_all()
        if self.encoder:
            replica.engine.reset_encoder_cache()


class Hold(ReplicaCommand[None], frozen=True):
    """Stops the steps. The answer comes after the last of their tokens."""

    async def run(self, replica: "ReplicaActor") -> None:
        await replica.engine.hold()
        while replica.has_unsent_tokens:  # noqa: ASYNC110 - an event would cost every step
            await asyncio.sleep(_DELIVERY_POLL)


class Release(ReplicaCommand[None], frozen=True):
    async def run(self, replica: "ReplicaActor") -> None:
        if replica.core.leader.is_running.is_set():  # else the replica must first catch up
            replica.engine.release()


class MoveMemory(ReplicaCommand[str | None], frozen=True):
    """Puts a replica that is held to sleep, or wakes it. The answer is any problem."""

    command: SetMemory

    async def run(self, replica: "ReplicaActor") -> str | None:
        if not self.command.has_runner:
            replica.engine.on_sleep()
        return next(filter(None, await _call_ranks(replica, self.command)), None)


class LoadWeights(ReplicaCommand[str | None], frozen=True):
    """Loads weights on a replica that is held. The answer is any problem."""

    update: Update | None
    """None for the start's checkpoint."""

    async def run(self, replica: "ReplicaActor") -> str | None:
        replica.engine.on_new_weights()
        return next(filter(None, await _call_ranks(replica, LoadUpdate(self.update))), None)


class TokenizeChat(ReplicaCommand[list[int] | None], frozen=True):
    """Renders and tokenizes a conversation. The answer is None if the conversation is refused."""

    ends_with_caller = True

    conversation: bytes
    """JSON, which holds a schema's integers of any size."""
    add_special_tokens: bool
    truncation: Truncation | None
    client: Client

    async def run(self, replica: "ReplicaActor") -> list[int] | None:
        CLIENT.set(self.client)  # clients take turns at the tokenizer's threads
        try:
            conversation = msgspec.json.decode(self.conversation, type=Conversation)
            return await replica.prompter.from_conversation(
                conversation, self.add_special_tokens, self.truncation
            )
        except (RequestError, msgspec.DecodeError, RecursionError):
            return None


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


async def call_every_rank(replicas: "Collection[Replica]", command: RankCommand[T]) -> list[T]:
    """Run a command on every rank of these replicas. The answers are in the ranks' order.

    Raises `UnavailableError` if a replica is restarting, or fails before it has answered.
    """
    if down := [replica.index for replica in replicas if not replica.is_ready]:
        raise UnavailableError(f"Replica {down[0]} is not ready.")
    answers = await asyncio.gather(*(each.call(CallRanks(command)) for each in replicas))
    return [command.decode_answer(answer) for of_replica in answers for answer in of_replica]


async def _call_ranks(replica: "ReplicaActor", command: RankCommand[T]) -> list[T]:
    leader = replica.core.leader
    if not leader.is_running.is_set():
        raise CallInterruptedError
    return await leader.call(command)


if TYPE_CHECKING:
    AnyReplicaCommand = ReplicaCommand[Any]
else:
    AnyReplicaCommand = Union[*ReplicaCommand.__subclasses__()]
