"""With many streams, a stream's tokens are merged into fewer chunks, and none is lost or late."""

import asyncio
import json

import aiohttp
import pytest

from aioinfer.engine.delivery import merge_interval
from tests import reference
from tests.lifecycle.faults import inject
from tests.servers import Server

TOKENS = 30
# No round ever comes, so only what is not held back can arrive.
ENDLESS_INTERVAL = """
    from aioinfer.engine.delivery import Delivery
    @before(Delivery, "hold")
    def postpone(delivery, _):
        delivery._next_round_at = time.monotonic() + 1000
"""


def test_the_interval_is_what_the_manual_states():
    assert merge_interval(1) == merge_interval(256) == 0
    assert merge_interval(512) == pytest.approx(0.051, abs=0.001)
    assert merge_interval(1056) == merge_interval(10**6) == pytest.approx(0.16)


@pytest.mark.parametrize("replicas", [1, 2])
async def test_the_first_and_last_tokens_are_not_held_back(tiny, tmp_path, replicas):
    async def read(session, prompt):
        body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "stream": True}
        body |= {"ignore_eos": True, "return_token_ids": True}
        async with session.post(f"{server.url}/v1/completions", json=body) as response:
            events = [json.loads(x[6:]) async for x in response.content if x[:7] == b"data: {"]
        return [event["choices"][0]["token_ids"] for event in events]

    prompts = [[1, n] for n in range(2, 10)]
    flags = "--dtype", "float32", "-dp", replicas
    with Server(tiny.folder, *flags, env=inject(tmp_path, ENDLESS_INTERVAL)) as server:
        first = next(server.ready().stream(prompt="a", max_tokens=30_000, ignore_eos=True))
        assert first["choices"][0]["finish_reason"] is None
        async with aiohttp.ClientSession() as session:
            streams = await asyncio.gather(*(read(session, prompt) for prompt in prompts))
    for prompt, chunks in zip(prompts, streams, strict=True):
        assert sum(chunks, []) == reference.greedy(tiny, prompt, TOKENS)  # noqa: RUF017
        assert len(chunks) <= 2
