"""Runs a command's work on a loop, and starts it over if another NCCL transport may work."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import uvloop

from aioinfer.actors.transport import next_fallback
from aioinfer.cli import exits
from aioinfer.cli.listeners import Listeners
from aioinfer.cli.systemd import Notifier
from aioinfer.errors import AioinferError, TransportError

log = logging.getLogger(__name__)

T = TypeVar("T")


def run(
    part: Callable[[Notifier], Awaitable[T]],
    environment: Mapping[str, str],
    listeners: Listeners | None = None,
) -> T:
    """Return after a clean stop. `environment` is the one that the process was started with."""
    notifier = Notifier()
    try:
        return uvloop.new_event_loop().run_until_complete(part(notifier))
    except AioinferError as error:
        notifier.notify(STATUS=error)
        fallback = next_fallback(environment, str(error))
        if not (isinstance(error, TransportError) and fallback):
            raise
        log.error("%s", error)
        log.warning("Starting over with %s, %s.", fallback, fallback.cost)
        inherited, sockets = (listeners.environment, listeners.sockets) if listeners else ({}, ())
        exits.start_over(
            {**environment, **inherited, fallback.variable: fallback.value},
            keep=[each.fileno() for each in sockets],
        )
