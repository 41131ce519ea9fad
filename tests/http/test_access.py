"""Keys, CORS, TLS and the flags that change what requests mean."""

import json
import re
import socket
import ssl
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.http.access import tls_context
from aioinfer.http.origins import Origins
from tests.servers import Server, wait_for

KEY = {"Authorization": "Bearer second"}
ORIGIN = "https://app.example"
NAME = socket.gethostname().lower()


@pytest.fixture(scope="module")
def guarded(tiny):
    flags = f"""--api-key first second --allowed-origins {ORIGIN} --allow-credentials
        --allowed-headers authorization --root-path /llm/ --no-enable-prefix-caching
        --enable-log-requests --max-log-len 30 --scheduling-policy priority --max-num-seqs 1
        --default-chat-template-kwargs {{"bos_token":"!"}} --max-logprobs 300 --seed 1"""
    with Server(tiny.folder, *flags.split()) as server:
        yield server.ready()


def test_a_key_guards_all_but_health_metrics_and_pages(guarded):
    for path in ("/health", "/ping", "/metrics", "/docs", "/openapi.json", "/llm/health"):
        assert guarded.open(path).status == 200
    for path in ("/v1/models", "/version", "/load", "/llm/v1/models", "/v1/%6Dodels"):
        assert guarded.open(path).status == 401
        assert guarded.open(path, headers=KEY).status == 200
    for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize", "/other"):
        assert guarded.open(path, {}).status == 401
    for wrong in ("Bearer ", "Bearer secon", "Basic second", "second", "Bearer \xff"):
        assert guarded.open("/v1/models", headers={"Authorization": wrong}).status == 401
    with pytest.raises(openai.AuthenticationError):
        guarded.client(api_key="third").models.list()
    assert guarded.client(api_key="first").models.list().data
    assert "first" not in guarded.log and "second" not in guarded.log


def test_cors(guarded):
    def preflight(origin, names):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": names}
        return guarded.open("/v1/completions", None, {"Origin": origin, **asked}, "OPTIONS")

    allowed = preflight(ORIGIN, "Authorization, Content-Type")
    assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"]) == (200, ORIGIN)
    assert allowed.headers["Access-Control-Allow-Credentials"] == "true"
    assert preflight(ORIGIN, "X-Other").status == preflight("https://b.example", "").status == 403
    stream = {"prompt": "a", "stream": True}
    with guarded.open("/v1/completions", stream, KEY | {"Origin": ORIGIN}) as response:
        assert response.headers["Access-Control-Allow-Origin"] == ORIGIN
    unlisted = guarded.open("/v1/models", None, KEY | {"Origin": "http://localhost:3000"})
    assert unlisted.status == 200 and "Access-Control-Allow-Origin" not in unlisted.headers
    assert guarded.open("/health", None, {"Origin": "http://localhost:3000"}).status == 403
    assert guarded.open("/health", None, {"Origin": ORIGIN}).status == 200


def from_page(server, origin, host=None):
    """The kind of POST that a browser sends without asking first."""
    headers = {"Origin": origin, "Content-Type": "text/plain"} | ({"Host": host} if host else {})
    return server.open("/v1/completions", {"prompt": "a", "max_tokens": 1}, headers)


@pytest.mark.parametrize(
    ("origin", "host"),
    [
        ("https://evil.example", None),
        ("http://evil.example:8000", "evil.example:8000"),  # DNS rebinding
        ("https://evil.example", "evil.example"),
        ("http://localhost.evil.example", "localhost.evil.example"),
        ("http://127.0.0.1.evil.example", "127.0.0.1.evil.example"),
        (f"http://{NAME}.evil.example", f"{NAME}.evil.example"),
        ("http://localhost@evil.example", None),
        ("http://192.0.2.1", None),
        ("http://192.0.2.1:9000", "192.0.2.1:8000"),
        *(("null", None), ("", None), ("http://\xff", None)),
    ],
)
def test_a_foreign_page_with_no_key_is_refused(server, origin, host):
    response = from_page(server, origin, host)
    assert response.status == 403 and "Access-Control-Allow-Origin" not in response.headers
    assert "--allowed-origins" in json.load(response)["error"]["message"]
    asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    assert server.open("/v1/completions", None, asked, "OPTIONS").status == 403


def test_local_pages_and_the_console_need_no_flag(server):
    for origin in "http://localhost:3000", "http://127.0.0.2", "https://[::1]:1", "app://notes":
        response = from_page(server, origin)
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, origin)
    for host in "192.0.2.1:8000", "[2001:db8::1]:8000", f"{NAME}:8000":
        assert from_page(server, f"http://{host}", host).status == 200
    assert server.open("/v1/models", None, {"Host": "llm.cluster.example"}).status == 200


async def test_every_page_can_be_allowed():
    origins, response = Origins(Config(allowed_origins=("*",))), web.Response()
    await origins.check(request := make_mocked_request("POST", "/", {"Origin": ORIGIN}))
    origins.mark(request, response)
    assert response.headers["Access-Control-Allow-Origin"] == "*"


def test_flags_that_change_requests(guarded):
    def post(path, **body):
        return guarded.call(f"/llm{path}", body, headers=KEY)[1]

    assert post("/tokenize", messages=[{"role": "user", "content": ""}])["tokens"][0] == ord("!")
    for _ in range(2):
        reply = post("/v1/completions", prompt="b" * 64, max_tokens=1, logprobs=300)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert len(reply["choices"][0]["logprobs"]["top_logprobs"][0]) == 259
    guarded.await_log(r'body={"prompt": "b{18}\n')
    assert guarded.call("/openapi.json")[1]["servers"] == [{"url": "/llm"}]


@pytest.mark.parametrize("in_header", [False, True])
def test_a_lower_priority_value_runs_first(guarded, in_header):
    def ask(priority):
        body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "priority": priority}
        header = {"X-Vllm-Priority": str(body.pop("priority"))} if in_header else {}
        header["X-Request-Id"] = f"{in_header}_{priority}"
        guarded.call("/v1/completions", body, headers=KEY | header)

    blocker = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    blocker["priority"] = -2  # or a request would preempt it, and might end before it is counted
    with ThreadPoolExecutor() as pool, guarded.open("/v1/completions", blocker, KEY) as running:
        running.readline()
        for count, priority in enumerate([5, -1, 2], 1):
            pool.submit(ask, priority)
            wait_for(lambda count=count: guarded.metric("vllm:num_requests_waiting") == count)

    def answered():
        """In the log's order, since the clients' threads may wake in another."""
        return re.findall(rf" 200 in .*request_id={in_header}_(\S+)", guarded.log)

    wait_for(lambda: len(answered()) == 3)
    assert answered() == ["-1", "2", "5"]
    headers = KEY | {"X-Vllm-Priority": "high"}
    assert guarded.open("/v1/completions", {"prompt": "a"}, headers).status == 400


def test_tls_with_client_certificates(tiny, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    with pytest.raises(ConfigError, match="--ssl-keyfile"):
        tls_context(Config(ssl_certfile=str(cert)))
    flags = ["--ssl-certfile", cert, "--ssl-keyfile", key, "--ssl-ca-certs", cert]
    with Server(tiny.folder, *flags, "--ssl-cert-reqs", 2) as server:
        url, context = (
            server.ready().url + "/v1/completions",
            ssl.create_default_context(cafile=cert),
        )
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        with pytest.raises(OSError):
            urllib.request.urlopen(url, b"{}", context=context)
        context.load_cert_chain(cert, key)
        body = {"prompt": "a" * 2000, "echo": True, "logprobs": 20}
        reply = urllib.request.urlopen(url, json.dumps(body).encode(), context=context)
        assert len(json.load(reply)["choices"][0]["logprobs"]["tokens"]) > 2000
        stream = urllib.request.urlopen(url, b'{"prompt": "a", "stream": true}', context=context)
        assert stream.read().endswith(b"data: [DONE]\n\n")
