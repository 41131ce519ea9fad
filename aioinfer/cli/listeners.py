"""Takes the port before anything slow happens, or inherits it."""

import errno
import fcntl
import os
import re
import socket
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from aioinfer.checkpoint.files import expand
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, UnavailableError

_LISTENER_FD_VARIABLE = "AIOINFER_LISTENER_FD"  # passes the listener across an exec
_FIRST_SYSTEMD_FD = 3
_MAX_PATH_BYTES = 107  # bytes in sockaddr_un, less the final zero
_SECRET_NAME = re.compile(r"(?i)(.*?(?:keys?|api.ke?|token|secret|passw(?:or)?d|pass))(=.*)?")


@dataclass(frozen=True)
class Listeners:
    sockets: list[socket.socket]
    activated: bool = False
    """The sockets came from systemd, which keeps them open for the next server."""
    scheme: str = "http"

    @property
    def urls(self) -> list[str]:
        return [_url(each, self.scheme) for each in self.sockets]

    @property
    def environment(self) -> dict[str, str]:
        """The variables by which `listen` finds the sockets again after an exec."""
        return {} if self.activated else {_LISTENER_FD_VARIABLE: str(self.sockets[0].fileno())}


def listen(config: Config) -> Listeners:
    scheme = "https" if config.ssl_certfile else "http"
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "")
    if pid == str(os.getpid()) and count.isdigit() and int(count):
        fds = range(_FIRST_SYSTEMD_FD, _FIRST_SYSTEMD_FD + int(count))
        return Listeners([_adopt(fd) for fd in fds], activated=True, scheme=scheme)
    if kept := os.environ.pop(_LISTENER_FD_VARIABLE, ""):
        return Listeners([_adopt(int(kept))], scheme=scheme)
    return Listeners([bind(config)], scheme=scheme)


def bind(config: Config) -> socket.socket:
    return _bind_port(config) if config.uds is None else _bind_path(config.uds)


def _bind_port(config: Config) -> socket.socket:
    """Bind with SO_REUSEADDR, so that a restart binds at once, and listen, to reserve the port."""
    host = config.host.strip("[]") or "0.0.0.0"
    port = config.port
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
                f"Port {port} on {host} is in use by {_port_holder(port)}. Stop that, or "
                "choose another --port."
            ) from None
        advice = "Choose a --port from 1024 up." if error.errno == errno.EACCES else "Check --host."
        reason = os.strerror(error.errno or 0)
        raise ConfigError(f"Cannot listen on {host} port {port}: {reason}. {advice}") from None


def _bind_path(name: str) -> socket.socket:
    # A relative path is kept relative if its absolute form would be too long.
    path = expand(name)
    if len(bytes(path)) > _MAX_PATH_BYTES and not name.startswith("~"):
        path = Path(name)
    if (length := len(bytes(path))) > _MAX_PATH_BYTES:
        raise ConfigError(
            f"--uds {path} is {length} bytes long, and Linux allows a socket's path "
            f"{_MAX_PATH_BYTES}. Choose a shorter one, such as /run/aioinfer/http.sock."
        )
    try:
        with _folder_lock(path.parent):
            _remove_if_stale(path)
            return socket.create_server(str(path), family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {path}: {os.strerror(error.errno or 0)}. Choose a --uds in a folder "
            "that exists and that this user may write."
        ) from None


@contextmanager
def _folder_lock(folder: Path) -> Iterator[None]:
    """Lock a folder, so that a server does not remove another's brand-new socket as stale."""
    with ExitStack() as stack:
        with suppress(OSError):  # the lock is a help, and no reason to fail or to wait long
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, fd)
            for _ in range(50):
                with suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield


def _remove_if_stale(path: Path) -> None:
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise ConfigError(f"--uds {path} exists and is not a socket. Move it, or choose another.")
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        outcome = probe.connect_ex(str(path))
        pid, _, _ = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if outcome in (errno.ECONNREFUSED, errno.ENOENT):
        path.unlink(missing_ok=True)
        return
    raise UnavailableError(
        f"The socket {path} is in use by {_describe_holder(pid, f'-xlpn src {path}')}. Stop that, "
        "or choose another --uds."
    )


def _adopt(fd: int) -> socket.socket:
    with suppress(OSError):
        inherited = socket.socket(fileno=fd)
        inherited.set_inheritable(False)
        if inherited.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return inherited
    raise ConfigError(
        f"Inherited descriptor {fd} is not a listening socket. Use ListenStream= and Accept=no."
    )


def _url(listener: socket.socket, scheme: str) -> str:
    address = listener.getsockname()
    if listener.family == socket.AF_UNIX:
        return f"unix:{os.fsdecode(address)}"
    host = f"[{address[0]}]" if listener.family == socket.AF_INET6 else address[0]
    return f"{scheme}://{host}:{address[1]}"


def _port_holder(port: int) -> str:
    import psutil

    pids = []
    with suppress(psutil.Error):
        users = [each for each in psutil.net_connections("tcp") if each.laddr[1:] == (port,)]
        users.sort(key=lambda each: each.status != psutil.CONN_LISTEN)
        pids = [each.pid for each in users if each.pid]
    return _describe_holder(pids[0] if pids else 0, f"-tlpn sport = {port}")


def _describe_holder(pid: int, ss_query: str) -> str:
    """Describe a process, with its secrets masked. `pid` is 0 if the kernel hides it."""
    import psutil

    with suppress(psutil.Error):
        if pid:
            return f"pid {pid} ({_masked(psutil.Process(pid).cmdline())[:200]})"
    return f"a process that this user cannot see (`sudo ss {ss_query}` can)"


def _masked(command: list[str]) -> str:
    """Hide all from a word such as `--api-key` to the next long flag, and passwords in URLs."""
    shown = []
    hiding = value_follows = False
    for word in " ".join(command).split():  # one argument may be a whole command, as for `sh -c`
        if value_follows or (hiding and not word.startswith("--")):
            value_follows = False
        elif secret := _SECRET_NAME.fullmatch(word):
            shown.append(f"{secret[1]}{'=' if secret[2] else ' '}***")
            hiding = True
            value_follows = not secret[2]
        else:
            shown.append(re.sub(r"://[^/]*@", "://***@", word))
            hiding = False
    return " ".join(shown)
