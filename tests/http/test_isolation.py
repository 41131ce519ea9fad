"""No API key can see or crowd out another's work, with replicas, offloading and an adapter."""

import json
from contextlib import ExitStack

import pytest
from aiohttp.test_utils import make_mocked_request

from aioinfer.config.server import Config
from aioinfer.http.access import Clients
from tests.models.lora.making import make_adapter
from tests.servers import Server, wait_for
from tests.tiny import make_checkpoint

ANN, BOB = {"Authorization": "Bearer ann"}, {"x-api-key": "bob"}
TEXT, RESPONSES = "/v1/completions", "/v1/responses"
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    make_adapter(make_checkpoint(folder, max_position_embeddings=4096), folder / "adapter")
    flags = f"""--api-key ann bob -dp 2 --max-num-seqs 1 --max-queued-requests 2 --dtype float32
        --kv-cache-memory-bytes 2200K --kv-offloading-size 0.02
        --lora-modules acme={folder / "adapter"}"""
    with Server(folder, *flags.split()) as server:
        yield server.ready()


def on(rank):
    return {"X-data-parallel-rank": str(rank)}


def cached(server, headers, path=TEXT, **body):
    status, reply = server.call(path, {"max_tokens": 1} | body, headers=headers)
    assert status == 200, reply
    usage = reply["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    "path", [TEXT, "/v1/chat/completions", RESPONSES, "/v1/messages", "/invocations"]
)
def test_each_key_has_its_own_prefix_cache(shared, path, rank):
    secret = f"{path} {rank} " * 10
    body = {"messages": [{"role": "user", "content": secret}]}
    body = {TEXT: {"prompt": secret}, RESPONSES: {"input": secret}}.get(path, body)
    ann, bob = ANN | on(rank), BOB | on(rank)
    assert cached(shared, ann, path, **body) < 32 < cached(shared, ann, path, **body)
    for salt in None, "key 1", "key 1:":
        assert cached(shared, bob, path, **body, cache_salt=salt) < 32


def test_an_embedding_is_cached_for_its_key_alone(shared):
    shared.call("/v1/embeddings", {"input": "e" * 100}, headers=ANN | on(1))
    assert cached(shared, BOB | on(1), prompt="e" * 100) == 0
    assert cached(shared, ANN | on(1), prompt="e" * 100) > 0


def test_blocks_on_the_host_are_for_their_key_alone(shared):
    cached(shared, ANN | on(1), prompt="o" * 100)
    for filler in "xy":
        cached(shared, ANN | on(1), prompt=filler * 3000)
    loaded = shared.metric("aioinfer:kv_blocks_loaded_total")
    assert cached(shared, BOB | on(1), prompt="o" * 100) == 0
    assert cached(shared, ANN | on(1), prompt="o" * 100) > 0
    assert shared.metric("aioinfer:kv_blocks_loaded_total") > loaded


def test_keys_can_share_a_cache_and_still_be_two_clients():
    clients = Clients(Config(api_key=("ann", "bob"), share_prefix_cache=True))
    requests = (make_mocked_request("GET", "/", headers) for headers in (ANN, BOB))
    ann, bob = (clients.identify(each, clients.key_of(each)) for each in requests)
    assert ann.cache_scope == bob.cache_scope and ann.key != bob.key and ann.name != bob.name


def test_a_client_can_name_its_replica(shared):
    for rank in 1, 0, 1:  # the second would otherwise go where the first is cached
        before = shared.metric("vllm:prompt_tokens_total", engine=str(rank))
        cached(shared, ANN | on(rank), prompt="r" * 99)
        assert shared.metric("vllm:prompt_tokens_total", engine=str(rank)) == before + 100
    for wrong in 2, -1, "one":
        status, reply = shared.call(TEXT, {"prompt": "a"}, headers=ANN | on(wrong))
        assert (status, reply["error"]["param"]) == (400, "X-data-parallel-rank")


def test_a_stored_response_does_not_exist_for_another_key(shared):
    _, made = shared.call(RESPONSES, {"input": "a", "max_tokens": 1}, headers=ANN)
    path, continued = f"{RESPONSES}/{made['id']}", {"previous_response_id": made["id"]}
    for headers, status in (BOB, 404), (ANN, 200):
        for method, route, body in (
            ("GET", path, None),
            ("GET", f"{path}/input_items", None),
            ("POST", RESPONSES, continued | {"max_tokens": 1}),
            ("POST", f"{RESPONSES}/input_tokens", continued),
            ("POST", RESPONSES, {"input": [{"id": made["output"][0]["id"]}], "max_tokens": 1}),
            ("DELETE", path, None),
        ):
            assert shared.open(route, body, headers, method).status == status, route


def test_the_names_of_adapters_need_a_key(shared):
    def metrics(headers=None):
        return shared.open("/metrics", None, headers).read().decode()

    with shared.open(TEXT, ENDLESS | {"model": "acme", "n": 2}, ANN):
        wait_for(lambda: 'running_lora_adapters="acme"' in metrics(BOB))
        assert "acme" not in metrics({"x-api-key": "wrong"})
        assert shared.metric("vllm:lora_requests_info", max_lora="8")
        for path in "/metrics", "/health", "/live", "/docs", "/openapi.json", "/":
            assert b"acme" not in shared.open(path).read()
        with shared.open("/console.events") as events:
            assert b"acme" not in events.readline()
    shared.await_idle()


@pytest.mark.parametrize("choices", [[4], [1] * 4], ids=["sequences", "requests"])
def test_a_key_that_fills_the_queue_leaves_room_for_another(shared, choices):
    with ExitStack() as streams:
        for n in choices:
            stream = shared.open(TEXT, ENDLESS | {"n": n}, ANN | on(0))
            assert streams.enter_context(stream).status == 200
        assert shared.open(TEXT, {"prompt": "a"}, ANN).status == 429
        assert shared.open(TEXT, {"prompt": "a", "max_tokens": 1}, BOB | on(1)).status == 200
    shared.await_idle()


def test_any_page_may_call_with_a_key_and_none_without(shared):
    page = {"Origin": "https://app.example"}
    asked = page | {"Access-Control-Request-Method": "POST"}
    for response, status in (
        (shared.open(TEXT, None, asked, "OPTIONS"), 200),
        (shared.open("/v1/models", None, page | ANN), 200),
        (shared.open("/v1/models", None, page), 401),
        (refused := shared.open("/metrics", None, page), 403),
    ):
        assert response.status == status
        assert response.headers["Access-Control-Allow-Origin"] == page["Origin"]
    assert "--allowed-origins" in json.load(refused)["error"]["message"]
