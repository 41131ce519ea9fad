"""A wake from host memory against a cold start, and the GPU's memory after many swaps."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from msgspec.structs import replace

from bench.gpu.checkpoint import write_weights
from bench.gpu.parts import Options
from bench.many_models import count_leaks, resident_bytes, time_waking
from bench.report import Row
from bench.server import Server

_SWAPS = 20  # more than torch has streams for, at two for each load


def run(options: Options) -> Iterator[Row]:
    flags = [
        f"--device={options.device}",
        f"--tensor-parallel-size={options.tensor_parallel_size}",
        f"--pipeline-parallel-size={options.pipeline_parallel_size}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        options.model.save(Path(folder))
        reading = []
        try:
            write_weights(options.model, Path(folder), time.monotonic() + options.seconds / 4)
        except OSError as error:
            yield Row("weights", note=f"The cold start reads no weight files: {error}")
            reading = ["--load-format=dummy"]
        yield time_waking(folder, [*flags, *reading], repeats=1 if options.toy else 3)
    with tempfile.TemporaryDirectory() as folder:
        replace(options.model, num_hidden_layers=2).save(Path(folder))
        flags += ["--load-format=dummy", "--max-model-len=256", "--max-num-batched-tokens=256"]
        flags += [f"--kv-cache-memory-bytes={'8M' if options.toy else '1G'}"]
        if options.toy:
            yield count_leaks(folder, flags, 1, resident_bytes)
        else:
            yield count_leaks(folder, flags, _SWAPS, _gpu_bytes)


def _gpu_bytes(_: Server) -> int:
    """All that is in use on the first GPU, this process's own context included."""
    free, total = torch.cuda.mem_get_info(0)
    return int(total - free)
