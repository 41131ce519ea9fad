"""The messages on a link between two hosts, besides those that the link relays for ranks."""

from aioinfer import errors
from aioinfer.actors.protocol import Message, Report, ToRank
from aioinfer.errors import AioinferError


class Hello(Message, frozen=True):
    """A host's first frame. `Hello` and `Farewell` keep their form, so any versions can meet."""

    host: int
    name: str
    facts: dict[str, str]
    """The versions and flags that must be the same on every host."""
    port: int = 0
    """Where the host awaits its followers, if it leads a replica that spans several hosts."""


class Farewell(Message, frozen=True):
    """Either side's last frame. A clean stop has no message."""

    kind: str = ""
    message: str = ""

    @classmethod
    def of(cls, error: AioinferError | None) -> "Farewell":
        return cls() if error is None else cls(type(error).__name__, str(error))

    def error(self, prefix: str = "", suffix: str = "") -> AioinferError:
        return errors.by_name(self.kind)(prefix + self.message + suffix)


class Leaving(Message, frozen=True):
    """A host has been told to stop, and stays until the running requests have ended."""

    name: str = ""
    """The host's name, if the sender is only passing the news on."""


# Between a replica's leader and a follower, which is a host with more of the replica's ranks.


class Referral(Message, frozen=True):
    """Host 0 sends a follower on to the host that leads the follower's replica."""

    address: str
    port: int


class Prompt(Message, frozen=True):
    """Tokens for the follower's arena, ahead of the step that names them."""

    id: int
    tokens: bytes


class Relayed(Message, frozen=True):
    rank: int
    report: Report


class Lost(Message, frozen=True):
    rank: int
    ending: str


class Restart(Message, frozen=True):
    """Tells a follower to replace its workers. The follower sends the same message back at once,
    so the leader knows that all earlier frames were about the old ranks."""

    epoch: int


# Between host 0 and a host that leads replicas of its own.


class Spawn(Message, frozen=True):
    """Start a replica's first rank, once the replica's earlier processes are gone."""

    replica: int
    old_worker_pids: list[int]


class Spawned(Message, frozen=True):
    replica: int
    pid: int


class Tunnel(Message, frozen=True):
    """A piece of the byte stream between the supervisor and a replica, in either direction."""

    replica: int
    data: bytes


class Exited(Message, frozen=True):
    replica: int
    ending: str | None


ToHost = ToRank | Farewell | Referral | Prompt | Restart | Spawn | Tunnel
FromHost = Hello | Farewell | Leaving | Relayed | Lost | Restart | Spawned | Tunnel | Exited
