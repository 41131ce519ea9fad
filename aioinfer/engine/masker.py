"""Computes structured output's token bitmasks on a thread, while the forward pass runs."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aioinfer.engine.sequence import Sequence
from aioinfer.errors import RequestError
from aioinfer.specs.messages import Masks, Step
from aioinfer.text.grammar import Matcher, fill_masks, mask_drafts

_Masked = list[tuple[Sequence, Matcher, int]]
"""A step's constrained sequences, each with its matcher and the number of drafts to verify."""


class Masker:
    """A step's masks depend on the previous step's tokens, so they wait for that step's result.

    With pipeline parallelism, a sequence is in only one step at a time, and its masks need not
    wait.
    """

    def __init__(self, vocab_size: int, stages: int, submit: Callable[[Masks], None]) -> None:
        self._vocab_size = vocab_size
        self._waits_for_result = stages == 1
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
        if masked and (len(self._steps) == 1 or not self._waits_for_result):
            self._start(masked)

    def on_result(self) -> None:
        self._steps.popleft()
        if self._waits_for_result and self._steps and self._steps[0]:
            self._start(self._steps[0])

    def reset(self) -> None:
        """Forget the steps in flight after a restart. Masks still being computed are dropped."""
        self._steps.clear()
        self._epoch += 1

    def close(self) -> None:
        self._steps = deque([[] for _ in self._steps])  # results may still arrive
        self._thread.shutdown(wait=False)

    def _start(self, masked: _Masked) -> None:
        loop = asyncio.get_running_loop()
        epoch = self._epoch
        drafts = [each.drafts[:num_drafts] for each, _, num_drafts in masked]
        work = []
        for each, matcher, _ in masked:
            new_tokens = each.tokens[each.prompt_length + each.num_matched_tokens :].tolist()
            each.num_matched_tokens += len(new_tokens)
            work.append((matcher, new_tokens))

        def finish(masks: Masks, errors: dict[int, str]) -> None:
            if epoch == self._epoch:
                self._submit(masks)
            for index, (each, matcher, _) in enumerate(masked):
                if index in errors and each.finish_reason is None:
                    each.on_failure(RequestError(f"The grammar failed: {errors[index]}"))
                elif matcher.is_over:  # the sequence's later steps need no mask
                    each.matcher = None

        def fill() -> None:
            try:
                bits, errors = fill_masks(work, self._vocab_size)
                masks = Masks(bits)
                if any(drafts):
                    matchers = [matcher for matcher, _ in work]
                    masks = Masks(*mask_drafts(matchers, bits, drafts, self._vocab_size))
            except BaseException as error:  # a Rust panic. The ranks are waiting for masks anyway
                allow_all = b"\xff" * (-(-self._vocab_size // 32) * 4 * len(work))
                masks = Masks(allow_all)
                errors = dict.fromkeys(range(len(work)), repr(error))
            loop.call_soon_threadsafe(finish, masks, errors)

        self._thread.submit(fill)
