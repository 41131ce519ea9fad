"""The whole server, over HTTP, with random weights in the shape of Llama-3.1-8B."""

import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import uvloop
from msgspec.structs import replace

from aioinfer.capacity.client import Target
from bench.client import send
from bench.gpu.checkpoint import write_weights
from bench.gpu.parts import Options
from bench.report import Row
from bench.server import Server, serve
from bench.summary import measure, warm_up
from bench.workloads import Workload

_STREAMS = 512
_START_SECONDS = 30  # kept for the second start, while its weights are written

# Each with its number of runs. The last takes long enough to be steady in one.
WORKLOADS = {
    "one stream": (Workload(requests=1, concurrency=1, input_tokens=64, output_tokens=256), 3),
    "prefill 8k": (Workload(requests=4, concurrency=1, input_tokens=8192, output_tokens=1), 3),
    "200 in, 200 out, 512 streams": (
        Workload(requests=3 * _STREAMS, concurrency=_STREAMS, input_tokens=200, output_tokens=200),
        1,
    ),
}

_LATENCIES = ("first_token_p50_ms", "per_token_p50_ms", "chunk_gap_p99_ms")


def run(options: Options) -> Iterator[Row]:
    deadline = time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as folder:
        options.model.save(Path(folder))
        start = partial(
            serve,
            folder,
            f"--device={options.device}",
            f"--max-num-seqs={_STREAMS}",
            f"--tensor-parallel-size={options.tensor_parallel_size}",
            f"--pipeline-parallel-size={options.pipeline_parallel_size}",
            # An empty cache, or the first start would depend on whatever ran before it.
            env=os.environ | {"TRITON_CACHE_DIR": f"{folder}/triton"},
            # Give up before the part is killed, while the log can still be shown.
            patience=0.8 * options.seconds,
        )
        with start("--load-format=dummy") as server:
            yield from _started("first start, compiling", server)
            known = len(server.fallbacks())
            target = dataclasses.replace(server.target, timeout=options.seconds / 4)
            for name, (full, repeats) in WORKLOADS.items():
                workload = replace(full, vocab_size=options.model.vocab_size)
                yield load(name, target, workload.toy() if options.toy else workload, repeats)
            yield _short_turn(options, target)
            yield from map(fell_back, server.fallbacks()[known:])
        # A real start reads its weights, here from the page cache.
        name, flags = "second start", []
        try:
            write_weights(options.model, Path(folder), deadline - _START_SECONDS)
        except OSError as error:
            yield Row(name, note=f"A start from weight files was not timed: {error}")
            name, flags = "second start, reading no weights", ["--load-format=dummy"]
        with start(*flags) as server:
            yield from _started(name, server)


def _short_turn(options: Options, target: Target) -> Row:
    """An agent's every turn: a few new tokens after a long context that is cached."""
    name, (context, new) = "turn of 128 on a cached 32k", (64, 8) if options.toy else (32768, 128)
    turn = Workload(
        requests=6,
        concurrency=1,
        input_tokens=context + new,
        shared_tokens=context,
        output_tokens=1,
        vocab_size=options.model.vocab_size,
    )
    run = uvloop.run(send(target, turn))
    if run.failures:
        return Row(name, problem=run.failures[0])
    _, *turns = run.replies  # the first fills the cache
    if (cached := min(reply.usage.cached_tokens for reply in turns)) < context:
        return Row(name, problem=f"only {cached} tokens were cached")
    seconds = statistics.median(reply.arrivals[0] for reply in turns)
    return Row(name, {"first_token_p50_ms": 1000 * seconds})


def _started(name: str, server: Server) -> Iterator[Row]:
    """Fallbacks are told at once: a server that is off the fast path may use up the part's time."""
    yield Row(name, {"ready_s": server.ready_seconds})
    yield from map(fell_back, server.fallbacks())


def fell_back(warning: str) -> Row:
    return Row("fast path", problem=f"the server fell back: {warning}")


def load(name: str, target: Target, workload: Workload, repeats: int) -> Row:
    if problem := warm_up(target, workload).problem:
        return Row(name, problem=f"in the warm-up, {problem}")
    summary = measure(target, workload, repeats)
    latencies = {key: summary.median[key] for key in _LATENCIES if key in summary.median}
    figures = {"tokens_per_s": summary.throughput, **latencies}
    figures["client_cpu_percent"] = summary.median["client_cpu_percent"]
    return Row(name, figures, summary.problem)
