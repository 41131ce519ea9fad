"""A worker: a rank that another rank on its host has started, and that dies with its parent."""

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
    """Have the kernel kill this process when its parent ends. Return False if it has ended."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    return os.getppid() == parent


async def work(connected: socket.socket, on_ready: Callable[[], None]) -> None:
    """Return when the parent hangs up. A failed rank stays, or its exit would fail its peers."""
    hung_up = asyncio.Event()

    def on_message(message: protocol.ToRank) -> None:
        if isinstance(message, protocol.Ping):
            on_report(rank.heartbeat())
        else:
            rank.send(message)

    def on_report(report: protocol.Report) -> None:
        if isinstance(report, protocol.Loaded):
            on_ready()
        channel.send(frame(report))

    channel = Channel(protocol.ToRank, on_message, lambda _: hung_up.set())
    rank = Rank(Progress(), on_report)
    await channel.open(connected)
    await hung_up.wait()
