"""The other hosts, as rank 0 sees them. With one host, every method is free."""

import asyncio
import logging
import socket
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from aioinfer import errors
from aioinfer.actors import protocol
from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.hosts import agreement, handshake, rendezvous
from aioinfer.actors.threads import in_daemon
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, ConfigError, FaultError, UnavailableError

log = logging.getLogger(__name__)

_POLL = 0.05  # seconds
_FAREWELL_WAIT = 1  # seconds for a host to read our farewell and hang up


@dataclass
class _Link:
    name: str
    channel: Channel[protocol.FromHost] = field(init=False)
    ranks: range = range(0)
    """Empty until it has said who it is."""
    closed: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class Cluster:
    config: Config
    on_report: Callable[[int, protocol.Report], None]
    on_exit: Callable[[int, str], None]
    on_fault: Callable[[AioinferError], None]
    on_leaving: Callable[[str], None]

    def __post_init__(self) -> None:
        self._links: list[_Link] = []
        self._hosts: dict[int, _Link] = {}
        self._address = "127.0.0.1"
        """Ours, as the others reach it."""
        self._ended = False

    @property
    def interface(self) -> str:
        return rendezvous.interface_with(self._address) if self._hosts else "lo"

    def name_of(self, host: int) -> str:
        return self._hosts[host].name if host in self._hosts else f"host {host}"

    async def gather(self) -> None:
        """Return once every host has joined. The port is closed from then on."""
        config, secret = self.config, handshake.read_secret()
        acceptor = rendezvous.Acceptor(
            await in_daemon(partial(rendezvous.open_port, config)), secret, self._on_authenticated
        )
        log.info("Waiting for the other hosts at %s:%d", config.master_addr, config.master_port)
        try:
            for _ in range(round(config.startup_timeout / _POLL)):
                if len(self._hosts) == config.nnodes - 1 or self._ended:
                    return
                self.broadcast(protocol.Ping())
                await asyncio.sleep(_POLL)
        finally:
            await acceptor.close()
        raise self._missing(acceptor.last_refused)

    def open_store(self) -> protocol.Connect:
        """torch's store gets a free port, so that only one has to be agreed on."""
        listener = rendezvous.listen(self.config, 0)
        address = self._address, listener.getsockname()[1]
        return protocol.Connect(listener.detach(), address)

    def broadcast(self, message: protocol.ToHost) -> None:
        if self._links:
            framed = frame(message)
            for link in self._links:
                link.channel.send(framed)

    def store(self, prompt: int, tokens: "array[int]") -> None:
        if self._links:
            self.broadcast(protocol.Prompt(prompt, tokens.tobytes()))

    def end(self, error: AioinferError | None) -> None:
        """Every host then stops, and says why in the same words."""
        if self._ended:
            return
        self._ended = True
        if error is None:
            self.broadcast(protocol.Farewell())
        else:
            self.broadcast(protocol.Farewell(type(error).__name__, str(error)))

    async def close(self) -> None:
        self.end(None)
        with suppress(TimeoutError):  # closing first would reset what is still on its way
            async with asyncio.timeout(_FAREWELL_WAIT):
                for link in self._links:
                    await link.closed.wait()
        for link in self._links:
            link.channel.close()

    async def _on_authenticated(self, peer: socket.socket, address: str) -> None:
        self._address = rendezvous.ip_of(peer.getsockname())
        # asyncio's own loop skips this for our listener's sockets, and a step could wait 40 ms.
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link = _Link(address)
        link.channel = Channel(
            protocol.FromHost, partial(self._on_message, link), partial(self._on_close, link)
        )
        self._links.append(link)
        await link.channel.open(peer)

    def _on_message(self, link: _Link, message: protocol.FromHost) -> None:
        match message:
            case protocol.Relayed() if message.rank in link.ranks:
                self.on_report(message.rank, message.report)
            case protocol.Lost() if message.rank in link.ranks:
                self.on_exit(message.rank, message.ending)
            case protocol.Hello() if not link.ranks:
                self._on_hello(link, message)
            case protocol.Leaving():
                self.on_leaving(link.name)
            case protocol.Farewell():
                self.on_fault(errors.by_name(message.kind)(f"On {link.name}: {message.message}"))
            case _:
                self.on_fault(FaultError(f"A frame from {link.name} is out of turn."))

    def _on_hello(self, link: _Link, hello: protocol.Hello) -> None:
        link.name = f"host {hello.host} ({hello.name}, {link.name})"
        if found := agreement.differences(agreement.facts_of(self.config), hello.facts, hello.host):
            problem = f"{link.name} differs: {found}. Run the same command and version on each"
        elif hello.host in self._hosts:
            problem = f"{link.name} and {self.name_of(hello.host)} have the same --node-rank"
        else:
            link.ranks = self.config.ranks_of(hello.host)
            self._hosts[hello.host] = link
            log.info("Joined by %s", link.name)
            return
        self.on_fault(ConfigError(f"The hosts do not agree: {problem}."))

    def _on_close(self, link: _Link, reason: str) -> None:
        link.closed.set()
        if link.ranks and not self._ended:
            self.on_fault(FaultError(f"Lost {link.name}: it {reason}. Its own log may say why."))

    def _missing(self, refused: str | None) -> UnavailableError:
        config = self.config
        absent = [f"host {host}" for host in range(1, config.nnodes) if host not in self._hosts]
        hint = f" {refused} tried with another {handshake.VARIABLE}." if refused else ""
        return UnavailableError(
            f"Waited {config.startup_timeout:g} s in vain for {', '.join(absent)} at "
            f"{config.master_addr}:{config.master_port}.{hint} Start every host, check the "
            "firewall, or raise --startup-timeout."
        )
