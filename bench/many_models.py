"""Measure what serving several models in one process gains, and what it costs.

wake    A first token from a sleeping model takes at most a fifth of one from a cold start.
swaps   A hundred replacements, each with a sleep and a wake, leak no memory, descriptor or thread.
memory  Three small models take less than half the memory of three servers.
alone   One model's speed with the server to itself, as one of several, and at --baseline.

The exit status is 1 if a target is missed or a request fails.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from aioinfer.capacity.client import ServerError
from aioinfer.config.model import DEFAULT_MODEL
from bench import flags
from bench.models import TOY, folder_of
from bench.report import Row, table, write_json
from bench.server import Server, serve
from bench.summary import measure, warm_up
from bench.workloads import Workload

MAX_WAKE_SHARE = 0.2
MAX_MEMORY_SHARE = 0.5
MAX_GROWTH = 0.02
MAX_SLOWDOWN = 0.05  # about the noise of a median of turns

_COMPLETION = "/v1/completions", {"prompt": "The capital of France is", "max_tokens": 16}
_EMBEDDING = "/v1/embeddings", {"input": "The capital of France is Paris."}
_RANKING = "/v1/rerank", {"query": "The capital of France?", "documents": ["Paris", "A cheese"]}
_ENCODERS = {
    "sentence-transformers/all-MiniLM-L6-v2": _EMBEDDING,
    "cross-encoder/ms-marco-MiniLM-L6-v2": _RANKING,
}
# What is saved is two processes' libraries, so the share grows with the weights.
TRIOS: dict[str, dict[str, tuple[str, Any]]] = {
    "three MiniLMs": _ENCODERS | {"sentence-transformers/all-MiniLM-L12-v2": _EMBEDDING},
    "two MiniLMs and SmolLM2": {**_ENCODERS, DEFAULT_MODEL: _COMPLETION},
}
_NAME = "model"
_SLEEPY = (f"--served-model-name={_NAME}", "--on-demand", "--sleep-idle-seconds=0.02")
_TURNS = 9
_MIB = 1 << 20
_PATIENCE = 600  # seconds


def call(server: Server, path: str, body: Any = None, method: str | None = None) -> Any:
    data = None if body is None else orjson.dumps(body)
    request = urllib.request.Request(server.target.url + path, data, method=method)
    try:
        with urllib.request.urlopen(request, timeout=_PATIENCE) as reply:
            return orjson.loads(reply.read())
    except urllib.error.HTTPError as error:
        raise ServerError(f"{path} got {error.code}: {error.read().decode()}") from None


def time_waking(model: str, options: Sequence[str], repeats: int = 5) -> Row:
    """Both times end with a first token. The cold start reads its weights from the page cache."""
    with serve(model, *options, *_SLEEPY) as server:
        _first_token_seconds(server)  # also fills the caches of files and of compiled kernels
        wakes = []
        for count in range(1, repeats + 1):
            _until_asleep(server, count)
            wakes.append(_first_token_seconds(server))
    with serve(model, *options, _SLEEPY[0]) as server:
        cold = server.ready_seconds + _first_token_seconds(server)
    wake = statistics.median(wakes)
    return Row("wake", {"cold_start_s": cold, "wake_s": wake, "share_of_cold_start": wake / cold})


def count_leaks(
    model: str, options: Sequence[str], swaps: int, read_bytes: Callable[[Server], int]
) -> Row:
    """Compare the end with the first fifth, by when caches and allocators have filled."""
    levels = []
    with serve(model, *options, *_SLEEPY, "--allow-runtime-models") as server:
        for number in range(1, swaps + 1):
            call(server, f"/v1/models/{_NAME}", {}, "PUT")
            _until_asleep(server, 2 * number - 1)
            _first_token_seconds(server)
            _until_asleep(server, 2 * number)
            if number in (max(1, swaps // 5), swaps):
                time.sleep(0.5)  # for the old model's threads and the last connection to end
                process = server.process
                levels.append((read_bytes(server), process.num_fds(), process.num_threads()))
    (before, fds, threads), (after, last_fds, last_threads) = levels[0], levels[-1]
    figures = {
        "swaps": swaps,
        "memory_mib": after / _MIB,
        "growth_mib": (after - before) / _MIB,
        "more_descriptors": last_fds - fds,
        "more_threads": last_threads - threads,
    }
    has_leaked = after > (1 + MAX_GROWTH) * before or last_fds > fds or last_threads > threads
    return Row("swaps", figures, "something has leaked" if has_leaked else None)


def resident_bytes(server: Server) -> int:
    return int(server.process.memory_info().rss)


def _first_token_seconds(server: Server) -> float:
    began = time.perf_counter()
    call(server, "/v1/completions", {"model": _NAME, "prompt": [1, 2, 3], "max_tokens": 1})
    return time.perf_counter() - began


def _until_asleep(server: Server, sleeps: int) -> None:
    deadline = time.monotonic() + _PATIENCE
    while call(server, f"/health?model={_NAME}")["sleeps"] < sleeps:
        if time.monotonic() > deadline:
            raise ServerError("The model did not fall asleep")
        time.sleep(0.02)


def _wake(args: argparse.Namespace, toy: str) -> Iterator[Row]:
    row = time_waking(str(folder_of(args.model)), [])
    is_slow = row.figures["share_of_cold_start"] > MAX_WAKE_SHARE
    yield Row(row.name, row.figures, "waking takes over a fifth of a start" if is_slow else None)


def _swaps(args: argparse.Namespace, toy: str) -> Iterator[Row]:
    options = ["--load-format=dummy", "--kv-cache-memory-bytes=8M"]
    yield count_leaks(toy, options, args.swaps, resident_bytes)


def _memory(args: argparse.Namespace, toy: str) -> Iterator[Row]:
    for name, trio in TRIOS.items():
        requests = {str(folder_of(model)): request for model, request in trio.items()}
        apart = sum(_resident_bytes({folder: request}) for folder, request in requests.items())
        one = _resident_bytes(requests)
        figures = {"three_servers_mib": apart / _MIB, "one_mib": one / _MIB, "share": one / apart}
        is_large = one >= MAX_MEMORY_SHARE * apart
        yield Row(name, figures, "one server takes over half" if is_large else None)


def _resident_bytes(requests: dict[str, tuple[str, Any]]) -> int:
    """The memory of one server for these folders, once each has answered its request."""
    *others, last = requests
    with serve(last, program=("-m", "aioinfer", *others)) as server:
        for folder, (route, body) in requests.items():
            call(server, route, body | {"model": folder})
        return resident_bytes(server)


def _alone(args: argparse.Namespace, toy: str) -> Iterator[Row]:
    """The model is tiny, so that the server's own work is nearly all that is timed."""
    workload = Workload(
        requests=256, concurrency=16, input_tokens=32, output_tokens=64, vocab_size=TOY.vocab_size
    )

    start = partial(serve, toy, "--load-format=dummy")
    starts = {"alone": start, "in a shared process": partial(start, "--devices=0")}
    if args.baseline:
        env = os.environ | {"PYTHONPATH": str(args.baseline)}
        starts["baseline"] = partial(start, env=env, program=("-P", "-m", "aioinfer"))

    # The servers take turns, since a machine's speed drifts by more than they differ.
    speeds: dict[str, list[float]] = {name: [] for name in starts}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(each()) for name, each in starts.items()}
        for server in servers.values():
            warm_up(server.target, workload)
        for _ in range(_TURNS):
            for name, server in servers.items():
                summary = measure(server.target, workload, 1)
                if summary.problem:
                    raise ServerError(summary.problem)
                speeds[name].append(summary.throughput)

    medians = {name: statistics.median(turns) for name, turns in speeds.items()}
    for name, turns in speeds.items():
        figures = {"tokens_per_s": medians[name], "least": min(turns), "most": max(turns)}
        is_slower = medians[name] < (1 - MAX_SLOWDOWN) * medians.get("baseline", 0)
        problem = "slower than the baseline" if is_slower and name == "alone" else None
        yield Row(name, figures, problem)


_PARTS = {"wake": _wake, "swaps": _swaps, "memory": _memory, "alone": _alone}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m bench.many_models",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=_PARTS, default=[*_PARTS], help="default: all")
    add("--model", default=DEFAULT_MODEL, help="the model to wake; default: %(default)s")
    add("--swaps", type=flags.count, default=100, help="default: %(default)s")
    add("--baseline", type=Path, help="a checkout of another version, to compare `alone` with")
    add("--output", type=flags.output_file, help="write the figures here, as JSON")
    args = parser.parse_args(argv)
    tables = {}
    try:
        with tempfile.TemporaryDirectory() as toy:
            TOY.save(Path(toy))
            for name in args.only:
                tables[name] = [*_PARTS[name](args, toy)]
                print(table(tables[name]), end="\n\n", flush=True)
    except ServerError as error:
        print(error, file=sys.stderr)
        return 1
    if args.output:
        write_json(args.output, tables)
    return int(any(row.problem for rows in tables.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
