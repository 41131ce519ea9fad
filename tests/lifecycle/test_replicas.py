"""Two replicas behind nginx: real servers, or stand-ins where a test must dictate the answer."""

import http.client
import json
import queue
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest

from aioinfer.config.server import Config
from tests import reference
from tests.lifecycle.nginx import CONFIG, PROGRAM, Nginx
from tests.lifecycle.test_systemd import PROMPT, complete, settings
from tests.servers import Server, free_port, wait_for

pytestmark = pytest.mark.skipif(PROGRAM is None, reason="nginx is not installed")

AS_SYSTEMD = ["sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null', "sh"]
MANY = 32  # conversations. By chance, they share one replica once in a billion runs


class Replica:
    """With `activated`, the test holds the port across restarts, as aioinfer@.socket does."""

    def __init__(self, stack, model, activated):
        self._stack, self._model = stack, model
        if activated:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            self.port = listener.getsockname()[1]
            self._options = {"launcher": AS_SYSTEMD, "stdin": listener}
        else:
            self.port = free_port()
            self._options = {"port": self.port}
        self._start()

    def _start(self):
        flags = ["--dtype=float32", "--served-model-name=tiny"]
        self.server = self._stack.enter_context(Server(self._model.folder, *flags, **self._options))

    def restart(self):
        self.server.process.terminate()
        assert self.server.wait() == 0
        self._start()
        self.server.ready()


@pytest.fixture(scope="module")
def replicas(tiny):
    with ExitStack() as stack:
        replicas = [Replica(stack, tiny, activated=True) for _ in range(2)]
        for replica in replicas:
            replica.server.ready()
        yield replicas


@pytest.fixture(scope="module")
def nginx(replicas):
    with Nginx([replica.port for replica in replicas]) as nginx:
        yield nginx


class StandIn(BaseHTTPRequestHandler):
    """Notes each body, and answers as the path says, with its own port."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        if self.path == "/die":
            return
        self.send_response(self.server.status)
        self.send_header("Port", self.server.server_port)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while self.path == "/stream" and (event := self.server.events.get(timeout=30)):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(event), event))
        if self.path != "/stream":
            self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST


@pytest.fixture
def stand_ins():
    bodies, events = [], queue.Queue()
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), StandIn) for _ in range(2)]
    for server in servers:
        server.bodies, server.events, server.status = bodies, events, 200
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(params=["root", "user"])
def front(request, stand_ins):
    with Nginx([each.server_port for each in stand_ins], request.param == "root") as nginx:
        yield nginx


def connect(nginx):
    return closing(http.client.HTTPConnection("127.0.0.1", nginx.port, timeout=120))


def send(nginx, path, body=b"{}", headers=None, method="POST"):
    with connect(nginx) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        response.body = response.read()
        return response


def total(replicas, name, **labels):
    return sum(replica.server.metric(f"vllm:{name}", **labels) for replica in replicas)


def test_the_configuration_agrees_with_the_server_and_the_template():
    values = dict(re.findall(r"^ *(\w+) (\S+);", CONFIG, re.MULTILINE))
    sizes = Config().max_body_bytes, Config().max_audio_bytes
    assert re.findall(r"client_max_body_size (\d+)m;", CONFIG) == [str(x >> 20) for x in sizes]
    for name in ("client_header", "client_body", "send", "keepalive"):
        assert values[f"{name}_timeout"] == f"{Config().client_timeout:g}s"
    address = dict(settings("aioinfer@.socket"))["ListenStream"]
    assert re.findall(r"server (\S+) max", CONFIG) == [address.replace("%i", n) for n in "01"]


def test_each_token_arrives_before_the_next_exists_and_a_cut_shows(front, stand_ins):
    with connect(front) as connection:
        connection.request("POST", "/stream", b"{}")
        response = connection.getresponse()
        for token in range(5):
            stand_ins[0].events.put(b"data: %d\n" % token)
            assert response.readline() == b"data: %d\n" % token
        stand_ins[0].events.put(None)
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_a_request_that_a_replica_took_goes_to_no_other(front, stand_ins):
    response = send(front, "/die", b"first")
    assert response.status == 502
    assert "did not answer" in json.loads(response.body)["error"]["message"]
    for status in (429, 503):
        stand_ins[0].status = stand_ins[1].status = status
        response = send(front, "/v1/completions", b"%d" % status)
        assert response.status == status and response.getheader("Port")
    assert stand_ins[0].bodies == [b"first", b"429", b"503"]


def test_an_unready_replica_leaves_health_and_a_closed_one_is_passed_over(front, stand_ins):
    stand_ins[0].status = 503
    assert {send(front, "/health", None, method="GET").status for _ in range(8)} == {200}
    stand_ins[0].shutdown()
    stand_ins[0].server_close()
    assert {send(front, "/", headers={"X-Session-Id": n}).status for n in range(MANY)} == {200}


@pytest.mark.parametrize(
    ("path", "limit"),
    [("/v1/completions", "max_body_bytes"), ("/v1/audio/transcriptions", "max_audio_bytes")],
)
def test_the_largest_body_passes_and_no_larger(front, stand_ins, path, limit):
    body = b"x" * getattr(Config(), limit)
    assert send(front, path, body).status == 200
    response = send(front, path, body + b"x")
    assert response.status == 413 and "larger" in json.loads(response.body)["error"]["message"]
    assert stand_ins[0].bodies == [body]


def test_what_concerns_one_replica_is_refused(front, stand_ins):
    for path in ("/metrics", "/v1/load_lora_adapter", "/root/v1/unload_lora_adapter"):
        response = send(front, path)
        assert response.status == 404 and "each" in json.loads(response.body)["error"]["message"]
    assert not stand_ins[0].bodies


def test_conversations_stick_and_spread_however_they_are_written(front):
    def by_text(content, **style):
        def turn(name, length):
            texts = [f'{"Shared. " * 500}"{{[\\ é\n{name}', *map(str, range(length))]
            messages = [{"role": "system", "content": f"It is {length} o'clock."}]
            messages += [{"role": "user", "content": content(text)} for text in texts]
            return json.dumps({"messages": messages}, **style), {}

        return turn

    def by_header(header):
        return lambda name, length: (by_text(str)(length, 0)[0], {header: name})

    styles = [{"separators": (",", ":")}, {"sort_keys": True}, {"sort_keys": True, "indent": 4}]
    contents = [str, lambda text: [{"type": "text", "text": text}]]
    forms = [by_text(content, **style) for content in contents for style in styles]
    forms += map(by_header, ["X-Session-Id", "Session-Id", "X-Claude-Code-Session-Id"])
    for form in forms:
        homes = [
            {send(front, "/v1/messages", *form(name, n)).getheader("Port") for n in range(3)}
            for name in range(MANY)
        ]
        assert all(len(home) == 1 for home in homes) and len(set.union(*homes)) == 2
    assert len({send(front, "/v1/embeddings").getheader("Port") for _ in range(8)}) == 2


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_an_sdks_conversations_spread_and_each_hits_the_prefix_cache(nginx, replicas, sdk):
    def tokens(messages):
        """How many the prompt has, and how many of those were cached."""
        if sdk == "openai":
            usage = client.chat.completions.create(messages=messages, **fields).usage
            return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
        usage = client.messages.create(messages=messages, **fields).usage
        return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens

    kind, path = (openai.OpenAI, "/v1") if sdk == "openai" else (anthropic.Anthropic, "")
    fields = {"model": "tiny", "max_tokens": 1}
    before = [total([replica], "prompt_tokens_total") for replica in replicas]
    with kind(base_url=nginx.url + path, api_key="none", max_retries=0) as client:
        for name in range(MANY):
            messages = [{"role": "user", "content": f"{name} {sdk} " * 10}]
            first, _ = tokens(messages)
            messages += [{"role": "assistant", "content": "So?"}, {"role": "user", "content": "No"}]
            assert tokens(messages)[1] > first - 16  # all but a block that was not full
    for replica, count in zip(replicas, before, strict=True):
        assert total([replica], "prompt_tokens_total") > count


@pytest.mark.parametrize("headers", [{}, {"X-Session-Id": "a"}])
def test_stored_responses_are_found_again(nginx, headers):
    options = {"api_key": "none", "max_retries": 0, "default_headers": headers}
    with openai.OpenAI(base_url=f"{nginx.url}/v1", **options) as client:
        last = None
        for turn in range(8):
            last = client.responses.create(
                input=[{"role": "user", "content": str(turn)}],
                previous_response_id=last and last.id,
                max_output_tokens=1,
            )
            assert client.responses.retrieve(last.id).id == last.id


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_generation(nginx, replicas, stream):
    def aborted():
        return total(replicas, "request_success_total", finished_reason="abort")

    before = aborted()
    body = {"prompt": PROMPT, "max_tokens": 30000, "ignore_eos": True, "stream": stream}
    with connect(nginx) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        wait_for(lambda: total(replicas, "num_requests_running"))
        if stream:
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: {")
    wait_for(lambda: aborted() == before + 1, 20, "the abort")


@contextmanager
def load(nginx, model, keep_alive):
    """Clients that never retry. Yields a function that waits until a replica has served them."""
    expected, done = reference.greedy(model, PROMPT, 20), threading.Event()

    def client(stream):
        answers = 0
        with connect(nginx) as connection:
            while not done.wait(0.05):  # which leaves a starting server some of the processor
                assert complete(connection, 20, stream) == expected
                answers += 1
                if not keep_alive:
                    connection.close()
        return answers

    def await_work(replica):
        goal = total([replica], "request_success_total") + 8
        wait_for(
            lambda: (
                any(each.done() for each in clients)
                or total([replica], "request_success_total") >= goal
            )
        )

    with ThreadPoolExecutor(8) as threads:
        clients = [threads.submit(client, bool(n % 2)) for n in range(8)]
        try:
            yield await_work
        finally:
            done.set()
        assert all(each.result() for each in clients)


def test_a_rolling_restart_under_load_loses_no_request(tiny, nginx, replicas):
    with load(nginx, tiny, keep_alive=True) as await_work:
        for replica in replicas:
            await_work(replica)
            replica.restart()
            await_work(replica)


def test_a_plain_server_loses_none_if_it_is_marked_down_first(tiny, replicas):
    with ExitStack() as stack:
        plain = Replica(stack, tiny, activated=False)
        plain.server.ready()
        nginx = stack.enter_context(Nginx([plain.port, replicas[0].port]))
        with load(nginx, tiny, keep_alive=False) as await_work:  # a reload closes idle connections
            await_work(plain)
            nginx.reload(down=plain.port)
            plain.restart()
            nginx.reload()
            await_work(plain)
