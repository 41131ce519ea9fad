"""How often a group may still be restarted: `--max-restarts` times within `--restart-window`."""

import time
from collections import deque

from aioinfer.config.server import Config


class Restarts:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._recent: deque[float] = deque()
        self.total = 0

    def take(self) -> bool:
        """Count one, if it is allowed."""
        now = time.monotonic()
        while self._recent and now - self._recent[0] > self._config.restart_window:
            self._recent.popleft()
        if len(self._recent) >= self._config.max_restarts:
            return False
        self._recent.append(now)
        self.total += 1
        return True

    def explain(self, fault: object) -> str:
        """Why this one is the last."""
        config = self._config
        if not config.max_restarts:
            return str(fault)
        return (
            f"{fault} There have been {config.max_restarts} restarts within "
            f"{config.restart_window:g} s already (--max-restarts)."
        )
