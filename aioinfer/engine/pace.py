"""Sizes the chunks of long prompts by the clock, so that running streams do not stall behind them.

A count of tokens cannot do that: a chunk costs several times more at the end of a long context.
"""

import time
from collections import deque
from collections.abc import Callable

STEP_SECONDS = 0.2
_MIN_SHARE = 16  # a sixteenth of a full step is still bound by arithmetic, so little is wasted


class PrefillPace:
    def __init__(self, step_tokens: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.tokens = self._least = -(-step_tokens // _MIN_SHARE)
        """Those that long prompts may compute in a step that also decodes."""
        self._most = step_tokens
        self._clock = clock
        self._steps: deque[int] = deque()
        self._began = 0.0

    def on_step(self, prompt_tokens: int) -> None:
        if not self._steps:
            self._began = self._clock()
        self._steps.append(prompt_tokens)

    def on_result(self) -> None:
        now = self._clock()
        took, self._began = max(now - self._began, 1e-6), now
        if prompt_tokens := self._steps.popleft():
            fitting = int(prompt_tokens * STEP_SECONDS / took)
            if took < STEP_SECONDS:  # a quick step shows only that at least so many fit
                fitting = max(fitting, self.tokens)
            self.tokens = min(max(fitting, self._least), self._most)

    def on_restart(self) -> None:
        self._steps.clear()
