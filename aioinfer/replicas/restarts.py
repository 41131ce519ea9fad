"""The server's allowance of restarts: `--max-restarts` within `--restart-window`."""

import time
from collections import deque

from aioinfer.config.server import Config


class Restarts:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._recent: deque[float] = deque()

    def take(self) -> bool:
        """Count a restart, or return False if the allowance is used up."""
        now = time.monotonic()
        while self._recent and now - self._recent[0] > self._config.restart_window:
            self._recent.popleft()
        if len(self._recent) >= self._config.max_restarts:
            return False
        self._recent.append(now)
        return True

    def explain(self, fault: object) -> str:
        """Say why this fault ends the server."""
        config = self._config
        if not config.max_restarts:
            return str(fault)
        return (
            f"{fault} There have been {config.max_restarts} restarts within "
            f"{config.restart_window:g} s already (--max-restarts)."
        )
