"""`aioinfer bench URL` finds how many users an OpenAI-compatible server carries.

It raises the number of simulated users until too few of their requests meet the limits on the time
to first token (TTFT) and the time between tokens (TPOT). It prints a table, and writes JSON and a
plot. The exit status is 0 if at least one user is carried.
"""

import argparse
import gc
import math
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import aclosing
from pathlib import Path
from urllib.parse import urlsplit

import uvloop
from msgspec.structs import replace

from aioinfer.capacity import report
from aioinfer.capacity.client import Client, ListedModel, ServerError, Target
from aioinfer.capacity.crowd import Crowd
from aioinfer.capacity.levels import Limits, capacity, next_users
from aioinfer.capacity.workload import WORKLOADS, Workload
from aioinfer.cli import process, values
from aioinfer.cli.flags import KEY_VARIABLES
from aioinfer.errors import ConfigError


def run_bench(arguments: Sequence[str]) -> int:
    process.raise_file_limit()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the files are written after every level
    process.release_stop_signals()
    try:
        args = _parser().parse_args(arguments)
    except SystemExit as done:
        return os.EX_CONFIG if done.code else os.EX_OK
    return os.EX_OK if uvloop.run(_search(args)) else 1


async def _search(args: argparse.Namespace) -> int:
    """Return the number of users that the server carries."""
    limits = Limits(ttft_ms=args.max_ttft_ms, tpot_ms=args.max_tpot_ms, attainment=args.attainment)
    changes = {name: getattr(args, name) for name in Workload.__struct_fields__}
    changes = {name: value for name, value in changes.items() if value is not None}
    workload = replace(WORKLOADS[args.workload], **changes)
    async with aclosing(Client(Target(args.url, api_key=args.api_key))) as client:
        model = await _find_model(client, args.model)
        if model.max_model_len:
            workload = workload.within(model.max_model_len)
        print(f"Model:    {model.id}\nWorkload: {workload}")
        print(
            f"Limits:   {limits.attainment:g}% of requests have their first token within "
            f"{limits.ttft_ms:g} ms, and {limits.tpot_ms:g} ms between tokens",
            flush=True,
        )
        crowd = Crowd(client, model.id, workload, limits)
        try:
            await crowd.try_one_turn()
        except ServerError as error:
            raise ServerError(f"The server cannot answer one turn: {error}") from error
        if not crowd.ignores_eos:
            print("The server refuses ignore_eos, so its replies may be shorter than was asked.")

        print(f"\n{report.HEADER}", flush=True)
        found = report.Report(
            url=args.url, model=model.id, workload=workload, limits=limits, levels=[]
        )
        users: int | None = min(args.start_users, args.max_users)
        while users is not None:
            found.levels.append(await crowd.measure(users, args.duration))
            print(report.row(found.levels[-1]), flush=True)
            users = next_users(found.levels, args.max_users)
            _save(replace(found, finished=users is None), args.output)
            gc.freeze()  # a collection over matplotlib's objects would show as the server's pause
    print(f"\n{report.verdict(found)}")
    print(f"Wrote {args.output} and {args.output.with_suffix('.png')}.")
    return capacity(found.levels)


async def _find_model(client: Client, name: str | None) -> ListedModel:
    if name is None:
        return await client.first_model()
    try:
        listed = await client.models()
    except ServerError:  # a gateway may not list its models, and the first turn shows other faults
        listed = []
    return next((model for model in listed if model.id == name), ListedModel(name))


def _save(found: report.Report, path: Path) -> None:
    try:
        report.write_json(found, path)
        report.write_plot(found, path.with_suffix(".png"))
    except OSError as error:
        raise ConfigError(f"The results cannot be written: {error}") from error


def base_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL like http://127.0.0.1:8000")
    if parts.username is not None:
        raise argparse.ArgumentTypeError("must hold no user or password. Use --api-key")
    return text.rstrip("/").removesuffix("/v1")


def _json_file(text: str) -> Path:
    path = Path(text)
    if path.suffix != ".json" or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} is not a .json file in a writable folder")
    return path


def _key(text: str) -> str:
    try:
        return values.keys(text)[0]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _between(
    read: Callable[[str], float], lowest: float, highest: float = math.inf
) -> Callable[[str], float]:
    def checked(text: str) -> float:
        try:
            value = read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if not lowest <= value <= highest:
            allowed = f"{lowest:g} or more" if highest == math.inf else f"{lowest:g} to {highest:,}"
            raise argparse.ArgumentTypeError(f"must be {allowed}, and is {text}")
        return value

    return checked


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "aioinfer bench",
        description=__doc__,
        epilog="workloads:" + "".join(f"\n  {name}: {each}" for name, each in WORKLOADS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    users = _between(values.integer, 1, 50_000)
    milliseconds = _between(values.number, 0.001)
    default = " (default: %(default)s)"

    add = parser.add_argument
    add("url", type=base_url, help="the server, with or without /v1")
    add("--model", help="default: the first in /v1/models")
    add(
        "--api-key",
        type=_key,
        default=next(filter(None, map(os.environ.get, KEY_VARIABLES)), None),
        help=f"default: {' or '.join(KEY_VARIABLES)}",
    )
    add(
        "--output",
        type=_json_file,
        default="capacity.json",
        help="the JSON file, beside which the plot is written as .png" + default,
    )

    add = parser.add_argument_group("limits").add_argument
    add("--max-ttft-ms", type=milliseconds, default=2000, help="time to first token" + default)
    add("--max-tpot-ms", type=milliseconds, default=50, help="time between tokens" + default)
    add(
        "--attainment",
        type=_between(values.number, 1, 100),
        default=95,
        help="the percentage of requests that must meet both limits" + default,
    )

    add = parser.add_argument_group("the workload, and changes to it").add_argument
    add("--workload", choices=WORKLOADS, default="chat", help="see below" + default)
    add("--system-tokens", type=_between(values.integer, 0, 10**6), help="the shared prompt")
    add("--input-tokens", type=_between(values.integer, 1, 10**6), help="each user message")
    add("--output-tokens", type=_between(values.integer, 1, 10**6), help="each reply")
    add("--turns", type=_between(values.integer, 1, 1000), help="turns in a conversation")
    add("--think-time", type=_between(values.number, 0), help="mean seconds between turns")

    add = parser.add_argument_group("the search").add_argument
    add("--start-users", type=users, default=4, help="the first level" + default)
    add("--max-users", type=users, default=4096, help="the highest level" + default)
    add(
        "--duration",
        type=_between(values.number, 0.001),
        default=30,
        help="the seconds for which each level is measured" + default,
    )
    return parser
