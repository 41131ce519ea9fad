"""`--batch-invariant`: whether a reply is the same in any batch, and what that costs."""

import dataclasses
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from bench.gpu.parts import Options
from bench.gpu.serve import load
from bench.report import Row
from bench.server import Server, post, serve
from bench.workloads import Workload

_WORKLOADS = {
    "one stream": Workload(requests=1, concurrency=1, input_tokens=64, output_tokens=256),
    "128 streams": Workload(requests=256, concurrency=128, input_tokens=200, output_tokens=200),
    "prefill 2k": Workload(requests=8, concurrency=1, input_tokens=2048, output_tokens=1),
}
_FLAGS = "--load-format=dummy", "--max-num-seqs=128", "--max-num-batched-tokens=2048"


def run(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        options.model.save(Path(folder))
        flags = *_FLAGS, "--dtype=bfloat16", f"--device={options.device}"
        with serve(folder, *flags, patience=0.4 * options.seconds) as server:
            usual = list(_speeds(options, server))
        with serve(folder, *flags, "--batch-invariant", patience=0.5 * options.seconds) as server:
            yield _same_reply(options, server)
            for before, row in zip(usual, _speeds(options, server), strict=True):
                if before.problem:
                    yield before
                    continue
                if not row.problem:
                    ratio = before.figures["tokens_per_s"] / row.figures["tokens_per_s"]
                    row.figures["cost_percent"] = 100 * (ratio - 1)
                yield row


def _speeds(options: Options, server: Server) -> Iterator[Row]:
    target = dataclasses.replace(server.target, timeout=options.seconds / 4)
    for name, full in _WORKLOADS.items():
        workload = replace(full, vocab_size=options.model.vocab_size)
        yield load(f"speed, {name}", target, workload.toy() if options.toy else workload, 1)


def _same_reply(options: Options, server: Server) -> Row:
    """One prompt runs alone, then behind others of many lengths, and then from the cache."""
    lengths = (40, 9) if options.toy else (9000, 700)
    draw = random.Random(0)

    def prompt_of(length: int) -> list[int]:
        return draw.choices(range(options.model.vocab_size), k=length)

    prompt = prompt_of(lengths[0])
    alone = _last_choice(server, [prompt], salt="alone")
    for others in 1, 7, 100:
        crowd = [prompt_of(draw.randint(1, lengths[1])) for _ in range(others)]
        if _last_choice(server, [*crowd, prompt], salt=str(others)) != alone:
            return Row("the same reply", problem=f"it differs beside {others} other prompts")
    if _last_choice(server, [prompt], salt="alone") != alone:
        return Row("the same reply", problem="it differs after a hit in the prefix cache")
    return Row("the same reply", {"batches": 5})


def _last_choice(server: Server, prompts: list[list[int]], salt: str) -> Any:
    body = {"prompt": prompts, "max_tokens": 32, "temperature": 1, "seed": 0, "logprobs": 5}
    body |= {"ignore_eos": True, "cache_salt": salt, "return_tokens_as_token_ids": True}
    return post(f"{server.target.url}/v1/completions", body)["choices"][-1]["logprobs"]
