"""Hold the server near its limits, and see that it stays quick and grows no faster than its work.

On the real model: 1,000 streams open at once, then prompts of 5 MB on each route that takes text,
with /health asked all the while. No request may fail, and /health's p99 must be under 100 ms.

On a one-layer model with a sliding window, whose own cost is therefore linear: the usual prompt
and batch, and ten times each. Time and added memory must grow by less than 15 times.

The exit status is 1 if a target is missed. Run it on a quiet machine; it takes about 3 minutes.
"""

import argparse
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from threading import Event
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
import numpy as np
import uvloop

from aioinfer.capacity.client import ServerError
from aioinfer.config.model import DEFAULT_MODEL
from bench import flags
from bench.client import send
from bench.models import ONE_LAYER
from bench.report import Row, table, write_json
from bench.server import Server, serve
from bench.summary import summarize
from bench.workloads import Workload

T = TypeVar("T")

MAX_HEALTH_MS = 100
MAX_GROWTH = 15
_MAX_COUNTED_CHARACTERS = 1_500_000  # /tokenize refuses more than 524,288 tokens
_NOISE_MB = 1  # less added memory than this is the allocator's noise
_WINDOWED = {
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "sliding_window": 64,
    "max_position_embeddings": 131_072,
}


@dataclass(frozen=True)
class Sizes:
    streams: int = 1000
    large_bytes: int = 5_000_000
    long_prompt: int = 8192
    """The usual length, in tokens."""
    batch: int = 32
    """The usual number of prompts, each of 256 tokens and with 4 choices."""
    repeats: int = 3


_TOY = Sizes(streams=20, large_bytes=100_000, long_prompt=64, batch=1, repeats=1)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    sizes = _TOY if args.toy else Sizes()
    if args.toy:
        print("Toy sizes: these figures measure nothing, and are held to no target.")
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # a socket for each stream
    try:
        with serve(args.model, "--device=cpu") as server:
            groups = [[_streams(server, sizes.streams)], _large_prompts(server, sizes)]
        groups.append(_growth("prompt", lambda x: _batch(1, x * sizes.long_prompt, 1), sizes))
        groups.append(_growth("batch", lambda x: _batch(x * sizes.batch, 256, 4), sizes))
    except ServerError as error:
        print(error, file=sys.stderr)
        return 1
    if not args.toy:
        groups = [list(map(judge, group)) for group in groups]
    print("\n" + "\n\n".join(map(table, groups)))
    rows = [row for group in groups for row in group]
    if args.output:
        write_json(args.output, {"toy": args.toy, "model": args.model, "rows": rows})
    return int(any(row.problem for row in rows))


def judge(row: Row) -> Row:
    """Add the targets that the row misses to its problem."""
    figures, problems = row.figures, [row.problem] if row.problem else []
    if figures.get("max_open", 0) < figures.get("streams", 0):
        problems.append(f"only {figures['max_open']:.0f} streams were open at once")
    if (p99 := figures.get("health_p99_ms", 0)) >= MAX_HEALTH_MS:
        problems.append(f"/health took {p99:.0f} ms at p99, and the target is {MAX_HEALTH_MS}")
    for what in ("time", "memory"):
        if (growth := figures.get(f"{what}_growth", 0)) >= MAX_GROWTH:
            problems.append(f"{what} grew {growth:.1f} times for ten times the work")
    return Row(row.name, figures, "; ".join(problems) or None)


def _streams(server: Server, count: int) -> Row:
    """All but --max-num-seqs of the streams wait their turn, with their headers sent."""
    workload = Workload(requests=count, concurrency=count, input_tokens=4, output_tokens=16)
    print(f"streams: {workload}", flush=True)

    def load() -> int:
        return int(msgspec.json.decode(_call(server, "/load"))["server_load"])

    with _health(server) as latencies, _sampling(load, 0.2) as loads:
        run = uvloop.run(send(server.target, workload))
    figures = {"streams": count, "max_open": max(loads), "failed": len(run.failures)}
    figures_of_time = {"seconds": run.seconds, **_percentiles(latencies)}
    return Row("streams", figures | figures_of_time, summarize(workload, [run]).problem)


def _large_prompts(server: Server, sizes: Sizes) -> list[Row]:
    words = ("the", "of", "server", "naive", "Paris", "tokens,", "12", "quickly.")
    text = " ".join(random.choices(words, k=sizes.large_bytes // 5))[: sizes.large_bytes]
    truncated = {"prompt": text, "truncate_prompt_tokens": 16, "max_tokens": 1}
    cases: dict[str, tuple[str, dict[str, Any], int]] = {
        "text": ("/v1/completions", {"prompt": text}, 400),
        "token ids": ("/v1/completions", {"prompt": [123] * (sizes.large_bytes // 4)}, 400),
        "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}, 400),
        "truncated": ("/v1/completions", truncated, 200),
        "tokenize": ("/tokenize", {"prompt": text[:_MAX_COUNTED_CHARACTERS]}, 200),
    }
    rows = []
    for name, (path, fields, status) in cases.items():
        print(f"large prompts: {name}", flush=True)
        body, began, sent = msgspec.json.encode(fields), time.perf_counter(), 0
        with _health(server) as latencies:
            while not sent or time.perf_counter() - began < sizes.large_bytes / 2e6:
                _call(server, path, body, status)
                sent += 1
            seconds = (time.perf_counter() - began) / sent
        figures = {"body_mb": len(body) / 1e6, "status": status, "reply_ms": 1000 * seconds}
        rows.append(Row(name, figures | _percentiles(latencies)))
    return rows


def _growth(name: str, request_at: Callable[[int], dict[str, Any]], sizes: Sizes) -> list[Row]:
    """Measure on a new server, since memory that another case has freed would hide this one's."""
    print(f"growth: {name}", flush=True)
    overrides = f"--hf-overrides={msgspec.json.encode(_WINDOWED).decode()}"
    options = ["--device=cpu", "--load-format=dummy", "--dtype=float32", overrides]
    with tempfile.TemporaryDirectory() as folder:
        ONE_LAYER.save(Path(folder))
        with serve(folder, *options, env={**os.environ, "OMP_NUM_THREADS": "1"}) as server:
            _call(server, "/v1/completions", msgspec.json.encode(_batch(2, 512, 2)))
            usual, tenfold = _costs(server, [request_at(1), request_at(10)], sizes.repeats)
    growth = {
        "time_growth": tenfold["reply_ms"] / usual["reply_ms"],
        "memory_growth": tenfold["added_mb"] / max(usual["added_mb"], _NOISE_MB),
    }
    return [Row(f"usual {name}", usual), Row(f"tenfold {name}", tenfold | growth)]


def _batch(prompts: int, tokens: int, n: int) -> dict[str, Any]:
    """The prompt is text, so that tokenizing counts. Each character is a token."""
    texts = [random.randbytes(tokens // 2).hex() for _ in range(prompts)]
    return {"prompt": texts, "n": n, "max_tokens": 16, "ignore_eos": True}


def _costs(server: Server, requests: list[dict[str, Any]], repeats: int) -> list[dict[str, float]]:
    """Memory comes first, and the small request first, while the KV cache is untouched."""
    idle = server.process.memory_info().rss
    costs: list[dict[str, float]] = []

    def ask(request: dict[str, Any]) -> tuple[float, Any]:
        body = msgspec.json.encode(request | {"cache_salt": random.randbytes(8).hex()})
        began, reply = time.perf_counter(), _call(server, "/v1/completions", body)
        return time.perf_counter() - began, msgspec.json.decode(reply)

    for request in requests:
        with _sampling(lambda: server.process.memory_info().rss, 0.005) as resident:
            _, reply = ask(request)
        size = {"prompt_tokens": reply["usage"]["prompt_tokens"], "choices": len(reply["choices"])}
        costs.append(size | {"added_mb": (max(resident) - idle) / 1e6})
    for request, cost in zip(requests, costs, strict=True):
        cost["reply_ms"] = 1000 * statistics.median(ask(request)[0] for _ in range(repeats))
    return costs


@contextmanager
def _health(server: Server) -> Iterator[list[float]]:
    def ask() -> float:
        began = time.perf_counter()
        _call(server, "/health")
        return 1000 * (time.perf_counter() - began)

    with _sampling(ask, 0.01) as latencies:
        yield latencies


def _percentiles(latencies: Sequence[float]) -> dict[str, float]:
    p50, p99, most = np.percentile(latencies, (50, 99, 100)).tolist()
    return {"health_p50_ms": p50, "health_p99_ms": p99, "health_max_ms": most}


@contextmanager
def _sampling(measure: Callable[[], T], interval: float) -> Iterator[list[T]]:
    """Probe from a thread, so that this process's busy loop is not held against the server."""
    samples: list[T] = []
    done = Event()

    def sample() -> None:
        samples.append(measure())
        while not done.wait(interval):
            samples.append(measure())

    with ThreadPoolExecutor(1) as thread:
        sampler = thread.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampler.result()


def _call(server: Server, path: str, body: bytes | None = None, status: int = 200) -> bytes:
    """Use a new connection, as a health checker does."""
    try:
        with closing(HTTPConnection(urlsplit(server.target.url).netloc, timeout=300)) as http:
            http.request("GET" if body is None else "POST", path, body)
            response = http.getresponse()
            reply = response.read()
    except OSError as error:
        raise ServerError(f"{path} failed: {error}") from error
    if response.status != status:
        raise ServerError(f"{path} answered {response.status}, not {status}: {reply[:300]!r}")
    return reply


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench.limits",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    add("--toy", action="store_true", help="a few small requests, to see that it runs")
    add("--output", type=flags.output_file, help="write the figures here, as JSON")
    return parser


if __name__ == "__main__":
    sys.exit(main())
