"""One client sends each heavy input in turn, while four others stream. Do they notice?

The same streams first run beside an ordinary client. The targets: their p99 gap between tokens
stays within 3 times that run's, and the server, with its children, never holds 1 GiB more than
it did then. Its data is capped at 2 GiB more, so that a runaway harms only the server.

Last, the client leaves uploads unfinished. Meanwhile an ordinary client must never be refused.
"""

import argparse
import asyncio
import base64
import gzip
import io
import resource
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import numpy as np
import orjson
import psutil
import uvloop
from PIL import Image

from aioinfer.capacity.client import ServerError
from aioinfer.config.model import DEFAULT_MODEL
from bench import flags
from bench.prose import passages
from bench.report import Row, table, write_json
from bench.server import Server, serve

MAX_SLOWDOWN = 3
MAX_GROWTH = 1 << 30
_STREAMS = 4
_TEXT, _CHAT = "/v1/completions", "/v1/chat/completions"

Call = tuple[str, bytes]


def _call(route: str, **body: Any) -> Call:
    return route, orjson.dumps(body)


def _constrained(**constraint: Any) -> Call:
    return _call(_TEXT, prompt="a", max_tokens=4, structured_outputs=constraint)


def _ordinary() -> Iterator[Call]:
    for seed in range(1 << 30):
        yield _call(_TEXT, prompt=passages([60], seed)[0], max_tokens=32, ignore_eos=True)


def _heavy(words: int) -> dict[str, list[Call]]:
    rules = ["start: A", "D: /a*/", *(f"{a}: {f'{b} ' * 40}" for a, b in pairwise("ABCD"))]
    wide = " | ".join(f"/{n}a+/" for n in range(5500))
    enums = ({"enum": [f"{n}-{value}" for value in range(20_000)]} for n in range(24))
    stops = ["-" * 1023 + "x", *(f"-{n:01023}" for n in range(63))]
    dashes = {"structured_outputs": {"regex": "-{4000}"}, "max_tokens": 32, "n": 8}
    Image.new("1", (30_000, 30_000)).save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    return {
        "a grammar that explodes": [_constrained(grammar="\n".join(rules))],
        "a grammar of 60 KB": [_constrained(grammar=f"start: {wide}")],
        "24 enums of 20,000": [_constrained(json=each) for each in enums],
        "15 MB to tokenize": [_call("/tokenize", prompt="a b " * 3_700_000)],
        "15 MB of prompt": [_call(_TEXT, prompt="a b " * 3_700_000)],
        "100,000 messages": [_call(_CHAT, messages=[{"role": "user", "content": "a"}] * 100_000)],
        "64 long stops": [_call(_TEXT, prompt="a", stop=stops, **dashes)],
        "an image of 900 megapixels": [_call(_CHAT, messages=image)],
        "64 choices": [_call(_TEXT, prompt="a", n=64, max_tokens=4)],
        "a long prompt": [_call(_TEXT, prompt=passages([words])[0], max_tokens=1)],
    }


def _stalled_uploads() -> dict[str, list[bytes]]:
    """What each connection sends. Either kind is enough to fill a limit of the default size."""
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n%b\r\n"
    packed = gzip.compress(b" " * (16 << 20))
    all_but_checksum = head % (len(packed), b"Content-Encoding: gzip\r\n") + packed[:-8]
    return {
        "16 stalled gzip uploads": [all_but_checksum] * 16,
        "2,304 uploads of one byte": [head % (100, b"") + b"{"] * 2304,
    }


@asynccontextmanager
async def _stalling(url: str, uploads: list[bytes]) -> AsyncIterator[None]:
    address = urlsplit(url)
    with ExitStack() as connections:
        for sent in uploads:
            _, writer = await asyncio.open_connection(address.hostname, address.port)
            connections.callback(writer.close)
            writer.write(sent)
        yield


class _Bystanders:
    """Streams that never pause, and the server's memory beside them."""

    def __init__(self, session: aiohttp.ClientSession, server: Server) -> None:
        self.gaps: list[float] = []
        self.resident: list[int] = []
        self._session = session
        self._server = server

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._stream(n)) for n in range(_STREAMS)]
            tasks.append(group.create_task(self._weigh()))
            yield
            for task in tasks:
                task.cancel()

    async def _stream(self, number: int) -> None:
        body = {"prompt": f"{number}.", "max_tokens": 200, "ignore_eos": True, "stream": True}
        while True:
            async with self._session.post(_TEXT, json=body | {"return_token_ids": True}) as reply:
                last = None
                async for line in reply.content:
                    if not reply.ok or b'"error"' in line:
                        raise ServerError(f"A bystander got {line[:300]!r}")
                    if line.startswith(b"data: {"):
                        now = time.perf_counter()
                        self.gaps += [now - last] if last else []
                        last = now

    async def _weigh(self) -> None:
        first = self._server.process
        while True:
            with suppress(psutil.NoSuchProcess):
                self.resident.append(sum(x.memory_info().rss for x in [first, *first.children()]))
            await asyncio.sleep(0.1)


async def _measure(server: Server, seconds: float, words: int) -> list[Row]:
    heavy = _heavy(words)
    timeout = aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(server.target.url, timeout=timeout) as session:
        others = _Bystanders(session, server)

        def row(name: str, gap: int, sample: int, **more: float) -> Row:
            p99, longest = 1000 * np.percentile(others.gaps[gap:], [99, 100])
            figures = {"p99_gap_ms": float(p99), "longest_gap_ms": float(longest)}
            return Row(name, figures | {"peak_mb": max(others.resident[sample:]) / 1e6} | more)

        async def phase(
            name: str, calls: Iterable[Call], within: float, may_be_refused: bool = False
        ) -> Row:
            marks, began = (len(others.gaps), len(others.resident)), time.perf_counter()
            statuses: Counter[str] = Counter()
            for route, body in calls:
                async with session.post(route, data=io.BytesIO(body)) as response:
                    await response.read()
                if response.status >= 500 or not (response.ok or may_be_refused):
                    raise ServerError(f"{name} got {response.status}")
                statuses["answered" if response.ok else "refused"] += 1
                if (took := time.perf_counter() - began) > within:
                    break
            await asyncio.sleep(1)  # for any work that outlives its request
            return row(name, *marks, took_s=took, **statuses)

        async with others.running():
            await phase("warming up", _ordinary(), seconds / 10)
            rows = [await phase("an ordinary client", _ordinary(), seconds)]
            cap = server.process.memory_info().data + 2 * MAX_GROWTH
            server.process.rlimit(resource.RLIMIT_DATA, (cap, cap))
            marks = len(others.gaps), len(others.resident)
            for name, calls in heavy.items():
                rows.append(await phase(name, calls, 600, may_be_refused=True))
            for name, uploads in _stalled_uploads().items():
                async with _stalling(server.target.url, uploads):
                    rows.append(await phase(name, _ordinary(), seconds / 10))
            return [*rows, row("all heavy inputs", *marks)]


def verdict(ordinary: Row, heavy: Row) -> Row:
    slowdown = heavy.figures["p99_gap_ms"] / ordinary.figures["p99_gap_ms"]
    growth = heavy.figures["peak_mb"] - ordinary.figures["peak_mb"]
    words = f"the p99 gap was {slowdown:.2f} times the ordinary one, with {growth:,.0f} MB more"
    if slowdown > MAX_SLOWDOWN or growth * 1e6 > MAX_GROWTH:
        return Row("bystanders", problem=words)
    return Row("bystanders", note=f"Within the targets: {words}.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.neighbours", description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--seconds", type=flags.positive, default=30, help="beside the ordinary client")
    add("--words", type=flags.count, default=4000, help="in the long prompt")
    add("--output", type=flags.output_file, help="write the figures here, as JSON")
    args = parser.parse_args(argv)
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    # A small cache is soon full: pages that are first touched later would look like growth.
    with serve(args.model, "--kv-cache-memory-bytes=400M") as server:
        rows = uvloop.run(_measure(server, args.seconds, args.words))
    rows.append(verdict(rows[0], rows[-1]))
    print(table(rows))
    if args.output:
        write_json(args.output, {"rows": rows})
    return int(any(row.problem for row in rows))


if __name__ == "__main__":
    sys.exit(main())
