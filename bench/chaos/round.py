"""One round of `bench.chaos`: a server's life under traffic, from its start to the last fault."""

import asyncio
import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import orjson
import psutil

from aioinfer.capacity.client import ServerError
from bench.chaos.checks import check_exit, check_requests
from bench.chaos.faults import BUSY, STARTING, Blow, Fault, Layout, Plan
from bench.chaos.models import DRAFTER
from bench.chaos.processes import Ranks, until
from bench.chaos.questions import Question, flags_for
from bench.chaos.traffic import Outcome, Traffic
from bench.idle import until_idle
from bench.models import TOY

_POOL = 128  # tokens, which is three requests
LARGE_POOL = 256  # tokens of the plain model, in which the other kinds must fit one request too
_TOKEN_BYTES = TOY.num_hidden_layers * TOY.num_key_value_heads * TOY.head_dim * 2 * 4
_ANSWERS = 12  # replies that must be right after the faults that a server survives
_FLAGS = (
    *("--block-size=4", "--max-num-batched-tokens=48"),
    *("--allow-runtime-lora", "--max-loras=2", "--log-level=debug"),
    "--kv-offloading-size=0.002",
)
_NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
_PRESSURE = {
    "preemptions": "vllm:num_preemptions_total",
    "accepted_drafts": "vllm:spec_decode_num_accepted_tokens_total",
    "loaded_blocks": "aioinfer:kv_blocks_loaded_total",
}


@dataclass(frozen=True)
class Deadlines:
    step: float
    slack: float
    """Seconds by which a busy machine may be late."""

    @property
    def startup(self) -> float:
        return 2 * self.step

    @property
    def patience(self) -> float:
        """Seconds to wait for a start or a request, which have no deadline while they progress."""
        return 6 * (self.step + self.slack)


@dataclass
class Result:
    plan: Plan
    struck: list[tuple[Fault, bool]] = field(default_factory=list)
    """Each fault that was struck, and whether the server was ready at the time."""
    outcomes: list[Outcome] = field(default_factory=list)
    codes: list[int | None] = field(default_factory=list)
    seconds_to_end: float = 0
    pressure: dict[str, float] = field(default_factory=dict)
    """Empty unless the server got as far as serving under load."""
    problems: list[str] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)


class Round:
    def __init__(
        self, plan: Plan, folder: Path, questions: Sequence[Question], deadlines: Deadlines
    ) -> None:
        self._plan = plan
        self._folder = folder
        self._questions = questions
        self._deadlines = deadlines
        self._ranks = Ranks(plan.layout)
        self._result = Result(plan)
        self._ended_at = math.inf

    async def play(self) -> Result:
        plan, ranks, result = self._plan, self._ranks, self._result
        # A recurrent model's states and a draft model's keys need room in the cache too.
        pool = LARGE_POOL if plan.has_images else _POOL
        flags = arguments(self._folder, plan.layout, self._deadlines, pool, plan.has_images)
        with ranks.running(flags):
            try:
                await self._live()
                result.problems.extend(await self._check_end())
            except (ServerError, psutil.Error, aiohttp.ClientError) as error:
                result.problems.append(str(error))
            result.codes = [host.poll() for host in ranks.hosts]
            result.logs = [ranks.log(host) for host in range(plan.layout.hosts)]
        faults = plan.last.faults
        result.problems += check_requests(plan.layout, faults, self._ended_at, result.outcomes)
        return result

    async def _live(self) -> None:
        plan, ranks, patience = self._plan, self._ranks, self._deadlines.patience
        url = (await ranks.logged(r"Listening on (\S+)\s", patience))[1]
        if plan.layout.hosts > 1:
            await ranks.logged("Joined by", patience)
        traffic = Traffic(url, self._questions, plan.seed, patience)
        self._result.outcomes = traffic.outcomes

        async with traffic.flowing():
            for blow in plan.survivable:
                if blow.moment in STARTING:
                    await self._survive(blow)
            if plan.last.moment in STARTING:
                return await self._end()
            await ranks.logged("Ready at", patience)
        await self._serve(url, traffic)
        if plan.last.moment != BUSY:
            return await self._end()
        async with traffic.flowing():
            return await self._end()

    async def _serve(self, url: str, traffic: Traffic) -> None:
        """Under load and harmless faults, the server must answer and leak nothing."""
        result, deadlines, first = self._result, self._deadlines, await self._ranks.find(0, 0)
        await until_idle(url, first, deadlines.slack)
        before = self._descriptors()
        async with traffic.flowing():
            for blow in self._plan.survivable:
                if blow.moment == BUSY:
                    await self._survive(blow)
            await self._press(url, traffic)
        metrics = await until_idle(url, first, deadlines.slack)
        result.pressure = pressure(metrics)

        after = self._descriptors()
        if len(after) != len(self._plan.layout.ranks):
            result.problems.append(f"there are {len(after)} processes, and not one for each rank")
        if opened := sum(max(0, count - before.get(pid, count)) for pid, count in after.items()):
            result.problems.append(f"{opened} more descriptors are open than before the traffic")
        async with aiohttp.request("GET", f"{url}/health") as health:
            if health.status != 200:
                result.problems.append(f"/health has not recovered: {await health.text()}")

    async def _press(self, url: str, traffic: Traffic) -> None:
        """Wait until the server has answered, preempted, drafted and loaded blocks."""
        goal = traffic.answered + _ANSWERS
        deadline = time.monotonic() + self._deadlines.step + self._deadlines.slack
        while time.monotonic() < deadline and not self._ranks.has_ended():
            if traffic.answered >= goal:
                async with aiohttp.request("GET", f"{url}/metrics") as response:
                    if all(pressure(await response.text()).values()):
                        return
            await asyncio.sleep(0.05)

    def _descriptors(self) -> dict[int, int]:
        return {process.pid: process.num_fds() for process in self._ranks.processes()}

    async def _strike(self, blow: Blow) -> list[psutil.Process]:
        ranks, patience = self._ranks, self._deadlines.patience
        victims = [await ranks.find(fault.rank, patience) for fault in blow.faults]
        if blow.moment in STARTING:
            await ranks.logged(re.escape(blow.moment), patience)
        await asyncio.sleep(blow.delay)
        ranks.note_shared_memory()
        if ranks.has_ended():
            raise ServerError("The server ended before any fault that should end it")
        is_ready = "Ready at" in ranks.log()
        if blow is self._plan.last:
            logs = "".join(map(ranks.log, range(len(ranks.hosts))))
            if error := re.search(" ERROR (?!.*not finite).*", logs):
                self._result.problems.append(f"before the last fault, it logged{error[0]}")
            self._ended_at = time.monotonic()
        for fault, victim in zip(blow.faults, victims, strict=True):
            ranks.strike(fault, victim)
            self._result.struck.append((fault, is_ready))
        return victims

    async def _survive(self, blow: Blow) -> None:
        for fault, victim in zip(blow.faults, await self._strike(blow), strict=True):
            if fault.kind == "pause":
                await asyncio.sleep(fault.share * self._deadlines.step)
                victim.resume()

    async def _end(self) -> None:
        """A host's first rank cannot act while it is frozen, so we do as its supervisor would."""
        layout, faults, deadlines = self._plan.layout, self._plan.last.faults, self._deadlines
        victims = await self._strike(self._plan.last)
        within, is_ready = deadlines.slack, self._result.struck[-1][1]
        if any(fault.kind == "freeze" for fault in faults):
            within += deadlines.step if is_ready else deadlines.startup
        elif is_ready and any(fault.is_stop for fault in faults):
            within += deadlines.step  # for the running requests
        frozen = {
            layout.host_of(fault.rank): victim
            for fault, victim in zip(faults, victims, strict=True)
            if fault.kind == "freeze" and fault.rank in layout.firsts
        }
        await self._await_exits([h for h in range(layout.hosts) if h not in frozen], within)
        self._result.seconds_to_end = time.monotonic() - self._ended_at
        if len(frozen) == layout.hosts:  # nobody is left to notice
            await asyncio.sleep(1)
            frozen.pop(0).kill()
            await self._await_exits([0], deadlines.slack)
        for victim in frozen.values():
            victim.resume()
        await self._await_exits(list(frozen), deadlines.slack)

    async def _await_exits(self, hosts: Sequence[int], within: float) -> None:
        def running() -> list[int]:
            return [host for host in hosts if self._ranks.hosts[host].poll() is None]

        if not await until(lambda: not running(), within):
            raise ServerError(f"host {running()[0]} still runs {within:g} s after the fault")

    async def _check_end(self) -> list[str]:
        layout, faults, ranks = self._plan.layout, self._plan.last.faults, self._ranks
        problems = [f"{each} is left" for each in await ranks.leftovers(self._deadlines.slack / 3)]
        for host, process in enumerate(ranks.hosts):
            problems += check_exit(layout, faults, host, process.returncode, ranks.log(host))
        return problems


def arguments(
    folder: Path, layout: Layout, deadlines: Deadlines, pool: int, learned_drafts: bool
) -> list[str]:
    speculation = {"model": str(folder / DRAFTER)} if learned_drafts else _NGRAM
    # A draft model's cache is on the last stage alone, which then needs as much as all stages did.
    sharers = layout.tensor * (1 if learned_drafts else layout.stages)
    return [
        *(str(folder), *flags_for(folder), *_FLAGS, f"--lora-root={folder}"),
        f"--speculative-config={orjson.dumps(speculation).decode()}",
        f"--max-num-seqs={3 if learned_drafts else 8}",  # a CPU drafts only for small batches
        f"--kv-cache-memory-bytes={pool * _TOKEN_BYTES // sharers}",
        f"--step-timeout={deadlines.step}",
        f"--startup-timeout={deadlines.startup}",
        f"--shutdown-timeout={deadlines.patience}",  # so that a stop must answer all
    ]


def pressure(metrics: str) -> dict[str, float]:
    """Traffic that leaves any of these at zero has not tested what it claims to."""
    return {
        name: sum(map(float, re.findall(rf"^{metric}\S* (\S+)$", metrics, re.MULTILINE)))
        for name, metric in _PRESSURE.items()
    }


def lacking(figures: Mapping[str, float]) -> str | None:
    names = [name.replace("_", " ") for name, count in figures.items() if not count]
    return f"there were no {' and no '.join(names)}" if names else None
