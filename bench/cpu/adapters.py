"""What LoRA costs: the `batch` workload over 8 rank-16 adapters, against the base model.

The adapters are random and change all seven projections of every layer, which is the dearest
kind. Both sides run in turn on one server. The target is 80% of the base model's throughput.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from aioinfer.base.progress import Progress
from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.config.server import Config
from aioinfer.loader.find import find_checkpoint
from bench import flags
from bench.report import Row, table, write_json
from bench.server import serve
from bench.summary import measure, warm_up
from bench.workloads import WORKLOADS

ADAPTERS, RANK, TARGET = 8, 16, 0.8


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.adapters", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=flags.count, default=3)
    parser.add_argument("--toy", action="store_true", help="only see that it runs")
    args = parser.parse_args(argv)
    workload = WORKLOADS["batch"].toy() if args.toy else WORKLOADS["batch"]
    projections = find_checkpoint(Config(model=args.model), Progress()).projections
    names = tuple(f"adapter-{number}" for number in range(ADAPTERS))

    with tempfile.TemporaryDirectory() as folder:
        modules = [f"{name}={_save_adapter(Path(folder, name), projections)}" for name in names]
        with serve(args.model, "--lora-modules", *modules) as server:
            targets = server.target, replace(server.target, adapters=names)
            warm_up(targets[1], workload)
            runs = [measure(target, workload, 1) for target in targets * args.repeats]
    base, adapted = (statistics.median(run.throughput for run in runs[n::2]) for n in (0, 1))
    problem = next(filter(None, (run.problem for run in runs)), None)
    if adapted < TARGET * base and not args.toy:
        problem = problem or f"the target is {TARGET:.0%}"
    figures = {"base_tokens_per_s": base, "tokens_per_s": adapted, "kept": adapted / base}
    print(table([Row(f"{ADAPTERS} adapters", figures, problem)]))
    return int(problem is not None)


def _save_adapter(folder: Path, projections: dict[str, tuple[int, int]]) -> Path:
    random, tensors = np.random.default_rng(), {}
    for name, (outputs, inputs) in projections.items():
        for half, shape in ("A", (RANK, inputs)), ("B", (outputs, RANK)):
            key = f"base_model.model.model.{name}.lora_{half}.weight"
            tensors[key] = 0.01 * random.standard_normal(shape, np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK})
    return folder


if __name__ == "__main__":
    sys.exit(main())
