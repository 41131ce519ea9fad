"""Uploads that stall must not keep others out, though all come from one address."""

import asyncio
import gzip
import resource
import select
import socket
from contextlib import AsyncExitStack, ExitStack, suppress
from types import SimpleNamespace

import pytest

from aioinfer.base.fairness import CLIENT, Client
from aioinfer.config.server import Config
from aioinfer.errors import OverloadedError
from aioinfer.http.core.uploads import Uploads
from tests.servers import wait_for

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n%b\r\n"
LARGEST = 16 << 20


def stall(stack, server, count, sent):
    connections = []
    for _ in range(count):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
        connection.sendall(sent)
        connections.append(connection)
    wait_for(lambda: server.call("/load")[1]["server_load"] == count)
    return connections


def test_stalled_gzip_uploads_give_up_their_memory(server):
    packed = gzip.compress(b" " * LARGEST)[:-8]  # all but the checksum
    sent = HEAD % (len(packed) + 8, b"Content-Encoding: gzip\r\n") + packed
    large = b'{"prompt": "a", "max_tokens": 1}' + b" " * (8 << 20)
    with ExitStack() as stack:
        stalled = stall(stack, server, 16, sent)

        def answered():
            assert server.tokens("a", max_tokens=1)
            assert server.call("/v1/completions", large)[0] == 200
            return select.select(stalled, [], [], 0)[0]

        assert wait_for(answered)[0].recv(100).startswith(b"HTTP/1.1 429")
    wait_for(lambda: server.call("/load")[1]["server_load"] == 0)
    assert "Traceback" not in server.log


def test_the_rest_of_a_refused_gzip_upload_is_not_unpacked(server):
    packed = gzip.compress(b" " * LARGEST) * 8
    sent = HEAD % (len(packed), b"Content-Encoding: gzip\r\n") + packed
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(sent + b"GET /version HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n")
        received = b""
        with suppress(ConnectionResetError):
            while data := connection.recv(1 << 16):
                received += data
    assert received.startswith(b"HTTP/1.1 413") and b"200 OK" not in received


def test_uploads_of_one_byte_hold_no_place_in_the_queue(server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4096:
        pytest.skip("too few file descriptors")
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        stall(stack, server, 256 + 2048, HEAD % (100, b"") + b"{")
        assert server.tokens("a", max_tokens=1)
    wait_for(lambda: server.call("/load")[1]["server_load"] == 0)


def request_of(size, is_whole=True):
    chunks = asyncio.Queue()
    for chunk in [bytes(size), b""][: 1 + is_whole]:
        chunks.put_nowait(chunk)
    content = SimpleNamespace(readany=chunks.get)
    return SimpleNamespace(path="/v1/completions", content_length=size, content=content)


async def test_whole_bodies_leave_room_for_small_ones_and_for_other_clients():
    uploads = Uploads(Config())
    async with AsyncExitStack() as stack:

        async def receive(client, size, is_whole=True):
            CLIENT.set(Client(client))
            return len(await stack.enter_async_context(uploads.receive(request_of(size, is_whole))))

        for _ in range(16):
            await receive("hog", LARGEST)
        assert await receive("hog", 1000) == 1000
        assert await receive("other", LARGEST) == LARGEST
        slow = asyncio.create_task(receive("other", LARGEST, is_whole=False))
        await asyncio.sleep(0)
        with pytest.raises(OverloadedError):
            await receive("hog", 2 << 20)
        await asyncio.sleep(0.01)
        assert slow.cancel()  # the hog has not displaced it
