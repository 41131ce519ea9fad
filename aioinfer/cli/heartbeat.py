"""Tells two watchdogs that all is well, for only as long as it is."""

import asyncio
import faulthandler
from collections.abc import Callable
from typing import NamedTuple

from aioinfer.cli.systemd import Notifier
from aioinfer.config import Config

_MARGIN = 5  # seconds; our own deadline comes first, because it can name the cause


class Pulse(NamedTuple):
    ready: bool
    ticks: int
    """Changes for as long as a start makes progress."""
    status: str
    failing: bool = False


def extension(seconds: float) -> dict[str, object]:
    return {"EXTEND_TIMEOUT_USEC": int((seconds + _MARGIN) * 1e6)}


async def beat(config: Config, feel: Callable[[], Pulse], notifier: Notifier) -> None:
    pulse = Pulse(ready=False, ticks=0, status="")
    while True:
        previous, pulse = pulse, feel()
        timeout = config.step_timeout if pulse.ready else config.startup_timeout
        # If something holds the GIL for good, a thread in C prints every stack and exits with 1.
        faulthandler.dump_traceback_later(timeout + _MARGIN, exit=True)

        news: dict[str, object] = {}
        if not pulse.ready and pulse.ticks != previous.ticks:
            news |= extension(timeout)
        if pulse.ready and notifier.watchdog and not pulse.failing:
            news["WATCHDOG"] = 1
        if pulse.status != previous.status:
            news["STATUS"] = pulse.status
        notifier.notify(**news)
        await asyncio.sleep(min(1, (notifier.watchdog or 4) / 4))
