"""A progress bar that starts no process and no thread. By default only a terminal shows it."""

import threading
from typing import Any

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0
    _lock = threading.RLock()  # tqdm's own lock would start multiprocessing's resource tracker

    def __init__(self, hidden: bool = False, **options: Any) -> None:
        options.setdefault("disable", hidden or None)
        super().__init__(**options)


def avoid_resource_tracker() -> None:
    """Replace tqdm's lock, as `Bar` does. Call this before any library creates a progress bar."""
    tqdm.set_lock(threading.RLock())
