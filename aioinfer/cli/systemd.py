"""systemd's notifications, and the heartbeat that feeds its watchdog and faulthandler's."""

import asyncio
import faulthandler
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from aioinfer.config.server import Config

_MARGIN = 5  # seconds; our own deadline comes first, because it can name the cause


class Notifier:
    """Sends sd_notify messages. Outside systemd, nothing is sent."""

    def __init__(self) -> None:
        # The variables are removed, so that no worker inherits them and notifies systemd.
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        watched = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.watchdog = int(microseconds) / 1e6 if watched and microseconds.isdigit() else None
        """The seconds that systemd allows between two feeds."""
        if self._address.startswith("@"):
            self._address = "\0" + self._address[1:]

    def notify(self, **fields: object) -> None:
        if not (self._address and fields):
            return
        lines = (f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            message = "\n".join(lines).encode(errors="replace")
            sender.sendto(message, socket.MSG_DONTWAIT, self._address)


class Liveness(NamedTuple):
    ready: bool
    ticks: int
    """A counter that changes for as long as start-up makes progress."""
    status: str
    failing: bool = False


def extend_timeout(seconds: float) -> dict[str, object]:
    return {"EXTEND_TIMEOUT_USEC": int((seconds + _MARGIN) * 1e6)}


async def heartbeat(config: Config, probe: Callable[[], Liveness], notifier: Notifier) -> None:
    """Tell both watchdogs that all is well, for only as long as it is."""
    liveness = Liveness(ready=False, ticks=0, status="")
    while True:
        previous = liveness
        liveness = probe()
        timeout = config.step_timeout if liveness.ready else config.startup_timeout
        # If something holds the GIL for good, a thread in C prints every stack and exits with 1.
        faulthandler.dump_traceback_later(timeout + _MARGIN, exit=True)

        news: dict[str, object] = {}
        if not liveness.ready and liveness.ticks != previous.ticks:
            news |= extend_timeout(timeout)
        if liveness.ready and notifier.watchdog and not liveness.failing:
            news["WATCHDOG"] = 1
        if liveness.status != previous.status:
            news["STATUS"] = liveness.status
        notifier.notify(**news)
        await asyncio.sleep(min(1, (notifier.watchdog or 4) / 4))
