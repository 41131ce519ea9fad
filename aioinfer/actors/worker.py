"""The life of every rank but a host's first: do as that one says, and die with it."""

import asyncio
import ctypes
import os
import signal
import socket
from collections.abc import Callable

from aioinfer.actors import protocol
from aioinfer.actors.channel import Channel, frame
from aioinfer.actors.rank import Rank
from aioinfer.base.progress import Progress

_PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> bool:
    """Have the kernel kill this process when its parent ends. False if that has happened."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    return os.getppid() == parent


async def work(connected: socket.socket, on_ready: Callable[[], None]) -> None:
    """Return when rank 0 hangs up. A rank that fails stays, so that no peer fails of its going."""
    hung_up = asyncio.Event()

    def on_command(command: protocol.Command) -> None:
        if isinstance(command, protocol.Ping):
            on_report(rank.heartbeat())
        else:
            rank.send(command)

    def on_report(report: protocol.Report) -> None:
        if isinstance(report, protocol.Loaded):
            on_ready()
        channel.send(frame(report))

    channel = Channel(protocol.Command, on_command, lambda _: hung_up.set())
    rank = Rank(Progress(), on_report)
    await channel.open(connected)
    await hung_up.wait()
