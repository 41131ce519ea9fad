"""Where hosts find each other: at --master-port, or at a port posted in torchrun's store."""

import errno
import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import psutil

from aioinfer.actors.hosts.handshake import PATIENCE
from aioinfer.config import Config
from aioinfer.errors import ConfigError, UnavailableError

_KEY = "aioinfer/port"


def listen(config: Config, port: int) -> socket.socket:
    """On --master-addr. A name means every interface: here, it often resolves to loopback."""
    try:
        version = ipaddress.ip_address(host := config.master_addr).version
    except ValueError:
        host, version = "", 6 if socket.has_dualstack_ipv6() else 4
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


def open_door(config: Config) -> socket.socket:
    """Host 0's listener. This blocks."""
    if not _torchrun_holds_the_port():
        return listen(config, config.master_port)
    store, door = _torchrun_store(config), listen(config, 0)
    store.set(_KEY, str(door.getsockname()[1]))
    return door


def dial(config: Config) -> socket.socket:
    """One try at that listener. This blocks, and raises OSError."""
    port = config.master_port
    if _torchrun_holds_the_port():
        try:  # after a restart the port may be the last start's, until host 0 posts anew
            port = int(_torchrun_store(config).get(_KEY))
        except (RuntimeError, UnavailableError):
            raise ConnectionError("it has posted no port in torchrun's store") from None
    peer = socket.create_connection((config.master_addr, port), PATIENCE)
    peer.setblocking(False)
    return peer


def plain(address: tuple[Any, ...]) -> str:
    """Of a socket's end. A listener for both IP versions disguises IPv4's."""
    return str(address[0]).removeprefix("::ffff:")


def interface_with(address: str) -> str:
    """The one that the other hosts have been reached through can carry tensors too."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address for each in addresses):
            return name
    return "lo"  # which answers to all of 127.0.0.0/8


def _torchrun_holds_the_port() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _torchrun_store(config: Config) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    try:
        return TCPStore(config.master_addr, config.master_port, timeout=timedelta(seconds=PATIENCE))
    except RuntimeError as error:
        raise UnavailableError(f"torchrun's store cannot be reached: {error}") from None
