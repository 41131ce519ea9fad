"""A replica's side of the protocol: runs rank 0's requests and commands, and sends back results."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from aioinfer.actors.calls import NO_ANSWER
from aioinfer.engine.generation import Generation
from aioinfer.engine.request import Delta, PoolingRequest, Request
from aioinfer.errors import AioinferError, RequestError, typed
from aioinfer.multimodal.crops import Crop, MediaSpan
from aioinfer.replicas import protocol
from aioinfer.replicas.core import EngineCore, Loaded
from aioinfer.text.prompts import Prompter

log = logging.getLogger(__name__)


class ReplicaActor:
    """One batch of updates is on its way at a time. While rank 0 lags, later updates are merged."""

    def __init__(
        self, core: EngineCore, loaded: Loaded, send: Callable[[protocol.ActorReport], None]
    ) -> None:
        self.core = core
        self.engine = loaded.engine
        self.prompter = Prompter(
            loaded.tokenizer,
            loaded.engine.limits.max_length,
            core.config.default_chat_template_kwargs,
        )
        self.adapter_loads: dict[int, asyncio.Task[Any] | None] = {}
        self._structured_outputs = loaded.structured_outputs
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._commands: dict[asyncio.Task[Any], int] = {}
        """The commands that are running, with the ids of their calls."""
        self._crops: dict[bytes, Crop] = {}
        self._outbox: dict[int, protocol.Update] = {}
        self._is_sending = False
        if core.config.max_restarts:
            core.leader.on_interrupt = self._on_interrupt

    @property
    def has_unsent_tokens(self) -> bool:
        return bool(self._outbox) or not self.engine.delivery.is_idle

    def on_work(self, work: protocol.Work) -> None:
        match work:
            case protocol.Delivered():
                self.engine.delivery.streams_elsewhere = work.streams_elsewhere
                self._flush()
            case protocol.Pixels():
                self._crops[work.crop.digest] = work.crop
            case protocol.Generate():
                self._start(work.id, partial(self._generate, work, self._crops))
                self._crops = {}
            case protocol.Embed():
                self._start(work.id, partial(self._embed, work, self._crops))
                self._crops = {}
            case protocol.Abort() if work.id in self._jobs:
                self._jobs[work.id].cancel()
            case protocol.Call():
                task = self._loop.create_task(work.command.run(self))
                self._commands[task] = work.id
                task.add_done_callback(self._answer)
            case protocol.Cancel():
                for task, call in self._commands.items():
                    if call == work.id:
                        task.cancel()

    def _answer(self, task: asyncio.Task[Any]) -> None:
        call = self._commands.pop(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, AioinferError):
            log.error("Unforeseen error in a command", exc_info=error)
        if call == NO_ANSWER or self.core.leader.fault.done():  # a fault ends every call anyway
            return
        if task.cancelled() or error is not None:
            self._send(protocol.Answer(call, b"", str(error or "The command was cancelled.")))
        else:
            self._send(protocol.Answer(call, msgspec.msgpack.encode(task.result())))

    def _on_interrupt(self, error: AioinferError) -> None:
        self._send(protocol.Interrupted(str(error), self.core.state()))
        for task in self._commands:
            task.cancel()

    def _start(self, id: int, job: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await job()
            except RequestError as error:
                kind = type(error).__name__
                self._send(protocol.Refused(id, kind, str(error), error.param, error.code))
            except AioinferError:
                pass  # the whole replica has failed, and rank 0 is told that separately
            except Exception as error:
                log.exception("Unforeseen error in a request")
                self._send(protocol.Refused(id, "", str(typed(error))))

        self._jobs[id] = self._loop.create_task(run())
        self._jobs[id].add_done_callback(lambda _: self._jobs.pop(id))

    async def _generate(self, work: protocol.Generate, crops: dict[bytes, Crop]) -> None:
        media = _with_crops(work.spans, crops)
        request = replace(msgspec.json.decode(work.request, type=Request), media=media)
        request = await self._structured_outputs.restore(request)
        with self.engine.generate(request, work.handover) as generation:
            await generation.relay(partial(self._post, work.id, generation))

    async def _embed(self, work: protocol.Embed, crops: dict[bytes, Crop]) -> None:
        media = [_with_crops(spans, crops) for spans in work.spans]
        request = replace(msgspec.json.decode(work.request, type=PoolingRequest), media=media)
        vectors = await self.engine.embed(request, work.handover)
        self._send(protocol.Vectors(work.id, vectors.tobytes()))

    def _post(self, id: int, generation: Generation, deltas: list[Delta]) -> None:
        if (update := self._outbox.get(id)) is None:
            update = self._outbox[id] = protocol.Update(id, deltas)
        else:
            update.deltas = Delta.join_by_choice(update.deltas + deltas)
        for delta in deltas:
            if delta.is_first:
                age = time.monotonic() - generation.summary.admitted_at
                update.admission = age, generation.usage.cached_tokens
                break
        if not self._is_sending:
            self._is_sending = True
            self._loop.call_soon(self._flush)

    def _flush(self, seen: int = 0) -> None:
        """Send once a turn of the loop has added no stream, so a step's tokens share a frame."""
        if len(self._outbox) > seen:
            self._loop.call_soon(self._flush, len(self._outbox))
            return
        updates = list(self._outbox.values())
        self._outbox = {}
        self._is_sending = bool(updates)
        if updates:
            self._send(protocol.Updates(updates))


def _with_crops(spans: protocol.Spans, crops: dict[bytes, Crop]) -> tuple[MediaSpan, ...]:
    return tuple(MediaSpan(start, end, crops[key], at) for start, end, key, at in spans)
