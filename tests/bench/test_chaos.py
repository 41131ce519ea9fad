"""`python -m bench.chaos`: a short run, and broken servers that it must not pass."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from signal import SIGKILL, SIGSTOP, SIGTERM

import pytest

from bench.chaos.checks import check_exit, check_requests
from bench.chaos.command import summarize
from bench.chaos.faults import IDLE, STARTING, Blow, Fault, Layout, Plan
from bench.chaos.questions import prepare
from bench.chaos.round import Deadlines, Result, Round
from bench.chaos.traffic import Outcome
from tests.lifecycle.faults import inject
from tests.servers import ROOT

TWO, HOSTS = Layout(stages=2), Layout(stages=2, hosts=2)
KILL, FREEZE = Fault("kill", 1, SIGKILL), Fault("freeze", 1, SIGSTOP)
KILL_0, STOP = Fault("kill", 0, SIGKILL), Fault("stop", 0, SIGTERM)


def test_a_short_run(tmp_path):
    """A worker aborts while starting, and then a whole host under load."""
    flags = f"--seed 1 --only 7 11 --jobs 2 --output {tmp_path}/out.json".split()
    subprocess.run([sys.executable, "-m", "bench.chaos", *flags], cwd=ROOT, check=True)
    report = json.loads((tmp_path / "out.json").read_text())
    figures = {name: {row["name"]: row["figures"] for row in rows} for name, rows in report.items()}
    assert figures["faults"]["fatal: SIGABRT"] == {"starting": 1, "serving": 1}
    assert figures["rounds"]["full"]["loaded_blocks"]
    assert sum(counts.get("right", 0) for counts in figures["requests"].values()) > 12


def test_a_short_run_with_restarts(tmp_path):
    flags = f"--restarts 4 --kinds vision --jobs 2 --output {tmp_path}/out.json".split()
    subprocess.run([sys.executable, "-m", "bench.chaos", *flags], cwd=ROOT, check=True)
    lives = [row["figures"] for row in json.loads((tmp_path / "out.json").read_text())["restarts"]]
    assert sum(each["kills"] + each["freezes"] for each in lives) == 4
    assert all(each["answered"] >= 60 for each in lives)


def test_a_short_run_with_several_models(tmp_path):
    flags = f"--models 10 --step-timeout 60 --output {tmp_path}/out.json".split()
    subprocess.run([sys.executable, "-m", "bench.chaos", *flags], cwd=ROOT, check=True)
    lives = json.loads((tmp_path / "out.json").read_text())["models"]
    assert [life["name"] for life in lives] == ["-tp 1", "-tp 2"]
    for figures in (life["figures"] for life in lives):
        assert (figures["swaps"], figures["kills"], figures["failed_loads"]) == (2, 2, 1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chaos")
    return folder, asyncio.run(prepare(folder))


@pytest.fixture
def problems(model, tmp_path, monkeypatch):
    def play(breakage, layout, last, deadlines):
        monkeypatch.setenv("PYTHONPATH", inject(tmp_path, breakage)["PYTHONPATH"])
        result = asyncio.run(Round(Plan(layout, (), last), *model, deadlines).play())
        return "\n".join(result.problems)

    return play


def test_a_server_that_lies_and_litters_fails(problems):
    litter = Path(f"/dev/shm/chaos-test-{os.getpid()}")
    breakage = f"""
        if RANK == 0:
            import subprocess
            from aioinfer.actors.diagnosis import Diagnosis
            from aioinfer.cli import process
            from aioinfer.engine.engine import Engine
            sys.argv[:] = [each.replace("/first", "/second") for each in sys.argv]
            litter, orphan = open("{litter}", "w"), subprocess.Popen(["sleep", "600"])
            before(Engine, "generate")(lambda *_: os.dup(1))
            process.exit_code = lambda _: 0
            Diagnosis._one = lambda *_: "0"
    """
    try:
        found = problems(breakage, TWO, Blow(IDLE, 0, (KILL,)), Deadlines(30, 10))
    finally:
        litter.unlink(missing_ok=True)
    assert 'ended as "wrong"' in found
    assert "3 processes" in found and "more descriptors" in found
    assert "(sleep 600) is left" in found and f"{litter} is left" in found
    assert "exited with 0, and not with 70" in found and "does not name what failed" in found


def test_a_server_that_keeps_a_block_fails(problems):
    breakage = """
        from aioinfer.engine.kv_cache.manager import KVCacheManager
        before(KVCacheManager, "admit")(lambda self, _: self.pool.usage or self.pool.allocate(0, 0))
    """
    found = problems(breakage, Layout(), Blow(IDLE, 0, (KILL_0,)), Deadlines(30, 3))
    assert "kv_cache_usage_perc is 0.03" in found


def test_a_server_that_misses_its_deadline_fails(problems):
    breakage = "from aioinfer.actors.watchdog import Watchdog as W; W.advance = lambda *_: None"
    found = problems(breakage, TWO, Blow(STARTING[0], 0, (FREEZE,)), Deadlines(0.5, 2))
    assert "host 0 still runs 3 s after the fault" in found


@pytest.mark.parametrize(
    ("fault", "ending", "words", "is_allowed"),
    [
        (KILL, "error event", "Rank 1 (pid 9) was killed by SIGKILL while serving.", True),
        (KILL, "error event", "Rank 0 failed while serving: Connection closed by peer.", False),
        (KILL, "cut", "", False),
        (KILL_0, "cut", "", True),
        (KILL_0, "hung", "", False),
        (STOP, "503", "The server is shutting down.", True),
        (STOP, "error event", "The server is shutting down.", False),
        (STOP, "not accepted", "", True),
    ],
)
def test_how_a_request_may_end_after_a_fault_and_not_before(fault, ending, words, is_allowed):
    before, after = (Outcome("chat", ending, words, at) for at in (1, 3))
    assert list(check_requests(TWO, [fault], 2, [before]))
    assert bool(list(check_requests(TWO, [fault], 2, [after]))) != is_allowed


def test_only_a_stop_may_exit_with_0():
    blame = "12:00 ERROR Rank 1 (pid 9) was killed by SIGKILL"
    assert not list(check_exit(TWO, [STOP], 0, 0, ""))
    assert not list(check_exit(TWO, [KILL, STOP], 0, 70, blame))
    assert list(check_exit(TWO, [KILL, STOP], 0, 0, blame))
    assert list(check_exit(HOSTS, [Fault("stop", 1, SIGTERM)], 0, 0, ""))


def test_a_failure_says_how_to_repeat_it():
    result = Result(
        Plan(TWO, (), Blow(IDLE, 0, (KILL,))), pressure={"preemptions": 0}, problems=["oh"]
    )
    pressure, failure = summarize({5: result}, seed=3)["rounds"]
    assert "no preemptions" in pressure.problem
    assert "python -m bench.chaos --seed 3 --only 5" in failure.problem
