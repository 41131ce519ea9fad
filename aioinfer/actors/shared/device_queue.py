"""Lets the ranks on one device work one at a time, in the order in which their work arrived."""

import threading
from dataclasses import dataclass


@dataclass(eq=False)
class Worker:
    """What the queue knows of a rank."""

    has_peers: bool = False
    """Whether the rank's work can wait for other devices. All such work must keep its order."""
    is_loaded: bool = False


class DeviceQueue:
    """Holds one entry for each piece of work. The rank of the first entry has the device."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._entries: list[Worker] = []

    def add(self, worker: Worker) -> None:
        with self._changed:
            self._entries.append(worker)

    def is_behind_others(self, worker: Worker) -> bool:
        with self._changed:
            return worker in self._entries and self._entries[0] is not worker

    def wait_for_turn(self, worker: Worker) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.is_behind_others(worker))

    def end_turn(self, worker: Worker) -> None:
        with self._changed:
            if worker in self._entries:
                self._entries.remove(worker)
                self._changed.notify_all()

    def remove_all(self, worker: Worker) -> None:
        with self._changed:
            self._entries = [each for each in self._entries if each is not worker]
            self._changed.notify_all()

    def step_aside(self, worker: Worker) -> None:
        """In the middle of long work, let the loaded models that wait go first, and then go on.

        Work with peers never passes other work with peers, since a peer would not do the same.
        """
        with self._changed:
            ahead: list[Worker] = []
            behind: list[Worker] = []
            holds_back_peers = False
            for each in self._entries:
                if each is worker or not each.is_loaded or (each.has_peers and holds_back_peers):
                    behind.append(each)
                    holds_back_peers |= each.has_peers
                else:
                    ahead.append(each)
            self._entries = ahead + behind
            self._changed.notify_all()
        self.wait_for_turn(worker)
