"""`python -m bench.host`, its simulated GPU and its client."""

import asyncio
import json
import subprocess
import sys
import time
from array import array
from itertools import repeat

import pytest

from aioinfer.capacity.client import ServerError
from aioinfer.specs.messages import Admission, Limits, SamplingParams, Step
from bench import ROOT
from bench.host import crowd, simulated_gpu
from bench.host.command import SCENARIOS, judge
from bench.host.simulated_gpu import STEP_SECONDS, SimulatedRunner, Simulation
from tests.tiny import make_checkpoint


def test_it_runs_at_toy_size(tmp_path):
    make_checkpoint(tmp_path)
    flags = ["--toy", f"--model={tmp_path}", "--seconds=1", f"--output={tmp_path}/host.json"]
    command = [sys.executable, "-m", "bench.host", *flags, "--scenario", "queued"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    [row] = json.loads((tmp_path / "host.json").read_text())["rows"]
    figures = row["figures"]
    assert 0 < figures["busy_percent"] < 100.01
    assert 0 < figures["tokens_per_s"] < 4.01 / STEP_SECONDS  # four rows
    assert figures["requests_per_s"] > 0 and figures["cpu_us_per_token"] > 0
    assert 0 < figures["gap_p50_ms"] <= figures["gap_p99_ms"]


def test_a_missed_target_is_a_problem():
    steady, met = SCENARIOS["steady"], {"busy_percent": 97, "cpu_us_per_token": 35, "gap_p99_ms": 9}
    assert judge("", steady, met).problem is None
    assert "at least 97" in judge("", steady, met | {"busy_percent": 96.9}).problem
    assert "at most 35" in judge("", steady, met | {"cpu_us_per_token": 36}).problem


def run_steps(folder, count, launches=0):
    """One row, with a prompt of three tokens."""
    simulation = Simulation(folder=str(folder), cache_tokens=16, launches=launches)
    simulation.prepare(list(range(100, 200)))
    limits = Limits(
        max_length=16, max_num_seqs=1, max_num_batched_tokens=16, block_size=16, blocks=1
    )
    runner, pending = SimulatedRunner(limits, simulation), []
    for index in range(count):
        admitted = [] if index else [Admission(0, 0, 3, 0, 10, SamplingParams())]
        rows, counts = array("i", [0]).tobytes(), array("i", [1 if index else 3]).tobytes()
        step = Step(admitted, b"", b"", rows, counts, 1)
        runner.forward(step, None)
        pending.append(runner.sample(step))
    return pending


def test_steps_queue_up_and_draw_a_run_of_the_text(tmp_path):
    began = time.monotonic()
    pending = run_steps(tmp_path, 3)
    assert [each.wait().tokens for each in pending] == [[[113]], [[114]], [[115]]]
    assert time.monotonic() - began >= 3 * STEP_SECONDS


def test_the_device_cannot_run_ahead_of_its_launches(tmp_path, monkeypatch):
    monkeypatch.setattr(simulated_gpu, "LAUNCH_SECONDS", STEP_SECONDS)
    first, second = run_steps(tmp_path, 2, launches=6)
    assert second.end - first.end > 2 * STEP_SECONDS


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (b"HTTP/1.1 429 Too Many Requests\r\n\r\n{}", "refused.*429"),
        (b'HTTP/1.1 200 OK\r\n\r\n"completion_tokens":4}\n\n\r\n0\r\n\r\n', "without its 5 tokens"),
        (b"HTTP/1.1 200 OK\r\n\r\n", "closed a connection"),
    ],
)
def test_a_failed_reply_ends_the_run(reply, problem):
    async def answer(reader, writer):
        await reader.readuntil(b"}}")
        writer.write(reply)
        writer.close()

    async def run():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            await crowd.chat(url, repeat(crowd.Chat.of("Hello", 5)), 1, 1, 0, 1)

    with pytest.raises(ServerError, match=problem):
        asyncio.run(run())
