"""Too many clients, and clients that misbehave. All bounded, and on loopback."""

import asyncio
import json
import re
import socket

import aiohttp
import psutil
import pytest

from tests.lifecycle.faults import StepGate, inject
from tests.servers import Server, wait_for

ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return StepGate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def small(tiny, gate):
    flags = """--max-num-seqs 4 --max-queued-requests 4 --max-queued-tokens 40K --client-timeout 5
        --max-body-bytes 1M --max-num-batched-tokens 16 --max-logprobs 259"""
    with Server(tiny.folder, *flags.split(), env=gate.env) as server:
        yield server.ready()
        server.await_idle()
        assert "Traceback" not in server.log


def connect(server, sent):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(20)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(sent)
    return connection


def post(server, body, length=None):
    data = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n"
    return connect(server, head % (length or len(data)) + data)


def await_queue(server, running, waiting):
    def queue():
        return [server.metric(f"vllm:num_requests_{state}") for state in ("running", "waiting")]

    wait_for(lambda: queue() == [running, waiting], 20, f"{running} running, {waiting} waiting")


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_generation_wherever_it_is(small, stream):
    aborted = small.metric("vllm:request_success_total", finished_reason="abort")
    decoding = post(small, ENDLESS | {"stream": stream, "n": 3})
    await_queue(small, 3, 0)
    prefilling = post(small, {"prompt": [7] * 32_000, "stream": stream})
    await_queue(small, 4, 0)
    queued = post(small, ENDLESS | {"stream": stream})
    await_queue(small, 4, 1)
    for client, remaining in ((queued, 4), (prefilling, 3), (decoding, 0)):
        client.close()
        await_queue(small, remaining, 0)
    assert small.metric("vllm:kv_cache_usage_perc") == 0
    assert small.metric("vllm:request_success_total", finished_reason="abort") == aborted + 5


async def test_ten_times_capacity_gets_429_and_the_accepted_finish(small, gate):
    body = {"prompt": "a", "max_tokens": 600, "ignore_eos": True, "temperature": 0}

    async def ask(session):
        async with session.post(f"{small.url}/v1/completions", json=body) as response:
            reply = await response.json()
            if response.status == 429:
                assert response.headers["Retry-After"] and reply["error"]["message"]
            else:
                assert reply["usage"]["completion_tokens"] == 600
            return response.status

    async with aiohttp.ClientSession() as session:
        with gate.closed():
            answers = asyncio.as_completed([ask(session) for _ in range(80)])
            order = [await next(answers) for _ in range(72)]
        order += [await each for each in answers]
    assert order == [429] * 72 + [200] * 8


def test_the_queue_is_bounded_in_sequences_and_in_tokens(small):
    with post(small, ENDLESS | {"n": 4}):
        await_queue(small, 4, 0)
        assert small.call("/v1/completions", {"prompt": "a", "n": 5})[0] == 429
        with post(small, {"prompt": [1] * 30_000}):
            await_queue(small, 4, 1)
            assert small.call("/v1/completions", {"prompt": [2] * 20_000})[0] == 429
    small.await_idle()
    assert len(small.tokens("a", n=20, max_tokens=1)) == 20  # when idle, more than the queue holds


def test_a_client_that_never_reads_is_dropped_and_harms_nobody(small):
    expected = small.tokens("b")
    with post(small, ENDLESS | {"stream": True, "logprobs": 259}) as deaf:
        await_queue(small, 1, 0)
        assert small.tokens("b") == expected
        small.await_idle()
        with pytest.raises(ConnectionResetError):
            while deaf.recv(1 << 20):
                pass


def test_a_whole_reply_that_is_not_taken_is_dropped(small):
    body = {"prompt": [1] * 1500, "echo": True, "logprobs": 259}
    with post(small, body) as deaf:
        address = deaf.getsockname()

        def is_connected():
            return any(c.raddr == address for c in psutil.Process(small.pid).net_connections())

        wait_for(is_connected)
        wait_for(lambda: not is_connected(), 45)


def test_slow_senders_are_cut_off(small):
    silent, headers = connect(small, b""), connect(small, b"POST /v1/completions HTTP/1.1\r\nHo")
    with silent, headers, post(small, {"prompt": "a"}, length=500) as body:
        assert body.recv(100).startswith(b"HTTP/1.1 408")
        assert silent.recv(1) == headers.recv(1) == b""


def test_a_body_past_the_limit_is_refused_before_it_is_sent(small):
    with post(small, {}, length=1 << 40) as client:
        assert client.recv(100).startswith(b"HTTP/1.1 413")


def test_malformed_http_is_refused_without_a_traceback(small):
    with connect(small, b"\x16\x03\x01 nonsense\r\n\r\n") as client:
        assert b" 400 " in client.recv(100)


async def test_memory_and_descriptors_level_off(tiny):
    """`python -m bench.soak` does the same with 50,000 requests."""
    from bench.chaos.soak import soak

    with Server(tiny.folder, "--kv-cache-memory-bytes", "1M", "--disable-access-log") as server:
        process = psutil.Process(server.ready().pid)
        levels = []
        for seed in range(2):
            outcomes = await soak(server.url, 3000, seed)
            assert set(outcomes) == {"finished", "aborted"}
            server.await_idle()
            wait_for(lambda: len(process.net_connections()) <= 2)  # the listener, twice
            levels.append((process.memory_info().rss, process.num_fds()))
    assert levels[1][0] < levels[0][0] * 1.01 and levels[1][1] == levels[0][1]


COUNT_WITHOUT_COLLECTIONS = """
    import gc
    from aioinfer.engine.engine import Engine
    gc.enable = lambda: None
    @before(Engine, "reset_prefix_cache")
    def count(_):
        kinds = "Exchange", "LocalGeneration"
        say(f"alive: {sum(type(each).__name__ in kinds for each in gc.get_objects())}")
"""


async def test_a_request_is_freed_without_the_garbage_collector(tiny, tmp_path):
    """Cycles would pile up until a full collection, and look like a leak for hours."""
    from bench.chaos.soak import soak

    env = inject(tmp_path, COUNT_WITHOUT_COLLECTIONS)
    with Server(tiny.folder, "--allow-reset-prefix-cache", env=env) as server:
        assert set(await soak(server.ready().url, 300, seed=0)) == {"finished", "aborted"}

        def count_alive():
            server.open("/reset_prefix_cache", b"").close()
            return int(re.findall(r"alive: (\d+)", server.log)[-1])

        server.await_idle()
        wait_for(lambda: count_alive() == 1, what="only the counting request to be left")
