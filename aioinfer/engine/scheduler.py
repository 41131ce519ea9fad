"""Decides what each step computes. It never waits, and knows nothing of devices or clients."""

import time
from array import array
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from operator import attrgetter

from aioinfer.engine.blocks import BlockPool
from aioinfer.engine.sequence import FinishReason, Sequence
from aioinfer.engine.stats import Stats
from aioinfer.messages import Admission, Limits, Step, StepResult

_ORDER = attrgetter("order")


class _Draft:
    """A step being put together."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.admitted: list[Admission] = []
        self.new_blocks, self.new_tokens = array("i"), array("i")
        self.rows, self.counts = array("i"), array("i")
        self.sequences: list[Sequence] = []
        self.sampled = 0

    def finish(self) -> Step:
        return Step(
            admitted=self.admitted,
            new_blocks=self.new_blocks.tobytes(),
            new_tokens=self.new_tokens.tobytes(),
            rows=self.rows.tobytes(),
            counts=self.counts.tobytes(),
            sampled=self.sampled,
        )


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        pool: BlockPool,
        store: Callable[["array[int]"], int | None],
        stats: Stats,
    ) -> None:
        self._limits = limits
        self._pool = pool
        self._store = store
        self._stats = stats
        self._free_rows = list(reversed(range(limits.max_rows)))
        self.waiting: list[Sequence] = []  # both sorted by `order`
        self.running: list[Sequence] = []
        self.in_flight: deque[list[Sequence]] = deque()
        """For each step without a result yet, its sequences."""
        self.waiting_tokens = 0

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_ORDER)
        self.waiting_tokens += sequence.prompt_length

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        """End it wherever it is. Tokens still in flight will be dropped."""
        if sequence.finish_reason is None:
            sequence.finish_reason = reason
            if sequence.row is None:
                self._dequeue(sequence)
            else:
                self._evict(sequence)

    def schedule(self) -> Step | None:
        """Spend one step's token budget: on decodes, then on prefills under way, then new ones."""
        draft = _Draft(self._limits.max_step_tokens)
        preemptions = self._stats.preemptions
        self._add_decodes(draft)
        for sequence in self.running:
            if not sequence.decoding and draft.budget:
                self._add_chunk(draft, sequence)
        if self._stats.preemptions == preemptions:
            while self.waiting and draft.budget and self._admit(draft, self.waiting[0]):
                pass
        if not draft.rows:
            return None
        self.in_flight.append(draft.sequences)
        self._stats.step_sizes.observe(self._limits.max_step_tokens - draft.budget)
        return draft.finish()

    def confirm(self, result: StepResult) -> None:
        sequences = self.in_flight.popleft()
        for score in result.scores:
            sequences[score.sequence].scores[score.position] = score
        self._stats.count_step(sequences[: len(result.tokens)], result.tokens)
        for sequence, tokens in zip(sequences, result.tokens, strict=False):
            sequence.in_flight -= 1
            if sequence.finish_reason is None:
                for token in tokens:
                    if reason := sequence.confirm(token):
                        self.finish(sequence, reason)
                        break
                sequence.on_tokens(sequence)

    def _add_decodes(self, draft: _Draft) -> None:
        block_size, stages = self._limits.block_size, self._limits.stages
        share = -(-len(self.running) // stages)  # so that every stage has a batch to work on
        for sequence in self.running:  # preemption only ever shortens this list from its end
            if not sequence.decoding or sequence.scheduled + 1 >= sequence.max_length:
                continue
            if stages > 1 and (sequence.in_flight or len(draft.rows) == share):
                continue
            row, position = sequence.row, sequence.scheduled
            assert row is not None
            if position % block_size == 0:
                if not self._grow(sequence):
                    break
                draft.new_blocks.extend((row, position // block_size, sequence.blocks[-1]))
            elif position % block_size == 1:  # by now the block before is confirmed
                self._pool.publish(sequence)
            if stages > 1:
                draft.new_tokens.extend((row, position, sequence.tokens[position]))
            sequence.scheduled += 1
            sequence.in_flight += 1
            draft.rows.append(row)
            draft.counts.append(1)
            draft.sequences.append(sequence)
        draft.sampled = len(draft.rows)
        draft.budget -= draft.sampled

    def _grow(self, sequence: Sequence) -> bool:
        """Find it one more block, preempting the youngest, which may be the sequence itself."""
        while not self._pool.free:
            youngest = self.running[-1]
            self._evict(youngest)
            self.add(youngest)
            self._stats.preemptions += 1
            if youngest is sequence:
                return False
        self._pool.grow(sequence)
        return True

    def _admit(self, draft: _Draft, sequence: Sequence) -> bool:
        if not self._free_rows or sequence.in_flight:  # a preempted one has yet to hear a token
            return False
        if not sequence.may_be_chunked and len(sequence.tokens) > draft.budget:
            return False
        if (cached := self._pool.admit(sequence)) is None:
            return False
        if (prompt := self._store(sequence.tokens)) is None:
            self._pool.release(sequence)
            return False

        self._dequeue(sequence)
        insort(self.running, sequence, key=_ORDER)
        row = sequence.row = self._free_rows.pop()
        sequence.scheduled = cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.admitted_at = cached, time.monotonic()
            self._stats.count_admission(sequence, cached)
        draft.admitted.append(
            Admission(
                row=row,
                prompt=prompt,
                length=len(sequence.tokens),
                cached=cached,
                noise_key=sequence.noise_key,
                sampling=sequence.sampling,
                replied=len(sequence.tokens) - sequence.prompt_length,
            )
        )
        for index, block in enumerate(sequence.blocks):
            draft.new_blocks.extend((row, index, block))
        self._add_chunk(draft, sequence)
        return True

    def _add_chunk(self, draft: _Draft, sequence: Sequence) -> None:
        """A chunk that stops short has used up the budget, so it is the last of its step."""
        assert sequence.row is not None
        count = min(len(sequence.tokens) - sequence.scheduled, draft.budget)
        draft.budget -= count
        draft.rows.append(sequence.row)
        draft.counts.append(count)
        draft.sequences.append(sequence)
        sequence.scheduled += count
        self._pool.publish(sequence)
        if sequence.scheduled == len(sequence.tokens):
            sequence.decoding = True
            sequence.in_flight += 1
            draft.sampled += 1

    def _dequeue(self, sequence: Sequence) -> None:
        _remove(self.waiting, sequence)
        self.waiting_tokens -= sequence.prompt_length

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        _remove(self.running, sequence)
        self._pool.release(sequence)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.scheduled, sequence.decoding = None, 0, False


def _remove(queue: list[Sequence], sequence: Sequence) -> None:
    del queue[bisect_left(queue, sequence.order, key=_ORDER)]
