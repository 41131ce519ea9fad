"""The load generator, against a scripted server whose timing and faults are known."""

import asyncio
import json
import socket
import threading

import pytest
from aiohttp import web

from aioinfer.capacity.client import Reply, Usage
from bench import load
from bench.client import Run
from bench.summary import summarize
from bench.workloads import WORKLOADS

SMALL = ["--requests=6", "--concurrency=3", "--input-tokens=20", "--output-tokens=6", "--repeats=2"]


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


class Scripted:
    """Sends a comment, waits, and then sends three chunks, whatever the number of tokens."""

    def __init__(self):
        self.bodies, self.peers, self.keys = [], set(), set()
        self.running = self.max_running = 0
        self.fault, self.delay = None, 0.01

    async def models(self, request):
        return web.json_response({"data": [{"id": "first"}, {"id": "second"}]})

    async def complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.peers.add(request.transport.get_extra_info("peername"))
        self.keys.add(request.headers.get("Authorization"))
        fault = self.fault if len(self.bodies) % 3 == 0 else None
        if fault == "status":
            return web.Response(status=429, text="too busy")

        self.running += 1
        self.max_running = max(self.max_running, self.running)
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b": ping\n\n")
        await asyncio.sleep(60 if fault == "stall" else self.delay)
        for text in ("error", '"completion_tokens"', "c"):  # a model may say anything
            chunk = event(choices=[{"text": text}], usage=None)
            middle = chunk.index(b"text") + 2
            for piece in (chunk[:middle], chunk[middle:]):
                await response.write(piece)
                await asyncio.sleep(0.002)
        self.running -= 1

        if fault == "cut":
            request.transport.close()
        elif fault == "error":
            await response.write(event(error={"message": "a rank died"}))
        elif fault != "no usage":
            made = body["max_tokens"] - (fault == "short")
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": made}
            await response.write(event(choices=[], usage=usage) + b"data: [DONE]\n\n")
        return response


@pytest.fixture
def server():
    scripted, app, loop = Scripted(), web.Application(), asyncio.new_event_loop()
    app.router.add_get("/v1/models", scripted.models)
    app.router.add_post("/v1/completions", scripted.complete)
    runner = web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    scripted.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield scripted
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


@pytest.fixture
def run(server, tmp_path):
    def run(*flags):
        output = tmp_path / "load.json"
        status = load.main([f"{server.url}/v1/", *SMALL, *flags, f"--output={output}"])
        return status, json.loads(output.read_text())["workloads"]["batch"]

    return run


def test_counts_tokens_from_usage_and_never_repeats_a_prompt(server, run, capsys):
    status, summary = run()
    assert (status, summary["failures"], len(summary["runs"])) == (0, {}, 2)
    for figures in summary["runs"]:
        assert figures["output_tokens_per_s"] * figures["seconds"] == pytest.approx(6 * 6)
        assert figures["input_tokens_per_s"] * figures["seconds"] == pytest.approx(6 * 20)
    assert len({tuple(body["prompt"]) for body in server.bodies}) == 3 + 2 * 6
    assert {(b["model"], b["temperature"], b["ignore_eos"]) for b in server.bodies} == {
        ("first", 0, True)
    }
    assert server.max_running == 3
    assert len(server.peers) < len(server.bodies)
    assert "output_tokens_per_s" in capsys.readouterr().out


def test_a_comment_is_not_the_first_token(server, run):
    server.delay = 0.1
    assert run("--repeats=1")[1]["median"]["first_token_p50_ms"] >= 99


def test_model_key_and_no_keep_alive(server, run, tmp_path):
    run("--model=second", "--api-key=sesame", "--no-keep-alive")
    assert {body["model"] for body in server.bodies} == {"second"}
    assert server.keys == {"Bearer sesame"}
    assert len(server.peers) == len(server.bodies)
    assert "sesame" not in (tmp_path / "load.json").read_text()


def test_arrivals_keep_to_the_rate(run):
    # 39 waits average 0.39 s in all, and fall under 0.1 s less than once in a billion runs.
    _, summary = run("--requests=40", "--concurrency=40", "--rate=100", "--repeats=1")
    assert summary["median"]["seconds"] > 0.1


def test_at_a_fixed_rate_the_wait_for_room_counts(server, run):
    server.delay = 0.05
    _, summary = run("--concurrency=1", "--rate=100000", "--repeats=1")
    assert summary["median"]["first_token_p99_ms"] > 5 * 50


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("status", "HTTP 429: too busy"),
        ("error", "a rank died"),
        ("short", "5 tokens came, not 6"),
        ("no usage", "without its usage"),
        ("cut", "ClientPayloadError"),
        ("stall", "no whole reply within 5 s"),
    ],
)
def test_failures_are_counted_and_yield_no_tokens(server, run, capsys, fault, reason):
    server.fault = fault
    status, summary = run("--repeats=1", *(["--timeout=5"] if fault == "stall" else []))
    assert status == 1
    assert sum(count for text, count in summary["failures"].items() if reason in text) == 2
    median = summary["median"]
    assert median["output_tokens_per_s"] * median["seconds"] == pytest.approx(4 * 6)
    assert "2 of 6 requests failed" in capsys.readouterr().out


def test_a_server_that_is_not_there(capsys):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert load.main([f"http://127.0.0.1:{unheard.getsockname()[1]}"]) == 1
    assert "/v1/models cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--requests=0", "--rate=nan", "--output=.", "--workload=all"])
def test_bad_flags_are_named(server, flag, capsys):
    with pytest.raises(SystemExit):
        load.main([server.url, flag])
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err


def test_figures_equal_those_worked_out_on_paper():
    reply = Reply([0.1, 0.2, 0.5], Usage(prompt_tokens=10, completion_tokens=9))
    runs = [Run([reply], seconds=seconds) for seconds in (1, 9, 3)]
    summary = summarize(WORKLOADS["single"], runs)
    assert summary.throughput == 3
    assert summary.median["first_token_p50_ms"] == pytest.approx(100)
    assert summary.median["per_token_p50_ms"] == pytest.approx(50)
    assert summary.median["chunk_gap_p50_ms"] == pytest.approx(200)
    assert summarize(WORKLOADS["prefill"], runs).throughput == pytest.approx(10 / 3)
