"""A replica fails under `-dp`, and its requests go on elsewhere, token for token."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests import reference
from tests.lifecycle.faults import StartGate, inject
from tests.lifecycle.test_restarts import (
    CHAT,
    FLAGS,
    LONG,
    NGRAM,
    TEXT,
    assert_same,
    await_recovery,
    replies,
)
from tests.models.lora.making import make_adapter
from tests.multimodal.making import SeeingModel, picture, user
from tests.servers import Server, is_gone, wait_for
from tests.text.templates import QWEN
from tests.tiny import make_scripted

pytestmark = pytest.mark.slow

DP = *FLAGS, "-dp", 2


@pytest.mark.parametrize(
    ("ranks", "faults"),
    [
        ("-tp 1", [(1, "kill"), (1, "suspend")]),
        ("-tp 2", [(2, "kill"), (3, "kill"), (1, "kill")]),
    ],
)
def test_no_reply_changes(tiny, tmp_path, ranks, faults):
    make_adapter(tiny, tmp_path / "a")
    requests = [
        (TEXT, LONG | {"prompt": text, **fields})
        for fields in [
            {"n": 3, "logprobs": 0, "presence_penalty": 0.5, "stop": "qq"},
            {"model": "a", "temperature": 0},
            {"guided_regex": "[a-f]{400}"},
        ]
        for text in ("one", "two")
    ]
    flags = *DP, *NGRAM, *ranks.split(), "--lora-modules", f"a={tmp_path / 'a'}"
    gate = StartGate(tmp_path)
    with Server(tiny.folder, *flags, "--step-timeout", 8, env=gate.env) as server:
        right = replies(server.ready(), requests)
        first, processes = psutil.Process(server.pid), len(server.descendants())
        descriptors = first.num_fds()
        for number, (rank, harm) in enumerate(faults, 1):
            victim = server.worker(rank)

            def strike():
                with gate.closed():
                    getattr(victim, harm)()  # noqa: B023
                    wait_for(lambda: "recovering" in str(server.call("/health")[1]["replicas"]))
                    status, health = server.call("/health")
                assert (status, health["at_fault"]) == (200, [rank])  # noqa: B023
                assert f"ank {rank} (pid {victim.pid})" in health["problem"]  # noqa: B023

            assert_same(replies(server, requests, strike), right)
            await_recovery(server, number)
            wait_for(lambda: "problem" not in server.call("/health")[1])
            assert is_gone(victim) and len(server.descendants()) == processes
            assert server.metric("aioinfer:restarts_total") == number
            server.await_idle()
            wait_for(lambda: first.num_fds() <= descriptors, what="descriptors")
        assert_same(replies(server, requests), right)
        assert all(server.metric("vllm:generation_tokens_total", engine=each) for each in "01")
        server.process.terminate()
        assert server.wait() == 0


def dying_once(folder, after_steps):
    return inject(
        folder,
        f"""
        from aioinfer.runner.model_runner import ModelRunner
        steps = []
        @before(ModelRunner, "forward")
        def die(*_):
            if RANK == 1 and os.path.exists("{folder}/armed"):
                steps.append(time.sleep(0.05))
                if len(steps) > {after_steps}:
                    os.remove("{folder}/armed")
                    os.abort()
        """,
    )


def twice(server, folder, path, body):
    """On replica 0, and then on replica 1, which dies with it."""
    right = server.ready().call(path, body | {"cache_salt": "0"})[1]
    (folder / "armed").touch()
    found = server.call(path, body | {"cache_salt": "1"})[1]
    assert server.metric("aioinfer:restarts_total", engine="1") == 1
    assert found["usage"]["completion_tokens"] == right["usage"]["completion_tokens"]
    return found, right


def test_a_tool_call_goes_on_where_it_was_cut(tmp_path):
    pieces = ["<think>", "hm", "</think>", "<tool_call>", '{"name": "f", ', '"arguments": {"a']
    make_scripted(tmp_path, [*pieces, '": 1', "2}}", "</tool_call>"], template=QWEN)
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = {"messages": [user("Go")], "tools": tools, "temperature": 0}
    flags = *DP, "--max-num-batched-tokens", 2048, "--reasoning-parser", "qwen3"
    with Server(tmp_path, *flags, env=dying_once(tmp_path, 7)) as server:
        found, right = twice(server, tmp_path, CHAT, body)
        message = found["choices"][0]["message"]
        assert (message["reasoning"], message["content"]) == ("hm", None)
        assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a": 12}'}
        assert found["usage"] == right["usage"]
        assert server.metric("vllm:generation_tokens_total", engine="0") < 20


def test_a_choice_that_has_yet_to_begin_gets_its_prompts_scores(tiny, tmp_path):
    body = {"prompt": "abc", "n": 3, "max_tokens": 4, "echo": True, "logprobs": 0, "seed": 1}
    with Server(tiny.folder, *DP, "--max-num-seqs", 1, env=dying_once(tmp_path, 6)) as server:
        found, right = twice(server, tmp_path, TEXT, body)
        for ours, theirs in zip(found["choices"], right["choices"], strict=True):
            assert ours["text"] == theirs["text"]
            scores = theirs["logprobs"]["token_logprobs"][1:]
            assert ours["logprobs"]["token_logprobs"][1:] == pytest.approx(scores, abs=1e-4)


def test_images_and_recurrent_states_move_too(tmp_path):
    SeeingModel(tmp_path, "qwen3.5")
    content = user(picture(56, 30), picture(30, 56), "Say")
    body = LONG | {"messages": [content], "max_tokens": 30}
    with Server(tmp_path, *DP, env=dying_once(tmp_path, 12)) as server:
        found, right = twice(server, tmp_path, CHAT, body)
        assert found["choices"] == right["choices"]


def test_so_do_embeddings(tiny, tmp_path):
    with Server(tiny.folder, *DP, env=dying_once(tmp_path, 0)) as server:
        right = server.ready().call("/v1/embeddings", {"input": "a"})[1]
        (tmp_path / "armed").touch()
        assert server.call("/v1/embeddings", {"input": "a"})[1]["data"] == right["data"]
        assert server.metric("aioinfer:restarts_total") == 1


POISON = """
    from aioinfer.runner.model_runner import ModelRunner
    @before(ModelRunner, "forward")
    def die(runner, step, read):
        if RANK % 2 and any(each.length == 77 for each in step.admitted):
            os.abort()
"""


def test_a_request_that_kills_replicas_fails_alone_and_restarts_are_limited(tiny, tmp_path):
    with Server(tiny.folder, *DP, "-pp", 2, env=inject(tmp_path, POISON)) as server:
        requests = [(TEXT, LONG | {"prompt": text}) for text in ("innocent", "too")]
        right = replies(server.ready(), requests)

        def poison():
            status, reply = server.call(TEXT, {"prompt": [1] * 77})
            assert (status, reply["error"]["code"]) == (400, "rank_failure")

        assert_same(replies(server, requests, poison), right)
        wait_for(lambda: "problem" not in server.call("/health")[1], 120)
        server.worker(2).kill()
        assert server.wait() == 70
        assert "3 restarts within 3600 s" in server.log


def test_without_restarts_a_replicas_death_ends_all(tiny):
    with Server(tiny.folder, "-dp", 2, "-tp", 2) as server, ThreadPoolExecutor() as clients:
        others = server.ready().descendants()
        body = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
        calls = [clients.submit(server.call, TEXT, body) for _ in range(2)]
        wait_for(lambda: server.metric("vllm:num_requests_running") == 2)
        server.worker(3).kill()
        for status, reply in (each.result() for each in calls):
            assert status == 503 and "Rank 3 (pid" in reply["error"]["message"]
        assert server.wait() == 70
        wait_for(lambda: all(map(is_gone, others)))


def test_no_replica_outlives_rank_0(tiny):
    with Server(tiny.folder, *DP, "-pp", 2) as server:
        others = server.ready().descendants()
        server.process.kill()
        wait_for(lambda: all(map(is_gone, others)))


SLOW_DOWNLOAD = """
    from aioinfer.replicas import core
    @before(core, "find_weights")
    def download(*_):
        import gc
        from aioinfer.base.progress import Progress
        progress = next(x for x in gc.get_objects() if type(x) is Progress)
        for _ in range(0 if RANK else 250):
            time.sleep(0.1)
            progress.tick()
"""


def test_replicas_wait_for_a_download_that_outlasts_the_deadline(tiny, tmp_path):
    env = inject(tmp_path, SLOW_DOWNLOAD)
    with Server(tiny.folder, *DP, "--startup-timeout", 12, env=env) as server:
        assert server.ready().tokens([1], max_tokens=3) == [reference.greedy(tiny, [1], 3)]
