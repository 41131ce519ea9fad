"""Ranks that die, stop or hang."""

import os
import re
import signal
import socket
import time
from contextlib import ExitStack

import psutil
import pytest

from tests.checkpoint.mock_hub import NAME, MockHub
from tests.lifecycle.faults import inject
from tests.servers import Server, is_gone, wait_for

ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
NO_DEADLINE = "--step-timeout", 1000, "--startup-timeout", 1000
"""A server that ends under these flags has noticed the fault itself, and not a silence."""


def running_stream(server):
    stream = server.ready().stream(**ENDLESS)
    next(stream)
    return stream


def assert_all_gone(processes):
    wait_for(lambda: all(map(is_gone, processes)), what="every rank to go")


@pytest.mark.parametrize("moment", ["loading", "idle", "mid-step"])
def test_killing_rank_0_takes_every_rank_and_frees_the_port(tiny, moment):
    with Server(tiny.folder, "-pp", 2, fresh=moment == "loading") as server:
        worker, port = server.worker(1), server.port
        stream = running_stream(server) if moment == "mid-step" else None
        if moment == "idle":
            server.ready()
        if moment != "loading":  # it can do nothing about it itself
            worker.suspend()
        server.process.kill()
        server.wait()
        with Server(tiny.folder, port=port) as again:  # with the stream's connection still open
            assert again.port == port
        assert_all_gone([worker])
        del stream


def test_killing_rank_0_takes_a_worker_that_has_run_none_of_our_code(tiny, tmp_path):
    env = inject(tmp_path, "if RANK: say('stuck'); hang()")
    with Server(tiny.folder, "-pp", 2, env=env) as server:
        worker = server.worker(1)
        server.await_log("stuck")
        server.call("/health")  # so rank 0 is past starting it
        server.process.kill()
        assert_all_gone([worker])


def test_a_client_that_leaves_before_its_100_continue_is_no_error(tiny):
    with Server(tiny.folder) as server:
        address, first = ("127.0.0.1", server.port), psutil.Process(server.pid)
        first.suspend()
        with socket.create_connection(address) as client:
            client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n")
            client.sendall(b"Expect: 100-continue\r\n\r\n")
        first.resume()
        server.call("/health")
        assert "ERROR" not in server.log


@pytest.mark.parametrize(
    ("rank", "death"), [(1, signal.SIGKILL), (2, signal.SIGABRT), (3, signal.SIGKILL)]
)
def test_a_dead_rank_ends_the_group_and_is_named(tiny, rank, death):
    with Server(tiny.folder, "-tp", 2, "-pp", 2, *NO_DEADLINE) as server:
        stream, workers = running_stream(server), server.descendants()
        victim = server.worker(rank)
        victim.send_signal(death)
        assert server.wait() == 70
        blame = f"Rank {rank} (pid {victim.pid}) was killed by {death.name} while serving"
        assert blame in list(stream)[-1]["error"]["message"]
        assert blame in server.log
        assert server.log.count("ERROR") == 1
        assert_all_gone(workers)


def test_a_rank_that_dies_while_starting_is_named(tiny, tmp_path):
    env = inject(tmp_path, "if RANK: hang()")
    with Server(tiny.folder, "-tp", 2, *NO_DEADLINE, env=env) as server:
        server.worker(1).kill()
        assert server.wait() == 70
        assert re.search(r"Rank 1 .* was killed by SIGKILL", server.log)


def test_a_stopped_rank_fails_health_and_then_the_deadline(tiny):
    with Server(tiny.folder, "-tp", 3, "--step-timeout", 6) as server:
        stream, workers = running_stream(server), server.descendants()
        server.worker(2).suspend()
        wait_for(lambda: server.call("/health")[0] == 503)
        assert "rank 2 " in server.call("/health")[1]["problem"]
        assert server.wait() == 70
        message = list(stream)[-1]["error"]["message"]
        assert re.search(r"for [67] s: rank 2 \(pid \d+\) is not answering", message)
        assert_all_gone(workers)


def test_a_short_stop_is_survived_and_a_death_beside_a_stop_is_not(tiny):
    with Server(tiny.folder, "-pp", 3, "--step-timeout", 12) as server:
        stream, workers = running_stream(server), server.descendants()
        server.worker(1).suspend()
        wait_for(lambda: server.call("/health")[0] == 503)
        server.worker(1).resume()
        wait_for(lambda: server.call("/health")[0] == 200)

        server.worker(1).suspend()
        server.worker(2).kill()
        assert server.wait() == 70
        assert "Rank 2" in list(stream)[-1]["error"]["message"]
        assert_all_gone(workers)


def on_step(rank, action):
    return f"""
        from aioinfer.runner.model_runner import ModelRunner
        @before(ModelRunner, "forward")
        def _(*_):
            if RANK == {rank}:
                {action}
    """


@pytest.mark.parametrize(
    ("rank", "action", "blame"),
    [
        (0, "hang()", r"rank 0 is stuck while serving"),
        (1, "hang()", r"rank 1 \(pid \d+\) is stuck while serving"),
        (1, "1 / 0", r"Rank 1 \(pid \d+\) failed while serving: ZeroDivisionError"),
    ],
)
def test_the_rank_that_stopped_is_blamed_and_not_those_waiting(tiny, tmp_path, rank, action, blame):
    env = inject(tmp_path, on_step(rank, action))
    with Server(tiny.folder, "-tp", 2, "--step-timeout", 5, env=env) as server:
        status, reply = server.ready().call("/v1/completions", {"prompt": "a"})
        assert status == 503 and re.search(blame, reply["error"]["message"])
        assert server.wait() == 70


def test_a_wedged_gil_ends_with_every_stack(tiny, tmp_path):
    env = inject(tmp_path, on_step(0, "import ctypes; ctypes.PyDLL(None).sleep(1000)"))
    with Server(tiny.folder, "-tp", 2, "--step-timeout", 4, env=env) as server:
        worker = server.ready().worker(1)
        time.sleep(3)  # for the watchdog to be set to the step's deadline
        with pytest.raises(OSError):
            server.call("/v1/completions", {"prompt": "a"})
        assert server.wait() == 1
        assert "sitecustomize.py" in server.log
        assert_all_gone([worker])


def test_slow_work_that_progresses_outlasts_both_deadlines(tiny, tmp_path):
    slow = """
        from aioinfer.models.decoder import DecoderLayer
        from aioinfer.layers.weights import Weights
        before(DecoderLayer, "__call__")(lambda *_: time.sleep(1.3))
        before(Weights, "read")(lambda *_: time.sleep(0.25))
        before(Weights, "matrix")(lambda *_: time.sleep(0.25))
    """
    flags = ["--step-timeout", 5, "--startup-timeout", 5]
    with Server(tiny.folder, *flags, env=inject(tmp_path, slow)) as server:
        server.ready()
        start = time.monotonic()
        server.complete("a", max_tokens=1)
        assert time.monotonic() - start > 5
        assert float(server.await_log(r"Loading weights: ([\d.]+) s")[1]) > 5
        assert server.call("/health")[0] == 200


def test_a_download_outlasts_the_deadline(tiny, tmp_path):
    hub, weights = MockHub(), (tiny.folder / "model.safetensors").stat().st_size
    hub.publish(tiny.folder)
    hub.seconds_per_piece = 8 / (weights >> 15)
    # The client reports each 10 MiB, which is more than these weights.
    small_pieces = """
        from huggingface_hub import constants
        constants.DOWNLOAD_CHUNK_SIZE = 1 << 14
    """
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
    env |= inject(tmp_path, small_pieces) | {"HF_HUB_CACHE": str(tmp_path / "cache")}
    with ExitStack() as stack:
        stack.callback(hub.stop)
        server = stack.enter_context(Server(NAME, "-tp", 2, "--startup-timeout", 5, env=env))
        assert server.ready().call("/health")[0] == 200
        assert max(map(float, re.findall(r"Downloading: ([\d.]+) s", server.log))) > 5


def test_a_start_that_hangs_names_the_rank_and_the_phase(tiny, tmp_path):
    stuck = """
        from aioinfer.layers.weights import Weights
        before(Weights, "read")(lambda *_: RANK == 1 and hang())
    """
    with Server(
        tiny.folder, "-tp", 2, "--startup-timeout", 10, env=inject(tmp_path, stuck)
    ) as server:

        def phases():
            status, health = server.call("/health")
            assert status == 503
            return [rank["phase"] for rank in health["ranks"]]

        wait_for(lambda: phases() == ["loading weights"] * 2)
        assert server.call("/v1/completions", {"prompt": "a"})[0] == 503
        assert server.wait() == 70
        assert re.search(r"rank 1 \(pid \d+\) is stuck while loading weights", server.log)


@pytest.mark.skipif(os.geteuid() != 0, reason="a PID namespace needs root")
@pytest.mark.parametrize(
    ("target", "number", "code"),
    [
        (0, signal.SIGTERM, 0),
        (0, signal.SIGKILL, None),
        (1, signal.SIGABRT, 70),
        (1, signal.SIGSTOP, 70),
    ],
)
def test_as_pid_1(tiny, target, number, code):
    launcher = ["unshare", "--pid", "--fork", "--mount-proc"]
    flags = ["-tp", 2, "--step-timeout", 5, "--shutdown-timeout", 0.5]
    with Server(tiny.folder, *flags, launcher=launcher) as server:
        stream = running_stream(server)
        ranks = [psutil.Process(server.pid).children()[0], server.worker(1)]
        ranks[target].send_signal(number)
        status = server.wait()
        if code is not None:
            assert status == code
            assert "error" in list(stream)[-1]
        assert_all_gone(ranks)
