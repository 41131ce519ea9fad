"""Compare aioinfer on this CPU with transformers' `generate` in float32.

The server runs with its default settings and is timed over HTTP. It is then stopped, and
transformers gets the same cores and sizes. Both are warm, and each figure is a median. Last, 256
streams on a one-layer model show what HTTP, scheduling and text cost for each token.

The targets are 1.5 times transformers' speed for one stream and for 16, in under 2 GB resident.
The exit status is 1 if one is missed. Run it on a quiet machine; it takes a few minutes.
"""

import argparse
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from aioinfer.capacity.client import ServerError
from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.machine.cpus import usable_cores
from bench import flags
from bench.models import ONE_LAYER
from bench.report import Row, table, write_json
from bench.server import serve
from bench.summary import Summary, measure, warm_up
from bench.workloads import WORKLOADS, Workload

MIN_SPEEDUP = {"single": 1.5, "batch": 1.5}
MAX_RESIDENT_GB = 2.0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    workloads = {name: full.toy() if args.toy else full for name, full in WORKLOADS.items()}
    streams = workloads.pop("streams")
    machine = _machine()
    print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)
    if args.toy:
        print("Toy sizes: these speeds measure nothing, and are held to no target.")

    try:
        served, process = _serve_model(args.model, workloads, args.repeats)
        baseline = _generate(args.model, workloads, args.repeats)
        served["streams"], overhead = _serve_streams(streams, args.repeats)
    except ServerError as error:
        print(error, file=sys.stderr)
        return 1

    speeds = [
        speed_row(name, served[name].throughput, rate, None if args.toy else MIN_SPEEDUP.get(name))
        for name, rate in baseline.items()
    ]
    groups = [speeds, [process], [overhead]]
    print("\n" + "\n\n".join(map(table, groups)))
    rows = [row for group in groups for row in group]
    report = {"toy": args.toy, "machine": machine, "model": args.model, "rows": rows}
    write_json(args.output, report | {"workloads": served})
    return int(any(row.problem for row in rows))


def speed_row(name: str, ours: float, theirs: float, target: float | None) -> Row:
    speedup = ours / theirs
    figures = {"tokens_per_s": ours, "transformers_tokens_per_s": theirs, "speedup": speedup}
    if target is None:
        return Row(name, figures)
    problem = f"{speedup:.2f} times transformers' speed, and the target is {target}"
    return Row(name, figures | {"target": target}, problem if speedup < target else None)


def process_row(ready_seconds: float, resident_bytes: int) -> Row:
    gb = resident_bytes / 1e9
    figures = {"ready_s": ready_seconds, "peak_resident_gb": gb, "target_gb": MAX_RESIDENT_GB}
    problem = f"{gb:.2f} GB resident, and the target is under {MAX_RESIDENT_GB:g}"
    return Row("server", figures, problem if gb >= MAX_RESIDENT_GB else None)


def _serve_model(
    model: str, workloads: dict[str, Workload], repeats: int
) -> tuple[dict[str, Summary], Row]:
    summaries = {}
    with serve(model, "--device", "cpu") as server:
        for name, workload in workloads.items():
            print(f"aioinfer, {name}: {workload}", flush=True)
            _complete(warm_up(server.target, workload))
            summaries[name] = _complete(measure(server.target, workload, repeats))
        return summaries, process_row(server.ready_seconds, server.peak_resident_bytes())


def _serve_streams(workload: Workload, repeats: int) -> tuple[Summary, Row]:
    print(f"aioinfer, streams: {workload}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        ONE_LAYER.save(Path(folder))
        with serve(folder, "--device=cpu", "--load-format=dummy", "--dtype=float32") as server:
            _complete(warm_up(server.target, workload))
            before = server.cpu_seconds()
            summary = _complete(measure(server.target, workload, repeats))
            cpu_seconds = server.cpu_seconds() - before
    tokens = workload.requests * workload.output_tokens
    figures = {
        "tokens_per_s": summary.throughput,
        "server_cpu_us_per_token": 1e6 * cpu_seconds / (tokens * repeats),
        "tokens_per_read": tokens / summary.median["reads_with_text"],
        "client_cpu_percent": summary.median["client_cpu_percent"],
    }
    return summary, Row("streams", figures)


def _complete(summary: Summary) -> Summary:
    """A ratio means nothing unless both sides did all of the work."""
    if summary.problem:
        raise ServerError(summary.problem)
    return summary


def _generate(source: str, workloads: dict[str, Workload], repeats: int) -> dict[str, float]:
    """transformers' tokens a second, with each wave of requests as one batch."""
    torch.set_num_threads(_threads())
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig(do_sample=False)  # and no EOS

    def rate(workload: Workload) -> float:
        waves = torch.tensor(workload.prompts()).split(workload.concurrency)
        began, tokens = time.perf_counter(), {"input": 0, "output": 0}
        for prompts in waves:
            with torch.inference_mode():
                output = model.generate(
                    prompts,
                    attention_mask=torch.ones_like(prompts),
                    max_new_tokens=workload.output_tokens,
                )
            tokens["input"] += prompts.numel()
            tokens["output"] += output.numel() - prompts.numel()
        return tokens[workload.counted] / (time.perf_counter() - began)

    rates = {}
    for name, workload in workloads.items():
        print(f"transformers, {name}: {workload}", flush=True)
        rate(workload.warm_up())
        rates[name] = statistics.median(rate(workload) for _ in range(repeats))
    return rates


def _threads() -> int:
    """As many as the server takes."""
    return torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else usable_cores()


def _machine() -> dict[str, str]:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": named[1] if named else platform.machine(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": str(_threads()),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench.cpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    add("--repeats", type=flags.count, default=3, help="runs of each workload (default: 3)")
    add("--toy", action="store_true", help="a few short requests, to see that it runs")
    add("--output", type=flags.output_file, default="bench-cpu.json", help="default: %(default)s")
    return parser
