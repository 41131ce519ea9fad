"""`--max-restarts`: a worker fails, and every request gets the reply that it would have had."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import aioinfer
from tests import reference
from tests.lifecycle.faults import StartGate, inject
from tests.models.lora.making import make_adapter
from tests.multimodal.making import SeeingModel, picture, user
from tests.servers import Server, is_gone, wait_for

pytestmark = pytest.mark.slow

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
FLAGS = "--dtype", "float32", "--max-num-batched-tokens", 32, "--max-restarts", 3
LONG = {"max_tokens": 300, "ignore_eos": True, "return_token_ids": True, "seed": 1}
NGRAM = "-sc", '{"method": "ngram", "prompt_lookup_min": 1}'


def replies(server, requests, meanwhile=lambda: None, on_comment=lambda: None):
    """Each choice's tokens and scores, as streamed. `meanwhile` comes once all are under way."""

    def read(path, body):
        choices = {}
        with server.open(path, body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b":"):
                    on_comment()
                if line.startswith(b"data: {"):
                    for part in json.loads(line[6:])["choices"]:
                        tokens, scores = choices.setdefault(part["index"], ([], []))
                        tokens += part.get("token_ids") or ()
                        scores += (part["logprobs"] or {}).get("token_logprobs") or ()
                        begun.update([id(body)] * bool(tokens))
        assert line == b"\n"
        return [choices[index] for index in sorted(choices)]

    begun = set()
    with ThreadPoolExecutor(len(requests)) as clients:
        reading = [clients.submit(read, *each) for each in requests]
        wait_for(lambda: len(begun) == len(requests) or any(x.done() for x in reading))
        meanwhile()
        return [choice for each in reading for choice in each.result()]


def assert_same(found, right):
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in right]
    for (_, scores), (_, expected) in zip(found, right, strict=True):
        assert scores == pytest.approx(expected, abs=1e-3)


def await_recovery(server, number):
    wait_for(lambda: server.log.count("Recovered in") == number or server.process.poll(), 120)
    assert server.call("/health")[1]["status"] == "ready"


@pytest.mark.parametrize("ranks", ["-tp 2", "-pp 2", "-tp 2 -pp 2"])
def test_a_killed_and_then_a_frozen_worker_change_no_reply(tiny, tmp_path, ranks):
    make_adapter(tiny, tmp_path / "a")
    requests = [
        (TEXT, LONG | {"prompt": "one", "n": 3, "logprobs": 0, "presence_penalty": 0.5}),
        (TEXT, LONG | {"prompt": "two " * 30, "model": "a", "temperature": 0}),
        (TEXT, LONG | {"prompt": "three", "guided_regex": "[a-f]{400}"}),
        (TEXT, LONG | {"prompt": "four", "allowed_token_ids": [65, 66], "temperature": 0}),
    ]
    flags = *FLAGS, *NGRAM, *ranks.split(), "--lora-modules", f"a={tmp_path / 'a'}"
    gate, kept_alive = StartGate(tmp_path), threading.Event()
    with Server(tiny.folder, *flags, "--step-timeout", 8, env=gate.env) as server:
        right = replies(server.ready(), requests)
        first = psutil.Process(server.pid)
        for number, harm in enumerate(["kill", "suspend"], 1):
            victim, descriptors = server.worker(1), first.num_fds()

            def strike():
                with gate.closed():
                    getattr(victim, harm)()  # noqa: B023
                    wait_for(lambda: server.call("/health")[1]["status"] == "recovering")
                    kept_alive.clear()
                    wait_for(kept_alive.is_set, what="a keep-alive comment")
                    status, health = server.call("/health")
                assert (status, health["at_fault"]) == (503, [1]) and "ank 1" in health["problem"]
                assert server.tokens([1, 2], max_tokens=3) == [reference.greedy(tiny, [1, 2], 3)]

            assert_same(replies(server, requests, strike, kept_alive.set), right)
            await_recovery(server, number)
            assert is_gone(victim)
            assert server.metric("aioinfer:restarts_total") == number
            server.await_idle()
            wait_for(lambda: first.num_fds() <= descriptors, what="descriptors")  # noqa: B023
        server.process.terminate()
        assert server.wait() == 0


def test_the_old_kv_cache_is_given_back(tiny):
    with Server(tiny.folder, *FLAGS, "-pp", 2, "--kv-cache-memory-bytes", "2G") as server:
        first = psutil.Process(server.ready().pid)
        before = first.memory_info().data
        server.worker(1).kill()
        await_recovery(server, 1)
        assert first.memory_info().data < before + 1e9


def test_images_and_recurrent_states_are_computed_again(tmp_path):
    SeeingModel(tmp_path, "qwen3.5")
    requests = [(CHAT, LONG | {"messages": [user(picture(56, 30), "Say")], "n": 2})]
    with Server(tmp_path, *FLAGS, *NGRAM, "-tp", 2) as server:
        right = replies(server.ready(), requests)
        assert_same(replies(server, requests, server.worker(1).kill), right)
        await_recovery(server, 1)


POISON = """
    from aioinfer.runner.model_runner import ModelRunner
    @before(ModelRunner, "forward")
    def die(runner, step, read):
        if RANK and any(each.length == 77 for each in step.admitted):
            os.abort()
        if not RANK and any(each.length == 66 for each in step.admitted):
            raise RuntimeError("the device is gone")
"""


def test_a_request_that_kills_ranks_fails_alone_and_restarts_are_limited(tiny, tmp_path):
    with Server(tiny.folder, *FLAGS, "-tp", 2, env=inject(tmp_path, POISON)) as server:
        requests = [(TEXT, LONG | {"prompt": "innocent"})]
        right = replies(server.ready(), requests)

        def poison():
            status, reply = server.call(TEXT, {"prompt": [1] * 77})
            assert (status, reply["error"]["code"]) == (400, "rank_failure")

        assert_same(replies(server, requests, poison), right)
        await_recovery(server, 3)
        server.worker(1).kill()
        assert server.wait() == 70
        assert "3 restarts within 3600 s" in server.log


def test_a_failure_of_rank_0_is_the_end(tiny, tmp_path):
    with Server(tiny.folder, *FLAGS, "-tp", 2, env=inject(tmp_path, POISON)) as server:
        assert server.ready().call(TEXT, {"prompt": [1] * 66})[0] == 503
        assert server.wait() == 70
        assert "Replacing" not in server.log


def test_a_restart_that_hangs_is_the_end(tiny, tmp_path):
    env = inject(tmp_path, f"if RANK and os.path.exists('{tmp_path}/broken'): hang()")
    with Server(tiny.folder, *FLAGS, "-pp", 2, "--startup-timeout", 20, env=env) as server:
        worker = server.ready().worker(1)
        (tmp_path / "broken").touch()
        worker.kill()
        assert server.wait() == 70
        assert "The restart has failed" in server.log


def test_an_adapter_whose_file_has_changed_is_withdrawn(tiny, tmp_path):
    make_adapter(tiny, tmp_path / "a")
    with Server(tiny.folder, *FLAGS, "-pp", 2, "--lora-modules", f"a={tmp_path / 'a'}") as server:
        worker = server.ready().worker(1)
        make_adapter(tiny, tmp_path / "a", seed=1)
        worker.kill()
        await_recovery(server, 1)
        assert server.call(TEXT, {"prompt": "a", "model": "a"})[0] == 404
        assert server.tokens([1, 2], max_tokens=3) == [reference.greedy(tiny, [1, 2], 3)]


async def test_the_python_api(tiny):
    before = psutil.Process().children()
    flags = {"dtype": "float32", "pipeline_parallel_size": 2, "max_restarts": 1}
    async with aioinfer.open(tiny.folder, **flags) as llm:
        right = await llm.generate("a", max_tokens=50, seed=1)
        [worker] = set(psutil.Process().children()) - set(before)
        worker.kill()
        assert (
            await asyncio.wait_for(llm.generate("a", max_tokens=50, seed=1), 120)
        ).text == right.text
