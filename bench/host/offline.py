"""Many short prompts through `LLM.generate`, against the same prompts over HTTP.

The default model is so small that the time goes to scheduling, text and HTTP. The library must be
as fast as the server, and its memory beyond the outputs must not grow with the number of prompts.
"""

import argparse
import asyncio
import gc
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import uvloop

from aioinfer import LLM, SamplingParams
from bench import flags
from bench.models import ONE_LAYER
from bench.report import Row, table, write_json
from bench.server import serve

MAX_NUM_SEQS = 256
MAX_BYTES_PER_PROMPT = 200
"""The growth in memory beyond the outputs that still counts as flat."""


def measure_library(model: str, is_dummy: bool, prompts: list[str], max_tokens: int) -> list[Row]:
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    load_format = "dummy" if is_dummy else None
    with LLM(model, load_format=load_format, max_num_seqs=MAX_NUM_SEQS) as llm:
        llm.generate(prompts[: 8 * MAX_NUM_SEQS], params, use_tqdm=False)
        before = _memory("VmRSS")
        rows = []
        for size in (len(prompts) // 10, len(prompts)):
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
            began = time.perf_counter()
            cpu_began = time.process_time()
            outputs = llm.generate(prompts[:size], params, use_tqdm=False)
            figures = _speed(size, time.perf_counter() - began, time.process_time() - cpu_began)
            peak = _memory("VmHWM") - before
            held = _bytes_of(outputs, prompts)
            assert sum(len(each.outputs[0].token_ids) for each in outputs) == size * max_tokens
            del outputs
            figures |= {"outputs MiB": held / 2**20, "peak beyond MiB": (peak - held) / 2**20}
            rows.append(Row(f"LLM.generate, {size:,} prompts", figures))
    return rows


def measure_server(model: str, is_dummy: bool, prompts: list[str], max_tokens: int) -> list[Row]:
    options = ["--max-num-seqs", str(MAX_NUM_SEQS), "--disable-access-log"]
    options += ["--load-format", "dummy"] if is_dummy else []
    rows = []
    with serve(model, *options) as server:
        url = f"{server.target.url}/v1/completions"
        uvloop.run(_post_all(url, prompts[: 8 * MAX_NUM_SEQS], 1, max_tokens))
        # Single prompts are slow, and a fifth of them is enough to find their rate.
        for per_request, sent in ((1, prompts[::5]), (MAX_NUM_SEQS // 2, prompts)):
            began = time.perf_counter()
            cpu_began = time.process_time() + server.cpu_seconds()
            uvloop.run(_post_all(url, sent, per_request, max_tokens))
            cpu = time.process_time() + server.cpu_seconds() - cpu_began
            figures = _speed(len(sent), time.perf_counter() - began, cpu)
            rows.append(Row(f"HTTP, {len(sent):,} prompts, {per_request} a request", figures))
    return rows


async def _post_all(url: str, prompts: list[str], per_request: int, max_tokens: int) -> None:
    """Keep as many prompts under way as the library does, and keep the replies as a script must."""
    replies: list[Any] = []

    async def work(starts: Iterator[int]) -> None:
        for start in starts:
            chunk = prompts[start : start + per_request]
            body = {"prompt": chunk, "max_tokens": max_tokens, "ignore_eos": True}
            async with session.post(url, data=msgspec.json.encode(body)) as response:
                response.raise_for_status()
                replies.append(msgspec.json.decode(await response.read()))

    starts = iter(range(0, len(prompts), per_request))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(work(starts) for _ in range(2 * MAX_NUM_SEQS // per_request)))
    assert sum(x["usage"]["completion_tokens"] for x in replies) == len(prompts) * max_tokens


def _speed(prompts: int, seconds: float, cpu_seconds: float) -> dict[str, float]:
    return {"prompts/s": prompts / seconds, "CPU us/prompt": 1e6 * cpu_seconds / prompts}


def _memory(name: str) -> int:
    [kibibytes] = re.findall(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def _bytes_of(outputs: object, prompts: list[str]) -> int:
    """The memory that the outputs hold. An object counts once, and a prompt not at all."""
    seen = {*map(id, prompts)}
    unvisited = [outputs]
    total = 0
    while unvisited:
        if id(thing := unvisited.pop()) not in seen and not isinstance(thing, type):
            seen.add(id(thing))
            total += -(-sys.getsizeof(thing) // 16) * 16
            unvisited += gc.get_referents(thing)
    return total


def verdict(few: Row, many: Row, http: Row, prompts: int) -> Row:
    growth = (many.figures["peak beyond MiB"] - few.figures["peak beyond MiB"]) * 2**20
    if many.figures["prompts/s"] < http.figures["prompts/s"]:
        return Row("targets", problem="the library is slower than one request for each prompt")
    if growth > max(8 << 20, MAX_BYTES_PER_PROMPT * prompts):
        return Row("targets", problem=f"memory beyond the outputs grew by {growth / 2**20:.0f} MiB")
    return Row("targets")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.offline", description=__doc__)
    parser.add_argument("--model", help="default: one layer with random weights")
    parser.add_argument("--prompts", type=flags.count, default=100_000)
    parser.add_argument("--max-tokens", type=flags.count, default=8)
    parser.add_argument("--json", type=flags.output_file)
    args = parser.parse_args()
    prompts = [f"Count on from {number}:" for number in range(max(10, args.prompts))]
    with tempfile.TemporaryDirectory() as folder:
        ONE_LAYER.save(Path(folder))
        workload = args.model or folder, args.model is None, prompts, args.max_tokens
        served = measure_server(*workload)
        few, many = measure_library(*workload)
    rows = [*served, few, many, verdict(few, many, served[0], len(prompts))]
    print(table(rows))
    if args.json:
        write_json(args.json, rows)
    return int(any(row.problem for row in rows))


if __name__ == "__main__":
    sys.exit(main())
