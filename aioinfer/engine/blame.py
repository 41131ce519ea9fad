"""The rule that finds a request that makes ranks fail, for the scheduler and the router alike.

A request that was running at two faults becomes a suspect, and must generate its next
`TRIAL_TOKENS` tokens alone. If a rank fails during that trial, the request is the culprit.
"""

from collections.abc import Iterable
from typing import Protocol, TypeVar

FAULTS_PER_TRIAL = 2


class Blamable(Protocol):
    faults: int
    """The number of rank failures at which the request was running."""

    @property
    def is_suspect(self) -> bool:
        """Whether the request is in a trial, and so runs alone."""

    def suspect(self) -> None:
        """Begin a trial."""


B = TypeVar("B", bound=Blamable)


def blame(running: Iterable[B]) -> list[B]:
    """Count a fault against each request that was running, and return the culprits."""
    culprits = []
    for request in running:
        if request.is_suspect:
            culprits.append(request)
            continue
        request.faults += 1
        if request.faults % FAULTS_PER_TRIAL == 0:
            request.suspect()
    return culprits
