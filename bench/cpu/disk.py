"""What `--kv-offloading-dir` gains after a restart and beyond memory, and what it costs.

restart    A long conversation's next turn on a server that has just started, against one with no
           folder. `cold_ms` is the same with the files out of the page cache, as after a reboot.
overflow   Conversations that total ten times device and host memory take turns.
no reuse   Prompts that never come again, on both servers in turn.
start      The time to a first token, with a folder of few records and of ten times as many.
"""

import argparse
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from aioinfer.base.units import GIB
from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.runner.disk.folder import open_folder
from aioinfer.runner.disk.index import Entry, open_index
from bench import flags
from bench.models import folder_of
from bench.report import Row, table
from bench.server import Server, serve
from bench.summary import measure, warm_up
from bench.workloads import Workload

GAIN = 10.0
HIT_SHARE = 0.9
THROUGHPUT = 0.97
START_RATIO = 2.0
_OVERFLOW = 10
_MESSAGE_TOKENS = 24
_SETTLE_SECONDS = 0.3  # so that one server's last writes do not slow the other's turn


def main(argv: Sequence[str] | None = None) -> int:
    parts = {"restart": _restart, "overflow": _overflow, "no reuse": _no_reuse, "start": _start}
    parser = argparse.ArgumentParser(
        "python -m bench.disk",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, default = parser.add_argument, "default: %(default)s"
    add("--model", default=DEFAULT_MODEL, help=default)
    add("--only", nargs="+", choices=parts, default=[*parts], metavar="PART")
    add("--tokens", type=flags.count, default=4000, help=f"for `restart`; {default}")
    add("--cache", type=flags.count, default=24 << 20, help=f"bytes, for `overflow`; {default}")
    add("--records", type=flags.count, default=5000, help=f"for `start`; {default}")
    add("--repeats", type=flags.count, default=9, help=f"for `no reuse`; {default}")
    args = parser.parse_args(argv)
    args.model = str(folder_of(args.model))
    rows = []
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(parts[name](args, folder))
    print(table(rows))
    return int(any(row.problem for row in rows))


def complete(server: Server, prompt: list[int], **fields: Any) -> tuple[float, dict[str, Any]]:
    """Return the seconds that a greedy reply took, and the reply."""
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    data = json.dumps(body | {"ignore_eos": True} | fields).encode()
    began = time.perf_counter()
    with urllib.request.urlopen(f"{server.target.url}/v1/completions", data, timeout=600) as reply:
        return time.perf_counter() - began, json.load(reply)


def cached_tokens(reply: dict[str, Any]) -> int:
    return int(reply["usage"]["prompt_tokens_details"]["cached_tokens"])


def drop_from_page_cache(folder: str) -> None:
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _restart(args: argparse.Namespace, folder: str) -> Row:
    rng = random.Random(0)
    with_folder = args.model, "--kv-offloading-dir", folder
    history = rng.choices(range(256), k=args.tokens)
    with serve(*with_folder) as server:
        history += complete(server, history, max_tokens=8)[1]["choices"][0]["token_ids"]

    def next_turn_ms(*arguments: str) -> float:
        with serve(*arguments) as server:
            return 1e3 * complete(server, history + rng.choices(range(256), k=_MESSAGE_TOKENS))[0]

    figures = {"without_ms": next_turn_ms(args.model), "with_ms": next_turn_ms(*with_folder)}
    drop_from_page_cache(folder)
    figures["cold_ms"] = next_turn_ms(*with_folder)
    ratio = figures["without_ms"] / figures["with_ms"]
    return Row("restart", figures | {"ratio": ratio}, _missed(ratio < GAIN, GAIN))


def _overflow(args: argparse.Namespace, folder: str) -> Row:
    sizes = f"--kv-cache-memory-bytes={args.cache}", f"--kv-offloading-size={args.cache / GIB}"
    with serve(args.model, *sizes, "--kv-offloading-dir", folder) as server:
        stated = re.search(
            r"cache of ([\d,]+) tokens, and ([\d,]+) in host", server.log.read_text()
        )
        assert stated
        on_device, on_host = (int(each.replace(",", "")) for each in stated.groups())
        length = on_device // 3
        rng = random.Random(0)
        count = -(-_OVERFLOW * (on_device + on_host) // length)
        histories = [rng.choices(range(256), k=length) for _ in range(count)]
        message = rng.choices(range(256), k=_MESSAGE_TOKENS)

        def take_turn(history: list[int]) -> int:
            _, reply = complete(server, history, max_tokens=2)
            history += reply["choices"][0]["token_ids"] + message
            return cached_tokens(reply)

        hits = reusable = 0
        with ThreadPoolExecutor(2) as clients:
            list(clients.map(take_turn, histories))
            for _ in range(2):
                reusable += sum(len(history) - len(message) for history in histories)
                hits += sum(clients.map(take_turn, histories))
    figures = {"conversations": count, "hit_percent": 100 * hits / reusable}
    return Row("overflow", figures, _missed(hits < HIT_SHARE * reusable, f"{HIT_SHARE:.0%}"))


def _no_reuse(args: argparse.Namespace, folder: str) -> Row:
    workload = Workload(requests=8, concurrency=2, input_tokens=256, output_tokens=16)

    def throughput(server: Server) -> float:
        time.sleep(_SETTLE_SECONDS)
        return measure(server.target, workload, 1).throughput

    # The folder is soon full, so that evicting is part of the cost.
    small_folder = "--kv-offloading-dir", folder, "--kv-offloading-dir-size=0.1"
    with serve(args.model) as plain, serve(args.model, *small_folder) as saving:
        for server in plain, saving:
            warm_up(server.target, workload)
        ratios = [throughput(saving) / throughput(plain) for _ in range(args.repeats)]
    figures = {"ratio": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}
    return Row("no reuse", figures, _missed(figures["ratio"] < THROUGHPUT, THROUGHPUT))


def _start(args: argparse.Namespace, folder: str) -> Row:
    rng = random.Random(0)
    seconds = []
    for count in args.records, 9 * args.records:
        _add_records(folder, count, rng)
        with serve(args.model, "--kv-offloading-dir", folder) as server:
            seconds.append(
                server.ready_seconds + complete(server, rng.choices(range(256), k=64))[0]
            )
    few, many = seconds
    figures = {"few_s": few, "many_s": many, "ratio": many / few}
    return Row("start", figures, _missed(many > START_RATIO * few, START_RATIO))


def _add_records(parent: str, count: int, rng: random.Random) -> None:
    """Add records of one byte, since computing so many real ones would take minutes."""
    entries = [Entry(rng.randbytes(16).hex(), 4096, time.time_ns(), False) for _ in range(count)]
    with open_folder(parent) as folder, open_index(folder) as index:
        for name in index.add(b"another model", entries, (), 64 * GIB):
            folder.write(name, memoryview(b"x"))


def _missed(is_missed: bool, target: object) -> str | None:
    return f"the target is {target}" if is_missed else None


if __name__ == "__main__":
    sys.exit(main())
