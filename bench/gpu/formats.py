"""One stream over HTTP, from quantized weights and from experts. All weights are random."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from bench.gpu.parts import Options
from bench.gpu.serve import WORKLOADS, load
from bench.models import Llama
from bench.report import Row
from bench.server import serve

_QUANTIZED = {
    "FP8": {"quant_method": "fp8"},
    "4-bit": {"quant_method": "awq", "bits": 4, "group_size": 128},
}


def run(options: Options) -> Iterator[Row]:
    baseline = _one_stream(options, "unquantized", options.model)
    yield baseline
    for name, how in _QUANTIZED.items():
        row = _one_stream(options, name, options.model, quantization_config=how)
        if not (row.problem or baseline.problem):
            before, after = (each.figures["per_token_p50_ms"] for each in (baseline, row))
            row.figures["speedup"] = before / after
        yield row
    yield _one_stream(options, "experts", options.sparse_model)


def _one_stream(options: Options, name: str, model: Llama, **config: Any) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder), **config)
        return one_stream(options, name, folder, model.vocab_size)


def one_stream(options: Options, name: str, folder: str, vocab_size: int) -> Row:
    workload = replace(WORKLOADS["one stream"][0], vocab_size=vocab_size)
    # Small limits, so that a start compiles and captures little.
    flags = "--max-num-seqs=1", "--max-num-batched-tokens=16", "--load-format=dummy"
    patience = 0.8 * options.seconds
    with serve(folder, f"--device={options.device}", *flags, patience=patience) as server:
        if warnings := server.fallbacks():
            return Row(name, problem=f"the server fell back: {warnings[0]}")
        target = dataclasses.replace(server.target, timeout=options.seconds / 4)
        return load(name, target, workload.toy() if options.toy else workload, 1)
