"""What a round of `bench.chaos` does to a server, and when. A seed decides all of that."""

import random
from dataclasses import dataclass
from signal import SIGABRT, SIGINT, SIGKILL, SIGSEGV, SIGSTOP, SIGTERM, Signals
from typing import Literal

# The moments of a start, in order. Each is a line of rank 0's log, whatever the machine's speed.
STARTING = (
    "Listening on",
    "Importing torch:",
    "Reading the checkpoint:",
    "Finding the weights:",
    "Loading weights:",
)
BUSY, IDLE = "under load", "idle"

Kind = Literal["kill", "freeze", "pause", "ignored", "stop", "stop group"]


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    stages: int = 1
    hosts: int = 1
    replicas: int = 1

    @property
    def ranks(self) -> range:
        return range(self.tensor * self.stages * self.replicas)

    @property
    def firsts(self) -> range:
        """Each host's first rank, which is the process that a user starts."""
        return self.ranks[:: len(self.ranks) // self.hosts]

    def host_of(self, rank: int) -> int:
        return rank * self.hosts // len(self.ranks)

    def __str__(self) -> str:
        more = f"-dp {self.replicas}" if self.replicas > 1 else f"--nnodes {self.hosts}"
        return f"-tp {self.tensor} -pp {self.stages} {more}"


@dataclass(frozen=True)
class Fault:
    kind: Kind
    rank: int
    signal: Signals
    share: float = 0
    """The length of a pause, as a share of the step's deadline."""

    @property
    def is_fatal(self) -> bool:
        return self.kind in ("kill", "freeze")

    @property
    def is_stop(self) -> bool:
        return self.kind in ("stop", "stop group")

    def __str__(self) -> str:
        return f"{self.kind} ({self.signal.name}) of rank {self.rank}"


@dataclass(frozen=True)
class Blow:
    """Faults that come at once, `delay` seconds after a moment."""

    moment: str
    delay: float
    faults: tuple[Fault, ...]

    def __str__(self) -> str:
        when = f'after "{self.moment}"' if self.moment in STARTING else self.moment
        return f"{' and '.join(map(str, self.faults))} {when}"


@dataclass(frozen=True)
class Plan:
    layout: Layout
    survivable: tuple[Blow, ...]
    last: Blow
    seed: int = 0
    """The seed of the traffic."""
    has_images: bool = False
    """If true, the model is recurrent, has a vision encoder, and drafts with a draft model."""

    @property
    def kind(self) -> str:
        return "vision" if self.has_images else "full"

    def __str__(self) -> str:
        return f"{self.kind}, {self.layout}: {'; '.join(map(str, [*self.survivable, self.last]))}"


_LAYOUTS = {Layout(): 2, Layout(2): 5, Layout(1, 2): 5, Layout(1, 2, 2): 5, Layout(2, 2, 2): 2}


def draw_plan(seed: int, number: int) -> Plan:
    """Plan one round. The plan does not depend on the rounds before it."""
    draw = random.Random(f"{seed}/{number}")
    [layout] = draw.choices(list(_LAYOUTS), list(_LAYOUTS.values()))
    [moment] = draw.choices([*STARTING, BUSY, IDLE], [4, 2, 1, 1, 1, 8, 1])
    earlier = STARTING[: STARTING.index(moment) + 1] if moment in STARTING else STARTING
    moments = [draw.choice(earlier)] * (draw.random() < 0.5)
    moments += [BUSY] * (0 if moment in STARTING else draw.randint(1, 2))
    survivable = tuple(Blow(at, _delay(draw, at), (_harmless(draw, layout),)) for at in moments)

    faults = [_stop(draw, layout) if draw.random() < 0.17 else _fatal(draw, list(layout.ranks))]
    others = [rank for rank in layout.ranks if rank != faults[0].rank]
    if others and draw.random() < (0.5 if faults[0].is_stop else 0.2):
        faults.insert(0, _fatal(draw, others))
    last = Blow(moment, _delay(draw, moment), tuple(faults))
    return Plan(layout, survivable, last, draw.getrandbits(32), has_images=number % 2 == 0)


def _delay(draw: random.Random, moment: str) -> float:
    """The late phases of a tiny model's start are over in hundredths of a second."""
    return draw.uniform(0, 0.05 if moment in STARTING[2:] else 1)


def _fatal(draw: random.Random, ranks: list[int]) -> Fault:
    """Rank 0 is chosen less often, because its end leaves the least to go wrong."""
    number = draw.choice([SIGKILL, SIGABRT, SIGSEGV, SIGSTOP])
    [rank] = draw.choices(ranks, [3 if rank else 1 for rank in ranks])
    return Fault("freeze" if number == SIGSTOP else "kill", rank, number)


def _stop(draw: random.Random, layout: Layout) -> Fault:
    kind: Kind = "stop" if draw.random() < 0.5 else "stop group"
    return Fault(kind, draw.choice(layout.firsts), draw.choice([SIGTERM, SIGINT]))


def _harmless(draw: random.Random, layout: Layout) -> Fault:
    workers = [rank for rank in layout.ranks if rank not in layout.firsts]
    if workers and draw.random() < 0.5:
        return Fault("ignored", draw.choice(workers), draw.choice([SIGTERM, SIGINT]))
    # /health fails from a third of the deadline on, and has to recover.
    return Fault("pause", draw.choice(layout.ranks), SIGSTOP, share=0.45 * draw.random() ** 2)
