"""What a host's first rank starts for each other: RANK PARENT_PID FD LOG_LEVEL LOG_FORMAT."""

import os
import signal
import socket
import sys
from typing import NoReturn

import uvloop

from aioinfer.actors.process import STOP_SIGNALS
from aioinfer.actors.worker import die_with, work
from aioinfer.cli import process
from aioinfer.cli.logs import configure_logging


def main(rank: str, parent: str, fd: str, log_level: str, log_format: str) -> NoReturn:
    if not die_with(int(parent)):
        process.exit_now(os.EX_SOFTWARE)
    for number in STOP_SIGNALS:  # sent to the whole group, they are for rank 0 to act on
        signal.signal(number, signal.SIG_IGN)
    process.release_stop_signals()
    configure_logging(log_level, log_format, int(rank))
    process.tune_for_start()
    leader = socket.socket(fileno=int(fd))
    leader.set_inheritable(False)
    uvloop.new_event_loop().run_until_complete(work(leader, process.tune_for_serving))
    process.exit_now(os.EX_OK)


if __name__ == "__main__":
    main(*sys.argv[1:])
