"""Compare aioinfer on this CPU with vLLM and llama.cpp, back to back.

aioinfer has its default settings, vLLM runs in float32, and llama.cpp runs the file that it is
given, which should be the same model in F16. Each figure is a median. `streams` is on a one-layer
model, which llama.cpp does not run. `ready` times starts, with vLLM's under --enforce-eager.

The exit status is 1 if a target is missed. Run it on a quiet machine; vLLM takes minutes to start.

  python -m bench.peers --vllm venv/bin/vllm --llama-server bin/llama-server --gguf smol-f16.gguf
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from aioinfer.config.model import DEFAULT_MODEL
from bench import flags
from bench.client import ServerError
from bench.cpu import rivals
from bench.models import ONE_LAYER, folder_of
from bench.report import Row, table, write_json
from bench.server import Server, serve
from bench.summary import measure, warm_up
from bench.workloads import WORKLOADS, Workload

OURS, VLLM, LLAMA_CPP = SERVERS = ("aioinfer", "vllm", "llama.cpp")
MIN_RATIO = {"single": 1.1, "batch": 1.5, "prefill": 1.1, "streams": 4.0}
MIN_READY_RATIO = 4
MAX_SECONDS_OVER_IMPORTS = 2
_IMPORTS = "import os, torch; from transformers import AutoTokenizer; os._exit(0)"

Purpose = Literal["model", "streams", "ready"]


@dataclass(frozen=True)
class _Starter:
    args: argparse.Namespace
    model: Path
    one_layer: Path

    def start(self, name: str, purpose: Purpose) -> AbstractContextManager[Server]:
        model, options = self.model, []
        if purpose == "streams":
            model = self.one_layer
            options = ["--load-format=dummy", f"--max-num-seqs={WORKLOADS['streams'].concurrency}"]
        if name == LLAMA_CPP:
            return rivals.llama_cpp(self.args.llama_server, self.args.gguf)
        if name == VLLM:
            options += ["--enforce-eager"] * (purpose != "model")
            return rivals.vllm(self.args.vllm, model, *options, all_cores=purpose != "streams")
        options += ["--dtype=float32"] * (purpose == "streams")
        return serve(str(model), "--device=cpu", *options)


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    if args.toy:
        print("Toy sizes: these speeds measure nothing, and are held to no target.")
    with tempfile.TemporaryDirectory() as folder:
        ONE_LAYER.save(Path(folder))
        starter = _Starter(args, folder_of(args.model), Path(folder))
        try:
            groups = [*_speeds(starter), _starts(starter) if "ready" in args.workload else []]
        except ServerError as error:
            print(error, file=sys.stderr)
            return 1
    print("\n" + "\n\n".join(table(group) for group in groups if group))
    rows = [row for group in groups for row in group]
    if args.output:
        write_json(args.output, {"toy": args.toy, "model": args.model, "rows": rows})
    return int(any(row.problem for row in rows))


def speed_row(name: str, rates: dict[str, float], target: float | None) -> Row:
    figures = {f"{server}_tokens_per_s": rate for server, rate in rates.items()}
    peers = {server: rate for server, rate in rates.items() if server != OURS}
    if OURS not in rates or not peers:
        return Row(name, figures)
    better = max(peers, key=peers.__getitem__)
    figures["ratio"] = ratio = rates[OURS] / peers[better]
    if target is None:
        return Row(name, figures)
    problem = f"{ratio:.2f} times {better}'s speed, and the target is {target:g}"
    return Row(name, figures | {"target": target}, problem if ratio < target else None)


def ready_row(seconds: dict[str, float], is_judged: bool = True) -> Row:
    figures, problems = {f"{name}_s": each for name, each in seconds.items()}, []
    if OURS in seconds:
        figures["over_imports_s"] = over = seconds[OURS] - seconds["imports"]
        if over > MAX_SECONDS_OVER_IMPORTS:
            target = MAX_SECONDS_OVER_IMPORTS
            problems.append(f"{over:.1f} s more than the imports, and the target is {target}")
    if OURS in seconds and VLLM in seconds:
        figures["times_sooner"] = ratio = seconds[VLLM] / seconds[OURS]
        if ratio < MIN_READY_RATIO:
            target = MIN_READY_RATIO
            problems.append(f"{ratio:.1f} times sooner than vllm, and the target is {target}")
    return Row("ready", figures, "; ".join(problems) if problems and is_judged else None)


def _speeds(starter: _Starter) -> tuple[list[Row], list[Row]]:
    """Rows for the workloads, and rows for the processes that served them."""
    args, processes = starter.args, []
    rates: dict[str, dict[str, float]] = {name: {} for name in WORKLOADS if name in args.workload}
    purposes: dict[Purpose, list[str]] = {
        "model": [name for name in rates if name != "streams"],
        "streams": [name for name in rates if name == "streams"],
    }
    for purpose, names in purposes.items():
        for who in args.server:
            if not names or (who, purpose) == (LLAMA_CPP, "streams"):
                continue
            with starter.start(who, purpose) as server:
                for name in names:
                    workload = WORKLOADS[name].toy() if args.toy else WORKLOADS[name]
                    runs = _rates(server, workload, args.repeats)
                    rates[name][who] = rate = statistics.median(runs)
                    span = f"{min(runs):,.1f} to {max(runs):,.1f}"
                    print(f"{who}, {name}: {rate:,.1f} tokens/s, from {span}", flush=True)
                gb = server.peak_resident_bytes() / 1e9
                figures = {"ready_s": server.ready_seconds, "peak_resident_gb": gb}
                processes.append(Row(who if purpose == "model" else f"{who}, streams", figures))
    targets = {} if args.toy else MIN_RATIO
    return [speed_row(name, each, targets.get(name)) for name, each in rates.items()], processes


def _rates(server: Server, workload: Workload, repeats: int) -> list[float]:
    """A ratio means nothing unless both sides did all of the work."""
    if problem := warm_up(server.target, workload).problem:
        raise ServerError(problem)
    if (summary := measure(server.target, workload, repeats)).problem:
        raise ServerError(summary.problem)
    return [run[f"{workload.counted}_tokens_per_s"] for run in summary.runs]


def _starts(starter: _Starter) -> list[Row]:
    def time_start(who: str) -> float:
        if who == "imports":
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", _IMPORTS], check=True)
            return time.perf_counter() - began
        with starter.start(who, "ready") as server:
            return server.ready_seconds

    args, seconds = starter.args, {}
    for who in ("imports", *args.server):
        seconds[who] = statistics.median(time_start(who) for _ in range(args.repeats))
        print(f"{who}, ready: {seconds[who]:.1f} s", flush=True)
    return [ready_row(seconds, is_judged=not args.toy)]


def _program(text: str) -> str:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a program that can be run")
    return found


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench.peers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, workloads = parser.add_argument, [*WORKLOADS, "ready"]
    add("--vllm", type=_program, help="the vllm program, in an environment of its own")
    add("--llama-server", type=_program, help="llama.cpp's server, built for this processor")
    add("--gguf", type=Path, help="the model for llama.cpp")
    add("--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    add("--workload", nargs="+", choices=workloads, default=workloads, help="default: all")
    add("--server", nargs="+", choices=SERVERS, help="default: aioinfer and each that is given")
    add("--repeats", type=flags.count, default=3, help="runs of each workload (default: 3)")
    add("--toy", action="store_true", help="a few short requests, to see that it runs")
    add("--output", type=flags.output_file, help="also write the figures as JSON")
    args = parser.parse_args(argv)
    if args.llama_server and not (args.gguf and args.gguf.is_file()):
        parser.error("--llama-server needs --gguf, with a file that exists")
    given = {OURS: True, VLLM: args.vllm, LLAMA_CPP: args.llama_server}
    args.server = args.server or [name for name in SERVERS if given[name]]
    for name, flag in ((VLLM, "--vllm"), (LLAMA_CPP, "--llama-server")):
        if name in args.server and not given[name]:
            parser.error(f"--server {name} needs {flag}")
    return args


if __name__ == "__main__":
    sys.exit(main())
