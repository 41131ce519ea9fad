"""`aioinfer serve` on every host but host 0: run this host's ranks until the server stops."""

import asyncio
import logging
from contextlib import suppress

from aioinfer.actors.hosts.follower import Follower
from aioinfer.actors.hosts.member import Member
from aioinfer.actors.hosts.placement import leading_host
from aioinfer.base.progress import Progress, log_phase
from aioinfer.cli import process, systemd
from aioinfer.cli.systemd import Notifier
from aioinfer.config.server import Config
from aioinfer.errors import UnavailableError

log = logging.getLogger(__name__)

_MARGIN = 3  # seconds; host 0's own limit on draining comes first


async def run_headless(config: Config, notifier: Notifier) -> None:
    progress = Progress(on_phase_end=log_phase)
    signals = process.StopSignals()
    member = _member(config, progress)

    def liveness() -> systemd.Liveness:
        return systemd.Liveness(member.ready.is_set(), member.signs_of_life, progress.phase)

    async def announce() -> None:
        await member.ready.wait()
        process.tune_for_serving()
        notifier.notify(READY=1)
        log.info("Ready as host %d of %d. Host 0 serves HTTP.", config.node_rank, config.nnodes)

    async with asyncio.TaskGroup() as tasks:
        beating = tasks.create_task(systemd.heartbeat(config, liveness, notifier))
        announcing = tasks.create_task(announce())
        running = asyncio.create_task(member.run())
        await signals.wait(running)
        if not running.done() and member.ask_to_leave():
            log.info("Staying until host 0 has drained. A second signal stops at once.")
            notifier.notify(STOPPING=1, **systemd.extend_timeout(config.shutdown_timeout))
            await signals.wait(running, within=config.shutdown_timeout + _MARGIN)
        for task in (beating, announcing, running):
            task.cancel()
    expected = (asyncio.CancelledError, UnavailableError) if signals.came else ()
    with suppress(*expected):
        await running
    log.info("Stopped")


def _member(config: Config, progress: Progress) -> Member:
    if leading_host(config, config.node_rank) != config.node_rank:
        return Follower(config, progress)
    from aioinfer.replicas.host import ReplicaHost  # imports the engine, unlike a follower

    return ReplicaHost(config, progress)
