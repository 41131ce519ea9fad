"""Where hosts find each other: at --master-port, or at a port posted in torchrun's store."""

import asyncio
import errno
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

import psutil

from aioinfer.actors.hosts import handshake
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, UnavailableError

_KEY = "aioinfer/port"
_MAX_WAITING = 64


class Acceptor:
    """The port at which hosts join. A peer that does not prove the secret is dropped."""

    def __init__(
        self,
        listener: socket.socket,
        secret: bytes,
        on_authenticated: Callable[[socket.socket, str], Awaitable[None]],
    ) -> None:
        self._listener = listener
        self._secret = secret
        self._on_authenticated = on_authenticated
        self._waiting: dict[asyncio.Task[None], None] = {}  # oldest first
        self._accepting = asyncio.create_task(self._accept())
        self.last_refused: str | None = None
        """The address of the last peer that tried a wrong secret."""

    async def close(self) -> None:
        tasks = [self._accepting, *self._waiting]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                peer, address = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # the peer has gone already, or descriptors have run out
                await asyncio.sleep(0.05)
                continue
            if len(self._waiting) >= _MAX_WAITING:  # idle peers must not keep a real host out
                next(iter(self._waiting)).cancel()
            task = asyncio.create_task(self._examine(peer, ip_of(address)))
            self._waiting[task] = None
            task.add_done_callback(self._waiting.pop)
            await asyncio.sleep(0)  # lets the task start, after which a cancel closes its socket

    async def _examine(self, peer: socket.socket, address: str) -> None:
        with peer:
            try:
                await handshake.admit(peer, self._secret)
            except handshake.WrongSecretError:
                self.last_refused = address
            except OSError:
                pass
            else:
                await self._on_authenticated(peer.dup(), address)


def listen(config: Config, port: int) -> socket.socket:
    """Listen at --master-addr, or everywhere for a name, which often resolves to loopback here."""
    try:
        version = ipaddress.ip_address(host := config.master_addr).version
    except ValueError:
        host = ""
        version = 6 if socket.has_dualstack_ipv6() else 4
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if version == 6 else socket.AF_INET,
            dualstack_ipv6=version == 6 and not host,
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UnavailableError(f"--master-port {port} is in use. Choose another.") from None
        raise ConfigError(
            f"Host 0 cannot listen at --master-addr {config.master_addr}, port {port}: "
            f"{os.strerror(error.errno or 0)}. If this is not host 0, give it a --node-rank."
        ) from None
    listener.setblocking(False)
    return listener


def open_port(config: Config) -> socket.socket:
    """Open the listener at which the other hosts join host 0. This function blocks."""
    if not _torchrun_holds_the_port():
        return listen(config, config.master_port)
    store = _torchrun_store(config)
    listener = listen(config, 0)
    store.set(_KEY, str(listener.getsockname()[1]))
    return listener


def connect(config: Config) -> socket.socket:
    """Try once to connect to host 0. This function blocks, and raises OSError."""
    port = config.master_port
    if _torchrun_holds_the_port():
        try:  # after a restart the port may be the last start's, until host 0 posts anew
            port = int(_torchrun_store(config).get(_KEY))
        except (RuntimeError, UnavailableError):
            raise ConnectionError("it has posted no port in torchrun's store") from None
    return dial(config.master_addr, port)


def dial(address: str, port: int) -> socket.socket:
    peer = socket.create_connection((address, port), handshake.TIMEOUT)
    peer.setblocking(False)
    return peer


def reason_of(error: Exception) -> str:
    """Say why a connection failed."""
    return getattr(error, "strerror", None) or str(error) or "no answer"


def ip_of(address: tuple[Any, ...]) -> str:
    """Return a socket address's IP, without the prefix that a dual-stack listener gives IPv4."""
    return str(address[0]).removeprefix("::ffff:")


def interface_with(address: str) -> str:
    """Name the network interface that has this address."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address for each in addresses):
            return name
    return "lo"  # loopback answers to all of 127.0.0.0/8


def _torchrun_holds_the_port() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _torchrun_store(config: Config) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    try:
        return TCPStore(
            config.master_addr, config.master_port, timeout=timedelta(seconds=handshake.TIMEOUT)
        )
    except RuntimeError as error:
        raise UnavailableError(f"torchrun's store cannot be reached: {error}") from None
