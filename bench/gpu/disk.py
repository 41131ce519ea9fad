"""A long context that comes back from --kv-offloading-dir after a restart. Weights are random.

The reply after the restart must have the log-probabilities of the reply that found the same blocks
on the device. That checks the GPU's checksum of the weights, pinned memory, and the side stream.
"""

import random
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bench.cpu.disk import cached_tokens, complete, drop_from_page_cache
from bench.gpu.parts import Options
from bench.gpu.serve import fell_back
from bench.report import Row
from bench.server import serve

_NAME = "32k after a restart"
_NEW_TOKENS = 8  # beyond the last full block
_ROOM_BYTES = 8 * 10**9  # the context's keys and values take half of this
_MAX_ERROR = 1e-3  # the same kernels read the same bytes


def run(options: Options) -> Iterator[Row]:
    context = 64 if options.toy else 32768
    prompt = random.Random(0).choices(range(options.model.vocab_size), k=context + _NEW_TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        if not options.toy and shutil.disk_usage(folder).free < _ROOM_BYTES:
            yield Row(_NAME, note=f"The disk tier was not run: {folder} is too full; set TMPDIR")
            return
        options.model.save(Path(folder))
        start = partial(
            serve,
            folder,
            *(f"--device={options.device}", "--load-format=dummy", "--max-num-seqs=1"),
            f"--tensor-parallel-size={options.tensor_parallel_size}",
            f"--pipeline-parallel-size={options.pipeline_parallel_size}",
            f"--max-model-len={context + 2 * _NEW_TOKENS}",
            *(f"--kv-offloading-dir={folder}/kv", f"--kv-offloading-timeout={options.seconds}"),
            patience=0.4 * options.seconds,
        )
        with start() as server:
            yield from map(fell_back, server.fallbacks())
            complete(server, prompt[:_NEW_TOKENS])  # waits until the weights have been hashed
            computed, _ = complete(server, prompt)
            on_device, expected = complete(server, prompt, logprobs=5)
        drop_from_page_cache(f"{folder}/kv")
        with start() as server:
            hashing, _ = complete(server, prompt[:_NEW_TOKENS])
            from_disk, reply = complete(server, prompt, logprobs=5)
    seconds = {"computed": computed, "on_device": on_device, "from_disk": from_disk}
    figures = {f"{name}_ms": 1000 * each for name, each in seconds.items()}
    figures |= {"first_request_ms": 1000 * hashing, "speedup": computed / from_disk}
    error = max(abs(x - y) for x, y in zip(_logprobs(reply), _logprobs(expected), strict=True))
    problem = None
    if cached_tokens(reply) < context:
        problem = f"only {cached_tokens(reply)} tokens were cached"
    elif error > _MAX_ERROR:
        problem = f"a log-probability differs by {error:.3g} from that of a hit on the device"
    yield Row(_NAME, figures, problem)


def _logprobs(reply: dict[str, Any]) -> list[float]:
    return sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())
