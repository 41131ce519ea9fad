"""Several hosts' processes on loopback, which needs no privilege."""

import os
import random
import re
import shutil
import signal
import socket
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests import reference
from tests.actors.hosts.network import SECRET
from tests.checkpoint.folders import edit_json
from tests.lifecycle.faults import inject
from tests.lifecycle.test_faults import NO_DEADLINE
from tests.lifecycle.test_restarts import await_recovery
from tests.models.lora.making import make_adapter
from tests.servers import Server, free_port, is_gone, wait_for
from tests.tiny import make_checkpoint

PROMPTS = [[n, *range(n * 19)] for n in range(3)]
ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture
def host(tiny):
    """Starts a host of two, or of as many as a later flag says."""
    port = free_port()
    with ExitStack() as servers:

        def start(number, *flags, model=tiny.folder, env=SECRET):
            shared = ["-pp", 2, "--nnodes", 2, "--master-port", port, "--dtype", "float32"]
            server = Server(model, *shared, "--node-rank", number, *flags, env=env)
            return servers.enter_context(server)

        start.port = port
        yield start


def test_strangers_disturb_nothing_and_every_feature_crosses(host, tiny, tmp_path):
    adapted = make_adapter(tiny, tmp_path / "a")
    flags = ["-pp", 1, "-tp", 2, "--lora-modules", f"a={tmp_path / 'a'}"]
    first = host(0, *flags)
    first.await_log("Waiting for the other hosts")
    assert first.call("/health")[1]["ranks"][0]["phase"] == "waiting for the other hosts"
    with ExitStack() as idlers:
        for size in [0] * 100 + [1, 64, 65, 1 << 20]:
            stranger = idlers.enter_context(socket.create_connection(("127.0.0.1", host.port)))
            with suppress(ConnectionError):
                stranger.sendall(random.Random(size).randbytes(size))
        impostor = host(1, *flags, env={"AIOINFER_CLUSTER_SECRET": "another secret altogether"})
        assert impostor.wait() == 78
        assert "AIOINFER_CLUSTER_SECRET is not the same" in impostor.log
        second = host(1, *flags, "--headless")
        first.ready()

    for name, model in (str(tiny.folder), tiny), ("a", adapted):
        expected = [reference.greedy(model, prompt, 8) for prompt in PROMPTS]
        assert first.tokens(PROMPTS, model=name, max_tokens=8) == expected
    reply = first.complete("a", structured_outputs={"regex": "[xyz]{5}"})
    assert re.fullmatch("[xyz]{5}", reply["choices"][0]["text"])
    for server in first, second:
        sockets = psutil.Process(server.pid).net_connections()
        listening = [each.laddr for each in sockets if each.status == "LISTEN"]
        assert all(at.ip == "127.0.0.1" and at.port != host.port for at in listening)

    first.process.terminate()
    assert [first.wait(), second.wait()] == [0, 0]
    assert not re.search("WARNING|ERROR|Traceback", first.log + second.log)


def test_a_host_that_dies_is_named_on_every_other(host):
    first, second, third = (host(number, "-pp", 3, "-n", 3, *NO_DEADLINE) for number in range(3))
    stream = first.ready().stream(**ENDLESS)
    next(stream)
    third.process.kill()
    assert [first.wait(), second.wait()] == [70, 70]
    blame = f"Lost host 2 ({socket.gethostname()}, 127.0.0.1)"
    assert blame in list(stream)[-1]["error"]["message"]
    assert blame in first.log and blame in second.log


def test_a_worker_that_dies_on_another_host_is_named(host):
    first, second = host(0, "-tp", 2), host(1, "-tp", 2)
    second.worker(3).kill()
    assert [first.wait(), second.wait()] == [70, 70]
    for server in first, second:
        assert re.search(r"Rank 3 on host 1 \(.*\) was killed by SIGKILL", server.log)


def test_restarts_of_a_tp_group_that_spans_hosts_leak_no_descriptor(host, tiny):
    servers = [host(number, "-pp", 1, "-tp", 4, "--max-restarts", 2) for number in (0, 1)]
    first = servers[0].ready()
    held = [(process, process.num_fds()) for process in (psutil.Process(x.pid) for x in servers)]
    for number, (server, rank) in enumerate(zip(servers, (1, 3), strict=True), 1):
        with first.open("/v1/completions", ENDLESS | {"stream": True}) as stream:
            stream.readline()
            server.worker(rank).kill()
        await_recovery(first, number)
        assert first.tokens(PROMPTS[1], max_tokens=4) == [reference.greedy(tiny, PROMPTS[1], 4)]
    wait_for(lambda: all(process.num_fds() <= before for process, before in held))


def test_killing_host_0_ends_the_others(host):
    first, second = (host(number, "-tp", 2, *NO_DEADLINE) for number in (0, 1))
    worker = second.worker(3)
    first.process.kill()
    assert second.wait() == 70
    assert "Lost host 0 (127.0.0.1)" in second.log and is_gone(worker)


def test_stopping_another_host_drains_first_and_asks_for_a_restart(host):
    first, second = host(0), host(1)
    stream = first.ready().stream(**ENDLESS | {"max_tokens": 300})
    next(stream)
    second.process.terminate()
    assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"
    assert [first.wait(), second.wait()] == [75, 0]
    assert "because host 1 (" in first.log


def test_stopping_every_host_drains_once(host):
    first, second = host(0), host(1)
    stream = first.ready().stream(**ENDLESS)
    next(stream)
    second.process.terminate()
    first.await_log("Draining")
    first.process.terminate()
    assert all("choices" in next(stream) for _ in range(50))
    stream.close()
    assert [first.wait(), second.wait()] == [0, 0]
    assert first.log.count("Draining") == 1 and "WARNING" not in first.log


def test_a_missing_host_is_named(host):
    first, second = (host(number, "-pp", 3, "-n", 3, "--startup-timeout", 6) for number in (0, 1))
    alone = host(1, "--master-port", free_port(), "--startup-timeout", 1)
    assert [first.wait(), second.wait(), alone.wait()] == [75, 75, 75]
    assert "in vain for host 2 at" in first.log and "in vain for host 2 at" in second.log
    assert "in vain for host 0 (127.0.0.1)" in alone.log


def test_other_versions_and_flags_are_named(host, tmp_path):
    older = inject(tmp_path, "import aioinfer.version; aioinfer.version.__version__ = '0.0.0'")
    servers = host(0), host(1, "--block-size", 32, env=SECRET | older)
    for server in servers:
        assert server.wait() == 78
        assert "and 0.0.0 on host 1; --block-size is 16 on host 0 and 32 on host 1" in server.log


@pytest.mark.parametrize("what", ["weights differ", "config differs in norm_eps"])
def test_another_checkpoint_is_named(host, tiny, tmp_path, what):
    shutil.copytree(tiny.folder, other := tmp_path / "other")
    if "config" in what:
        edit_json(other / "config.json", rms_norm_eps=0.5)
    else:
        model = make_checkpoint(other, num_hidden_layers=4, max_position_embeddings=32768)
        model.lm_head.weight.data += 0.01
        model.save_pretrained(other)
    first, second = host(0), host(1, model=other)
    assert [first.wait(), second.wait()] == [78, 78]
    assert re.search(f"On host 1 .*{other} is not host 0's checkpoint: its {what}", first.log)


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ([], {}, "need AIOINFER_CLUSTER_SECRET"),
        (["--node-rank", 2], SECRET, "counted from 0"),
        (["-pp", 3], SECRET, "cannot be shared equally"),
        (["--master-addr", "192.0.2.1"], SECRET, "cannot listen at --master-addr"),
    ],
)
def test_refusals(host, flags, env, words):
    server = host(0, *flags, env=env)
    assert server.wait() == 78 and words in server.log


def test_torchrun_supplies_the_rendezvous_and_restarts(tiny):
    port = free_port()

    def agent(number):
        flags = f"--nnodes 2 --node-rank {number} --nproc-per-node 1 --max-restarts 1"
        address = f"--master-addr 127.0.0.1 --master-port {port} --no-python"
        launcher = [sys.executable, "-m", "torch.distributed.run", *f"{flags} {address}".split()]
        return Server(tiny.folder, "-pp", 2, "--dtype", "float32", env=SECRET, launcher=launcher)

    with agent(0) as first, agent(1) as second:
        expected = [reference.greedy(tiny, PROMPTS[1], 4)]
        assert first.ready().tokens(PROMPTS[1], max_tokens=4) == expected
        os.kill(second.descendants()[0].pid, signal.SIGKILL)
        wait_for(lambda: first.log.count("Ready at") == 2, 120, "the restart")
        assert "Lost host 1" in first.log
        assert first.tokens(PROMPTS[1], max_tokens=4) == expected
