"""The entry point of every child process: RANK PARENT_PID FD LOG_LEVEL LOG_FORMAT ROLE."""

import os
import signal
import socket
import sys
from typing import NoReturn

import uvloop

from aioinfer.actors import worker
from aioinfer.actors.process import FD_SOCKET_VARIABLE, STOP_SIGNALS
from aioinfer.base.progress import Progress
from aioinfer.cli import process
from aioinfer.cli.logs import configure_logging


def main(rank: str, parent: str, fd: str, log_level: str, log_format: str, role: str) -> NoReturn:
    if not worker.die_with(int(parent)):
        process.exit_now(os.EX_SOFTWARE)
    for number in STOP_SIGNALS:  # signals to the process group are for the parent to act on
        signal.signal(number, signal.SIG_IGN)
    process.release_stop_signals()
    configure_logging(log_level, log_format, int(rank))
    process.tune_for_start()
    connection = socket.socket(fileno=int(fd))
    connection.set_inheritable(False)
    if role == "replica":
        from aioinfer.replicas.server import ReplicaServer  # imports the engine, unlike a worker

        life = ReplicaServer(Progress(), process.tune_for_serving).serve(connection)
    elif role == "device":
        import aioinfer.runner.startup  # noqa: F401 - now, since two ranks must not import at once
        from aioinfer.actors.shared.tenants import serve_device

        process.tune_for_serving()  # before any model exists, so that each can be freed
        fd_socket = socket.socket(fileno=int(os.environ.pop(FD_SOCKET_VARIABLE)))
        life = serve_device(connection, fd_socket)
    else:
        life = worker.work(connection, process.tune_for_serving)
    uvloop.new_event_loop().run_until_complete(life)
    process.exit_now(os.EX_OK)


if __name__ == "__main__":
    main(*sys.argv[1:])
