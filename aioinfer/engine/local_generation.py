"""A generation whose sequences are in this process's scheduler."""

import asyncio
from collections.abc import Callable

from aioinfer.engine.choice import Choice
from aioinfer.engine.delivery import Delivery
from aioinfer.engine.generation import Generation, Summary
from aioinfer.engine.request import Delta, Request, Usage
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import FinishReason, Sequence
from aioinfer.engine.stats import Stats


class LocalGeneration(Generation):
    def __init__(
        self,
        request: Request,
        choices: list[Choice],
        scheduler: Scheduler,
        delivery: Delivery,
        stats: Stats,
        on_close: Callable[["LocalGeneration"], None],
    ) -> None:
        """Queue every choice that has not already finished on another replica."""
        super().__init__(request)
        self._choices = choices
        self._scheduler = scheduler
        self._delivery = delivery
        self._stats = stats
        self._on_close = on_close
        self._unfinished: dict[Sequence, Choice] = {
            choice.sequence: choice for choice in choices if not choice.sequence.finish_reason
        }
        self._unread: dict[Sequence, None] = {}
        for sequence in self._unfinished:
            sequence.on_tokens = self._on_tokens
            sequence.on_failure = self.fail
            scheduler.add(sequence)

    @property
    def usage(self) -> Usage:
        firsts = [choice.sequence for choice in self._choices[:: self.request.n]]
        return Usage(
            prompt_tokens=sum(sequence.prompt_length for sequence in firsts),
            cached_tokens=sum(sequence.cached_tokens or 0 for sequence in firsts),
            completion_tokens=sum(choice.num_delivered for choice in self._choices),
            reasoning_tokens=sum(choice.num_reasoning_tokens for choice in self._choices),
        )

    @property
    def summary(self) -> Summary:
        """Choices are admitted in order, so the first is also the first to get a token."""
        request = self.request
        first = self._choices[0].sequence
        return Summary(
            request.adapter,
            request.n,
            first.max_length - first.prompt_length,
            request.sampling.temperature,
            request.sampling.top_p,
            first.arrived_at,
            first.admitted_at,
            first.first_token_at,
            max(choice.sequence.last_token_at for choice in self._choices),
        )

    @property
    def is_unfinished(self) -> bool:
        return any(sequence.finish_reason is None for sequence in self._unfinished)

    def __exit__(self, *_: object) -> None:
        self._abort()
        if longest := max(choice.num_delivered for choice in self._choices):
            self._stats.longest_replies.observe(longest)
        self._on_close(self)
        # The sequences refer to this object. Break the cycle, so that both are freed at once.
        self._choices = []
        self._unfinished = {}
        self._unread = {}

    def _on_tokens(self, sequence: Sequence) -> None:
        """A choice's first token and its last are not held back to be merged with others."""
        if self._reads_only_ends and not sequence.finish_reason:
            sequence.has_unread_tokens = True
            return
        if not self._unread and len(sequence.tokens) <= sequence.prompt_length + 1:
            asyncio.get_running_loop().call_soon(self._wake)
        elif sequence.finish_reason:
            self._delivery.add(self._wake)
        elif not self._unread:
            self._delivery.hold(self._wake)
        self._unread[sequence] = None
        sequence.has_unread_tokens = True

    def _read(self) -> list[Delta]:
        unread, self._unread = self._unread, {}
        deltas = []
        for sequence in unread:
            sequence.has_unread_tokens = False
            deltas.append(delta := self._unfinished[sequence].read())
            if delta.finish_reason:
                num_tokens = self._unfinished[sequence].num_delivered
                delta.weight_versions = self._version_spans(delta.index, num_tokens)
                self._finish(sequence, delta.finish_reason)
        return deltas

    def _num_generated(self) -> list[int]:
        sequences = (choice.sequence for choice in self._choices)
        return [len(each.tokens) - each.prompt_length for each in sequences]

    def _finish_as_aborted(self) -> None:
        for sequence in self._unfinished:
            if sequence.finish_reason is None:
                self._scheduler.finish(sequence, "abort")
                self._on_tokens(sequence)
        self._delivery.start()

    def _abort(self) -> None:
        for sequence in list(self._unfinished):
            self._finish(sequence, "abort")

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        """Also tell the scheduler, which knows nothing yet of a stop string or an abort."""
        self._scheduler.finish(sequence, reason)
        self._stats.count_end(sequence, reason, self._unfinished.pop(sequence).num_delivered)
