"""Decode context parallelism (-dcp), at the sizes of DeepSeek V3.2's attention.

One GPU times a rank's kernels at -tp 8, on the whole cache and on a shard of it. With --tp 2 or
more, a server then runs with and without -dcp, in the same bytes of cache. Its load needs more
cache than the first server has, which is when -dcp pays for its transfers.
"""

import dataclasses
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import torch

from aioinfer.kernels import triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.shapes.mla import latent_batch
from bench.gpu.parts import Options
from bench.gpu.serve import fell_back, load
from bench.gpu.timing import input_sets, seconds_per_call
from bench.models import save_checkpoint
from bench.report import Row
from bench.server import serve
from bench.workloads import Workload

_RANKS = 8
_MIN_CAPACITY = 0.9  # of -dcp times the tokens
# Sequences, new tokens and length.
_STEPS = {
    "decode 1 x 128k": (1, 1, 131_072),
    "decode 32 x 16k": (32, 1, 16_384),
    "prefill 2k on 16k": (1, 2048, 16_384),
}
_MODEL: dict[str, Any] = {
    "model_type": "deepseek_v32",
    "dtype": "bfloat16",
    "vocab_size": 32_000,
    "max_position_embeddings": 32_768,
    "num_hidden_layers": 8,
    "first_k_dense_replace": 8,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
_TOY_MODEL = _MODEL | {
    **dict.fromkeys(["num_hidden_layers", "first_k_dense_replace"], 1),
    **dict.fromkeys(["num_attention_heads", "index_n_heads", "index_topk"], 8),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "v_head_dim", "index_head_dim"], 16),
    **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim"], 8),
    **dict.fromkeys(["hidden_size", "intermediate_size"], 64),
    "dtype": "float32",
    "vocab_size": 512,
}
_WORKLOAD = Workload(requests=32, concurrency=32, input_tokens=8192, output_tokens=256)
_CACHE_BYTES = "1G"  # 11 of the workload's sequences, without -dcp

Call = Callable[[], object]


def run(options: Options) -> Iterator[Row]:
    model = _TOY_MODEL if options.toy else _MODEL
    for name, step in ({"turn": (1, 2, 80)} if options.toy else _STEPS).items():
        for kind, make in ("attention", _attention), ("indexer", _indexer):
            whole, shard = (
                seconds_per_call(options.device, make(options, model, step, shards))
                for shards in (1, _RANKS)
            )
            figures = {"whole_us": 1e6 * whole, "shard_us": 1e6 * shard, "speedup": whole / shard}
            yield Row(f"{kind} {name}", figures)

    ranks = max(options.tensor_parallel_size, 2 if options.toy else 1)
    dcp_size = ranks & -ranks  # the largest power of two that divides it
    if dcp_size == 1:
        yield Row("served", note="-dcp was not served: that takes an even --tp")
        return
    before = _served(options, model, ranks, 1)
    yield before
    after = _served(options, model, ranks, dcp_size)
    if not (before.problem or after.problem):
        for figure, ratio in ("cache_tokens", "capacity"), ("tokens_per_s", "speedup"):
            after.figures[ratio] = after.figures[figure] / before.figures[figure]
        if (capacity := after.figures["capacity"]) < _MIN_CAPACITY * dcp_size:
            after = Row(after.name, after.figures, f"it holds only {capacity:.2f} times the tokens")
    yield after


def _cases(options: Options, model: dict[str, Any]) -> Cases:
    return Cases(torch.device(options.device), getattr(torch, model["dtype"]))


def _attention(
    options: Options, model: dict[str, Any], step: tuple[int, int, int], shards: int
) -> list[Call]:
    """Dense latent attention, as in DeepSeek V3 and Kimi. A shard serves its group's heads."""
    cases = _cases(options, model)
    heads = model["num_attention_heads"] // _RANKS * shards
    latent, nope, rope = model["kv_lora_rank"], model["qk_nope_head_dim"], model["qk_rope_head_dim"]
    batch, cache = latent_batch(cases, [step[1:]] * step[0], latent + rope, shards=shards)
    queries = cases.normal(len(batch.tokens), heads, nope + rope)
    weight = cases.normal(heads, nope + model["v_head_dim"], latent, scale=latent**-0.5)
    lse = cases.normal(len(queries), heads, dtype=torch.float32) if shards > 1 else None
    attend = triton.plan_latent_attention(batch)
    return [
        partial(attend, queries, cache.clone(), (nope + rope) ** -0.5, latent, None, weight, lse)
        for _ in range(input_sets(options.device, cache.nbytes))
    ]


def _indexer(
    options: Options, model: dict[str, Any], step: tuple[int, int, int], shards: int
) -> list[Call]:
    cases = _cases(options, model)
    heads, head_dim = model["index_n_heads"], model["index_head_dim"]
    batch, cache = latent_batch(cases, [step[1:]] * step[0], head_dim, shards=shards)
    queries = cases.normal(len(batch.tokens), heads, head_dim)
    weights = cases.normal(len(queries), heads, dtype=torch.float32)
    select = triton.plan_indexer(batch)
    return [
        partial(select, queries, weights, cache.clone(), model["index_topk"])
        for _ in range(input_sets(options.device, cache.nbytes))
    ]


def _served(options: Options, model: dict[str, Any], ranks: int, dcp_size: int) -> Row:
    name = f"served at -tp {ranks} -dcp {dcp_size}"
    flags = [
        f"--device={options.device}",
        "--load-format=dummy",
        f"-tp={ranks}",
        f"-dcp={dcp_size}",
    ]
    flags += ["--max-num-seqs=32", "--max-num-batched-tokens=2048"]
    flags += [f"--kv-cache-memory-bytes={'1M' if options.toy else _CACHE_BYTES}"]
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder), model)
        with serve(folder, *flags, patience=0.4 * options.seconds) as server:
            if warnings := server.fallbacks():
                return fell_back(warnings[0])
            target = dataclasses.replace(server.target, timeout=options.seconds / 4)
            row = load(name, target, _WORKLOAD.toy() if options.toy else _WORKLOAD, 1)
            row.figures["cache_tokens"] = _cache_tokens(target.url)
    return row


def _cache_tokens(url: str) -> int:
    with urlopen(f"{url}/metrics", timeout=60) as response:
        metrics = response.read().decode()
    labels = dict(re.findall(r'(block_size|num_gpu_blocks)="(\d+)"', metrics))
    return int(labels["block_size"]) * int(labels["num_gpu_blocks"])
