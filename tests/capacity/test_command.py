"""`aioinfer bench` as a process, against a scripted server of another make and against ours."""

import asyncio
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from aiohttp import web
from PIL import Image

from tests.servers import Server, free_port

SMALL = "--system-tokens=8 --input-tokens=16 --output-tokens=4 --think-time=0 --duration=0.05"
LENIENT = "--max-ttft-ms=1e6 --max-tpot-ms=1e6"


def bench(folder, url, flags=""):
    arguments = f"-m aioinfer bench {url} {SMALL} {LENIENT} {flags}".split()
    arguments.append(f"--output={folder / 'found.json'}")
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)


@pytest.fixture
async def other():
    """A server that knows only OpenAI's fields. It refuses the requests of a level of 4 users."""
    seen = SimpleNamespace(bodies=[], warm_ups=0, first_token_delay=0)

    async def models(request):
        return web.json_response({"data": [{"id": "$their^_model$"}]})

    async def chat(request):
        body = await request.json()
        if request.headers.get("Authorization") != "Bearer sesame":
            return web.Response(status=401, text="no key\x1b[2J")
        if "ignore_eos" in body:
            return web.Response(status=400, text="unknown field")
        seen.bodies.append(body)
        # A level's warm-ups count its users: the levels are 2, 4 and 3.
        seen.warm_ups += body["max_tokens"] == 1
        if seen.warm_ups == 2 + 4 and body["max_tokens"] > 1:
            return web.Response(status=429, text="too busy")
        response = web.StreamResponse()
        await response.prepare(request)

        async def send(**fields):
            await response.write(f"data: {json.dumps(fields)}\r\n\r\n".encode())

        await send(choices=[{"delta": {"role": "assistant", "content": ""}}])
        await asyncio.sleep(seen.first_token_delay)
        for text in ("Once", ' "upon"'):
            await send(choices=[{"delta": {"content": text}}])
        await send(choices=[], usage={"prompt_tokens": 30, "completion_tokens": 2})
        await response.write(b"data: [DONE]\r\n\r\n")
        return response

    app = web.Application()
    app.router.add_get("/v1/models", models)
    app.router.add_post("/v1/chat/completions", chat)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    seen.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1/"
    yield seen
    await runner.cleanup()


async def test_finds_where_another_server_breaks(other, tmp_path):
    done = await asyncio.to_thread(bench, tmp_path, other.url, "--api-key=sesame --start-users=2")
    assert done.returncode == 0, done.stderr
    for text in ("refuses ignore_eos", "x HTTP 429: too busy", "This server carries 3 users."):
        assert text in done.stdout
    written = (tmp_path / "found.json").read_text()
    found = json.loads(written)
    assert (found["users"], found["finished"]) == (3, True)
    assert [(level["users"], level["passed"]) for level in found["levels"]] == [
        (2, True),
        (4, False),
        (3, True),
    ]
    assert "sesame" not in written + done.stdout + done.stderr
    assert Image.open(tmp_path / "found.png").width > 1000
    answer = {"role": "assistant", "content": 'Once "upon"'}
    assert any(answer in body["messages"] for body in other.bodies)


async def test_a_chunk_with_only_the_role_is_not_the_first_token(other, tmp_path):
    other.first_token_delay = 0.05
    flags = "--api-key=sesame --start-users=1 --max-ttft-ms=45"
    done = await asyncio.to_thread(bench, tmp_path, other.url, flags)
    assert done.returncode == 1
    assert "does not meet the limits for even one user" in done.stdout


async def test_a_wrong_key_is_named_at_once(other, tmp_path):
    done = await asyncio.to_thread(bench, tmp_path, other.url, "--api-key=wrong")
    assert done.returncode == 70
    assert "cannot answer one turn: HTTP 401: no key" in done.stderr
    assert "\x1b" not in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("url", "flags", "code", "cause"),
    [
        ("http://127.0.0.1:{port}", "", 70, "/v1/models cannot be read"),
        ("serve", "", 78, "is not a URL like"),
        ("http://127.0.0.1:{port}", "--attainment=101", 78, "must be 1 to 100"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, url, flags, code, cause):
    done = bench(tmp_path, url.format(port=free_port()), flags)
    assert done.returncode == code
    assert cause in done.stderr and "Traceback" not in done.stderr


def test_later_turns_hit_the_prefix_cache_of_a_real_model(real_model, tmp_path):
    with Server(real_model, "--max-model-len=256") as server:
        flags = "--workload=agent --system-tokens=64 --output-tokens=8 --max-users=2"
        done = bench(tmp_path, server.ready().url, flags)
    assert done.returncode == 0, done.stderr
    assert "carries at least 2 users" in done.stdout
    found = json.loads((tmp_path / "found.json").read_text())
    (level,) = found["levels"]
    assert found["workload"]["turns"] == 2
    assert (level["failures"], level["mean_output_tokens"]) == ({}, 8)
    assert level["cached_percent"] > 50
