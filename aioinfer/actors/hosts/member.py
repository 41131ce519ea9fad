"""What every host but host 0 does: join another host, watch it, and stop when it says so."""

import asyncio
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.hosts import agreement, handshake, protocol, rendezvous
from aioinfer.actors.tasks import Tasks
from aioinfer.actors.threads import in_daemon
from aioinfer.actors.watchdog import Watchdog
from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, ConfigError, FaultError, UnavailableError

log = logging.getLogger(__name__)

_RETRY = 0.2  # seconds
_FAREWELL_WAIT = 1  # seconds for the other host to read our farewell and answer it


class Member(ABC):
    """A host's first process. Its parent is the host that it has joined, which is host 0 at first.

    The parent holds the deadlines of this host's ranks. A member only watches the parent.
    """

    def __init__(self, config: Config, progress: Progress) -> None:
        self._config = config
        self._progress = progress
        self.signs_of_life = 0
        """Counts the parent's frames, and our tries to reach it."""
        self.ready = asyncio.Event()
        self._parent = f"host 0 ({config.master_addr})"
        self._link: Channel[protocol.ToHost] | None = None
        self._watchdog = Watchdog(1, config, self._is_serving)
        self._tasks = Tasks(self._fail)
        self._ended: asyncio.Future[AioinferError | None] = asyncio.Future()
        self._dismissed = asyncio.Event()

    async def run(self) -> None:
        """Return when the server stops cleanly, and raise for any other ending."""
        self._tasks.spawn(self._join_host_0())
        try:
            if error := await asyncio.shield(self._ended):
                raise error
        finally:
            self._tasks.cancel()
            if self._link is not None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._dismissed.wait(), _FAREWELL_WAIT)
                self._link.close()
            await self._close()

    def ask_to_leave(self) -> bool:
        """Ask host 0 to drain and stop. Return False if this host has joined nobody yet."""
        self._send(protocol.Leaving())
        return self._link is not None

    @abstractmethod
    async def _start(self, parent: socket.socket) -> None:
        """Begin this host's work, with a call to `_attach`. `parent` is connected to host 0."""

    @abstractmethod
    def _on_message(self, message: protocol.ToHost) -> None: ...

    @abstractmethod
    def _kill(self, error: AioinferError | None) -> None:
        """End this host's ranks at once."""

    @abstractmethod
    async def _close(self) -> None: ...

    def _is_serving(self) -> bool:
        return self.ready.is_set()

    def _local_details(self) -> str:
        """Sentences that only this host can add to the parent's reason for stopping."""
        return ""

    async def _attach(self, parent: socket.socket, port: int = 0) -> None:
        """Take messages from `parent`, and from no earlier one."""

        def on_message(message: protocol.ToHost) -> None:
            if link is self._link:
                self._on_frame(message)

        def on_close(reason: str) -> None:
            if link is self._link:
                self._dismissed.set()
                self._end(FaultError(f"Lost {self._parent}: it {reason}. Its own log may say why."))

        config = self._config
        interface = rendezvous.interface_with(rendezvous.ip_of(parent.getsockname()))
        link: Channel[protocol.ToHost] = Channel(protocol.ToHost, on_message, on_close)
        earlier = self._link
        self._link = link
        if earlier is not None:
            earlier.close()
        await link.open(parent)
        facts = agreement.facts_of(config)
        self._send(protocol.Hello(config.node_rank, socket.gethostname(), facts, port))
        log.info("Joined %s through %s", self._parent, interface)

    async def _connect(self, connect: Callable[[], socket.socket]) -> socket.socket:
        """Try once to reach the parent and prove the secret. Raise OSError if that fails."""
        secret = handshake.read_secret()
        try:
            with await in_daemon(connect) as parent:
                await handshake.join(parent, secret)
                return parent.dup()
        except handshake.WrongSecretError:
            raise ConfigError(
                f"{handshake.VARIABLE} is not the same as on {self._parent}."
            ) from None

    def _send(self, message: protocol.FromHost) -> None:
        if self._link is not None:
            self._link.send(frame(message))

    async def _join_host_0(self) -> None:
        parent = await self._reach_host_0()
        self._tasks.spawn(self._watch())
        await self._start(parent)

    async def _reach_host_0(self) -> socket.socket:
        config = self._config
        reason = "no answer"
        self._progress.enter("waiting for host 0")
        with suppress(TimeoutError):
            async with asyncio.timeout(config.startup_timeout):
                while True:
                    try:
                        return await self._connect(partial(rendezvous.connect, config))
                    except (OSError, UnicodeError) as error:
                        reason = rendezvous.reason_of(error)
                    self.signs_of_life += 1
                    await asyncio.sleep(_RETRY)
        raise UnavailableError(
            f"Waited {config.startup_timeout:g} s in vain for {self._parent} at port "
            f"{config.master_port}: {reason}. Start it, check the firewall, or raise "
            "--startup-timeout. It closes that port once it has all its hosts."
        )

    async def _watch(self) -> None:
        stall = await self._watchdog.until_stalled()
        raise FaultError(
            f"Nothing came from {self._parent} for {stall.seconds:.0f} s while "
            f"{self._progress.phase}. It is cut off, stopped or powered down."
        )

    def _on_frame(self, message: protocol.ToHost) -> None:
        self._watchdog.hear()
        self.signs_of_life += 1
        if isinstance(message, protocol.Farewell):
            self._dismissed.set()
            self._end(message.error(suffix=self._local_details()) if message.message else None)
        elif not self._ended.done():
            self._on_message(message)

    def _fail(self, error: AioinferError) -> None:
        self._send(protocol.Farewell.of(error))
        self._end(error)

    def _end(self, error: AioinferError | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)
            self._kill(error)
