"""Compare aioinfer on this CPU with vLLM and llama.cpp, back to back.

aioinfer has its default settings. vLLM runs at its default type and in float32, and llama.cpp runs
each file that it is given, which should be the same model in F16 and in BF16. Each of those takes
turns with aioinfer, and a workload is judged by the lowest ratio of medians.

`streams` is on a one-layer model, which llama.cpp does not run, and is judged by the servers' CPU
time for a token. `quantized` runs `single` with `-q fp8` and with random 4-bit weights, in turns
with the default. `ready` times starts, with vLLM's under --enforce-eager.

The exit status is 1 if a target is missed. Run it on a quiet machine; vLLM takes minutes to start.

  python -m bench.peers --vllm venv/bin/vllm --llama-server bin/llama-server \\
      --gguf smol-f16.gguf smol-bf16.gguf
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from aioinfer.capacity.client import ServerError
from aioinfer.config.model import DEFAULT_MODEL
from bench import flags
from bench.cpu import rivals
from bench.cpu.turns import Turns, take_turns
from bench.models import ONE_LAYER, folder_of
from bench.report import Row, table, write_json
from bench.server import Server, serve
from bench.workloads import WORKLOADS

OURS = "aioinfer"
VLLM = "vllm"
LLAMA_CPP = "llama.cpp"
MIN_RATIO = {"single": 1.15, "batch": 1.2, "prefill": 1.1, "streams": 4.0, "quantized": 1.25}
MIN_TURN_RATIO = {"single": 0.9}
MIN_READY_RATIO = 4
MAX_SECONDS_OVER_IMPORTS = 2
_IMPORTS = "import os, torch; from transformers import AutoTokenizer; os._exit(0)"
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64}

Start = Callable[[], AbstractContextManager[Server]]


class Match(NamedTuple):
    """The turns that two servers took."""

    ours: Turns
    theirs: Turns

    @property
    def ratio(self) -> float:
        return self.ours.rate / self.theirs.rate

    @property
    def cpu_ratio(self) -> float:
        ours, theirs = (statistics.median(turns.cpu_us) for turns in self)
        return theirs / ours if ours else float("inf")


@dataclass(frozen=True)
class _Starter:
    args: argparse.Namespace
    model: Path
    scratch: Path

    def for_model(self, *vllm_flags: str) -> dict[str, Start]:
        starts: dict[str, Start] = {OURS: partial(_aioinfer, self.model)}
        starts |= self._vllm(self.model, *vllm_flags)
        for gguf in self.args.gguf if self.args.llama_server else ():
            starts[f"{LLAMA_CPP} {gguf.stem}"] = partial(
                rivals.llama_cpp, self.args.llama_server, gguf
            )
        return starts

    def for_streams(self) -> dict[str, Start]:
        ONE_LAYER.save(folder := self._folder("one-layer"))
        options = "--load-format=dummy", f"--max-num-seqs={WORKLOADS['streams'].concurrency}"
        ours: dict[str, Start] = {OURS: partial(_aioinfer, folder, *options, "--dtype=float32")}
        return ours | self._vllm(folder, *options, "--enforce-eager", all_cores=False)

    def for_quantized(self) -> dict[str, Start]:
        folder = self._folder("4-bit")
        for file in self.model.glob("*token*"):
            shutil.copyfile(file, folder / file.name)
        config = json.loads((self.model / "config.json").read_text())
        write_json(folder / "config.json", config | {"quantization_config": _AWQ})
        return {
            OURS: partial(_aioinfer, self.model),
            "-q fp8": partial(_aioinfer, self.model, "--quantization=fp8"),
            "4-bit": partial(_aioinfer, folder, "--load-format=dummy"),
        }

    def _vllm(self, model: Path, *options: str, all_cores: bool = True) -> dict[str, Start]:
        if not self.args.vllm:
            return {}
        start = partial(rivals.vllm, self.args.vllm, model, *options, all_cores=all_cores)
        return {VLLM: start, f"{VLLM} float32": partial(start, "--dtype=float32")}

    def _folder(self, name: str) -> Path:
        (self.scratch / name).mkdir()
        return self.scratch / name


def _aioinfer(model: Path, *options: str) -> AbstractContextManager[Server]:
    return serve(str(model), "--device=cpu", *options)


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    if args.toy:
        print("Toy sizes: these speeds measure nothing, and are held to no target.")
    with tempfile.TemporaryDirectory() as folder:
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


def speed_rows(workload: str, matches: Mapping[str, Match], is_judged: bool = True) -> list[Row]:
    """A row for each peer. Holding all of them to the target holds us to the best."""
    rows = []
    for peer, match in matches.items():
        lowest_turn = min(match.ours.rates) / match.theirs.rate
        figures = {"ratio": match.ratio, "lowest_turn_ratio": lowest_turn}
        for side, turns in zip(("ours", "theirs"), match, strict=True):
            figures[f"{side}_tokens_per_s"] = turns.rate
            figures[f"{side}_lowest"] = min(turns.rates)
            figures[f"{side}_highest"] = max(turns.rates)
        ratio = match.ratio
        if workload == "streams":
            ratio = figures["cpu_time_ratio"] = match.cpu_ratio
        problems = []
        if ratio < (target := MIN_RATIO[workload]):
            problems.append(f"{ratio:.2f} times {peer}'s speed, and the target is {target:g}")
        if lowest_turn < (floor := MIN_TURN_RATIO.get(workload, 0)):
            problems.append(f"one turn had {lowest_turn:.2f} times, and the floor is {floor:g}")
        problem = "; ".join(problems) if problems and is_judged else None
        rows.append(Row(f"{workload}, {peer}", figures, problem))
    return rows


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
    args = starter.args
    speeds: list[Row] = []
    processes: list[Row] = []
    if names := [name for name in ("single", "batch", "prefill") if name in args.workload]:
        matches = _play(args, starter.for_model(), names, processes)
        speeds += [row for name in names for row in speed_rows(name, matches[name], not args.toy)]
    if "streams" in args.workload:
        matches = _play(args, starter.for_streams(), ["streams"], [])
        speeds += speed_rows("streams", matches["streams"], not args.toy)
    if "quantized" in args.workload:
        matches = _play(args, starter.for_quantized(), ["single"], [])
        for name, (default, quantized) in matches["single"].items():
            match = Match(ours=quantized, theirs=default)
            speeds += speed_rows("quantized", {f"{name} against 16 bits": match}, not args.toy)
    return speeds, processes


def _play(
    args: argparse.Namespace, starts: dict[str, Start], names: list[str], processes: list[Row]
) -> dict[str, dict[str, Match]]:
    """Keep our server up while each other one comes and takes turns with it. Return each
    workload's matches, and add a row for each server to `processes`."""
    workloads = {name: WORKLOADS[name].toy() if args.toy else WORKLOADS[name] for name in names}
    matches: dict[str, dict[str, Match]] = {name: {} for name in names}
    with starts.pop(OURS)() as ours:
        for name, workload in workloads.items() if not starts else ():
            print(f"{name}: {take_turns([ours], workload, args.repeats)[0]}", flush=True)
        for peer, start in starts.items():
            with start() as theirs:
                for name, workload in workloads.items():
                    match = Match(*take_turns([ours, theirs], workload, args.repeats))
                    matches[name][peer] = match
                    print(f"{name}: {OURS} {match.ours}; {peer} {match.theirs}", flush=True)
                processes.append(_process_row(peer, theirs))
        processes.insert(0, _process_row(OURS, ours))
    return matches


def _process_row(name: str, server: Server) -> Row:
    gb = server.peak_resident_bytes() / 1e9
    return Row(name, {"ready_s": server.ready_seconds, "peak_resident_gb": gb})


def _starts(starter: _Starter) -> list[Row]:
    starts = starter.for_model("--enforce-eager")

    def time_start(who: str) -> float:
        if who == "imports":
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", _IMPORTS], check=True)
            return time.perf_counter() - began
        with starts[who]() as server:
            return server.ready_seconds

    args = starter.args
    seconds = {}
    for who in ("imports", *starts):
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
    add = parser.add_argument
    workloads = [*WORKLOADS, "quantized", "ready"]
    add("--vllm", type=_program, help="the vllm program, in an environment of its own")
    add("--llama-server", type=_program, help="llama.cpp's server, built for this processor")
    add("--gguf", nargs="+", type=Path, help="the model for llama.cpp, in one or more types")
    add("--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    add("--workload", nargs="+", choices=workloads, default=workloads, help="default: all")
    add("--repeats", type=flags.count, default=3, help="runs of each workload (default: 3)")
    add("--toy", action="store_true", help="a few short requests, to see that it runs")
    add("--output", type=flags.output_file, help="also write the figures as JSON")
    args = parser.parse_args(argv)
    if args.llama_server and not (args.gguf and all(file.is_file() for file in args.gguf)):
        parser.error("--llama-server needs --gguf, with files that exist")
    return args


if __name__ == "__main__":
    sys.exit(main())
