"""With --api-key, the diagnosis of a fault is only for callers that have a key."""

import socket
from types import SimpleNamespace

import aiohttp
import pytest
from msgspec.json import decode

from aioinfer.config.server import Config
from aioinfer.http.server import Server
from aioinfer.replicas.health import Health

PROBLEM = "Rank 1 failed: /srv/adapters/acme cannot be read."


@pytest.mark.parametrize(
    ("keys", "offered", "is_shown"),
    [(("ann",), "ann", True), (("ann",), "bob", False), (("ann",), None, False), ((), None, True)],
)
async def test_the_diagnosis_needs_a_key(keys, offered, is_shown):
    failing = Health("failing", [], PROBLEM, at_fault=[1])
    catalog = SimpleNamespace(
        config=Config(api_key=keys), models=[], is_ready=False, health=lambda _: failing
    )
    server = Server(catalog, seamless=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        await server.start([listener])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with aiohttp.ClientSession(
        url, headers={"x-api-key": offered} if offered else {}
    ) as http:
        for path in "/health", "/ping", "/live", "/console.events":
            async with http.get(path) as response:
                body = (await response.content.readline()).removeprefix(b"data: ")
            health = decode(body, type=Health)
            assert (health.status, health.at_fault) == ("failing", [1])
            assert health.problem and (b"acme" in body) == is_shown
        if keys and is_shown:  # a console that is open loses the diagnosis with its key
            async with http.get("/console.events") as response:
                assert b"acme" in await response.content.readuntil(b"\n\n")
                server.keyring.replace([])
                assert b"needs an API key" in await response.content.readuntil(b"\n\n")
    await server.close()
    await server._runner.cleanup()
