"""Kill, freeze and signal servers under mixed traffic, and check that each ends as promised.

A round starts a server for a tiny model on loopback, deals it faults that it must survive, and
then one or two that end it. docs/reliability.md has the promises. The exit status is 1 if one was
broken. The seed fixes each round's layout, faults and requests, but not the machine's timing.

With --restarts N, servers run with --max-restarts instead, one for each kind of model and layout.
Their workers are killed or frozen N times in all, and no request may be lost or changed.

With --models N, a server holds several models, at -tp 1 and at -tp 2. It meets N events: models
are replaced, added and removed, loads fail, and a device's process is killed or frozen. Meanwhile
two on-demand models take turns. Again no request may be lost or changed.

With --disk N, servers share a --kv-offloading-dir, and N of them are killed while they write to it.
"""

import argparse
import asyncio
import math
import resource
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import uvloop

from aioinfer.capacity.client import ServerError
from bench import flags
from bench.chaos import many_models
from bench.chaos.faults import Fault, draw_plan
from bench.chaos.models import KINDS
from bench.chaos.questions import prepare
from bench.chaos.recovery import LAYOUTS, Life
from bench.chaos.round import Deadlines, Result, Round, lacking
from bench.chaos.shared_folder import play_disk
from bench.report import Row, table, write_json


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the servers inherit this limit
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM ends the servers too
    try:
        with tempfile.TemporaryDirectory() as folder:
            play = _play_restarts if args.restarts else _play_rounds
            play = _play_models if args.models else play
            play = play_disk if args.disk else play
            tables = uvloop.run(play(args, Path(folder)))
    except ServerError as error:
        print(error, file=sys.stderr)
        return 1
    for rows in tables.values():
        print("\n" + table(rows))
    if args.output:
        write_json(args.output, tables)
    return int(any(row.problem for rows in tables.values() for row in rows))


async def _play_restarts(args: argparse.Namespace, folder: Path) -> dict[str, list[Row]]:
    deadlines, room = Deadlines(args.step_timeout, args.slack), asyncio.Semaphore(args.jobs)
    faults, lives = math.ceil(args.restarts / len(args.kinds) / len(LAYOUTS)), []
    for kind in args.kinds:
        questions = await prepare(folder / kind, kind)
        lives += [
            Life(folder / kind, questions, layout, deadlines, faults, f"{args.seed}{kind}{layout}")
            for layout in LAYOUTS
        ]

    async def play(life: Life) -> Row:
        async with room:
            row = await life.play()
        print(f"{row.name}: {row.problem or 'no request was harmed'}", flush=True)
        return row

    return {"restarts": await asyncio.gather(*map(play, lives))}


async def _play_models(args: argparse.Namespace, folder: Path) -> dict[str, list[Row]]:
    deadlines = Deadlines(args.step_timeout, args.slack)
    questions = await many_models.prepare_two(folder)
    events = math.ceil(args.models / 2)
    lives = [
        many_models.Life(folder, questions, tp_size, deadlines, events, args.seed)
        for tp_size in (1, 2)
    ]
    return {"models": [await life.play() for life in lives]}


async def _play_rounds(args: argparse.Namespace, folder: Path) -> dict[str, list[Row]]:
    deadlines, results = Deadlines(args.step_timeout, args.slack), {}
    plans = {n: draw_plan(args.seed, n) for n in args.only or range(1, args.rounds + 1)}
    kinds = sorted({plan.kind for plan in plans.values()})
    questions = {kind: await prepare(folder / kind, kind) for kind in kinds}
    unplayed = iter(plans.items())

    async def job() -> None:
        for number, plan in unplayed:
            played = Round(plan, folder / plan.kind, questions[plan.kind], deadlines).play()
            result = results[number] = await played
            ending = f"exit {result.codes} in {result.seconds_to_end:.1f} s"
            print(f"Round {number}, {plan}: {ending}", flush=True)
            if result.problems:
                print(f"FAILED {_failure(result, args.seed, number)}", *_ends(result), flush=True)

    async with asyncio.TaskGroup() as jobs:
        for _ in range(args.jobs):
            jobs.create_task(job())
    return summarize(results, args.seed)


def summarize(results: dict[int, Result], seed: int) -> dict[str, list[Row]]:
    faults: dict[str, Counter[str]] = defaultdict(Counter)
    requests: dict[str, Counter[str]] = defaultdict(Counter)
    endings: dict[str, list[float]] = defaultdict(list)
    for result in results.values():
        for fault, is_ready in result.struck:
            faults[_name(fault)]["serving" if is_ready else "starting"] += 1
        for outcome in result.outcomes:
            requests[outcome.kind][outcome.ending] += 1
        if not result.problems:
            kinds = sorted(fault.kind.split()[0] for fault in result.plan.last.faults)
            when = "serving" if result.struck[-1][1] else "starting"
            endings[f"{' and '.join(kinds)}, {when}"].append(result.seconds_to_end)
    failures = [
        Row(f"round {number}", problem=_failure(result, seed, number))
        for number, result in sorted(results.items())
        if result.problems
    ]
    return {
        "faults": [Row(name, dict(counts)) for name, counts in sorted(faults.items())],
        "endings": [
            Row(name, {"rounds": len(seconds), "slowest_s": max(seconds)})
            for name, seconds in sorted(endings.items())
        ],
        "requests": [Row(name, dict(counts)) for name, counts in sorted(requests.items())],
        "rounds": [*_pressure(list(results.values())), *failures],
    }


def _name(fault: Fault) -> str:
    effect = "fatal" if fault.is_fatal else "stop" if fault.is_stop else "survived"
    detail = {"pause": " and SIGCONT", "ignored": " to a worker", "stop group": " to the group"}
    return f"{effect}: {fault.signal.name}{detail.get(fault.kind, '')}"


def _pressure(results: Sequence[Result]) -> Iterator[Row]:
    for kind in sorted({result.plan.kind for result in results}):
        own = [result for result in results if result.plan.kind == kind]
        totals: dict[str, float] = defaultdict(float)
        for result in own:
            for name, count in result.pressure.items():
                totals[name] += count
        yield Row(kind, {"rounds": len(own), **totals}, lacking(totals))


def _failure(result: Result, seed: int, number: int) -> str:
    again = f"python -m bench.chaos --seed {seed} --only {number}"
    return "\n  ".join([f"`{again}` repeats it", *list(dict.fromkeys(result.problems))[:8]])


def _ends(result: Result) -> list[str]:
    """Return the last lines of each host's log, leaving out the access log."""
    kept = ([line for line in log.splitlines() if "request_id=" not in line] for log in result.logs)
    return [f"\n  host {host}: {line}" for host, lines in enumerate(kept) for line in lines[-25:]]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench.chaos",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, default = parser.add_argument, "default: %(default)s"
    add("--seed", type=int, default=1, help=default)
    add("--rounds", type=flags.count, default=145, help=default)
    add("--only", type=flags.count, nargs="+", metavar="ROUND", help="play just these")
    add(
        "--restarts",
        type=flags.count,
        metavar="N",
        help="recover from N faults instead",
    )
    add("--models", type=flags.count, metavar="N", help="N events among several models instead")
    add("--disk", type=flags.count, metavar="N", help="kill N writers of a shared folder instead")
    add("--kinds", nargs="+", choices=KINDS, default=[*KINDS], help="for --restarts and --disk")
    add("--jobs", type=flags.count, default=1, help=f"rounds that run at once; {default}")
    add("--step-timeout", type=flags.positive, default=10, help=f"a start gets twice; {default}")
    add("--slack", type=flags.positive, default=15, help=f"seconds past a deadline; {default}")
    add("--output", type=flags.output_file, help="write the figures here, as JSON")
    return parser
