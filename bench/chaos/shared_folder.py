"""`bench.chaos --disk`: servers share a --kv-offloading-dir, and are killed while they write to it.

One server lives through it all, and must answer every request rightly. Beside it, one server after
another is started and killed. After each kill some records are damaged, as a power cut would do.
"""

import argparse
import asyncio
import math
import os
import random
import re
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil

from aioinfer.base.units import GIB
from aioinfer.capacity.client import ServerError
from bench.chaos.faults import Layout
from bench.chaos.processes import Ranks, until
from bench.chaos.questions import Question, prepare
from bench.chaos.round import LARGE_POOL, Deadlines, arguments
from bench.chaos.traffic import Outcome, Traffic
from bench.report import Row

LAYOUTS = (Layout(), Layout(tensor=2))
_FOLDER_BYTES = 1 << 20  # for each rank: about half of what the questions leave behind
_HOST_GIB = 0.0002  # a few requests, so that the others have to come from the disk
_ANSWERS = 12  # replies that a server gives before it is killed
_DAMAGED_RECORDS = 6


@dataclass
class SharedFolder:
    folder: Path
    """The model's folder."""
    questions: Sequence[Question]
    layout: Layout
    deadlines: Deadlines
    kills: int
    seed: str
    _figures: Counter[str] = field(default_factory=Counter)
    _problems: list[str] = field(default_factory=list)

    async def play(self) -> Row:
        self._random = random.Random(self.seed)
        limit = _FOLDER_BYTES * len(self.layout.ranks)
        with tempfile.TemporaryDirectory() as disk:
            self._disk = Path(disk)
            self._flags = [
                *arguments(self.folder, self.layout, self.deadlines, LARGE_POOL, False),
                *(f"--kv-offloading-size={_HOST_GIB}", f"--kv-offloading-dir={disk}"),
                f"--kv-offloading-dir-size={limit / GIB}",
            ]
            try:
                await self._outlive_the_others()
            except (ServerError, psutil.Error, aiohttp.ClientError) as error:
                self._problems.append(str(error))
            if (held := sum(path.stat().st_size for path in self._records())) > limit:
                self._problems.append(f"the folder holds {held} bytes, and its limit is {limit}")
        name = f"{self.folder.name}, {self.layout}"
        return Row(name, dict(self._figures), "\n  ".join(self._problems[:20]) or None)

    async def _outlive_the_others(self) -> None:
        ranks = Ranks(self.layout)
        with ranks.running(self._flags):
            url, traffic = await self._await_start(ranks)
            async with traffic.flowing():
                for _ in range(self.kills):
                    await self._start_and_kill()
                    self._damage_records()
                await self._await_answers(ranks, traffic)
                await self._await_reads(url)
            self._judge(traffic.outcomes, allowed=("right", "left"))
            ranks.hosts[0].terminate()
            self._problems += [
                f"{x} is left" for x in await ranks.leftovers(self.deadlines.patience)
            ]
            if code := ranks.hosts[0].wait():
                self._problems.append(f"a stop ended with {code}")

    async def _start_and_kill(self) -> None:
        ranks = Ranks(self.layout)
        with ranks.running(self._flags):
            _, traffic = await self._await_start(ranks)
            async with traffic.flowing():
                await self._await_answers(ranks, traffic)
                self._judge(traffic.outcomes, allowed=("right", "left"))
                traffic.outcomes.clear()
                victim = await ranks.find(self._random.choice(self.layout.ranks), 0)
                await asyncio.to_thread(self._kill_while_writing, victim)
            self._judge(
                traffic.outcomes, ("right", "left", "cut", "not accepted", "503", "error event")
            )
        self._figures["kills"] += 1

    async def _await_start(self, ranks: Ranks) -> tuple[str, Traffic]:
        patience = self.deadlines.patience
        url = (await ranks.logged(r"Ready at (\S+)\s", patience))[1]
        return url, Traffic(url, self.questions, self._random.getrandbits(32), patience)

    async def _await_answers(self, ranks: Ranks, traffic: Traffic) -> None:
        goal = traffic.answered + _ANSWERS
        await until(lambda: traffic.answered >= goal or ranks.has_ended(), self.deadlines.patience)
        if traffic.answered < goal:
            raise ServerError("A server has stopped answering")

    async def _await_reads(self, url: str) -> None:
        """Traffic that has read nothing from the disk has not tested what it claims to."""
        deadline = time.monotonic() + self.deadlines.patience
        async with aiohttp.ClientSession(url) as session:
            while not self._figures["blocks_read"]:
                if time.monotonic() > deadline:
                    raise ServerError("No block was read from the disk")
                await asyncio.sleep(0.1)
                async with session.get("/metrics") as response:
                    metrics = await response.text()
                for name in "blocks_written", "blocks_read":
                    counts = re.findall(rf"^aioinfer:kv_disk_{name}_total\S* (\S+)$", metrics, re.M)
                    self._figures[name] = int(sum(map(float, counts)))

    def _kill_while_writing(self, victim: psutil.Process) -> None:
        """Freeze the rank again and again, until it is caught with the index open for a save."""
        deadline = time.monotonic() + self.deadlines.patience
        while time.monotonic() < deadline:
            victim.suspend()
            time.sleep(0.001)
            if any(each.path.endswith("/index.sqlite3") for each in victim.open_files()):
                victim.kill()
                return
            victim.resume()
            time.sleep(0.003)
        raise ServerError("A server was never seen to write")

    def _damage_records(self) -> None:
        records = self._records()
        for path in self._random.sample(records, min(_DAMAGED_RECORDS, len(records))):
            with suppress(FileNotFoundError), path.open("r+b") as file:
                size = os.fstat(file.fileno()).st_size
                file.truncate(size // 2)
                if self._random.random() < 0.7:  # the size is right, and the second half is zeros
                    file.truncate(size)
                self._figures["damaged"] += 1

    def _records(self) -> list[Path]:
        return sorted(self._disk.glob("*/??/*"))

    def _judge(self, outcomes: Sequence[Outcome], allowed: Sequence[str]) -> None:
        self._figures["answered"] += sum(each.ending == "right" for each in outcomes)
        harmed = (each for each in outcomes if each.ending not in allowed)
        self._problems += [f'{x.kind} ended as "{x.ending}": {x.words}' for x in harmed]


async def play_disk(args: argparse.Namespace, folder: Path) -> dict[str, list[Row]]:
    """Share the kills out among the kinds of model and the layouts."""
    deadlines = Deadlines(args.step_timeout, args.slack)
    kills = math.ceil(args.disk / len(args.kinds) / len(LAYOUTS))
    rows = []
    for kind in args.kinds:
        questions = await prepare(folder / kind, kind)
        for layout in LAYOUTS:
            seed = f"{args.seed}{kind}{layout}"
            row = await SharedFolder(
                folder / kind, questions, layout, deadlines, kills, seed
            ).play()
            print(f"{row.name}: {row.problem or 'no answer was wrong'}", flush=True)
            rows.append(row)
    return {"disk": rows}
