"""A host with some of a replica's ranks but not its engine. It starts them, and relays for them."""

import asyncio
import logging
import socket
from functools import partial

import msgspec
from msgspec.structs import replace

from aioinfer.actors.arena import ArenaWriter
from aioinfer.actors.commands import ReadAdapter
from aioinfer.actors.hosts import protocol, rendezvous
from aioinfer.actors.hosts.local_files import LocalFiles
from aioinfer.actors.hosts.member import Member
from aioinfer.actors.hosts.placement import leading_host, replicas_on
from aioinfer.actors.protocol import Answer, Call, Connect, Heartbeat, Load, Loaded, Opened, Report
from aioinfer.actors.tasks import Tasks
from aioinfer.actors.threads import in_daemon
from aioinfer.actors.transport import quote_warnings
from aioinfer.actors.worker_group import WorkerGroup
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.files import one_line
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, UnavailableError

log = logging.getLogger(__name__)


class Follower(Member):
    def __init__(self, config: Config, progress: Progress) -> None:
        super().__init__(config, progress)
        replica = replicas_on(config, config.node_rank)[0]
        self._group = WorkerGroup(config, self._on_report, self._on_exit, replica=replica)
        self._referral: asyncio.Future[protocol.Referral] = asyncio.Future()
        self._files: asyncio.Future[LocalFiles] | None = None
        self._arena: ArenaWriter | None = None
        self._rank_tasks = Tasks(self._fail)
        """Work for the present ranks, which a restart makes pointless."""
        self._is_loaded = False

    async def _start(self, parent: socket.socket) -> None:
        if leader := leading_host(self._config, self._config.node_rank):
            await self._attach(parent)
            parent = await self._follow_referral(leader)
        self._leader_address = rendezvous.ip_of(parent.getpeername())
        interface = rendezvous.interface_with(rendezvous.ip_of(parent.getsockname()))
        await self._attach(parent)
        await self._group.start(self._progress, interface)

    async def _follow_referral(self, leader: int) -> socket.socket:
        self._progress.enter(f"waiting for host {leader}")
        referral = await self._referral
        name = f"host {leader} ({referral.address})"
        try:
            parent = await self._connect(partial(rendezvous.dial, referral.address, referral.port))
        except OSError as error:
            raise UnavailableError(
                f"Cannot reach {name}, which leads this host's replica, at port {referral.port}: "
                f"{rendezvous.reason_of(error)}. Check the firewall, and that host's log."
            ) from None
        self._parent = name
        return parent

    def _is_serving(self) -> bool:
        return self._is_loaded

    def _local_details(self) -> str:
        return quote_warnings(self._group.logs)

    def _kill(self, error: AioinferError | None) -> None:
        self._rank_tasks.cancel()
        self._group.kill()

    async def _close(self) -> None:
        self._rank_tasks.cancel()
        await self._group.close()
        if self._arena is not None:
            self._arena.close()

    def _on_message(self, message: protocol.ToHost) -> None:
        match message:
            case protocol.Prompt():
                assert self._arena is not None
                self._arena.write(message.id, message.tokens)
            case Connect(address=(_, port)):
                self._group.broadcast(replace(message, address=(self._leader_address, port)))
            case Load():
                self._rank_tasks.spawn(self._load(message))
            case Call(command=ReadAdapter() as command):
                self._rank_tasks.spawn(self._read_adapter(message.id, command))
            case protocol.Restart():
                self._restart(message)
            case protocol.Referral():
                self._referral.set_result(message)
            case protocol.Farewell() | protocol.Spawn() | protocol.Tunnel():
                pass  # never sent here
            case _:
                self._group.broadcast(message)

    def _restart(self, restart: protocol.Restart) -> None:
        log.warning("Replacing the workers, as %s has asked. Its log says why.", self._parent)
        self._is_loaded = False
        self._rank_tasks.cancel()
        self._group.interrupt()
        self._send(restart)
        self._rank_tasks.spawn(self._group.replace_workers())

    def _on_report(self, rank: int, report: Report) -> None:
        if rank == self._group.ranks[0]:
            match report:
                case Opened() if self._files is None:
                    # Not sooner: two threads cannot safely import torch at once.
                    self._files = self._tasks.spawn(self._find_files())
                case Opened():
                    self._group.forget_old_stores()
                case Heartbeat() if self._files and not self._files.done():
                    report = Heartbeat("finding the weights", report.ticks, busy=True)
                case Loaded():
                    self._is_loaded = True
                    self.ready.set()
        self._send(protocol.Relayed(rank, report))

    def _on_exit(self, rank: int, ending: str) -> None:
        self._send(protocol.Lost(rank, ending))

    async def _find_files(self) -> LocalFiles:
        return await in_daemon(partial(LocalFiles, self._config, self._progress))

    async def _load(self, leaders: Load) -> None:
        assert self._files is not None
        load = (await self._files).model(leaders, self._group.arena_fd)
        if self._arena is None:
            self._arena = ArenaWriter(self._group.arena_fd, load.arena_tokens)
        self._group.broadcast(load)

    async def _read_adapter(self, call: int, leaders: ReadAdapter) -> None:
        assert self._files is not None
        try:
            own = await in_daemon(partial(self._files.result().adapter, leaders))
        except Exception as error:  # a bad file must not end the server
            problem = f"on host {self._config.node_rank}, {one_line(error).rstrip('.')}"
            for rank in self._group.ranks:
                self._on_report(rank, Answer(call, msgspec.msgpack.encode(problem)))
        else:
            self._group.broadcast(Call(call, own))
