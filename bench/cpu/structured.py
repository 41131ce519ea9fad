"""What a JSON Schema costs 16 streams, and 8 free streams that share their steps with 8 bound ones.

The schema asks for more records than the token limit allows, so every reply is equally long. The
target for both is 90% of the speed without a schema.
"""

import argparse
import json
import statistics
import sys
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aioinfer.config.model import DEFAULT_MODEL
from bench import flags
from bench.report import Row, table
from bench.server import serve

STREAMS, TARGET = 16, 0.9

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "role": {"enum": ["author", "editor", "reader"]},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "role", "tags"],
    "additionalProperties": False,
}
_BOUND = {"structured_outputs": {"json": {"type": "array", "items": _PERSON, "minItems": 50}}}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.structured", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=flags.count, default=96)
    parser.add_argument("--repeats", type=flags.count, default=5)
    args = parser.parse_args(argv)
    mixes = {"free": 0, "bound": STREAMS, "free beside bound": STREAMS // 2}
    rates: dict[str, list[float]] = {name: [] for name in mixes}
    with serve(args.model) as server:
        _rate(server.target.url, STREAMS, 4)
        for name in [*mixes] * args.repeats:
            rates[name].append(_rate(server.target.url, mixes[name], args.tokens))
    rows = []
    for name, runs in rates.items():
        kept = statistics.median(a / b for a, b in zip(runs, rates["free"], strict=True))
        figures = {"tokens_per_s_each": statistics.median(runs), "kept": kept}
        rows.append(Row(name, figures, f"the target is {TARGET}" if kept < TARGET else None))
    print(table(rows))
    return int(any(row.problem for row in rows))


def _rate(url: str, bound: int, tokens: int) -> float:
    """The mean for one stream: a free one, if there are any."""

    def stream(number: int) -> float:
        body: dict[str, Any] = {"prompt": "People, as JSON: ", "max_tokens": tokens, "seed": number}
        body |= {"stream": True, "ignore_eos": True} | (_BOUND if number < bound else {})
        began, data = time.perf_counter(), json.dumps(body).encode()
        with urllib.request.urlopen(f"{url}/v1/completions", data, timeout=600) as reply:
            if b'"finish_reason":"length"' not in (events := reply.read()):
                raise RuntimeError(f"A reply ended early: {events[-300:]!r}")
        return tokens / (time.perf_counter() - began)

    with ThreadPoolExecutor(STREAMS) as clients:
        each = list(clients.map(stream, range(STREAMS)))
    return statistics.mean(each[bound:] or each)


if __name__ == "__main__":
    sys.exit(main())
