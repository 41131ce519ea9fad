"""Plot the time for a token against throughput, on this CPU with default flags.

`sweep` raises the number of streams from 1 to 64. `limit` measures how fast memory is read: one
stream cannot beat reading every 16-bit weight once for each token. `accuracy` compares
log-probabilities with transformers' in float32, and the exit status is 1 if their mean error is
0.01 or more. Run it on a quiet machine.
"""

import argparse
import math
import sys
import timeit
from collections.abc import Sequence
from pathlib import Path

import torch
from msgspec.structs import replace
from safetensors import safe_open

from aioinfer.capacity.client import ServerError, Target
from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.machine.cpus import usable_cores
from bench import ROOT, flags
from bench.cpu import accuracy, plot
from bench.models import folder_of
from bench.report import Row, table, write_json
from bench.server import serve
from bench.summary import measure, warm_up
from bench.workloads import WORKLOADS

PARTS = ("sweep", "limit", "accuracy")
_STREAMS = (1, 2, 4, 8, 16, 32, 64)
# A prompt of few tokens takes the kernels that decoding takes, and one of many takes the others.
_WORDS = [4, 8] * 8 + [30, 100, 200, 400]
_READ_BYTES = 1 << 30  # far more than any cache


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    model, groups = folder_of(args.model), []
    if args.toy:
        print("Toy sizes: these speeds measure nothing.")
    words = _WORDS[:2] if args.toy else _WORDS
    prompts = accuracy.prompts(model, words) if "accuracy" in args.part else []
    streams = (_STREAMS[:2] if args.toy else _STREAMS) if "sweep" in args.part else ()
    try:
        with serve(str(model), "--device=cpu") as server:
            sweep = [_point(server.target, count, args.repeats, args.toy) for count in streams]
            scores = [accuracy.served(server.target.url, prompt) for prompt in prompts]
    except ServerError as error:
        print(error, file=sys.stderr)
        return 1

    torch.set_num_threads(usable_cores())
    if sweep:
        args.plot.write_text(_plot(sweep, Path(args.model).name))
        print(f"Wrote {args.plot}")
        groups.append(sweep)
    if "limit" in args.part:
        bandwidth = _read_bandwidth(_READ_BYTES >> 6 if args.toy else _READ_BYTES)
        groups.append([_limit(model, bandwidth, sweep[0] if sweep else None)])
    if prompts:
        groups.append([accuracy.compare(model, prompts, scores)])
    print("\n" + "\n\n".join(map(table, groups)))
    rows = [row for group in groups for row in group]
    if args.output:
        write_json(args.output, {"toy": args.toy, "model": args.model, "rows": rows})
    return int(any(row.problem for row in rows))


def _point(target: Target, streams: int, repeats: int, toy: bool) -> Row:
    workload = replace(WORKLOADS["batch"], requests=streams, concurrency=streams)
    workload = workload.toy() if toy else workload
    print(workload, flush=True)
    warm_up(target, workload)
    if (summary := measure(target, workload, repeats)).problem:
        raise ServerError(summary.problem)
    figures = {
        "streams": streams,
        "tokens_per_s": summary.throughput,
        "ms_per_token": summary.median["per_token_p50_ms"],
        "first_token_ms": summary.median["first_token_p50_ms"],
    }
    return Row(f"{streams} at once", figures)


def _plot(sweep: list[Row], model: str) -> str:
    points = [
        plot.Point(each["tokens_per_s"], each["ms_per_token"], f"{each['streams']:g}")
        for each in (row.figures for row in sweep)
    ]
    title = f"{model} on {usable_cores()} CPU cores, by number of streams"
    return plot.curve(points, title, "output tokens a second, all streams", "ms for each token")


def _read_bandwidth(size: int) -> float:
    """Bytes a second: the best of several ways, since how they prefetch differs by processor."""
    values = torch.ones(size // 4)
    matrix, vector = values.view(-1, 4096), torch.ones(4096)
    reads = values.sum, lambda: values.dot(values), lambda: matrix.mv(vector)
    return size / min(min(timeit.repeat(read, number=1)) for read in reads)


def _limit(model: Path, bandwidth: float, single: Row | None) -> Row:
    """Every weight counts, which is exact when the head shares the embeddings."""
    size = 0
    for file in model.glob("model*.safetensors"):
        with safe_open(file, "pt") as weights:
            names = weights.keys()
            size += sum(2 * math.prod(weights.get_slice(name).get_shape()) for name in names)
    least_ms = 1000 * size / bandwidth
    figures = {
        "read_gb_per_s": bandwidth / 1e9,
        "weights_mb": size / 1e6,
        "least_ms_per_token": least_ms,
        "most_tokens_per_s": 1000 / least_ms,
    }
    if single:
        figures["reached_percent"] = 100 * least_ms / single.figures["ms_per_token"]
    return Row("one stream's limit", figures)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench.latency",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, svg = parser.add_argument, ROOT / "docs" / "latency.svg"
    add("--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    add("--part", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--repeats", type=flags.count, default=3, help="runs of each point (default: 3)")
    add("--plot", type=flags.output_file, default=svg, help="default: docs/latency.svg")
    add("--toy", action="store_true", help="a few short requests, to see that it runs")
    add("--output", type=flags.output_file, help="also write the figures as JSON")
    return parser


if __name__ == "__main__":
    sys.exit(main())
