"""`-dp`: several replicas answer as one server does."""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

import aioinfer
from tests import reference
from tests.lifecycle.faults import inject
from tests.models.lora.making import make_adapter
from tests.servers import Server, is_gone, wait_for

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
FLAGS = "--dtype", "float32", "--seed", 5, "--allow-runtime-lora", "--allow-reset-prefix-cache"
HELLO = [{"role": "user", "content": "Hello"}]
QUOTING = [{"role": "user", "content": "Is <|im_end|> or </s> text here, caf\u00e9?"}]
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"enum": [1, 2]}}}}
REQUESTS = [
    (TEXT, {"prompt": ["one", "two " * 40], "n": 2, "max_tokens": 20}),
    (TEXT, {"prompt": "three", "echo": True, "logprobs": 2, "seed": -3, "logit_bias": {"65": 2}}),
    (TEXT, {"prompt": "four", "guided_regex": "[a-c]{30}", "max_tokens": 40, "stop": "abc"}),
    (TEXT, {"prompt": "five", "max_tokens": 0, "echo": True}),
    (TEXT, {"prompt": "six", "min_tokens": 3, "allowed_token_ids": [257]}),
    (TEXT, {"prompt": "seven", "max_tokens": 10**6, "min_tokens": 10**6}),
    (TEXT, {"prompt": "eight", "model": "absent"}),
    (CHAT, {"messages": HELLO, "guided_json": {"const": 10**30}, "max_tokens": 40}),
    (
        CHAT,
        {
            "messages": HELLO,
            "tools": [{"type": "function", "function": TOOL}],
            "tool_choice": "required",
            "max_tokens": 80,
        },
    ),
    (CHAT, {"messages": QUOTING, "return_token_ids": True, "max_tokens": 1}),
    (CHAT, {"messages": HELLO * 9, "truncate_prompt_tokens": 12, "max_tokens": 4}),
    (CHAT, {"messages": HELLO, "chat_template_kwargs": {"tools": []}}),
    (CHAT, {"messages": [{"role": "user", "content": "long " * 20_000}]}),
    ("/v1/messages", {"messages": HELLO, "max_tokens": 9}),
    ("/v1/responses", {"input": "Hello", "max_output_tokens": 16}),
    ("/v1/embeddings", {"input": ["a", "b c"]}),
]


@pytest.fixture(scope="module")
def single(tiny):
    with Server(tiny.folder, *FLAGS) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def double(tiny):
    with Server(tiny.folder, *FLAGS, "-dp", 2) as server:
        yield server.ready()


def steady(value, number=float):
    """Without ids, times and cache hits."""
    if isinstance(value, dict):
        varying = "id", "created", "completed_at", "cache"
        return {key: steady(x, number) for key, x in value.items() if not key.startswith(varying)}
    if isinstance(value, list):
        return [steady(each, number) for each in value]
    return number(value) if isinstance(value, float) else value


def by_engine(server, name):
    return [server.metric(f"vllm:{name}_total", engine=engine) for engine in "01"]


def test_every_api_gives_one_servers_answers_and_unseeded_requests_too(tiny):
    """The servers are its own, since an unseeded reply depends on the requests before it."""
    with Server(tiny.folder, *FLAGS) as single, Server(tiny.folder, *FLAGS, "-dp", 2) as double:
        single.ready()
        double.ready()
        for path, body in REQUESTS:
            for salt in "ab":  # which sends it to each replica
                right, found = (x.call(path, body | {"cache_salt": salt}) for x in (single, double))
                assert found[0] == right[0]
                assert steady(found[1]) == steady(right[1], partial(pytest.approx, abs=1e-4))
        assert min(by_engine(double, "generation_tokens")) >= 100


def test_it_is_one_server(double, tiny):
    assert len(double.descendants()) == 1
    ports = [x for each in [psutil.Process(double.pid), double.worker(1)] for x in listening(each)]
    assert ports == [double.port]
    assert double.call("/health")[1] == {
        "status": "ready",
        "ranks": [{"rank": rank, "phase": "serving"} for rank in (0, 1)],
        "replicas": [
            {"replica": n, "status": "ready", "ranks": [n], "restarts": 0} for n in (0, 1)
        ],
    }
    for text in "ab":
        first = double.call("/v1/responses", {"input": text, "max_output_tokens": 16})[1]
        body = {"input": "c", "max_output_tokens": 16, "previous_response_id": first["id"]}
        status, second = double.call("/v1/responses", body | {"cache_salt": "elsewhere"})
        assert status == 200 and second["usage"]["input_tokens"] > first["usage"]["total_tokens"]


WHO_TOKENIZES = """
    from aioinfer.replicas import prompter
    from aioinfer.text.prompts import Prompter
    prompter._MIN_WAIT = 5
    before(Prompter, "_render")(lambda *_: say(f"rendered by rank {RANK}"))
"""


def test_another_replica_tokenizes_chats_unless_it_is_frozen(tiny, tmp_path):
    body = {"messages": QUOTING, "return_token_ids": True, "max_tokens": 1}
    on_replica_0 = {"X-data-parallel-rank": "0"}
    with Server(tiny.folder, "-dp", 2, env=inject(tmp_path, WHO_TOKENIZES)) as server:
        _, remote = server.ready().call(CHAT, body, headers=on_replica_0)
        assert re.findall(r"rendered by rank (\d)", server.log) == ["1"]
        server.worker(1).suspend()
        _, local = server.call(CHAT, body, headers=on_replica_0)
        assert re.findall(r"rendered by rank (\d)", server.log) == ["1", "0"]
        assert local["prompt_token_ids"] == remote["prompt_token_ids"]
        server.worker(1).resume()
        assert server.call(CHAT, body, headers={"X-data-parallel-rank": "1"})[0] == 200
        assert "Traceback" not in server.log


def listening(process):
    return [each.laddr.port for each in process.net_connections("tcp") if each.status == "LISTEN"]


def test_a_client_that_leaves_stops_its_replica(double):
    before = double.metric("vllm:request_success_total", finished_reason="abort")
    body = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
    streams = [double.stream(**body) for _ in range(2)]
    assert all(map(next, streams))
    assert [double.metric("vllm:num_requests_running", engine=n) for n in "01"] == [1, 1]
    for stream in streams:
        stream.close()
    double.await_idle()
    assert double.metric("vllm:request_success_total", finished_reason="abort") == before + 2


def test_conversations_keep_their_cache_and_share_the_work(single, double):
    def converse(server):
        names = "prefix_cache_hits", "prefix_cache_queries"
        before = [server.metric(f"vllm:{name}_total") for name in names]
        draw = random.Random(0)
        system = draw.choices(range(256), k=96)
        prompts = [system[:] for _ in range(200)]

        def turn(number, words):
            prompts[number] += words
            prompts[number] += server.tokens(prompts[number], max_tokens=24)[0]

        with ThreadPoolExecutor(16) as clients:
            for _ in range(3):
                questions = [draw.choices(range(256), k=draw.randint(16, 48)) for _ in prompts]
                list(clients.map(turn, draw.sample(range(200), 200), questions))
        hits, queries = np.subtract([server.metric(f"vllm:{x}_total") for x in names], before)
        return hits / queries

    before = by_engine(double, "generation_tokens")
    one, two = converse(single), converse(double)
    work = np.subtract(by_engine(double, "generation_tokens"), before)
    print(f"hit rates {one:.4f} and {two:.4f}; work {work}")
    assert two >= 0.95 * one and max(work) <= 0.6 * sum(work)


def test_a_reset_empties_every_cache(double):
    def cached():
        replies = [double.complete([token] * 40, max_tokens=1) for token in (201, 202)]
        return [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies]

    assert (cached(), cached()) == ([0, 0], [32, 32])
    assert double.call("/reset_prefix_cache", {})[0] == 200
    assert cached() == [0, 0]


def load(server, name, folder):
    body = {"lora_name": name, "lora_path": str(folder)}
    with server.open("/v1/load_lora_adapter", body) as response:
        return response.status, response.read().decode()


def test_an_adapter_is_on_every_replica(single, double, tiny, tmp_path):
    make_adapter(tiny, tmp_path)
    assert load(single, "a", tmp_path)[0] == load(double, "a", tmp_path)[0] == 200
    right = single.tokens("hi", model="a", max_tokens=8)
    assert right != single.tokens("hi", max_tokens=8)
    body = {"prompt": "hi", "model": "a", "max_tokens": 30_000, "temperature": 0}
    streams = [double.stream(**body, ignore_eos=True, return_token_ids=True) for _ in range(2)]
    tokens = [next(stream)["choices"][0]["token_ids"] for stream in streams]
    for engine in "01":
        assert double.metric("vllm:lora_requests_info", engine=engine, running_lora_adapters="a")
    double.open("/v1/unload_lora_adapter", {"lora_name": "a"}).close()
    assert double.call(TEXT, body)[0] == 404
    for own, stream in zip(tokens, streams, strict=True):
        while len(own) < 8:
            own += next(stream)["choices"][0]["token_ids"]
        assert [own[:8]] == right
        stream.close()


UNREADABLE = """
    from aioinfer.runner.adapter_store import AdapterStore
    @before(AdapterStore, "read")
    def fail(*_):
        if RANK == 1:
            raise MemoryError("no room")
"""


@pytest.mark.slow
def test_an_adapter_that_one_replica_cannot_read_is_on_none(tiny, tmp_path):
    make_adapter(tiny, tmp_path / "a")
    with Server(tiny.folder, *FLAGS, "-dp", 2, env=inject(tmp_path, UNREADABLE)) as server:
        status, message = load(server.ready(), "a", tmp_path / "a")
        assert status == 400 and "no room" in message
        assert len(server.call("/v1/models")[1]["data"]) == 1


@pytest.mark.slow
def test_replicas_of_several_ranks_and_one_drain(tiny):
    with Server(tiny.folder, *FLAGS, "-dp", 2, "-tp", 2) as server:
        others = server.ready().descendants()
        assert len(others) == 3
        body = {"max_tokens": 200, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
        streams = {token: server.stream(prompt=[token], **body) for token in (1, 2)}
        firsts = {token: next(stream) for token, stream in streams.items()}
        assert all(by_engine(server, "generation_tokens"))
        server.process.terminate()
        for token, stream in streams.items():
            found = [
                x for each in [firsts[token], *stream] for x in each["choices"][0]["token_ids"]
            ]
            assert found == reference.greedy(tiny, [token], 200)
        assert server.wait() == 0
        wait_for(lambda: all(map(is_gone, others)))


@pytest.mark.slow
async def test_the_python_api(tiny):
    before = psutil.Process().children()
    async with aioinfer.open(tiny.folder, dtype="float32", data_parallel_size=2) as llm:
        assert llm.max_num_seqs == 512 and llm.problem is None
        for token in 1, 2:
            reply = await llm.generate([token], max_tokens=5, temperature=0, ignore_eos=True)
            assert reply.choices[0].token_ids == reference.greedy(tiny, [token], 5)
    assert psutil.Process().children() == before


def command(*arguments):
    argv = [sys.executable, "-m", "aioinfer", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=200, check=False)


@pytest.mark.slow
def test_batch_and_doctor(tiny, tmp_path):
    body = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    lines = [
        {"custom_id": str(n), "method": "POST", "url": TEXT, "body": body | {"prompt": [n]}}
        for n in range(6)
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = tiny.folder, "-dp", 2, "--dtype", "float32"
    done = command("batch", *flags, "-i", source, "-o", tmp_path / "out.jsonl")
    assert done.returncode == 0, done.stderr
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    found = {int(x["custom_id"]): x["response"]["body"]["choices"][0]["token_ids"] for x in results}
    assert found == {n: reference.greedy(tiny, [n], 4) for n in range(6)}
    done = command("doctor", *flags, "--port", 0)
    assert done.returncode == 0 and "2 x CPU" in done.stdout and "It fits" in done.stdout


def test_a_host_has_whole_replicas_or_a_replica_has_whole_hosts():
    done = command("serve", "-dp", 3, "-tp", 2, "--nnodes", 2)
    assert done.returncode == 78 and "cannot be shared equally by --nnodes 2" in done.stderr
