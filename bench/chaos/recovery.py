"""`bench.chaos --restarts`: long-lived servers whose workers are killed and frozen under load."""

import asyncio
import random
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGABRT, SIGKILL, SIGSEGV, SIGSTOP

import aiohttp
import psutil

from aioinfer.capacity.client import ServerError
from bench.chaos.faults import Fault, Layout
from bench.chaos.processes import Ranks, until
from bench.chaos.questions import Question
from bench.chaos.round import LARGE_POOL, Deadlines, arguments, lacking, pressure
from bench.chaos.traffic import Traffic
from bench.idle import until_idle
from bench.report import Row

LAYOUTS = (Layout(tensor=2), Layout(stages=2), Layout(replicas=2), Layout(stages=2, replicas=2))
_WITH_DRAFT_MODEL = (LAYOUTS[0], LAYOUTS[3])  # the others look their drafts up in the prompt
_ANSWERS = 20  # replies between two faults, so that no request is present at three and blamed
_MAX_GROWTH = 0.05  # the share by which rank 0's memory may grow from the first restart to the last


@dataclass(frozen=True)
class _Holdings:
    processes: int
    descriptors: int
    threads: int
    resident_mb: float


@dataclass
class Life:
    """One server, from its start through `faults` restarts to a clean stop."""

    folder: Path
    questions: Sequence[Question]
    layout: Layout
    deadlines: Deadlines
    faults: int
    seed: str
    _pauses: dict[str, list[float]] = field(default_factory=lambda: {"kill": [], "freeze": []})
    _figures: dict[str, float] = field(default_factory=dict)
    _problems: list[str] = field(default_factory=list)

    async def play(self) -> Row:
        ranks = Ranks(self.layout)
        learned_drafts = self.layout in _WITH_DRAFT_MODEL
        flags = arguments(self.folder, self.layout, self.deadlines, LARGE_POOL, learned_drafts)
        with ranks.running([*flags, f"--max-restarts={self.faults}"]):
            try:
                await self._live(ranks)
            except (ServerError, psutil.Error, aiohttp.ClientError) as error:
                lines = (x for x in ranks.log().splitlines() if "request_id=" not in x)
                self._problems += [str(error), *list(lines)[-15:]]
        counts = {f"{kind}s": float(len(each)) for kind, each in self._pauses.items()}
        pauses = {f"{kind}_pause_s": statistics.median(x) for kind, x in self._pauses.items() if x}
        name = f"{self.folder.name}, {self.layout}"
        return Row(name, counts | pauses | self._figures, "\n  ".join(self._problems[:20]) or None)

    async def _live(self, ranks: Ranks) -> None:
        draw, patience = random.Random(self.seed), self.deadlines.patience
        url = (await ranks.logged(r"Ready at (\S+)\s", patience))[1]
        traffic, holdings = Traffic(url, self.questions, draw.getrandbits(32), patience), []
        for count in 1, self.faults - 1:
            async with traffic.flowing():
                for _ in range(count):
                    await self._await_answers(ranks, traffic)
                    await self._strike(ranks, draw)
                await self._await_answers(ranks, traffic)
            metrics = await until_idle(url, await ranks.find(0, 0), self.deadlines.slack)
            holdings.append(_holdings(ranks))
        self._figures |= pressure(metrics)
        if problem := lacking({x: self._figures[x] for x in ("accepted_drafts", "loaded_blocks")}):
            self._problems.append(problem)
        self._judge_requests(traffic)
        self._judge_holdings(*holdings)
        ranks.hosts[0].terminate()
        self._problems += [f"{each} is left" for each in await ranks.leftovers(patience)]
        if code := ranks.hosts[0].wait():
            self._problems.append(f"a stop ended with {code}")

    async def _await_answers(self, ranks: Ranks, traffic: Traffic) -> None:
        goal = traffic.answered + _ANSWERS
        await until(lambda: traffic.answered >= goal or ranks.has_ended(), self.deadlines.patience)
        if traffic.answered < goal:
            raise ServerError("The server has stopped answering")

    async def _strike(self, ranks: Ranks, draw: random.Random) -> None:
        [number] = draw.choices([SIGKILL, SIGABRT, SIGSEGV, SIGSTOP], [3, 1, 1, 1])
        rank = draw.choice(self.layout.ranks[1:])
        fault = Fault("freeze" if number == SIGSTOP else "kill", rank, number)
        await asyncio.sleep(draw.uniform(0, 0.1))
        ranks.note_shared_memory()
        before, began = ranks.log().count("Recovered in"), time.monotonic()
        ranks.strike(fault, await ranks.find(rank, 0))

        def has_recovered() -> bool:
            return ranks.log().count("Recovered in") > before

        await until(lambda: has_recovered() or ranks.has_ended(), self.deadlines.patience)
        if not has_recovered():
            raise ServerError(f"The server did not recover from a {fault}")
        self._pauses[fault.kind].append(time.monotonic() - began)

    def _judge_requests(self, traffic: Traffic) -> None:
        harmed = [each for each in traffic.outcomes if each.ending not in ("right", "left")]
        self._figures |= {"answered": traffic.answered, "harmed": len(harmed)}
        endings = Counter(f'{x.kind} ended as "{x.ending}": {x.words}' for x in harmed)
        self._problems += [f"{count} x {words}" for words, count in endings.items()]

    def _judge_holdings(self, first: _Holdings, last: _Holdings) -> None:
        self._figures["grown_mb"] = last.resident_mb - first.resident_mb
        if (
            last.processes != len(self.layout.ranks)
            or last.descriptors > first.descriptors
            or last.threads > first.threads
            or last.resident_mb > first.resident_mb * (1 + _MAX_GROWTH)
        ):
            self._problems.append(f"rank 0 went from {first} to {last}")


def _holdings(ranks: Ranks) -> _Holdings:
    first = psutil.Process(ranks.hosts[0].pid)
    # Python's pools add threads as the load asks, so only those of the backend are counted.
    names = (each.read_text() for each in Path(f"/proc/{first.pid}/task").glob("*/comm"))
    threads = sum("gloo" in name for name in names)
    resident = first.memory_info().rss / 1e6
    return _Holdings(len(ranks.processes()), first.num_fds(), threads, resident)
