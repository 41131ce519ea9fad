"""`aioinfer serve` on every host but 0: do as host 0 says, and end with it."""

import asyncio
import logging
from contextlib import suppress

from aioinfer.actors.hosts.deputy import Deputy
from aioinfer.cli import heartbeat, tuning
from aioinfer.cli.signals import StopSignals
from aioinfer.cli.systemd import Notifier
from aioinfer.config import Config
from aioinfer.errors import UnavailableError
from aioinfer.progress import Progress, log_phase

log = logging.getLogger(__name__)

_MARGIN = 3  # seconds; host 0's own limit on draining comes first


async def follow(config: Config, notifier: Notifier) -> None:
    progress, signals = Progress(on_phase_end=log_phase), StopSignals()
    deputy = Deputy(config, progress)

    def pulse() -> heartbeat.Pulse:
        return heartbeat.Pulse(deputy.ready.is_set(), deputy.signs_of_life, progress.phase)

    async def announce() -> None:
        await deputy.ready.wait()
        tuning.once_ready()
        notifier.notify(READY=1)
        log.info("Ready as host %d of %d. Host 0 serves HTTP.", config.node_rank, config.nnodes)

    async with asyncio.TaskGroup() as tasks:
        beating = tasks.create_task(heartbeat.beat(config, pulse, notifier))
        announcing = tasks.create_task(announce())
        running = asyncio.create_task(deputy.run())
        await signals.wait(running)
        if not running.done() and deputy.ask_to_leave():
            log.info("Staying until host 0 has drained. A second signal stops at once.")
            notifier.notify(STOPPING=1, **heartbeat.extension(config.shutdown_timeout))
            await signals.wait(running, within=config.shutdown_timeout + _MARGIN)
        for task in (beating, announcing, running):
            task.cancel()
    expected = (asyncio.CancelledError, UnavailableError) if signals.came else ()
    with suppress(*expected):
        await running
    log.info("Stopped")
