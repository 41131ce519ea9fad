"""Takes the port before anything slow happens, or inherits it."""

import errno
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass

from aioinfer.config import Config
from aioinfer.errors import ConfigError, UnavailableError

_KEPT = "AIOINFER_LISTENER_FD"  # how a listener crosses an exec
_FIRST_SYSTEMD_FD = 3


@dataclass(frozen=True)
class Listeners:
    sockets: list[socket.socket]
    activated: bool = False
    """systemd holds them too, and will hand them to the next server."""

    @property
    def urls(self) -> list[str]:
        return [_url(each) for each in self.sockets]

    @property
    def environment(self) -> dict[str, str]:
        """Lets `listen` find them again after an exec."""
        return {} if self.activated else {_KEPT: str(self.sockets[0].fileno())}


def listen(config: Config) -> Listeners:
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "")
    if pid == str(os.getpid()) and count.isdigit() and int(count):
        fds = range(_FIRST_SYSTEMD_FD, _FIRST_SYSTEMD_FD + int(count))
        return Listeners([_adopt(fd) for fd in fds], activated=True)
    if kept := os.environ.pop(_KEPT, ""):
        return Listeners([_adopt(int(kept))])
    return Listeners([bind(config)])


def bind(config: Config) -> socket.socket:
    """With SO_REUSEADDR, so that a restart binds at once, and listening, or nothing is reserved."""
    host, port = config.host.strip("[]") or "0.0.0.0", config.port
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
        )
    except (socket.gaierror, ValueError) as error:
        raise ConfigError(f"--host {host!r} is not an address that can be used: {error}.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UnavailableError(
                f"Port {port} on {host} is in use by {_holder(port)}. Stop that, or choose "
                "another --port."
            ) from None
        cure = "Choose a --port from 1024 up." if error.errno == errno.EACCES else "Check --host."
        reason = os.strerror(error.errno or 0)
        raise ConfigError(f"Cannot listen on {host} port {port}: {reason}. {cure}") from None


def _adopt(fd: int) -> socket.socket:
    with suppress(OSError):
        inherited = socket.socket(fileno=fd)
        inherited.set_inheritable(False)
        if inherited.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return inherited
    raise ConfigError(
        f"Inherited descriptor {fd} is not a listening socket. Use ListenStream= and Accept=no."
    )


def _holder(port: int) -> str:
    import psutil

    with suppress(psutil.Error):
        users = [each for each in psutil.net_connections("tcp") if each.laddr[1:] == (port,)]
        for connection in sorted(users, key=lambda each: each.status != psutil.CONN_LISTEN):
            if connection.pid is not None:
                command = " ".join(psutil.Process(connection.pid).cmdline())
                command = re.sub(
                    r"(?i)((?:key|token|secret|password)[ =]).*?(?= -|$)", r"\1***", command
                )
                return f"pid {connection.pid} ({command[:200]})"
    return f"a process that this user cannot see (`sudo ss -tlpn sport = {port}` can)"


def _url(listener: socket.socket) -> str:
    address = listener.getsockname()
    if listener.family == socket.AF_UNIX:
        return f"unix:{os.fsdecode(address)}"
    host = f"[{address[0]}]" if listener.family == socket.AF_INET6 else address[0]
    return f"http://{host}:{address[1]}"
