"""Tells two watchdogs that all is well, for only as long as it is."""

import asyncio
import faulthandler

from aioinfer.app import App
from aioinfer.cli.systemd import Notifier
from aioinfer.http.gate import Gate

_MARGIN = 5  # seconds; our own deadline comes first, because it can name the cause


def extension(seconds: float) -> dict[str, object]:
    return {"EXTEND_TIMEOUT_USEC": int((seconds + _MARGIN) * 1e6)}


async def beat(app: App, gate: Gate, notifier: Notifier) -> None:
    config, ticks, status = app.config, 0, ""
    while True:
        timeout = config.startup_timeout if app.model is None else config.step_timeout
        # If something holds the GIL for good, a thread in C prints every stack and exits with 1.
        faulthandler.dump_traceback_later(timeout + _MARGIN, exit=True)

        health = gate.health()
        news: dict[str, object] = {}
        previous, ticks = ticks, sum(position.ticks for position in app.leader.positions)
        if app.model is None and ticks != previous:
            news |= extension(timeout)
        if app.model is not None and notifier.watchdog and health.status != "failing":
            news["WATCHDOG"] = 1
        previous_status, status = status, health.summary()
        if status != previous_status:
            news["STATUS"] = status
        notifier.notify(**news)
        await asyncio.sleep(min(1, (notifier.watchdog or 4) / 4))
