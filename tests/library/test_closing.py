"""Leaving the block, with stand-ins for what is slow or needs a GPU."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

import aioinfer
from aioinfer.actors.rank import Rank
from aioinfer.actors.threads import in_daemon
from aioinfer.base.progress import Progress


async def test_no_number_of_cancellations_leaves_the_block_before_it_has_closed(monkeypatch):
    may_close = asyncio.Event()
    app = SimpleNamespace(
        config=SimpleNamespace(shutdown_timeout=0),
        model=None,
        start=asyncio.Event().wait,
        save_kv_cache=asyncio.sleep,
        close=may_close.wait,
    )
    monkeypatch.setattr("aioinfer.app.guest.App", lambda *_, **__: app)
    opening = asyncio.create_task(aioinfer.open().__aenter__())
    for _ in range(4):
        await asyncio.sleep(0.01)
        assert opening.cancel()
    may_close.set()
    with pytest.raises(asyncio.CancelledError):
        await opening


async def test_a_gpu_is_released_while_its_kernels_wait_for_dead_peers():
    """Freeing memory waits for the kernels, and NCCL's abort waits for the graphs to be freed."""
    aborted, freed = threading.Event(), threading.Event()

    def release():
        assert aborted.wait(10)
        freed.set()

    def disconnect():
        aborted.set()
        assert freed.wait(10)

    rank = Rank(Progress(), lambda _: None)
    rank._opened = True
    rank._device = SimpleNamespace(is_gpu=True, release=release)
    rank._collectives = SimpleNamespace(disconnect=disconnect)
    rank.stop()
    await in_daemon(rank.release)
    assert freed.is_set()
