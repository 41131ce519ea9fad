"""Commands that a replica's first rank runs and answers. To add one, write a subclass here."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, Union

import msgspec

from aioinfer.actors.calls import CallInterruptedError
from aioinfer.actors.commands import AnyRankCommand, Command
from aioinfer.base.fairness import CLIENT, Client
from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.errors import AioinferError, RequestError, typed
from aioinfer.replicas.state import ReplicaState
from aioinfer.text.chat import Conversation
from aioinfer.text.prompts import Truncation

if TYPE_CHECKING:
    from aioinfer.replicas.actor import ReplicaActor

T = TypeVar("T")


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


if TYPE_CHECKING:
    AnyReplicaCommand = ReplicaCommand[Any]
else:
    AnyReplicaCommand = Union[*ReplicaCommand.__subclasses__()]
