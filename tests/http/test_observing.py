"""Metrics, logs and the API's description of itself."""

import json
import re

import openapi_spec_validator
import pytest
from jsonschema import Draft202012Validator

import aioinfer
from tests.servers import Server, wait_for


def test_metrics_count_what_was_served(server):
    expected = {
        "vllm:prompt_tokens_total": 2 * 40,
        "vllm:generation_tokens_total": 2 * 5,
        "vllm:prefix_cache_queries_total": 2 * 40,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:request_success_total": 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 2 * 4,
        "vllm:time_per_output_token_seconds_count": 2 * 4,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:request_prompt_tokens_sum": 2 * 40,
        "vllm:request_generation_tokens_sum": 2 * 5,
        "vllm:request_params_n_sum": 2,
        "vllm:iteration_tokens_total_sum": 40 + 8 + 2 * 4,
        "vllm:gpu_cache_usage_perc": 0,
    }
    server.await_idle()
    before = {name: server.metric(name, model_name="tiny") for name in expected}
    server.tokens([201] * 40, n=2, max_tokens=5)
    assert {n: server.metric(n, model_name="tiny") - before[n] for n in expected} == expected
    wait_for(lambda: server.metric("aioinfer:rank_step_seconds_sum", rank="0") > 0)
    wait_for(lambda: server.metric("aioinfer:event_loop_lag_seconds_count") > 0)


def test_gauges_and_load_while_a_request_runs(tiny):
    with Server(tiny.folder) as server:  # the shared server's longest reply may take under a second
        stream = server.ready().stream(prompt="a", max_tokens=30_000, ignore_eos=True)
        next(stream)
        assert server.call("/load")[1] == {"server_load": 1}
        assert server.metric("vllm:num_requests_running") == 1
        assert 0 < server.metric("vllm:kv_cache_usage_perc") <= 1
        stream.close()
        wait_for(lambda: server.call("/load")[1] == {"server_load": 0})


def test_a_request_has_an_id_and_one_line_without_its_prompt(server):
    body = {"prompt": "confidential", "max_tokens": 2, "ignore_eos": True}
    with server.open("/v1/completions?key=hidden", body, {"X-Request-Id": "abc-1"}) as response:
        assert response.headers["X-Request-Id"] == "abc-1"
        assert json.load(response)["id"] == "cmpl-abc-1"
    server.await_log(r"POST /v1/completions 200 in .* request_id=abc-1 .*completion_tokens=2 ")
    assert "confidential" not in server.log and "hidden" not in server.log
    with server.open("/%0Aforged", headers={"X-Request-Id": "a b\xe9"}) as response:
        assert re.fullmatch("[0-9a-f]{32}", response.headers["X-Request-Id"])
    server.await_log("GET /%0Aforged 404")
    server.await_log(r"\d+ prompt and \d+ generated tokens/s")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"model": 'it\'s "secret"'}, "param=model reason=The model '...' is not served here"),
        ({"messages": [{"role": "secret"}]}, "param=messages reason=`messages[0].role` is invalid"),
        ({"guided_regex": "(secret"}, "reason=`guided_regex` cannot be enforced"),
        ({"messages": [{"role": "user", "content": "secret" * 9000}]}, "maximum context length"),
        ({"tool_choice": {"function": {"name": "a: secret"}}}, "names '...', which is not in"),
    ],
)
def test_a_refusals_line_says_why_without_the_users_text(server, body, reason):
    body = {"messages": [{"role": "user", "content": "secret"}]} | body
    with server.open("/v1/chat/completions", body) as response:
        line = server.await_log(f".*request_id={response.headers['X-Request-Id']}.*")[0]
    assert reason in line and "secret" not in line


def test_the_id_of_a_stored_response_is_not_logged(server):
    id = server.call("/v1/responses", {"input": "a", "max_output_tokens": 1})[1]["id"]
    assert server.call(f"/v1/responses/{id}")[0] == 200
    server.await_log(r"GET /v1/responses/resp_\.\.\. 200")
    assert id not in server.log


def test_small_routes(server):
    assert server.call("/version") == (200, {"version": aioinfer.__version__})
    assert server.call("/ping")[0] == server.call("/ping", b"")[0] == 200
    assert server.call("/v1/models/alias")[1]["id"] == "alias"
    assert server.complete("a", model="alias")["model"] == "tiny"


def test_openapi_is_valid_and_describes_real_exchanges(server):
    _, document = server.call("/openapi.json")
    openapi_spec_validator.validate(document)

    def check(value, content, media="application/json"):
        Draft202012Validator(document | content["content"][media]["schema"]).validate(value)

    extras = {"max_tokens": 2, "prompt_logprobs": 1, "return_token_ids": True}
    for path, body in {
        "/v1/completions": {"prompt": "ab", "logprobs": 1, "echo": True, **extras},
        "/v1/chat/completions": {
            "messages": [{"role": "user", "content": ""}],
            "logprobs": True,
            **extras,
        },
    }.items():
        operation = document["paths"][path]["post"]
        check(body, operation["requestBody"])
        check(server.call(path, body)[1], operation["responses"]["200"])
        check(server.call(path, {})[1], operation["responses"]["default"])
        for chunk in server.stream(path, **body):
            check(chunk, operation["responses"]["200"], "text/event-stream")


def test_the_docs_page_needs_nothing_from_elsewhere(server):
    with server.open("/docs") as response:
        page = response.read().decode()
    assert "POST /v1/chat/completions" in page and "repetition_penalty" in page
    assert "//" not in page and "<script" not in page
    assert set(re.findall(r"href='#([^']+)", page)) <= set(re.findall(r"id='([^']+)", page))
