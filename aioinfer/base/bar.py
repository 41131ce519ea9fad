"""A progress bar that starts no process and no thread. It shows only on a terminal."""

import threading
from typing import Any

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0
    _lock = threading.RLock()  # in place of tqdm's own, for the reason below

    def __init__(self, hidden: bool = False, **options: Any) -> None:
        options["disable"] = hidden or None
        super().__init__(**options)


def avoid_resource_tracker() -> None:
    """Before any bar, a library's too: tqdm's own lock can start multiprocessing's tracker."""
    tqdm.set_lock(threading.RLock())
