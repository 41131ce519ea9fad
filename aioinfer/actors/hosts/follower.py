"""The first rank of every host but 0: it starts the ranks there, and relays for them."""

import asyncio
import logging
import socket
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from aioinfer import errors
from aioinfer.actors import protocol
from aioinfer.actors.arena import ArenaWriter
from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.hosts import agreement, handshake, rendezvous
from aioinfer.actors.hosts.local_files import LocalFiles
from aioinfer.actors.threads import in_daemon
from aioinfer.actors.transport import quote_warnings
from aioinfer.actors.worker_group import WorkerGroup
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.files import one_line
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, ConfigError, FaultError, UnavailableError

log = logging.getLogger(__name__)

_RETRY = 0.2  # seconds
_FAREWELL_WAIT = 1  # seconds for host 0 to read our farewell and answer it


class Follower:
    """Host 0 holds the deadlines of all ranks. A follower holds one, on host 0's silence."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self._config = config
        self._progress = progress
        self.signs_of_life = 0
        """Counts host 0's frames, and our tries to reach it."""
        self.ready = asyncio.Event()
        self._leader = f"host 0 ({config.master_addr})"
        self._group = WorkerGroup(config, self._on_report, self._on_exit)
        self._link: Channel[protocol.ToHost] = Channel(
            protocol.ToHost, self._on_message, self._on_close
        )
        self._ended: asyncio.Future[AioinferError | None] = asyncio.Future()
        self._dismissed = asyncio.Event()
        self._files: asyncio.Future[LocalFiles] | None = None
        self._arena: ArenaWriter | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._silence = 0.0
        self._joined = False

    async def run(self) -> None:
        """Return when host 0 stops cleanly. Anything else is raised."""
        self._spawn(self._serve())
        try:
            if error := await asyncio.shield(self._ended):
                raise error
        finally:
            for task in self._tasks:
                task.cancel()
            if self._joined:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._dismissed.wait(), _FAREWELL_WAIT)
            self._link.close()
            await self._group.close()
            if self._arena is not None:
                self._arena.close()

    def ask_to_leave(self) -> bool:
        """Whether there is a host 0 to answer that."""
        self._link.send(frame(protocol.Leaving()))
        return self._joined

    async def _serve(self) -> None:
        config = self._config
        peer = await self._join()
        self._leader_address = rendezvous.ip_of(peer.getpeername())
        interface = rendezvous.interface_with(rendezvous.ip_of(peer.getsockname()))
        hello = protocol.Hello(config.node_rank, socket.gethostname(), agreement.facts_of(config))
        await self._link.open(peer)
        self._link.send(frame(hello))
        self._joined = True
        log.info("Joined %s through %s", self._leader, interface)
        await self._group.start(self._progress, interface)

        while self._silence <= self._timeout:  # counted in sleeps: our own pause is not its fault
            await asyncio.sleep(config.watch_interval)
            self._silence += config.watch_interval
        raise FaultError(
            f"Nothing came from {self._leader} for {self._silence:.0f} s while "
            f"{self._progress.phase}. It is cut off, stopped or powered down."
        )

    @property
    def _timeout(self) -> float:
        return self._config.step_timeout if self.ready.is_set() else self._config.startup_timeout

    async def _join(self) -> socket.socket:
        config, secret, reason = self._config, handshake.read_secret(), "no answer"
        self._progress.enter("waiting for host 0")
        with suppress(TimeoutError):
            async with asyncio.timeout(config.startup_timeout):
                while True:
                    try:
                        with await in_daemon(partial(rendezvous.connect, config)) as peer:
                            await handshake.join(peer, secret)
                            return peer.dup()
                    except handshake.WrongSecretError:
                        raise ConfigError(
                            f"{handshake.VARIABLE} is not the same as on {self._leader}."
                        ) from None
                    except (OSError, UnicodeError) as error:
                        reason = getattr(error, "strerror", None) or str(error) or "no answer"
                    self.signs_of_life += 1
                    await asyncio.sleep(_RETRY)
        raise UnavailableError(
            f"Waited {config.startup_timeout:g} s in vain for {self._leader} at port "
            f"{config.master_port}: {reason}. Start it, check the firewall, or raise "
            "--startup-timeout. It closes that port once it has all its hosts."
        )

    def _on_message(self, message: protocol.ToHost) -> None:
        self._silence = 0
        self.signs_of_life += 1
        match message:
            case protocol.Farewell():
                self._on_farewell(message)
            case _ if self._ended.done():
                pass
            case protocol.Prompt():
                assert self._arena is not None
                self._arena.write(message.id, message.tokens)
            case protocol.Connect(address=(_, port)):
                self._group.broadcast(replace(message, address=(self._leader_address, port)))
            case protocol.Load():
                self._spawn(self._load(message))
            case protocol.ReadAdapter():
                self._spawn(self._read_adapter(message))
            case _:
                self._group.broadcast(message)

    def _on_farewell(self, farewell: protocol.Farewell) -> None:
        self._dismissed.set()
        if farewell.message:
            kind = errors.by_name(farewell.kind)
            self._end(kind(farewell.message + quote_warnings(self._group.logs)))
        else:
            self._end(None)

    def _on_report(self, rank: int, report: protocol.Report) -> None:
        if rank == self._group.ranks[0]:
            match report:
                case protocol.Opened():  # not sooner: two threads cannot safely import torch
                    self._files = in_daemon(partial(LocalFiles, self._config, self._progress))
                    self._spawn(self._fail_early(self._files))
                case protocol.Heartbeat() if self._files and not self._files.done():
                    report = protocol.Heartbeat("finding the weights", report.ticks, busy=True)
                case protocol.Loaded():
                    self.ready.set()
        self._link.send(frame(protocol.Relayed(rank, report)))

    def _on_exit(self, rank: int, ending: str) -> None:
        self._link.send(frame(protocol.Lost(rank, ending)))

    def _on_close(self, reason: str) -> None:
        self._dismissed.set()
        self._end(FaultError(f"Lost {self._leader}: it {reason}. Its own log may say why."))

    async def _fail_early(self, files: asyncio.Future[LocalFiles]) -> None:
        await files

    async def _load(self, leaders: protocol.Load) -> None:
        assert self._files is not None
        files = await self._files
        load = files.model(leaders, self._group.arena_fd)
        self._arena = ArenaWriter(self._group.arena_fd, load.arena_tokens)
        self._group.broadcast(load)

    async def _read_adapter(self, leaders: protocol.ReadAdapter) -> None:
        assert self._files is not None
        try:
            self._group.broadcast(await in_daemon(partial(self._files.result().adapter, leaders)))
        except Exception as error:  # of a file, and no reason for the group to end
            problem = f"on host {self._config.node_rank}, {one_line(error).rstrip('.')}"
            for rank in self._group.ranks:
                self._on_report(rank, protocol.AdapterRead(leaders.id, problem))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        """If `work` fails, every host ends."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if task.cancelled() or (raised := task.exception()) is None:
                return
            if not isinstance(raised, AioinferError):
                log.error("Unforeseen error", exc_info=raised)
            error = errors.typed(raised)
            self._link.send(frame(protocol.Farewell(type(error).__name__, str(error))))
            self._end(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)

    def _end(self, error: AioinferError | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)
            self._group.kill()
