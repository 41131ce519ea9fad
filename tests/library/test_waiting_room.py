"""Calls wait for room in the queue, where an HTTP client would get a 429."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

import aioinfer
from aioinfer.api import waiting_room
from aioinfer.config.server import Config
from tests import reference


@pytest.fixture(autouse=True)
def no_polling(monkeypatch):
    """Only the end of another call may wake a call that waits."""
    monkeypatch.setattr(waiting_room, "_RECHECK_SECONDS", 1e6)


async def test_a_refused_call_tries_again_only_when_another_has_ended():
    engine = SimpleNamespace(limits=SimpleNamespace(max_num_seqs=4))
    room = waiting_room.WaitingRoom(SimpleNamespace(engine=engine, config=Config()))
    running = set()
    tries = []

    async def attempt(n):
        tries.append(n)
        if running:
            raise aioinfer.OverloadedError("The queue is full.")
        running.add(n)
        await asyncio.sleep(0.01)
        running.clear()
        return n

    results = await asyncio.gather(*(room.call(lambda n=n: attempt(n)) for n in range(4)))
    assert (results, tries) == ([0, 1, 2, 3], [0, 1, 2, 3, 1, 2, 3])


async def test_many_more_calls_than_the_queue_holds_are_all_answered(tiny):
    flags = {"dtype": "float32", "max_num_seqs": 2, "max_queued_requests": 1}
    async with aioinfer.open(tiny.folder, **flags) as llm:
        greedy = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
        replies = [llm.generate([n % 5], n=1 + n % 4, **greedy) for n in range(60)]
        vectors = [llm.embed([[n % 5], [7]]) for n in range(20)]
        posts = [llm.post("/v1/completions", {"prompt": [3], **greedy}) for _ in range(10)]
        results = await asyncio.gather(*replies, *vectors, *posts)
    expected = [reference.greedy(tiny, [n], 3) for n in range(5)]
    for n, reply in enumerate(results[:60]):
        assert [choice.token_ids for choice in reply.choices] == [expected[n % 5]] * (1 + n % 4)
    assert np.allclose(results[60:65], results[75:80], atol=1e-5)
    assert [reply["usage"]["completion_tokens"] for reply in results[80:]] == [3] * 10
