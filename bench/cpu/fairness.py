"""Measures how API keys share a server: `python -m bench.fairness [MODEL] [-- SERVER FLAGS]`.

Four runs on one server: a flood alone, two floods with weights of 3 and 1, a light key alone, and
the light key beside a flood. No two prompts share a prefix.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

import aiohttp
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from aioinfer.capacity.client import Client, Reply, Target
from aioinfer.config.model import DEFAULT_MODEL
from bench import flags
from bench.server import serve

WEIGHTS = {"large": 3, "small": 1, "light": 1}
MAX_SLOWDOWN = 3
MAX_WEIGHT_ERROR = 0.1
MAX_THROUGHPUT_LOSS = 0.03
_TOKEN_IDS = range(20, 250)  # in every vocabulary
_TOKEN_COUNTERS = "aioinfer:prefill_tokens_total", "vllm:generation_tokens_total"


@dataclass(frozen=True)
class Load:
    prompt_tokens: int
    reply_tokens: int
    concurrency: int
    seconds: float
    light_requests: int


class Team:
    """The requests of one key."""

    def __init__(self, client: Client, name: str, load: Load) -> None:
        self._client = client
        self._load = load
        self._random = random.Random(name)
        self.num_tokens = 0

    async def ask(self, reply_tokens: int) -> Reply:
        body = {
            "prompt": self._random.choices(_TOKEN_IDS, k=self._load.prompt_tokens),
            "max_tokens": reply_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        reply = await self._client.stream("completions", json.dumps(body).encode(), perf_counter())
        self.num_tokens += reply.usage.prompt_tokens + reply.usage.completion_tokens
        return reply

    async def first_token_p99(self) -> float:
        """Send short requests one at a time, at moments that have nothing to do with the steps."""
        seconds: list[float] = []
        for _ in range(self._load.light_requests):
            await asyncio.sleep(self._random.uniform(0, 2 * seconds[0]) if seconds else 0)
            seconds.append((await self.ask(reply_tokens=2)).arrivals[0])
        return float(np.percentile(seconds, 99))

    @asynccontextmanager
    async def flooding(self, concurrency: int) -> AsyncIterator[None]:
        """Replies vary in length, or they would all end in the same step."""

        async def keep_asking() -> None:
            mean = self._load.reply_tokens
            while True:
                await self.ask(self._random.randint(mean // 2 + 1, mean * 3 // 2))

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_asking()) for _ in range(concurrency)]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()


async def measure(target: Target, load: Load, clock: Callable[[], float]) -> dict[str, float]:
    """`clock` times the throughput. Times to first token are always by the wall clock."""

    async def tokens_per_second(during: Awaitable[object]) -> float:
        before = await _count_tokens(target)
        start = clock()
        await during
        return (await _count_tokens(target) - before) / (clock() - start)

    async with AsyncExitStack() as stack:
        teams = []
        for name in WEIGHTS:
            client = Client(replace(target, api_key=name))
            teams.append(Team(await stack.enter_async_context(aclosing(client)), name, load))
        large, small, light = teams

        # The floods come first: for minutes after a light key's request, their steps are short.
        async with large.flooding(2 * load.concurrency):
            await asyncio.sleep(load.seconds / 2)
            one_key = await tokens_per_second(asyncio.sleep(load.seconds))
        async with large.flooding(load.concurrency), small.flooding(load.concurrency):
            await asyncio.sleep(load.seconds / 2)
            large.num_tokens = small.num_tokens = 0
            two_keys = await tokens_per_second(asyncio.sleep(load.seconds))
            ratio = large.num_tokens / max(1, small.num_tokens)
        await light.ask(reply_tokens=1)  # this waits out the floods' last steps
        alone = await light.first_token_p99()
        async with small.flooding(load.concurrency):
            await asyncio.sleep(load.seconds / 4)
            light_run = asyncio.create_task(light.first_token_p99())
            with_light = await tokens_per_second(light_run)
            beside_flood = light_run.result()
    return {
        "light_p99_alone_seconds": alone,
        "light_p99_beside_flood_seconds": beside_flood,
        "token_ratio": ratio,
        "one_key_tokens_per_second": one_key,
        "two_keys_tokens_per_second": two_keys,
        "flood_and_light_tokens_per_second": with_light,
    }


async def _count_tokens(target: Target) -> float:
    """Return the tokens that the server has computed so far."""
    async with aiohttp.request("GET", f"{target.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = (sample for family in families for sample in family.samples)
    return sum(x.value for x in samples if x.name in _TOKEN_COUNTERS)


def verdicts(figures: dict[str, float]) -> list[tuple[bool, str]]:
    alone = figures["light_p99_alone_seconds"]
    beside = figures["light_p99_beside_flood_seconds"]
    ratio = figures["token_ratio"]
    wanted = WEIGHTS["large"] / WEIGHTS["small"]
    one_key = figures["one_key_tokens_per_second"]
    two_keys = figures["two_keys_tokens_per_second"]
    return [
        (
            beside <= MAX_SLOWDOWN * alone,
            f"A light key's p99 time to first token: {1000 * alone:.0f} ms alone, and "
            f"{1000 * beside:.0f} ms beside a flood, which is {beside / alone:.2f}x. The server "
            f"then computes {figures['flood_and_light_tokens_per_second']:.0f} tokens/s",
        ),
        (
            abs(ratio / wanted - 1) <= MAX_WEIGHT_ERROR,
            f"Two floods with weights of {wanted:g} to 1 get tokens at {ratio:.2f} to 1",
        ),
        (
            two_keys >= (1 - MAX_THROUGHPUT_LOSS) * one_key,
            f"Together they get {two_keys:.0f} tokens/s, and one key alone {one_key:.0f}: "
            f"{two_keys / max(1, one_key) - 1:+.1%}",
        ),
    ]


def main(arguments: list[str]) -> int:
    """Return 1 if a target is missed."""
    parser = argparse.ArgumentParser(prog="python -m bench.fairness", description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--prompt-tokens", type=flags.count, default=128)
    parser.add_argument("--reply-tokens", type=flags.count, default=16)
    parser.add_argument("--max-num-seqs", type=flags.count, default=16)
    parser.add_argument("--concurrency", type=flags.count, default=64, help="of each flood")
    parser.add_argument("--seconds", type=flags.positive, default=20, help="of each flood's run")
    parser.add_argument("--light-requests", type=flags.count, default=40)
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="divide tokens by the server's CPU time, for a CPU that other programs use too",
    )
    split = arguments.index("--") if "--" in arguments else len(arguments)
    args = parser.parse_args(arguments[:split])
    load = Load(
        args.prompt_tokens, args.reply_tokens, args.concurrency, args.seconds, args.light_requests
    )
    keys = [{"name": name, "key": name, "weight": weight} for name, weight in WEIGHTS.items()]
    with tempfile.TemporaryDirectory() as folder:
        keys_file = Path(folder, "keys.yaml")
        keys_file.write_text(json.dumps({"keys": keys}))
        own = f"--keys-file={keys_file}", f"--max-num-seqs={args.max_num_seqs}"
        with serve(args.model, *own, "--disable-access-log", *arguments[split + 1 :]) as server:
            clock = server.cpu_seconds if args.cpu_time else perf_counter
            results = verdicts(asyncio.run(measure(server.target, load, clock)))
    for is_met, text in results:
        print(f"{'met   ' if is_met else 'MISSED'} {text}.")
    return int(not all(is_met for is_met, _ in results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
