"""Decides what each step computes. It never waits, and knows nothing of devices or clients."""

import time
from array import array
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from operator import attrgetter

from aioinfer.engine.blocks import BlockPool
from aioinfer.engine.plan import Plan
from aioinfer.engine.sequence import FinishReason, Sequence
from aioinfer.engine.slots import Slots
from aioinfer.engine.speculation import drafts_per_row, drafts_to_try, note_outcome
from aioinfer.engine.stats import Stats
from aioinfer.messages import Admission, Limits, Step, StepResult

_ORDER = attrgetter("order")
_LOOKAHEAD = 64  # waiting sequences that may be passed over, for want of an adapter's slot
_MOST_ADMITTED = 2048  # in one step, which bounds its frame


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
        self._refused: tuple[object, int] = None, 0
        """The `order` of the last sequence to find too few blocks, and how many were free."""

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
        plan = Plan(self._limits.max_step_tokens)
        preemptions = self._stats.preemptions
        self._add_decodes(plan)
        for sequence in self.running:
            if not sequence.decoding and plan.budget:
                self._add_chunk(plan, sequence)
        if self._stats.preemptions == preemptions:
            self._add_waiting(plan)
        if step := plan.finish():
            self.in_flight.append(plan.sequences)
            self._stats.step_sizes.observe(self._limits.max_step_tokens - plan.budget)
        return step

    def confirm(self, result: StepResult) -> None:
        sequences = self.in_flight.popleft()
        for score in result.scores:
            sequences[score.sequence].scores[score.position] = score
        if result.drafts:
            self._confirm_drafts(sequences, result)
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

    def _confirm_drafts(self, sequences: list[Sequence], result: StepResult) -> None:
        for index, (tokens, wrong) in enumerate(zip(result.tokens, result.rejected, strict=True)):
            sequence = sequences[index]
            sequence.drafts = result.drafts[index]
            if sequence.row is not None:
                sequence.scheduled -= wrong
            note_outcome(sequence, len(tokens) - 1, wrong)
            self._stats.count_drafts(len(tokens) - 1, wrong)

    def _confirm_vectors(self, sequences: list[Sequence], vectors: bytes) -> None:
        self._stats.count_step(sequences, [[]] * len(sequences))
        size = len(vectors) // len(sequences)
        for index, sequence in enumerate(sequences):
            sequence.in_flight -= 1
            if sequence.finish_reason is None:
                sequence.vector = vectors[index * size : (index + 1) * size]
                self.finish(sequence, "stop")
                sequence.on_tokens(sequence)

    def _add_decodes(self, plan: Plan) -> None:
        block_size, stages = self._limits.block_size, self._limits.stages
        share = -(-len(self.running) // stages)  # so that every stage has a batch to work on
        most_drafts = drafts_per_row(self._limits, share)
        for sequence in self.running:  # preemption only ever shortens this list from its end
            row, position = sequence.row, sequence.scheduled
            if not sequence.decoding or position + 1 >= sequence.max_length:
                continue
            if stages > 1 and (sequence.in_flight or len(plan.rows) == share):
                continue
            count, room = 1, len(sequence.blocks) * block_size - position
            if most_drafts:  # for which nobody is preempted
                spare = max(0, room + self._pool.free * block_size - 1)
                count += drafts_to_try(sequence, min(most_drafts, spare))
            if count > room and not self._grow(plan, sequence, position + count):
                break
            assert row is not None
            if stages > 1:
                self._tell_stages(plan, sequence, row, count)
            sequence.scheduled += count
            sequence.in_flight += 1
            plan.rows.append(row)
            plan.counts.append(count)
            plan.sequences.append(sequence)
        plan.decodes, plan.drafting = len(plan.rows), most_drafts > 0
        plan.budget -= sum(plan.counts)

    def _tell_stages(self, plan: Plan, sequence: Sequence, row: int, count: int) -> None:
        """Of a row's next tokens, which only the last stage knows."""
        position = sequence.scheduled
        for at, token in enumerate([sequence.tokens[position], *sequence.drafts[: count - 1]]):
            plan.new_tokens.extend((row, position + at, token))
        if self._limits.speculation:
            plan.rewinds.extend((row, position))

    def _grow(self, plan: Plan, sequence: Sequence, tokens: int) -> bool:
        """Find it blocks for so many, preempting the youngest, which may be the sequence itself."""
        assert sequence.row is not None
        self._pool.publish(sequence)
        while (index := len(sequence.blocks)) * self._limits.block_size < tokens:
            if self._pool.free:
                self._pool.grow(sequence)
                plan.new_blocks.extend((sequence.row, index, sequence.blocks[index]))
                continue
            youngest = self.running[-1]
            self._evict(youngest)
            self.add(youngest)
            self._stats.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _add_waiting(self, plan: Plan) -> None:
        """In order, but past those whose adapter has no slot.

        So that they cannot starve, the adapter that has had its slot longest then gets no more.
        """
        slots, passed = self._slots, 0
        while plan.budget and passed < min(len(self.waiting), _LOOKAHEAD):
            sequence = self.waiting[passed]
            if (adapter := sequence.adapter) is not None and (
                not slots.has_room_for(adapter) or (passed and adapter == slots.longest_resident)
            ):
                passed += 1
            elif len(plan.admitted) == _MOST_ADMITTED or not self._admit(plan, sequence):
                break

    def _admit(self, plan: Plan, sequence: Sequence) -> bool:
        if not self._free_rows or sequence.in_flight:  # a preempted one has yet to hear a token
            return False
        if not sequence.may_be_chunked and len(sequence.tokens) > plan.budget:
            return False
        refused, free = self._refused  # so that a long prefix is not looked up at every step
        if sequence.order == refused and self._pool.free <= free:
            return False
        if (cached := self._pool.admit(sequence)) is None:
            self._refused = sequence.order, self._pool.free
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
        slot = -1 if sequence.adapter is None else self._slots.take(sequence.adapter, plan.swaps)
        plan.admitted.append(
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
            plan.new_blocks.extend((row, index, block))
        self._add_chunk(plan, sequence)
        return True

    def _add_chunk(self, plan: Plan, sequence: Sequence) -> None:
        count = min(len(sequence.tokens) - sequence.scheduled, plan.budget)
        sequence.scheduled += count
        self._pool.publish(sequence)
        if sequence.scheduled == len(sequence.tokens):
            sequence.decoding = True
            sequence.in_flight += 1
        plan.add(sequence, count, draws=sequence.decoding and not sequence.pooling)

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
