"""Test and time aioinfer on a GPU, in under 8 minutes, with no network and no downloaded file.

Each part runs in its own process with a share of the time. One that fails, crashes or hangs is
reported, and the others still run; the exit status is then 1. The JSON is rewritten after each.

`ceiling_percent` is the least time that a kernel's bytes or its arithmetic could take, at the
measured copy and matmul rates, over the time that it took. `error` is against torch's output.
The last table sets the figures beside the targets for one H100. A miss does not fail the run.
"""

import argparse
import platform
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from msgspec.structs import replace

import aioinfer
from aioinfer.machine import nvidia
from bench import flags
from bench.gpu import targets
from bench.gpu.isolation import Outcome, run_part
from bench.gpu.parts import PARTS, SWEEP, Options, Part
from bench.report import table, write_json

_TOY_DEVICE = "CPU at toy size: these are NOT GPU figures"
_TILES_FILE = Path(aioinfer.__file__).resolve().parent / "kernels/triton/tiles.json"


def main(argv: Sequence[str] | None = None, parts: Sequence[Part] = PARTS) -> int:
    parser = _parser(parts)
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.time_limit
    options = Options(toy=args.toy, tensor_parallel_size=args.tp, pipeline_parallel_size=args.pp)
    if args.sweep:
        if args.toy and args.sweep.resolve() == _TILES_FILE:
            parser.error("toy figures must not go into the package; give --sweep another file")
        options, parts = replace(options, tiles_file=str(args.sweep.resolve())), [SWEEP]
    if not options.toy and not nvidia.has_gpu():
        print("There is no NVIDIA GPU here. --toy runs the same code on the CPU.", file=sys.stderr)
        return 2

    machine = _machine(options)
    outcomes: list[Outcome] = []
    waiting = [part for part in parts if not args.only or part.name in args.only]
    while waiting:
        weights = sum(part.weight for part in waiting)
        part = waiting.pop(0)
        seconds = max(0, deadline - time.monotonic()) * part.weight / weights
        print(f"Running {part.name}, for at most {seconds:.0f} s", file=sys.stderr, flush=True)
        outcomes.append(run_part(part, replace(options, seconds=seconds)))
        ok = not waiting and all(outcome.ok for outcome in outcomes)
        report = {"toy": args.toy, "ok": ok, "tp": args.tp, "pp": args.pp, "machine": machine}
        standings = targets.standings(outcomes)
        write_json(args.output, report | {"parts": outcomes, "targets": standings})

    print("\n" + "\n".join(f"{key:13}{value}" for key, value in machine.items()))
    label = ", toy size on a CPU" if options.toy else ""
    for outcome in outcomes:
        verdict = "ok" if outcome.ok else "FAILED"
        print(f"\n{outcome.name}: {verdict} in {outcome.seconds:.0f} s{label}")
        print(table(outcome.rows))
    if standings:
        print(f"\nAgainst the targets on one H100{label}")
        print(targets.table(standings))
    failed = [outcome.name for outcome in outcomes if not outcome.ok]
    verdict = f"Failed: {', '.join(failed)}" if failed else "Every part passed"
    print(f"\n{verdict}. The figures are in {args.output}")
    for note in (row.note for outcome in outcomes for row in outcome.rows if row.note):
        print(note)
    return int(bool(failed))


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
    either = parser.add_mutually_exclusive_group().add_argument
    either("--only", nargs="+", action="extend", choices=names, metavar="PART", help="default: all")
    either(
        "--sweep",
        nargs="?",
        const=str(_TILES_FILE),
        type=flags.output_file,
        metavar="FILE",
        help=f"instead, tune {SWEEP.summary} (default FILE: the package's tiles.json)",
    )
    add("--output", type=flags.output_file, default="bench-gpu.json", help="default: %(default)s")
    add("--time-limit", type=flags.positive, default=465, help="seconds in all (default: 465)")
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
