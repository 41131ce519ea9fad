import asyncio

from aioinfer.app.multi_model.held_requests import HeldRequests
from aioinfer.base.fairness import CLIENT, Client


async def test_one_standard_request_among_flex_ones_counts_for_as_long_as_it_waits():
    held = HeldRequests(lambda: None, lambda _: None)

    async def wait(is_flex):
        CLIENT.set(Client(is_flex=is_flex))
        return await held.wait(None)

    flex, standard = (asyncio.create_task(wait(is_flex)) for is_flex in (True, False))
    await asyncio.sleep(0)
    assert len(held) == 2 and not held.are_all_flex
    standard.cancel()
    await asyncio.wait([standard])
    assert held.are_all_flex
    held.admit_all(lambda: "ticket")
    assert await flex == "ticket" and not held.are_all_flex
