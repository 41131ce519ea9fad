"""The hosts that have joined this one: admits them, and tells them when and why to stop."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.hosts import agreement, handshake, protocol, rendezvous
from aioinfer.actors.protocol import Ping
from aioinfer.actors.threads import in_daemon
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, ConfigError, FaultError, UnavailableError

log = logging.getLogger(__name__)

_POLL = 0.05  # seconds
_FAREWELL_WAIT = 1  # seconds for a host to read our farewell and hang up


class Link:
    """The connection to one host. Whoever expects that host sets the two callbacks."""

    channel: Channel[protocol.FromHost]

    def __init__(self, address: str, own_address: str) -> None:
        self.address = address
        self.own_address = own_address
        """This host's address, as the other host reaches it."""
        self.name = address
        self.hello: protocol.Hello | None = None
        self.on_message: Callable[[protocol.FromHost], None] = lambda _: None
        self.on_lost: Callable[[AioinferError], None] = lambda _: None
        self.is_dismissed = False
        self.closed = asyncio.Event()

    def send(self, message: protocol.ToHost) -> None:
        self.channel.send(frame(message))

    def dismiss(self, error: AioinferError | None) -> None:
        """Have the host stop and give this reason. Nothing more is heard from it."""
        if not self.is_dismissed:
            self.is_dismissed = True
            self.send(protocol.Farewell.of(error))
            # Closing at once would discard the farewell on its way.
            asyncio.get_running_loop().call_later(_FAREWELL_WAIT, self.channel.close)


class Cluster:
    """Host 0's cluster admits every other host. Another leader's admits its own followers."""

    def __init__(self, config: Config, fail: Callable[[AioinferError], None]) -> None:
        self._config = config
        self.fail = fail
        self.departure: asyncio.Future[str] = asyncio.Future()
        """The name of a host that was told to stop, and waits for the running requests to end."""
        self.readmits = False
        """Whether the port stays open, so that a host that was lost can join again."""
        self._expected: dict[int, Callable[[Link], None]] = {}
        self._links: set[Link] = set()
        self._hosts: dict[int, Link] = {}
        self._acceptor: rendezvous.Acceptor | None = None
        self._is_gathering = True
        self._has_ended = False

    @property
    def expects_hosts(self) -> bool:
        return bool(self._expected)

    def expect(self, host: int, on_join: Callable[[Link], None]) -> None:
        self._expected[host] = on_join

    def name_of(self, host: int) -> str:
        return self._hosts[host].name if host in self._hosts else f"host {host}"

    async def gather(self, listener: socket.socket | None) -> None:
        """Return once every expected host has joined."""
        config = self._config
        secret = handshake.read_secret()
        listener = listener or await in_daemon(partial(rendezvous.open_port, config))
        acceptor = self._acceptor = rendezvous.Acceptor(listener, secret, self._on_authenticated)
        log.info("Waiting for the other hosts at %s:%d", config.master_addr, config.master_port)
        for _ in range(round(config.startup_timeout / _POLL)):
            if self._hosts.keys() == self._expected.keys() or self._has_ended:
                break
            for link in self._links:
                link.send(Ping())
            await asyncio.sleep(_POLL)
        else:
            raise self._missing(acceptor.last_refused)
        self._is_gathering = False
        if not self.readmits:
            await self._close_port()

    def end(self, error: AioinferError | None) -> None:
        """Have every host stop, and say why in the same words."""
        self._has_ended = True
        for link in self._links:
            link.dismiss(error)

    async def close(self) -> None:
        await self._close_port()
        self.end(None)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_WAIT):
                for link in list(self._links):
                    await link.closed.wait()
        for link in list(self._links):
            link.channel.close()

    async def _close_port(self) -> None:
        if self._acceptor is not None:
            await self._acceptor.close()
            self._acceptor = None

    async def _on_authenticated(self, peer: socket.socket, address: str) -> None:
        # asyncio's own loop skips this for our listener's sockets, and a step could wait 40 ms.
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link = Link(address, rendezvous.ip_of(peer.getsockname()))
        link.channel = Channel(
            protocol.FromHost, partial(self._on_message, link), partial(self._on_close, link)
        )
        self._links.add(link)
        await link.channel.open(peer)

    def _on_message(self, link: Link, message: protocol.FromHost) -> None:
        if link.is_dismissed:
            return
        match message:
            case protocol.Hello() if link.hello is None:
                self._on_hello(link, message)
            case protocol.Leaving():
                if not self.departure.done():
                    self.departure.set_result(message.name or link.name)
            case protocol.Farewell():
                link.on_lost(message.error(prefix=f"On {link.name}: "))
            case _:
                link.on_message(message)

    def _on_hello(self, link: Link, hello: protocol.Hello) -> None:
        link.hello = hello
        link.name = f"host {hello.host} ({hello.name}, {link.address})"
        if self._has_ended:
            link.dismiss(UnavailableError("The server is stopping."))
        elif (refusal := self._refusal(link, hello)) is None:
            self._hosts[hello.host] = link
            log.info("Joined by %s", link.name)
            self._expected[hello.host](link)
        elif self._is_gathering:
            self.fail(refusal)
        else:  # a host that comes back in a wrong state must not end a running server
            log.warning("%s", refusal)
            link.dismiss(refusal)

    def _refusal(self, link: Link, hello: protocol.Hello) -> AioinferError | None:
        ours = agreement.facts_of(self._config)
        if found := agreement.differences(ours, hello.facts, hello.host):
            return ConfigError(
                f"The hosts do not agree: {link.name} differs: {found}. Run the same command and "
                "version on each."
            )
        present = self._hosts.get(hello.host)
        if present in self._links and not present.is_dismissed:
            # In a running server, the present host may be one whose loss has yet to show.
            kind = ConfigError if self._is_gathering else UnavailableError
            return kind(
                f"The hosts do not agree: {link.name} and {present.name} have the same --node-rank."
            )
        if hello.host not in self._expected:
            return ConfigError(f"The hosts do not agree: {link.name} is not expected here.")
        return None

    def _on_close(self, link: Link, reason: str) -> None:
        link.closed.set()
        self._links.discard(link)
        if not link.is_dismissed:
            link.on_lost(FaultError(f"Lost {link.name}: it {reason}. Its own log may say why."))

    def _missing(self, refused: str | None) -> UnavailableError:
        config = self._config
        absent = [f"host {host}" for host in sorted(self._expected.keys() - self._hosts.keys())]
        hint = f" {refused} tried with another {handshake.VARIABLE}." if refused else ""
        return UnavailableError(
            f"Waited {config.startup_timeout:g} s in vain for {', '.join(absent)} at "
            f"{config.master_addr}:{config.master_port}.{hint} Start every host, check the "
            "firewall, or raise --startup-timeout."
        )


def departure_error(host: str) -> UnavailableError:
    return UnavailableError(f"The group has stopped, because {host} was told to.")
