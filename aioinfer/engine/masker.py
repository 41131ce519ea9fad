"""Works out which tokens grammars and budgets allow, on a thread, while the forward pass runs."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aioinfer.engine.sequence import Sequence
from aioinfer.errors import RequestError
from aioinfer.specs.messages import Masks, Step
from aioinfer.text.grammar import Matcher, fill_masks, mask_drafts

_Masked = list[tuple[Sequence, Matcher, int]]
"""With the number of drafts that the step tries."""


class Masker:
    """A step's masks depend on the tokens of the step before, so they follow its result.

    With pipeline stages, a row is in one step at a time, and they need not wait.
    """

    def __init__(self, vocab_size: int, stages: int, submit: Callable[[Masks], None]) -> None:
        self._vocab_size = vocab_size
        self._overlaps = stages == 1
        self._submit = submit
        self._steps: deque[_Masked] = deque()  # for each step in flight
        self._epoch = 0
        self._thread = ThreadPoolExecutor(1, "masks")

    def on_step(self, step: Step, sequences: list[Sequence]) -> None:
        counts = memoryview(step.counts).cast("i")
        masked = [
            (sequences[index], matcher, counts[index] - 1 if index < step.decodes else 0)
            for index in step.masked
            if (matcher := sequences[index].matcher) is not None
        ]
        self._steps.append(masked)
        if masked and (len(self._steps) == 1 or not self._overlaps):
            self._start(masked)

    def on_result(self) -> None:
        self._steps.popleft()
        if self._overlaps and self._steps and self._steps[0]:
            self._start(self._steps[0])

    def reset(self) -> None:
        """The steps in flight are lost, so masks that are still being made go nowhere."""
        self._steps.clear()
        self._epoch += 1

    def close(self) -> None:
        self._steps = deque([[] for _ in self._steps])  # results may still come
        self._thread.shutdown(wait=False)

    def _start(self, masked: _Masked) -> None:
        loop, epoch, work = asyncio.get_running_loop(), self._epoch, []
        drafts = [each.drafts[:tried] for each, _, tried in masked]
        for each, matcher, _ in masked:
            news = each.tokens[each.prompt_length + each.matched :].tolist()
            each.matched += len(news)
            work.append((matcher, news))

        def finish(masks: Masks, problems: dict[int, str]) -> None:
            if epoch == self._epoch:
                self._submit(masks)
            for index, (each, matcher, _) in enumerate(masked):
                if index in problems and each.finish_reason is None:
                    each.on_failure(RequestError(f"The grammar failed: {problems[index]}"))
                elif matcher.is_over:  # so its later steps wait for no mask
                    each.matcher = None

        def fill() -> None:
            try:
                bits, problems = fill_masks(work, self._vocab_size)
                masks = Masks(bits)
                if any(drafts):
                    matchers = [matcher for matcher, _ in work]
                    masks = Masks(*mask_drafts(matchers, bits, drafts, self._vocab_size))
            except BaseException as error:  # a panic in Rust. The ranks need masks all the same
                anything = b"\xff" * (-(-self._vocab_size // 32) * 4 * len(work))
                masks, problems = Masks(anything), dict.fromkeys(range(len(work)), repr(error))
            loop.call_soon_threadsafe(finish, masks, problems)

        self._thread.submit(fill)
