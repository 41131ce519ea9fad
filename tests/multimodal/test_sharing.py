"""Memory and threads for images are bounded, and one client cannot take them from the others."""

import asyncio
import threading
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock

import pytest
from PIL import Image

from aioinfer.base.fairness import CLIENT, Client
from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.errors import OverloadedError
from aioinfer.loader.find import find_checkpoint
from aioinfer.multimodal import recipes
from aioinfer.multimodal.budget import MediaBudget
from aioinfer.multimodal.loading import recipe_for_checkpoint
from aioinfer.multimodal.prompts import ChatPrompter
from aioinfer.text import chat
from tests.multimodal.making import IMAGE, SeeingModel, data_url, picture, saved
from tests.multimodal.test_input import claiming


@contextmanager
def as_client(name, scope=""):
    token = CLIENT.set(Client(name=name, cache_scope=scope))
    try:
        yield
    finally:
        CLIENT.reset(token)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return SeeingModel(tmp_path_factory.mktemp("smolvlm"), "smolvlm").folder


@pytest.fixture
def chats(folder):
    config = Config(model=str(folder), max_queued_image_bytes=200_000)
    checkpoint, limits = find_checkpoint(config, Progress()), Mock(max_length=1024)
    tokenizer = Mock(**{"backend.id_to_token": lambda id: "x" if id == IMAGE else ""})
    recipe = recipe_for_checkpoint(checkpoint, tokenizer)
    chats = ChatPrompter(config, recipe, tokenizer, Mock(), limits, MediaBudget(config))
    yield chats
    chats.close()


async def hold(chats, stack, *images):
    """Process a request's images, and keep its reservation until the stack is closed."""
    parts = [chat.MediaItem(data_url(image)) for image in images]
    conversation = chat.Conversation(messages=[chat.Message.of("user", parts)])
    with ExitStack() as own:
        held = own.enter_context(chats.pixels.reserve())
        made = await chats._process(conversation.media, chats.recipes, held, {})
        stack.enter_context(own.pop_all())
    return [crop for each in made for crop in each.crops]


def real_bytes(requests):
    return sum({id(crop): len(crop.inputs) for crops in requests for crop in crops}.values())


async def test_waiting_pixels_stay_within_the_budget_and_leave_room(chats):
    with ExitStack() as stack:
        flood = [[picture(2, 2, 7 * request + n) for n in range(7)] for request in range(16)]
        asked = (hold(chats, stack, *images) for images in flood)
        results = await asyncio.gather(*asked, return_exceptions=True)
        served = [each for each in results if not isinstance(each, OverloadedError)]
        assert 0 < len(served) < 16
        assert real_bytes(served) == chats.pixels.total <= 200_000
        await hold(chats, stack, picture(2, 2, 200))  # a small request from the same address
        with as_client("other"):
            await hold(chats, stack, *flood[0])
    assert chats.pixels.total == 0


async def test_equal_tiles_are_held_once(chats):
    dot = picture(1, 1)
    with ExitStack() as stack:
        crops = await hold(chats, stack, saved(dot), saved(dot, compress_level=0))
        assert len(crops) == 10 and real_bytes([crops]) == len(crops[0].inputs)


async def test_a_lone_request_may_pass_the_budget(chats):
    with ExitStack() as stack:
        await hold(chats, stack, *(picture(2, 2, seed) for seed in range(45)))
        assert chats.pixels.total > 200_000
        with as_client("other"):
            await hold(chats, stack, picture(2, 2, 200))


@pytest.mark.parametrize("side", [8000, 4000])
async def test_a_small_image_does_not_wait_behind_large_ones(chats, monkeypatch, side):
    decode, started, go = recipes.decode, threading.Event(), threading.Event()

    def slowly(data, background):
        if data != claiming(side, side):
            return decode(data)
        started.set()
        go.wait()
        return Image.new("RGB", (1, 1))

    monkeypatch.setattr(recipes, "decode", slowly)
    with ExitStack() as stack:
        stack.callback(go.set)
        large = asyncio.gather(*(hold(chats, stack, claiming(side, side)) for _ in range(4)))
        assert await asyncio.to_thread(started.wait, 60)
        await asyncio.wait_for(hold(chats, stack, picture(30, 20)), 60)
        go.set()
        await large


async def test_keys_share_no_cached_image(chats):
    with ExitStack() as stack:
        crops = []
        for scope in "aab":
            with as_client(scope, scope):
                crops.append((await hold(chats, stack, picture(4, 4)))[0])
    assert crops[0] is crops[1] and crops[0].inputs == crops[2].inputs
    assert crops[0].digest != crops[2].digest
