"""Decides what each step computes. It never waits, and knows nothing of devices or clients."""

import time
from array import array
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from operator import attrgetter

from aioinfer.engine.blocks import BlockPool
from aioinfer.engine.draft import Draft
from aioinfer.engine.sequence import FinishReason, Sequence
from aioinfer.engine.slots import Slots
from aioinfer.engine.stats import Stats
from aioinfer.messages import Admission, Limits, Step, StepResult

_ORDER = attrgetter("order")
_LOOKAHEAD = 64  # waiting sequences that may be passed over, for want of an adapter's slot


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
        self._slots = Slots(limits.adapter_slots)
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
        draft = Draft(self._limits.max_step_tokens)
        preemptions = self._stats.preemptions
        self._add_decodes(draft)
        for sequence in self.running:
            if not sequence.decoding and draft.budget:
                self._add_chunk(draft, sequence)
        if self._stats.preemptions == preemptions:
            self._add_waiting(draft)
        if step := draft.finish():
            self.in_flight.append(draft.sequences)
            self._stats.step_sizes.observe(self._limits.max_step_tokens - draft.budget)
        return step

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
        if result.pooled:
            self._confirm_vectors([sequences[index] for index in result.pooled], result.vectors)

    def _confirm_vectors(self, sequences: list[Sequence], vectors: bytes) -> None:
        self._stats.count_step(sequences, [[]] * len(sequences))
        size = len(vectors) // len(sequences)
        for index, sequence in enumerate(sequences):
            sequence.in_flight -= 1
            if sequence.finish_reason is None:
                sequence.vector = vectors[index * size : (index + 1) * size]
                self.finish(sequence, "stop")
                sequence.on_tokens(sequence)

    def _add_decodes(self, draft: Draft) -> None:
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
        draft.budget -= len(draft.rows)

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

    def _add_waiting(self, draft: Draft) -> None:
        """In order, but past those whose adapter has no slot.

        So that they cannot starve, the adapter that has had its slot longest then gets no more.
        """
        slots, passed = self._slots, 0
        while draft.budget and passed < min(len(self.waiting), _LOOKAHEAD):
            sequence = self.waiting[passed]
            if (adapter := sequence.adapter) is not None and (
                not slots.has_room_for(adapter) or (passed and adapter == slots.longest_resident)
            ):
                passed += 1
            elif not self._admit(draft, sequence):
                break

    def _admit(self, draft: Draft, sequence: Sequence) -> bool:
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
        slot = -1 if sequence.adapter is None else self._slots.take(sequence.adapter, draft.swaps)
        draft.admitted.append(
            Admission(
                row=row,
                prompt=prompt,
                length=len(sequence.tokens),
                cached=cached,
                noise_key=sequence.noise_key,
                sampling=sequence.sampling,
                replied=len(sequence.tokens) - sequence.prompt_length,
                adapter_slot=slot,
                pooling=sequence.pooling,
            )
        )
        for index, block in enumerate(sequence.blocks):
            draft.new_blocks.extend((row, index, block))
        self._add_chunk(draft, sequence)
        return True

    def _add_chunk(self, draft: Draft, sequence: Sequence) -> None:
        count = min(len(sequence.tokens) - sequence.scheduled, draft.budget)
        sequence.scheduled += count
        self._pool.publish(sequence)
        if sequence.scheduled == len(sequence.tokens):
            sequence.decoding = True
            sequence.in_flight += 1
        draft.add(sequence, count, draws=sequence.decoding and not sequence.pooling)

    def _dequeue(self, sequence: Sequence) -> None:
        _remove(self.waiting, sequence)
        self.waiting_tokens -= sequence.prompt_length

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        _remove(self.running, sequence)
        self._pool.release(sequence)
        if sequence.adapter is not None:
            self._slots.release(sequence.adapter)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.scheduled, sequence.decoding = None, 0, False


def _remove(queue: list[Sequence], sequence: Sequence) -> None:
    del queue[bisect_left(queue, sequence.order, key=_ORDER)]
