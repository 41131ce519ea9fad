import subprocess
import sys

import pytest

from aioinfer.cli.flags import parse
from aioinfer.config.traces import read_collector
from aioinfer.errors import ConfigError
from tests.http.collector import Collector, attributes
from tests.servers import ROOT, Server, wait_for

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SECRET = "flamingo"
TURNS = [{"role": "user", "content": SECRET}]
BODIES = {
    "/v1/completions": {"prompt": SECRET, "max_tokens": 4},
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": 4, "stream": True},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 4},
    "/v1/messages": {"messages": TURNS, "max_tokens": 4},
}
PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


@pytest.fixture(scope="module")
def collector():
    with Collector("http") as collector:
        yield collector


def server_for(tiny, collector):
    flags = ["--otlp-traces-endpoint", collector.url, "--served-model-name=tiny"]
    env = {"OTEL_BSP_SCHEDULE_DELAY": "20", "OTEL_BSP_MAX_QUEUE_SIZE": "16"}
    env |= {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "8", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
    return Server(tiny.folder, *flags, env=env)


@pytest.fixture(scope="module")
def traced(tiny, collector):
    with server_for(tiny, collector) as server:
        yield server.ready()


def send(server, id, path="/v1/completions", body=None, **headers):
    with server.open(path, body or BODIES.get(path), {"X-Request-Id": id, **headers}) as reply:
        reply.read()
        return reply.status


@pytest.mark.parametrize("path", BODIES)
def test_a_request_continues_its_trace_under_vllms_names(traced, collector, path):
    body = BODIES[path] | {"temperature": 0.5, "top_p": 0.25, "min_tokens": 4}
    assert send(traced, path, path, body, traceparent=f"00-{TRACE}-{PARENT}-01") == 200
    span = collector.span(path)
    assert (span.name, span.kind, span.status.code) == ("llm_request", span.SPAN_KIND_SERVER, 0)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    found = {name.rpartition(".")[2]: value for name, value in attributes(span).items()}
    expected = {"route": path, "model": "tiny", "n": 1, "max_tokens": 4, "completion_tokens": 4}
    assert found.items() >= (expected | {"temperature": 0.5, "top_p": 0.25}).items()
    traced.await_log(f"request_id={path} trace_id={TRACE} prompt_tokens={found['prompt_tokens']} ")
    prefill, decode = found["time_in_model_prefill"], found["time_in_model_decode"]
    assert 0 < found["time_in_queue"] < found["time_in_queue"] + prefill
    assert found["time_in_queue"] + prefill < found["time_to_first_token"] < found["e2e"] - decode
    assert found["time_in_model_inference"] == pytest.approx(prefill + decode)
    assert span.end_time_unix_nano - span.start_time_unix_nano == pytest.approx(found["e2e"] * 1e9)


def test_other_requests_have_spans_and_none_has_the_users_text(traced, collector):
    send(traced, "health", "/health")
    send(traced, "unsampled", traceparent=f"00-{TRACE}-{PARENT}-00")
    send(traced, "malformed", traceparent=SECRET, baggage=f"a={SECRET}")
    send(traced, "state", traceparent=f"00-{TRACE}-{PARENT}-01", tracestate=f"{SECRET}==,!")
    send(traced, "embedding", "/v1/embeddings", {"input": SECRET})
    send(traced, "refused", body={"prompt": "a", "model": SECRET})
    send(traced, "stored", f"/v1/responses/{SECRET}")
    send(traced, "unknown", f"/{SECRET}")
    names = [collector.span(id).name for id in ("embedding", "refused", "stored", "unknown")]
    assert names == ["llm_request", "POST /v1/completions", "GET /v1/responses/{id}", "GET"]
    assert attributes(collector.span("refused"))["error.type"] == "NotFoundError"
    root = collector.span("malformed")
    assert not root.parent_span_id
    traced.await_log(f"request_id=malformed trace_id={root.trace_id.hex()}")
    assert not {"health", "unsampled"} & {
        attributes(span)["gen_ai.request.id"] for span in collector.spans
    }
    assert not any(SECRET.encode() in export.SerializeToString() for export in collector.exports)
    assert f"{SECRET}==" not in traced.log
    assert attributes(collector.exports[0].resource_spans[0].resource)["service.name"] == "aioinfer"


def test_a_collector_that_hangs_holds_up_no_request_and_no_exit(tiny):
    with Collector("http") as collector, server_for(tiny, collector) as traced:
        collector.answering.clear()
        send(traced.ready(), "first")
        wait_for(lambda: collector.exports)
        assert {send(traced, str(n), "/version") for n in range(40)} == {200}
        assert len(collector.exports) == 1  # all were answered while that export hung
        traced.await_log("Queue full")
        traced.process.terminate()
        assert traced.wait(25) == 0  # the SDK would wait for 30 s


@pytest.mark.slow
def test_grpc_gets_the_last_spans_at_exit_and_a_failed_streams_error(tiny):
    env = {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "mine"}
    endless = {"prompt": "a", "ignore_eos": True, "max_tokens": None, "stream": True}
    with (
        Collector("grpc") as collector,
        Server(tiny.folder, "-tp=2", "--otlp-traces-endpoint", collector.url, env=env) as server,
    ):
        with server.ready().open("/v1/completions", endless, {"X-Request-Id": "cut"}) as reply:
            reply.readline()
            server.worker(1).kill()
            assert b'"error"' in reply.read()
        assert server.wait() == 70
        span = collector.span("cut")
        assert span.status.code == span.status.STATUS_CODE_ERROR
        assert attributes(collector.exports[0].resource_spans[0].resource)["service.name"] == "mine"


def test_without_the_flag_nothing_is_imported():
    code = (
        "import sys, aioinfer.cli.serve, aioinfer.cli.flags as flags; flags.parse([]);"
        "assert not [name for name in sys.modules if name.startswith(('opentelemetry', 'grpc'))]"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_without_the_extra_the_flag_warns(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("opentelemetry")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    invocation = parse(["--otlp-traces-endpoint", "grpc://127.0.0.1:4317"], {})
    assert invocation.config.otlp_traces_endpoint is None
    assert "aioinfer[otel]" in invocation.warnings[0]


@pytest.mark.parametrize(
    ("endpoint", "protocol", "expected"),
    [
        ("grpc://a:4317", "", ("http://a:4317", True)),
        ("https://a:4317/", "", ("https://a:4317/", True)),
        ("a:4317", "", ("a:4317", True)),
        ("http://[::1]:4318/otlp/v1/traces", "", ("http://[::1]:4318/otlp/v1/traces", False)),
        ("http://a:4318", "http/protobuf", ("http://a:4318/v1/traces", False)),
        ("grpc://a", "http/protobuf", "needs http://"),
        ("http://a", "http/json", f"{PROTOCOL} must be"),
        *((wrong, "", "must be a URL") for wrong in ("http://", "a:b", "ftp://a", "http://[")),
    ],
)
def test_endpoints(endpoint, protocol, expected):
    if isinstance(expected, tuple):
        assert read_collector(endpoint, {PROTOCOL: protocol}) == expected
    else:
        with pytest.raises(ConfigError, match=expected):
            parse(["--otlp-traces-endpoint", endpoint], {PROTOCOL: protocol})
