"""Hosts with a real network between them: alone, and together with replicas and restarts."""

import re
import shutil
from contextlib import ExitStack

import pytest

from tests import reference
from tests.actors.hosts.network import address_of, network_of
from tests.checkpoint.folders import edit_json
from tests.lifecycle.test_restarts import LONG, TEXT, assert_same, replies
from tests.models.lora.making import make_adapter
from tests.servers import Server, is_gone, wait_for

PROMPTS = [[n, *range(n * 19)] for n in range(3)]
REQUESTS = [
    (TEXT, LONG | {"prompt": text, "max_tokens": 40, **fields})
    for fields in [{"n": 2, "logprobs": 0}, {"model": "a", "temperature": 0}]
    for text in ("one", "two")
]


class Hosts:
    """Starts the hosts of one command. The test then runs on host 0."""

    def __init__(self, undo, tiny, folder):
        self._undo = undo
        self._tiny = tiny
        self._folder = folder

    def start_all(self, count, flags):
        self._adapted = make_adapter(self._tiny, self._folder / "a")
        self._flags = [*flags.split(), "-n", count, "--master-addr", address_of(0)]
        self._flags += ["--dtype", "float32", "--lora-modules", f"a={self._folder / 'a'}"]
        self.network = self._undo.enter_context(network_of(count, self._folder))
        servers = [self.start(number) for number in range(count)]
        self._undo.enter_context(self.network.client_on(0))
        servers[0].ready()
        return servers

    def start(self, number, *flags, model=None):
        arguments = [model or self._tiny.folder, *self._flags, "--node-rank", number, *flags]
        return self._undo.enter_context(Server(*arguments, env=self.network.environment(number)))

    def check_replicas(self, first, count=1):
        """Each replica equals transformers, and with the adapter PEFT."""
        body = {"prompt": PROMPTS, "max_tokens": 8, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        for name, model in (str(self._tiny.folder), self._tiny), ("a", self._adapted):
            expected = [reference.greedy(model, prompt, 8) for prompt in PROMPTS]
            for replica in map(str, range(count)):
                labels = {"engine": replica} if count > 1 else {}
                before = first.metric("vllm:generation_tokens_total", **labels)
                headers = {"X-data-parallel-rank": replica}
                _, reply = first.call(TEXT, body | {"model": name}, headers=headers)
                assert [choice["token_ids"] for choice in reply["choices"]] == expected
                assert first.metric("vllm:generation_tokens_total", **labels) > before


@pytest.fixture
def hosts(tiny, tmp_path):
    with ExitStack() as undo:
        yield Hosts(undo, tiny, tmp_path)


def await_health(first, restarts):
    def is_healed():
        assert first.process.poll() is None
        health = first.call("/health")[1]
        return health.get("restarts") == restarts and "problem" not in health

    wait_for(is_healed, 120, "the recovery")


def stop(servers):
    servers[0].process.terminate()
    assert [server.wait() for server in servers] == [0] * len(servers)
    assert not any("Traceback" in server.log for server in servers)


@pytest.mark.slow
def test_another_hosts_worker_is_replaced_and_a_partition_ends_both(hosts):
    first, second = hosts.start_all(2, "-tp 2 -pp 2 --max-restarts 5 --step-timeout 8")
    hosts.check_replicas(first)
    assert "through cable" in second.log
    right = replies(first, REQUESTS)
    for number, harm in enumerate(["kill", "suspend"], 1):
        victim = second.worker(3)
        assert_same(replies(first, REQUESTS, getattr(victim, harm)), right)
        await_health(first, number)
        assert is_gone(victim)
    assert re.search(r"Rank 3 on host 1 \(.*\) was killed by SIGKILL", first.log)

    workers = first.descendants() + second.descendants()
    with first.open(TEXT, LONG | {"prompt": "a", "max_tokens": 30_000, "stream": True}) as stream:
        stream.readline()
        hosts.network.cut(1)
        assert f"{address_of(1)}) are not answering (cut off" in stream.read().decode()
    assert [first.wait(), second.wait()] == [70, 70]
    assert re.search(r"No progress for [89] s: ranks 2, 3 on host 1 \(", first.log)
    assert re.search(rf"Nothing came from host 0 \({address_of(0)}\) for [89] s", second.log)
    assert len(workers) == 2 and all(map(is_gone, workers))


@pytest.mark.slow
def test_replicas_on_two_hosts_outlive_a_process_and_a_host(hosts, tiny, tmp_path):
    flags = "-dp 4 --max-restarts 3 --step-timeout 8 --log-level debug"
    first, second = hosts.start_all(2, flags)
    hosts.check_replicas(first, 4)
    pids = [first.pid, first.worker(1).pid, second.pid, second.worker(3).pid]
    assert re.findall(r"Rank (\d) is process (\d+)", first.log) == [
        (str(rank), str(pid)) for rank, pid in enumerate(pids)
    ]
    right = replies(first, REQUESTS)

    assert_same(replies(first, REQUESTS, second.worker(3).kill), right)
    await_health(first, 1)
    assert f"Rank 3 (pid {pids[3]}) on host 1 was killed by SIGKILL" in first.log

    assert_same(replies(first, REQUESTS, lambda: hosts.network.cut(1)), right)
    assert second.wait() == 70
    wait_for(lambda: first.call("/health")[1]["ranks"][3]["phase"] == "waiting for host 1")
    status, health = first.call("/health")
    assert (status, health["restarts"]) == (200, 2)  # one for the host, whatever it held

    hosts.network.mend(1)
    assert hosts.start(1, "--block-size", 32).wait() == 78
    shutil.copytree(tiny.folder, copy := tmp_path / "copy")
    second = hosts.start(1, model=copy)
    await_health(first, 2)
    hosts.check_replicas(first, 4)
    stop([first, second])


@pytest.mark.slow
def test_a_replica_that_spans_other_hosts_recovers_and_joins_again(hosts, tiny, tmp_path):
    servers = hosts.start_all(4, "-dp 2 -tp 2 -pp 2 --max-restarts 3")
    first = servers[0]
    hosts.check_replicas(first, 2)
    right = replies(first, REQUESTS)

    assert_same(replies(first, REQUESTS, servers[3].worker(7).kill), right)
    await_health(first, 1)
    assert re.search(r"Rank 7 on host 3 \(.*\) was killed by SIGKILL.* Replacing", first.log)

    assert_same(replies(first, REQUESTS, servers[3].process.kill), right)
    assert servers[2].wait() == 70 and "Lost host 3" in servers[2].log
    servers[3] = hosts.start(3)
    servers[2] = hosts.start(2)
    await_health(first, 2)
    hosts.check_replicas(first, 2)

    servers[3].process.terminate()
    assert [server.wait() for server in servers] == [75, 75, 75, 0]
    assert "because host 3 (" in first.log


def test_a_replica_with_another_model_is_named(hosts, tiny, tmp_path):
    first, second = hosts.start_all(2, "-dp 2 --max-restarts 1")
    second.process.kill()
    shutil.copytree(tiny.folder, other := tmp_path / "other")
    edit_json(other / "config.json", rms_norm_eps=0.5)
    impostor = hosts.start(1, model=other)
    assert impostor.wait() == 78
    assert "config of the model, or its drafter's, is not the same on host 1" in impostor.log
    hosts.check_replicas(first)
    stop([first])
