"""What it costs to send a step to another rank and hear back, beyond the step itself.

The rank is a real worker process, with its channel, event loop and device thread. Only its runner
is replaced, by one that does nothing and answers with a token for every row.
"""

import argparse
import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np
import uvloop

from aioinfer.actors import protocol
from aioinfer.actors.arena import ArenaWriter, create_shared_memory
from aioinfer.actors.channel import Channel, frame
from aioinfer.base.progress import Progress
from aioinfer.cli import worker
from aioinfer.cli.process import tune_for_serving, tune_for_start
from aioinfer.config.server import Config
from aioinfer.loader.find import find_checkpoint
from aioinfer.specs.messages import Limits, Step, StepResult
from aioinfer.specs.parallel import ParallelState
from bench import ROOT, flags
from bench.host.weightless import WeightlessRunner
from bench.models import TOY
from bench.report import Row, table, write_json

ROWS = 256
TARGET_MS = 0.5
_BLOCK_SIZE = 16
_PATIENCE = 120
# A GPU's steps are some milliseconds apart, which gives cores time to fall asleep.
_PAUSES = {"back to back": 0, "5 ms apart": 0.005}


class _IdleRunner(WeightlessRunner):
    """A runner that computes nothing, and serves as its own pending result."""

    limits = Limits(
        max_length=2, max_num_seqs=ROWS, max_num_batched_tokens=ROWS, block_size=1, blocks=1
    )
    is_ready = True
    _result = StepResult([[100_000 + row] for row in range(ROWS)])

    def forward(self, step: Step, read_prompt: object) -> None:
        pass

    def sample(self, step: Step, masks: object) -> "_IdleRunner":
        return self

    def wait(self) -> StepResult:
        return self._result


def be_worker(*arguments: str) -> None:
    with patch("aioinfer.runner.startup.Startup.run", return_value=_IdleRunner()):
        worker.main(*arguments)


def _decode_step() -> Step:
    """Every row decodes, and as many start a block as do on average."""
    new_blocks = array("i", [n for row in range(0, ROWS, _BLOCK_SIZE) for n in (row, 9, row)])
    return Step(
        admitted=[],
        new_blocks=new_blocks.tobytes(),
        new_tokens=b"",
        rows=array("i", range(ROWS)).tobytes(),
        counts=array("i", [1] * ROWS).tobytes(),
        sampled=ROWS,
    )


async def _measure(connected: socket.socket, arena_fd: int, steps: int) -> list[Row]:
    reports: asyncio.Queue[protocol.Report | str] = asyncio.Queue()
    channel: Channel[protocol.Report] = Channel(
        protocol.Report, reports.put_nowait, reports.put_nowait
    )
    await channel.open(connected)

    async def ask(work: protocol.Work) -> None:
        channel.send(frame(work))
        async with asyncio.timeout(_PATIENCE):
            report = await reports.get()
        if isinstance(report, protocol.Failed | str):
            raise RuntimeError(f"The worker failed: {report}")

    with tempfile.TemporaryDirectory() as folder:
        TOY.save(Path(folder))
        config = Config(model=folder, device="cpu")
        spec = find_checkpoint(config, Progress()).encoded_spec
    await ask(protocol.Open(config, ParallelState(0, 1, 1)))
    await ask(protocol.Load(spec, None, arena_fd))
    tune_for_start()
    tune_for_serving()

    step, rows = _decode_step(), []
    for _ in range(100):
        await ask(step)
    for name, pause in _PAUSES.items():
        times = []
        for _ in range(steps):
            await asyncio.sleep(pause)
            began = time.perf_counter()
            await ask(step)
            times.append(1000 * (time.perf_counter() - began))
        median, p99 = map(float, np.percentile(times, (50, 99)))
        rows.append(Row(name, {"median_ms": median, "p99_ms": p99, "target_ms": TARGET_MS}))
    return rows


def run(steps: int) -> list[Row]:
    arena_fd = create_shared_memory()
    ArenaWriter(arena_fd, 1).close()
    ours, theirs = socket.socketpair()
    program = "import sys, bench.host.ranks as ranks; ranks.be_worker(*sys.argv[1:])"
    arguments = ["1", str(os.getpid()), str(theirs.fileno()), "warning", "text", "rank"]
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", program, *arguments],
            cwd=ROOT,
            pass_fds=[theirs.fileno(), arena_fd],
        )
    try:
        return uvloop.run(_measure(ours, arena_fd, steps))
    finally:
        process.kill()
        process.wait()
        os.close(arena_fd)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.ranks", description=__doc__)
    parser.add_argument("--steps", type=flags.count, default=1000, help="default: %(default)s")
    parser.add_argument("--output", type=flags.output_file, help="also write the figures as JSON")
    args = parser.parse_args(argv)
    rows = run(args.steps)
    met = all(row.figures["median_ms"] < TARGET_MS for row in rows)
    print(table(rows))
    print(f"\nA {ROWS}-row step's median is {'within' if met else 'OVER'} the target.")
    if args.output:
        write_json(args.output, {"within_target": met, "rows": rows})


if __name__ == "__main__":
    main()
