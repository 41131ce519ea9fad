"""The messages between rank 0 and a device that models share, rank 0's own device included."""

from aioinfer.actors.protocol import Message, Ping, Report, ToRank


class Admit(Message, frozen=True):
    """Start a rank. Copies of rank 0's descriptors `fds` have been sent ahead of this message."""

    tenant: int
    fds: list[int]


class ToTenant(Message, frozen=True):
    tenant: int
    message: ToRank


class Dismiss(Message, frozen=True):
    """End a rank, free its memory and answer `Left`."""

    tenant: int


class FromTenant(Message, frozen=True):
    tenant: int
    report: Report


class Left(Message, frozen=True):
    tenant: int


class Broken(Message, frozen=True):
    """A rank cannot give the device back, so only a new process can use the device again."""

    reason: str
    """Continues "the process "."""


ToDevice = Admit | ToTenant | Dismiss | Ping
FromDevice = FromTenant | Left | Broken | Ping
"""A device answers a `Ping` with a `Ping`."""
