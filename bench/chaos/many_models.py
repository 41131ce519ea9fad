"""`bench.chaos --models`: loads, swaps and deaths in a server with several models.

Two checkpoints with different answers are served under four names, on two processes. A request must
get the answer of the checkpoint that its name stands for, whatever happens meanwhile.
"""

import asyncio
import random
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from signal import SIGKILL, SIGSTOP
from typing import Any

import aiohttp
import psutil

from aioinfer.capacity.client import ServerError
from bench.chaos.faults import Layout
from bench.chaos.models import ADAPTERS, BASE
from bench.chaos.processes import Ranks, until
from bench.chaos.questions import TEMPLATE, Question, prepare
from bench.chaos.round import Deadlines
from bench.chaos.traffic import Traffic
from bench.idle import until_idle
from bench.report import Row, write_json

OTHER = "other"
"""The second checkpoint, as a folder and as a key of each question's answers."""

_ON_DEMAND = {"left": BASE, "right": OTHER}
_SWAPPED = "swapped"
_PASSING = "passing"
_TRUNCATED = "truncated"
_LARGE_CACHE = 256 << 20  # hardly touched; the server is given room for only one such cache
_ANSWERS = 6  # replies that must be right between two events


async def prepare_two(folder: Path) -> list[Question]:
    """Save both checkpoints, and a broken one, and return questions with the answers of each."""
    questions = await prepare(folder / BASE, "full")
    for question, other in zip(questions, await prepare(folder / OTHER, "windowed"), strict=True):
        question.answers[OTHER] = other.answers[BASE]
    for name in (BASE, OTHER):
        (folder / name / "chat_template.jinja").write_text(TEMPLATE)
    shutil.copytree(folder / BASE, folder / _TRUNCATED)
    weights = folder / _TRUNCATED / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    return questions


class _MixedTraffic(Traffic):
    async def ask(self, name: str, checkpoint: str) -> None:
        await self._ask(self._draw, name, [checkpoint])

    async def _client(self, draw: random.Random) -> None:
        right = {name: [name] for name in (BASE, *ADAPTERS)} | {_SWAPPED: [BASE, OTHER]}
        right |= {name: [checkpoint] for name, checkpoint in _ON_DEMAND.items()}
        while self._flowing:
            name = draw.choice([*right, _SWAPPED])
            await self._ask(draw, name, right[name])


class Life:
    """One server's life, from its start through all its events to a clean stop."""

    def __init__(
        self,
        folder: Path,
        questions: Sequence[Question],
        tp_size: int,
        deadlines: Deadlines,
        events: int,
        seed: int,
    ) -> None:
        self._folder = folder
        self._questions = questions
        self._tp_size = tp_size
        self._deadlines = deadlines
        self._events = events
        self._draw = random.Random(f"{seed}/{tp_size}")
        self._ranks = Ranks(Layout(2))  # a model that is added later has -tp 2 in any case
        self._counts: Counter[str] = Counter()

    async def play(self) -> Row:
        with self._ranks.running(["--config", str(self._write_config())]):
            try:
                problems = await self._live()
            except (ServerError, psutil.Error, aiohttp.ClientError, TimeoutError) as error:
                problems = [f"{type(error).__name__}: {error}"]
            lines = [line for line in self._ranks.log().splitlines() if "request_id=" not in line]
        problem = "\n  ".join([*problems[:8], "The log ends:", *lines[-30:]]) if problems else None
        return Row(f"-tp {self._tp_size}", dict(self._counts), problem)

    def _write_config(self) -> Path:
        """At -tp 1, the base model is in rank 0's process, and the others are in the second."""
        base = self._folder / BASE
        away = {"devices": [1, 0][: self._tp_size]}
        on_demand = {"on-demand": True, "kv-cache-memory-bytes": _LARGE_CACHE, **away}
        models: list[dict[str, Any]] = [
            {
                "model": str(base),
                "served-model-name": BASE,
                "lora-modules": [f"{name}={base / name}" for name in ADAPTERS],
                "allow-runtime-lora": True,
                "lora-root": str(base),
            },
            {"model": str(base), "served-model-name": _SWAPPED, **away},
            *(
                {"model": str(self._folder / checkpoint), "served-model-name": name, **on_demand}
                for name, checkpoint in _ON_DEMAND.items()
            ),
        ]
        room = 1.5 * _LARGE_CACHE * self._tp_size / psutil.virtual_memory().total
        settings = {
            "device": "cpu",
            "dtype": "float32",
            "max-model-len": 124,
            "kv-cache-memory-bytes": "1M",
            "gpu-memory-utilization": f"{room:.12f}",
            "allow-runtime-models": True,
            "max-restarts": 10**6,
            "step-timeout": self._deadlines.step,
            "startup-timeout": self._deadlines.patience,
            "models": [each | {"tensor-parallel-size": self._tp_size} for each in models],
        }
        write_json(file := self._folder / "models.yaml", settings)
        return file

    async def _live(self) -> list[str]:
        ranks = self._ranks
        patience = self._deadlines.patience
        self._url = (await ranks.logged(r"Ready at (\S+) ", patience))[1]
        traffic = self._traffic = _MixedTraffic(
            self._url, self._questions, self._draw.getrandbits(32), patience
        )
        kinds: list[Callable[[], Awaitable[None]]] = [
            self._swap,
            self._kill,
            self._add_and_remove,
            self._kill_during_swap,
            self._fail_to_swap,
            self._freeze,
        ]
        async with traffic.flowing():
            # A model that makes way during a recovery is unloaded, so one sleep comes before any.
            for name in _ON_DEMAND:
                await self._await_reply(name)
            for number in range(self._events):
                await self._until_answered()
                await asyncio.sleep(self._draw.uniform(0, 1))
                await kinds[number % len(kinds)]()
            await self._until_answered()
        await until_idle(self._url, await ranks.find(0, 0), self._deadlines.slack)

        harmed = [each for each in traffic.outcomes if each.ending not in ("right", "left")]
        problems = [f'a request ({x.kind}) ended as "{x.ending}": {x.words}' for x in harmed]
        models = (await self._call("GET", "/health", 200))["models"]
        self._counts["answered"] = traffic.answered
        for name in ("loads", "sleeps", "wakes", "restarts"):
            self._counts[name] = sum(model[name] for model in models)
        if not self._counts["sleeps"]:
            problems.append("the on-demand models never took turns")
        if (count := len(ranks.processes())) != 2:
            problems.append(f"there are {count} processes, and not one for each device")
        ranks.note_shared_memory()
        ranks.hosts[0].terminate()
        await until(ranks.has_ended, patience)
        if (code := ranks.hosts[0].poll()) != 0:
            problems.append(f"a stop ended with {code}, and not with 0")
        return problems + [f"{each} is left" for each in await ranks.leftovers(patience)]

    async def _until_answered(self) -> None:
        goal = self._traffic.answered + _ANSWERS
        if not await until(lambda: self._traffic.answered >= goal, self._deadlines.patience):
            raise ServerError("The server has stopped answering")

    async def _call(self, method: str, path: str, status: int, body: Any = None) -> Any:
        timeout = aiohttp.ClientTimeout(total=self._deadlines.patience)
        async with aiohttp.request(method, self._url + path, json=body, timeout=timeout) as reply:
            if reply.status != status:
                raise ServerError(f"{method} {path} got {reply.status}: {await reply.text()}")
            return await reply.json()

    async def _await_reply(self, name: str) -> None:
        """Ask for one token, since a longer reply could draw the token whose embedding is NaN."""
        body = {"model": name, "prompt": "a", "max_tokens": 1, "temperature": 0}
        await self._call("POST", "/v1/completions", 200, body)

    async def _put(self, name: str, checkpoint: str, status: int = 200) -> None:
        flags = {"model": str(self._folder / checkpoint)}
        await self._call("PUT", f"/v1/models/{name}", status, flags)

    async def _swap(self) -> None:
        checkpoint = (OTHER, BASE)[self._counts["swaps"] % 2]
        await self._put(_SWAPPED, checkpoint)
        self._counts["swaps"] += 1
        await self._traffic.ask(_SWAPPED, checkpoint)

    async def _fail_to_swap(self) -> None:
        await self._put(_SWAPPED, _TRUNCATED, status=400)
        self._counts["failed_loads"] += 1
        await self._traffic.ask(_SWAPPED, (BASE, OTHER)[self._counts["swaps"] % 2])

    async def _add_and_remove(self) -> None:
        await self._put(_PASSING, OTHER)
        await self._traffic.ask(_PASSING, OTHER)
        await self._call("DELETE", f"/v1/models/{_PASSING}", 200)
        self._counts["additions"] += 1

    async def _kill(self) -> None:
        await self._strike(SIGKILL)
        self._counts["kills"] += 1

    async def _freeze(self) -> None:
        await self._strike(SIGSTOP)
        self._counts["freezes"] += 1

    async def _kill_during_swap(self) -> None:
        swap = asyncio.create_task(self._swap())
        await asyncio.sleep(self._draw.uniform(0, 0.3))
        await asyncio.gather(swap, self._kill())

    async def _strike(self, signal: int) -> None:
        """Return once the model in that process answers again.

        Faults are kept apart, since a request that meets three in a row is taken for their cause.
        """
        patience = self._deadlines.patience
        victim = await self._ranks.find(1, patience)
        victim.send_signal(signal)
        if not await until(lambda: not victim.is_running(), patience):
            raise ServerError("A frozen process was not ended")
        goal = len(self._traffic.outcomes)
        await self._await_reply(_SWAPPED)
        await until(lambda: len(self._traffic.outcomes) >= goal + 2 * _ANSWERS, patience)
