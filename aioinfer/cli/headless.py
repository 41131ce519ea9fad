"""`aioinfer serve` on every host but 0: do as host 0 says, and end with it."""

import asyncio
import logging
from contextlib import suppress

from aioinfer.actors.hosts.follower import Follower
from aioinfer.base.progress import Progress, log_phase
from aioinfer.cli import process, systemd
from aioinfer.cli.systemd import Notifier
from aioinfer.config.server import Config
from aioinfer.errors import UnavailableError

log = logging.getLogger(__name__)

_MARGIN = 3  # seconds; host 0's own limit on draining comes first


async def run_headless(config: Config, notifier: Notifier) -> None:
    progress, signals = Progress(on_phase_end=log_phase), process.StopSignals()
    follower = Follower(config, progress)

    def liveness() -> systemd.Liveness:
        return systemd.Liveness(follower.ready.is_set(), follower.signs_of_life, progress.phase)

    async def announce() -> None:
        await follower.ready.wait()
        process.tune_for_serving()
        notifier.notify(READY=1)
        log.info("Ready as host %d of %d. Host 0 serves HTTP.", config.node_rank, config.nnodes)

    async with asyncio.TaskGroup() as tasks:
        beating = tasks.create_task(systemd.heartbeat(config, liveness, notifier))
        announcing = tasks.create_task(announce())
        running = asyncio.create_task(follower.run())
        await signals.wait(running)
        if not running.done() and follower.ask_to_leave():
            log.info("Staying until host 0 has drained. A second signal stops at once.")
            notifier.notify(STOPPING=1, **systemd.extend_timeout(config.shutdown_timeout))
            await signals.wait(running, within=config.shutdown_timeout + _MARGIN)
        for task in (beating, announcing, running):
            task.cancel()
    expected = (asyncio.CancelledError, UnavailableError) if signals.came else ()
    with suppress(*expected):
        await running
    log.info("Stopped")
