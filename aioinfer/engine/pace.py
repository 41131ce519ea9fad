"""Sizes the chunks of long prompts by measured time, so that decodes do not stall behind them.

A fixed number of tokens cannot do that, since a chunk costs several times more at the end of a long
context than at its start.
"""

import time
from collections import deque
from collections.abc import Callable

STEP_SECONDS = 0.2  # the target for a step that has both decodes and a long prompt's chunk
_MIN_SHARE = 16  # a sixteenth of a full step is still compute-bound, so it wastes little


class PrefillPace:
    def __init__(
        self,
        max_num_batched_tokens: int,
        clock: Callable[[], float] = time.monotonic,
        step_seconds: float = STEP_SECONDS,
    ) -> None:
        self.tokens = self._min_tokens = -(-max_num_batched_tokens // _MIN_SHARE)
        """Tokens that long prompts may compute in a step that also has decodes."""
        self._max_tokens = max_num_batched_tokens
        self._clock = clock
        self._step_seconds = step_seconds
        self._steps: deque[int] = deque()  # the prompt tokens of each step in flight
        self._step_started_at = 0.0

    def on_step(self, prompt_tokens: int) -> None:
        if not self._steps:
            self._step_started_at = self._clock()
        self._steps.append(prompt_tokens)

    def on_result(self) -> None:
        now = self._clock()
        seconds = max(now - self._step_started_at, 1e-6)
        self._step_started_at = now
        if prompt_tokens := self._steps.popleft():
            fitting = int(prompt_tokens * self._step_seconds / seconds)
            if seconds < self._step_seconds:  # a quick step gives only a lower bound
                fitting = max(fitting, self.tokens)
            self.tokens = min(max(fitting, self._min_tokens), self._max_tokens)

    def on_restart(self) -> None:
        self._steps.clear()
