"""What operators see: HTTP metrics, usage by key, log lines, the dashboard and the alert rules."""

import json
import logging
import re
from types import SimpleNamespace
from unittest.mock import Mock

import promql_parser
import pytest
import yaml
from aiohttp.test_utils import make_mocked_request

from aioinfer.engine.stats import EngineState
from aioinfer.errors import FaultError
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.core.keys import KeyEntry, Keyring
from aioinfer.http.request_metrics import RequestMetrics
from aioinfer.http.throughput import ThroughputLog
from tests.engine.simulation import Simulation
from tests.http.teams.conftest import ADMIN, ENDLESS, TEXT
from tests.servers import ROOT, wait_for

SHORT = {"prompt": [6] * 40, "max_tokens": 5, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


def test_requests_are_counted_by_route_and_status(teams):
    series = [
        ("http_requests_total", {"handler": TEXT, "method": "POST", "status": "2xx"}),
        ("http_requests_total", {"handler": TEXT, "method": "POST", "status": "4xx"}),
        ("http_requests_total", {"handler": "/v1/responses/{id}", "status": "4xx"}),
        ("http_requests_total", {"handler": "none", "status": "4xx"}),
        ("aioinfer:http_errors_total", {"code": "401"}),
        ("aioinfer:http_errors_total", {"code": "404"}),
        ("http_request_duration_seconds_count", {"handler": TEXT, "method": "POST"}),
        ("http_request_duration_highr_seconds_count", {}),
        ("http_request_size_bytes_sum", {"handler": TEXT}),
        ("http_response_size_bytes_sum", {"handler": TEXT}),
    ]
    wait_for(lambda: not teams.total("aioinfer:key_concurrent_requests"))
    before = [teams.total(name, {}, **labels) for name, labels in series]
    sizes = [len(teams.open(TEXT, SHORT, headers).read()) for headers in (ADMIN, {})]
    for path in "/health", "/version", "/v1/responses/resp_1", "/made-up":
        with teams.open(path, None, ADMIN) as last:
            last.read()
    teams.line_of(last)
    after = [teams.total(name, {}, **labels) for name, labels in series]
    changes = [new - old for new, old in zip(after, before, strict=True)]
    assert changes == [1, 1, 1, 1, 1, 2, 2, 4, 2 * len(json.dumps(SHORT)), sum(sizes)]


@pytest.mark.parametrize(("status", "code"), [(500, "500"), (200, "stream")])
def test_a_failure_is_counted_even_after_its_stream_has_begun(status, code):
    request = make_mocked_request("POST", TEXT)
    request.match_info.route.resource.canonical = TEXT
    exchange = Exchange(request)
    exchange.record_error(FaultError("A rank died."))
    metrics = RequestMetrics()
    metrics.record(exchange, status)
    (errors,) = (each for each in metrics.collect() if each.name == "aioinfer:http_errors")
    assert {each.labels["code"] for each in errors.samples if each.value} == {code}


def test_a_console_loses_the_diagnosis_when_its_key_is_revoked():
    keyring = Keyring()
    keyring.replace([KeyEntry("ann", b"digest")])
    exchange = Exchange(make_mocked_request("GET", "/console.events"))
    (exchange.meter.key,) = keyring
    keyring.replace([KeyEntry("renamed", b"digest")])
    assert exchange.is_still_authorized
    keyring.replace([KeyEntry("renamed", b"another")])
    assert not exchange.is_still_authorized


def test_usage_is_by_key_and_model_and_for_an_administrator(teams):
    payer, other = teams.new_keys(payer={}, other={})
    for body in SHORT, SHORT | {"n": 2, "model": "alias"}, SHORT | {"model": "acme-1"}:
        assert teams.call(TEXT, body, headers=payer)[0] == 200
    assert teams.call("/v1/embeddings", {"input": [[7] * 3, [8] * 4]}, headers=payer)[0] == 200

    def usage(reader, model):
        names = "requests", "prompt_tokens", "cached_tokens", "generation_tokens"
        labels = {"key": "payer", "model_name": model}
        return [teams.total(f"aioinfer:key_{name}_total", reader, **labels) for name in names]

    for reader in ADMIN, payer:
        assert usage(reader, "tiny") == [3, 87, 32, 15]
        assert usage(reader, "acme-1") == [1, 40, 0, 5]
    for reader in other, {}:
        assert b"payer" not in teams.open("/metrics", None, reader).read()


def test_a_requests_line_tells_who_waited_how_long_and_how_it_ended(teams):
    with teams.open(TEXT, SHORT | {"model": "acme-1"}, ADMIN) as response:
        fields = dict(re.findall(r"(\w+)=(\S+)", line := teams.line_of(response)))
    assert (fields["key"], fields["model"], fields["finish_reason"]) == ("ops", "acme-1", "length")
    seconds = float(re.search(r" in (\S+) s", line)[1])
    assert 0 <= float(fields["queue_seconds"]) <= float(fields["first_token_seconds"]) <= seconds

    with teams.open(TEXT, ENDLESS | {"n": 32}, ADMIN):
        with teams.open(TEXT, SHORT | {"stream": True}, ADMIN) as queued:
            wait_for(lambda: teams.total("vllm:num_requests_waiting") == 31)
        line = teams.line_of(queued)
    assert "queue_seconds=" in line and "first_token" not in line and "finish_reason=abort" in line
    teams.await_idle()


def test_replies_carry_their_own_timings(teams):
    sdk = teams.client(api_key="root")
    steady = {"ignore_eos": True, "allowed_token_ids": [ord("a")]}
    chat = {"model": "tiny", "messages": HELLO, "max_tokens": 5, "extra_body": steady}
    *chunks, last = sdk.chat.completions.create(
        **chat, stream=True, stream_options={"include_usage": True}
    )
    assert not any("metrics" in chunk.model_extra for chunk in chunks)
    asked = {"model": "tiny", "input": "a", "max_output_tokens": 5}
    asked["extra_body"] = {"min_tokens": 5, "temperature": 0}
    *_, completed = sdk.responses.create(**asked, stream=True)
    for reply in (
        last,
        sdk.chat.completions.create(**chat),
        sdk.responses.create(**asked),
        completed.response,
    ):
        times = SimpleNamespace(**reply.model_extra["metrics"])
        assert times.queue_time_ms > 0 and times.time_to_first_token_ms > 0
        assert 4 * times.mean_itl_ms == pytest.approx(times.generation_time_ms)
        inference_ms = times.time_to_first_token_ms + times.generation_time_ms
        assert times.tokens_per_second == pytest.approx(5000 / inference_ms)
    assert teams.call(TEXT, SHORT, headers=ADMIN)[1]["metrics"].keys() == vars(times).keys()
    times = last.model_extra["metrics"]
    assert times["time_to_first_content_token_ms"] >= times["time_to_first_token_ms"]
    assert sdk.chat.completions.create(**chat, n=2).model_extra["metrics"] is None


def test_the_start_says_how_many_full_requests_fit(teams):
    tokens = int(teams.await_log(r"KV cache of ([\d,]+) tokens")[1].replace(",", ""))
    assert f"Maximum concurrency for 32,768 tokens per request: {tokens / 32768:.2f}x" in teams.log


def test_the_periodic_line_counts_a_prompt_that_is_half_done(caplog):
    simulation = Simulation(blocks=64)
    simulation.add([1] * 200, 1)
    simulation.submit()
    engine = EngineState(simulation.limits, simulation.stats, 1, 0, 0.5, [], [])
    app = Mock(states=lambda: [SimpleNamespace(engine=engine)], config=Mock(model_names=["chat"]))
    throughput = ThroughputLog(SimpleNamespace(apps=[app], models=[app, Mock()]))
    with caplog.at_level(logging.INFO, "aioinfer.http.throughput"):
        throughput.write(seconds=2)
    assert caplog.messages[0].startswith("chat: 16 prompt and 0 generated tokens/s, 1 running")


@pytest.fixture
def labels_of(teams):
    """A function that checks a query against the server's series, and returns its labels."""
    assert teams.call(TEXT, SHORT, headers=ADMIN)[0] == 200
    wait_for(lambda: teams.total("http_requests_total"))
    labels = {sample.name: set(sample.labels) for sample in teams.samples()}
    # Prometheus makes the first series, and a sound server has none of the second.
    labels |= {"up": {"job"}, "aioinfer:fallback": {"model_name", "engine", "operation"}}
    labels["aioinfer:model_failures_total"] = {"model_name"}  # only with several models

    def labels_of(node):
        if isinstance(node, promql_parser.VectorSelector):
            assert {matcher.name for matcher in node.matchers.matchers} <= labels[node.name]
            return labels[node.name] | {"instance"}
        if isinstance(node, promql_parser.MatrixSelector):
            return labels_of(node.vector_selector)
        if isinstance(node, promql_parser.AggregateExpr):
            kept = set(node.modifier.labels if node.modifier else ())
            assert kept <= labels_of(node.expr)
            return kept
        if isinstance(node, promql_parser.BinaryExpr):
            if not isinstance(node.rhs, promql_parser.NumberLiteral):
                assert labels_of(node.lhs) == labels_of(node.rhs)
            return labels_of(node.lhs)
        inner = labels_of(node.args[-1])
        assert ("le" in inner) or node.func.name != "histogram_quantile"
        return inner

    return lambda query: labels_of(promql_parser.parse(query))


def test_the_dashboard_asks_only_for_what_there_is(labels_of):
    panels = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    assert len(targets) > 20
    for target in targets:
        labels = labels_of(target["expr"].replace("$__rate_interval", "1m"))
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels


def test_the_alerts_ask_only_for_what_there_is(labels_of):
    (group,) = yaml.safe_load((ROOT / "deploy/prometheus-alerts.yaml").read_text())["groups"]
    assert len(group["rules"]) > 10
    for rule in group["rules"]:
        named = re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
        assert set(named) <= labels_of(rule["expr"])
