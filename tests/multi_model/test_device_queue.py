import asyncio
import threading

from aioinfer.actors.protocol import Flush
from aioinfer.actors.shared.device_queue import DeviceQueue, Worker
from aioinfer.actors.shared.shared_rank import SharedDevice, SharedRank
from tests.servers import wait_for


def order_after_stepping_aside(loader, others):
    """The names in the order in which they work, when `loader` pauses in the middle of its turn."""
    queue = DeviceQueue()
    waiting = {"loader": loader, **others}
    for worker in waiting.values():
        queue.add(worker)
    pause = threading.Thread(target=queue.step_aside, args=[loader])
    pause.start()
    wait_for(lambda: queue.is_behind_others(loader))
    order = []
    while waiting:
        (name,) = (name for name, each in waiting.items() if not queue.is_behind_others(each))
        order.append(name)
        queue.end_turn(waiting.pop(name))
    pause.join()
    return order


def test_a_load_of_one_rank_lets_every_loaded_model_go_first():
    others = {"wide": Worker(True, True), "loading": Worker(), "narrow": Worker(False, True)}
    assert order_after_stepping_aside(Worker(), others) == ["wide", "narrow", "loader", "loading"]


def test_work_with_peers_never_passes_other_work_with_peers():
    others = {"wide": Worker(True, True), "narrow": Worker(False, True)}
    assert order_after_stepping_aside(Worker(True), others) == ["narrow", "loader", "wide"]
    others = {"loading": Worker(True), **others}
    assert order_after_stepping_aside(Worker(), others) == ["narrow", "loader", "loading", "wide"]


def test_a_rank_that_is_dismissed_between_two_pieces_of_work_leaves_the_queue():
    class DismissedInItsTurn(SharedRank):
        def _report_pending(self):
            self.stop()

    async def run():
        device, before, after = SharedDevice(), Worker(), Worker()
        device.queue.add(before)
        rank = DismissedInItsTurn(device, lambda _: None)
        rank.send(Flush())
        rank.send(Flush())
        device.queue.add(after)
        device.queue.end_turn(before)
        await asyncio.to_thread(rank.release)
        assert not device.queue.is_behind_others(after)

    asyncio.run(run())
