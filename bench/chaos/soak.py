"""Send 50,000 short requests, abort some, and see that memory and descriptors level off.

The model is tiny and has dummy weights, so nearly all that the server does is its own work. After
each of ten rounds it is left to go idle, and measured. The exit status is 1 if a request met
anything unexpected, if memory ever passed its level after the first round by 2%, or if the second
half of the run added a descriptor or 1% of memory.
"""

import argparse
import asyncio
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from aioinfer.capacity.client import ServerError
from bench import flags
from bench.idle import until_idle
from bench.models import TOY
from bench.report import Row, table, write_json
from bench.server import Server, serve

ROUNDS = 10
MAX_GROWTH = 0.02
MAX_LATE_GROWTH = 0.01
_CLIENTS = 64
_ABORTED = 0.15
_TIMEOUT = aiohttp.ClientTimeout(total=60)
_FLAGS = (
    "--device=cpu",
    "--load-format=dummy",
    "--dtype=float32",
    "--kv-cache-memory-bytes=1M",  # full at once: pages that a cache has yet to touch are no leak
    "--chat-template={% for message in messages %}{{ message.content }}{% endfor %}",
)
_EXTRAS: list[dict[str, Any]] = [
    {},
    {"n": 2},
    {"stop": ["ab", "\n"]},
    {"prompt_logprobs": 1},
    {"logprobs": True},
    {"top_p": 0.9, "presence_penalty": 1},
]


async def soak(url: str, count: int, seed: int) -> Counter[str]:
    """Count how the requests ended: "finished", "aborted", or the words for anything else."""
    outcomes: Counter[str] = Counter()
    draw = random.Random(seed)
    seeds = (draw.getrandbits(64) for _ in range(count))

    async def client() -> None:
        for each in seeds:
            try:
                outcome = await _request(session, url, random.Random(each))
            except (aiohttp.ClientError, TimeoutError) as error:
                outcome = f"{type(error).__name__}: {error}"
            outcomes[outcome] += 1

    async with aiohttp.ClientSession(timeout=_TIMEOUT) as session:
        await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return outcomes


async def _request(session: aiohttp.ClientSession, url: str, draw: random.Random) -> str:
    # There are few distinct words, so the tokenizer's cache of 10,000 soon stops growing.
    text = random.Random(draw.randrange(32)).randbytes(draw.randint(1, 16)).hex()
    bodies: dict[str, dict[str, Any]] = {
        "completions": {"prompt": text},
        "chat/completions": {"messages": [{"role": "user", "content": text}]},
    }
    route, body = draw.choice(list(bodies.items()))
    aborts, streams = draw.random() < _ABORTED, draw.random() < 0.5
    length = 200 if aborts else draw.randint(1, 4)
    options = {"max_tokens": length, "ignore_eos": True, "stream": streams, **draw.choice(_EXTRAS)}
    # A stream is left after its first chunk, and any other request wherever it has got to.
    patience = asyncio.timeout(draw.uniform(0, 0.05) if aborts and not streams else None)
    try:
        async with patience, session.post(f"{url}/v1/{route}", json=body | options) as response:
            if response.status != 200:
                return f"HTTP {response.status}: {(await response.text())[:200]}"
            if aborts and streams:
                await response.content.readany()
                response.close()
                return "aborted"
            reply = await response.read()
    except TimeoutError:
        if patience.expired():
            return "aborted"
        raise
    ended = re.search(rb'"finish_reason":"(length|stop)"', reply)
    return "finished" if ended and b'{"error":' not in reply else "an unfinished reply"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with tempfile.TemporaryDirectory() as folder:
            TOY.save(Path(folder))
            # More threads would only spin against the client.
            with serve(folder, *_FLAGS, env={**os.environ, "OMP_NUM_THREADS": "1"}) as server:
                rounds = uvloop.run(_rounds(server, args.requests))
    except ServerError as error:
        print(error, file=sys.stderr)
        return 1
    rows = [*rounds, verdict(rounds)]
    print("\n" + table(rows))
    if args.output:
        write_json(args.output, {"rows": rows})
    return int(any(row.problem for row in rows))


def verdict(rounds: Sequence[Row]) -> Row:
    """The first round is for caches and the allocator's pools to fill."""
    levels = [row.figures["resident_mb"] for row in rounds]
    middle, last = rounds[(len(rounds) - 1) // 2].figures, rounds[-1].figures
    growth, late = max(levels) / levels[0] - 1, last["resident_mb"] / middle["resident_mb"] - 1
    opened = last["descriptors"] - middle["descriptors"]
    words = (
        f"memory peaked at {growth:+.2%} of its level after the first round, and "
        f"the second half changed it by {late:+.2%} and descriptors by {opened:+.0f}"
    )
    if growth >= MAX_GROWTH or late >= MAX_LATE_GROWTH or opened > 0:
        return Row("levels", problem=words)
    return Row("levels", note=f"They level off: {words}.")


async def _rounds(server: Server, requests: int) -> list[Row]:
    rows, sent = [], 0
    for number in range(1, ROUNDS + 1):
        count, began = requests * number // ROUNDS - sent, time.perf_counter()
        outcomes = await soak(server.target.url, count, seed=number)
        seconds, sent = time.perf_counter() - began, sent + count
        await until_idle(server.target.url, server.process)
        figures = {
            "finished": outcomes.pop("finished", 0),
            "aborted": outcomes.pop("aborted", 0),
            "requests_per_s": count / seconds,
            "resident_mb": server.process.memory_info().rss / 1e6,
            "descriptors": server.process.num_fds(),
        }
        problem = "; ".join(f"{n} x {outcome}" for outcome, n in outcomes.items())
        rows.append(Row(f"{sent:,} requests", figures, problem or None))
        print(f"{sent:,} requests: {figures['resident_mb']:.1f} MB resident", flush=True)
    return rows


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench.soak",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--requests", type=flags.count, default=50_000, help="default: %(default)s")
    add("--output", type=flags.output_file, help="write the figures here, as JSON")
    return parser


if __name__ == "__main__":
    sys.exit(main())
