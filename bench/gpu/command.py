"""Test and time aioinfer on a GPU, with no network and no downloaded file.

The tests come first. Each part runs in its own process, under its own time limit. One that fails,
crashes or hangs is reported, and the others still run. Each result goes into the JSON as it comes,
and a command ends within --time-limit: run it again with --resume for what is left.

`ceiling_percent` is the least time that a kernel's bytes or its arithmetic could take, at the
measured copy and matmul rates, over the time that it took. `error` is against torch's output.
The last table sets the figures beside the targets for one H100. A miss does not fail the run.

The exit status is 0 if every part passed, 1 if one failed, and 75 if some are left.
"""

import argparse
import os
import platform
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import msgspec
from msgspec.structs import replace

import aioinfer
from aioinfer.machine import nvidia
from bench import flags
from bench.gpu import targets
from bench.gpu.isolation import Outcome, run_part
from bench.gpu.parts import PARTS, Options, Part
from bench.report import table, write_json

_TOY_DEVICE = "CPU at toy size: these are NOT GPU figures"


class Report(msgspec.Struct):
    toy: bool
    tp: int
    pp: int
    machine: dict[str, str]
    ok: bool = False
    left: list[str] = []
    """The parts that were asked for and have not run to their end."""
    parts: list[Outcome] = []
    standings: list[targets.Standing] = msgspec.field(name="targets", default_factory=list)

    def outcome(self, name: str) -> Outcome | None:
        return next((each for each in self.parts if each.name == name), None)

    def record(self, outcome: Outcome) -> None:
        self.parts = list({each.name: each for each in (*self.parts, outcome)}.values())
        if outcome.finished:
            self.left.remove(outcome.name)
        self.ok = not self.left and all(each.ok for each in self.parts)
        self.standings = targets.standings(self.parts)


def main(argv: Sequence[str] | None = None, parts: Sequence[Part] = PARTS) -> int:
    parser = _parser(parts)
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.time_limit
    options = Options(toy=args.toy, tensor_parallel_size=args.tp, pipeline_parallel_size=args.pp)
    if not options.toy and not nvidia.has_gpu():
        print("There is no NVIDIA GPU here. --toy runs the same code on the CPU.", file=sys.stderr)
        return 2

    report = Report(args.toy, args.tp, args.pp, _machine(options))
    if args.resume is not None:
        try:
            report.parts = _earlier_outcomes(Path(args.resume or args.output), report)
        except (OSError, ValueError) as error:
            parser.error(f"{args.resume or args.output} cannot be resumed: {error}")
    waiting = _to_run(parts, args.only, report)
    report.left, report.ok = [part.name for part in waiting], not waiting
    report.standings = targets.standings(report.parts)
    write_json(args.output, report)
    for part in waiting:
        seconds = min(part.seconds, deadline - time.monotonic())
        if seconds < part.seconds / 2 and part is not waiting[0]:
            continue  # it would hardly get through, and a shorter one may
        print(f"Running {part.name}, for at most {seconds:.0f} s", file=sys.stderr, flush=True)
        start = _starting_point(part, report)
        for outcome in run_part(part, replace(options, seconds=seconds), start):
            report.record(outcome)
            write_json(args.output, report)
    return _conclude(report, args.output)


def _earlier_outcomes(file: Path, report: Report) -> list[Outcome]:
    earlier = msgspec.json.decode(file.read_bytes(), type=Report)
    if (earlier.toy, earlier.tp, earlier.pp) != (report.toy, report.tp, report.pp):
        raise ValueError("it was made with another --toy, -tp or -pp")
    return earlier.parts


def _to_run(parts: Sequence[Part], named: Sequence[str] | None, report: Report) -> list[Part]:
    """Parts that failed come last, or one that always hangs would keep the others waiting."""
    if named:
        return [part for part in parts if part.name in named]
    finished = {each.name: each.ok for each in report.parts if each.finished}
    waiting = [part for part in parts if not finished.get(part.name)]
    return sorted(waiting, key=lambda part: part.name in finished)


def _starting_point(part: Part, report: Report) -> Outcome:
    """With the rows that need not be made again. One part's figures are all from one card."""
    device, earlier = report.machine["device"], report.outcome(part.name)
    if earlier is None or (earlier.finished and earlier.ok):
        return Outcome(part.name, device=device)
    sound = [row for row in earlier.rows if not (row.problem or row.note)]
    kept = [row for row in sound if earlier.device == device or not row.figures]
    return Outcome(part.name, rows=kept, device=device)


def _conclude(report: Report, output: Path) -> int:
    print("\n" + "\n".join(f"{key:13}{value}" for key, value in report.machine.items()))
    label = ", toy size on a CPU" if report.toy else ""
    for outcome in report.parts:
        verdict = "FAILED" if not outcome.ok else "ok" if outcome.finished else "unfinished"
        card = "" if outcome.device == report.machine["device"] else f", on {outcome.device}"
        print(f"\n{outcome.name}: {verdict} in {outcome.seconds:.0f} s{label}{card}")
        print(table(outcome.rows))
    if report.standings:
        print(f"\nAgainst the targets on one H100{label}")
        print(targets.table(report.standings))
    failed = [outcome.name for outcome in report.parts if not outcome.ok]
    verdicts = [f"Failed: {', '.join(failed)}."] if failed else []
    if report.left:
        verdicts.append(f"Left for --resume: {', '.join(report.left)}.")
    print(f"\n{' '.join(verdicts) or 'Every part passed.'} The figures are in {output}")
    for note in (row.note for outcome in report.parts for row in outcome.rows if row.note):
        print(note)
    return 1 if failed else os.EX_TEMPFAIL if report.left else 0


def _machine(options: Options) -> dict[str, str]:
    """Without importing torch: this process must not hold the GPU, nor hang with it."""
    return {
        "device": _TOY_DEVICE if options.toy else _cards(),
        "aioinfer": aioinfer.__version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("torch", "triton", "transformers")},
    }


def _cards() -> str:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        cards = Counter(subprocess.check_output(query, text=True, timeout=10).splitlines())
    except (OSError, subprocess.SubprocessError) as error:
        return f"an NVIDIA GPU that nvidia-smi could not name: {error}"
    return "; ".join(f"{count} x {card}" for card, count in cards.items())


def _parser(parts: Sequence[Part]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench.gpu",
        description=__doc__,
        epilog="parts:" + "".join(f"\n  {part.name:10} {part.summary}" for part in parts),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, names = parser.add_argument, [part.name for part in parts]
    only = "default: all. With --resume, those named are run even if they passed"
    add("--only", nargs="+", action="extend", choices=names, metavar="PART", help=only)
    add("--output", type=flags.output_file, default="bench-gpu.json", help="default: %(default)s")
    add(
        "--resume",
        nargs="?",
        const="",
        metavar="FILE",
        help="keep what passed in an earlier report (default FILE: that of --output)",
    )
    add("--time-limit", type=flags.positive, default=555, help="seconds in all (default: 555)")
    add("--toy", action="store_true", help="run the same code at toy size on the CPU")
    add(
        "-tp",
        "--tensor-parallel-size",
        dest="tp",
        type=flags.count,
        default=1,
        help="for the server",
    )
    add("-pp", "--pipeline-parallel-size", dest="pp", type=flags.count, default=1, help="likewise")
    return parser
