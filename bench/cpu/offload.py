"""What KV offloading gains where conversations outgrow the cache, and costs where none returns.

Two servers stand side by side with the same small KV cache, one of them with host memory behind
it. Conversations that total four times that cache take turns, so each has left the device by its
next turn. Then both servers take turns at prompts that never come again.
"""

import argparse
import random
import re
import statistics
import sys
import time
from collections.abc import Sequence

from aioinfer.config.model import DEFAULT_MODEL
from bench import flags
from bench.report import Row, table
from bench.server import Server, post, serve
from bench.summary import measure, warm_up
from bench.workloads import Workload

GAIN, LOSS = 5.0, 0.98
_CONVERSATIONS, _OVERFLOW = 12, 4
_MESSAGE_TOKENS = 24


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.offload", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cache", default="96M", help="the device's (default: %(default)s)")
    parser.add_argument("--host", default="1", help="GiB behind it (default: %(default)s)")
    parser.add_argument("--repeats", type=flags.count, default=9)
    args = parser.parse_args(argv)
    common = args.model, "--kv-cache-memory-bytes", args.cache
    with serve(*common) as plain, serve(*common, "--kv-offloading-size", args.host) as offloading:
        length = _OVERFLOW * _cache_tokens(plain) // _CONVERSATIONS
        servers = plain, offloading
        rows = [_returning(servers, length), _fresh(servers, length, args.repeats)]
    print(table(rows))
    return int(any(row.problem for row in rows))


def _returning(servers: Sequence[Server], length: int) -> Row:
    before, after = (statistics.median(_later_turns(x.target.url, length)) for x in servers)
    figures = {"plain_first_token_ms": 1e3 * before, "first_token_ms": 1e3 * after}
    problem = f"the target is {GAIN}" if before < GAIN * after else None
    return Row("conversations", figures | {"ratio": before / after}, problem)


def _later_turns(url: str, length: int) -> list[float]:
    """The seconds to the first token of each conversation's second and third turn."""
    rng, seconds = random.Random(0), []
    histories = [rng.choices(range(256), k=length) for _ in range(_CONVERSATIONS)]
    for history in histories * 3:
        began = time.perf_counter()
        post(f"{url}/v1/completions", {"prompt": history, "max_tokens": 1})
        seconds.append(time.perf_counter() - began)
        history += rng.choices(range(256), k=_MESSAGE_TOKENS)
    return seconds[_CONVERSATIONS:]


def _fresh(servers: Sequence[Server], length: int, repeats: int) -> Row:
    workload = Workload(requests=4, concurrency=2, input_tokens=length, output_tokens=16)
    for server in servers:
        warm_up(server.target, workload)
    turns = [[measure(x.target, workload, 1).throughput for x in servers] for _ in range(repeats)]
    ratios = [after / before for before, after in turns]
    figures = {"ratio": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}
    return Row("no reuse", figures, f"the target is {LOSS}" if figures["ratio"] < LOSS else None)


def _cache_tokens(server: Server) -> int:
    stated = re.search(r"a KV cache of ([\d,]+) tokens", server.log.read_text())
    assert stated
    return int(stated[1].replace(",", ""))


if __name__ == "__main__":
    sys.exit(main())
