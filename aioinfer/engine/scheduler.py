"""Continuous batching: decides what each step computes.

It never waits, and knows nothing of devices or clients.
"""

import logging
import time
from array import array
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from itertools import chain
from math import inf
from operator import attrgetter

from aioinfer.engine.drafts import DraftPolicy, draft_policy
from aioinfer.engine.encoder_cache import EncoderCache
from aioinfer.engine.kv_cache.manager import KVCacheManager, PrefixHit
from aioinfer.engine.lora import AdapterSlots
from aioinfer.engine.non_finite import find_spoiled
from aioinfer.engine.pace import PrefillPace
from aioinfer.engine.sequence import FinishReason, Sequence
from aioinfer.engine.stats import Stats
from aioinfer.engine.step_builder import StepBuilder
from aioinfer.specs.messages import Admission, Limits, Step, StepResult

log = logging.getLogger(__name__)

_ORDER = attrgetter("order")
_LOOKAHEAD = 64  # waiting sequences that may be passed over in one step
_MAX_ADMITTED = 2048  # in one step, which bounds its frame
_MAX_SHORT = 8  # waiting prompts that are asked whether they are short


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        kv_cache: KVCacheManager,
        store: Callable[["array[int]"], int | None],
        stats: Stats,
        pace: PrefillPace | None = None,
    ) -> None:
        self._limits = limits
        self._kv_cache = kv_cache
        self._store = store
        self._stats = stats
        self._pace = pace
        self._drafts = draft_policy(limits, kv_cache)
        self._slots = AdapterSlots(limits.adapter_slots)
        self._images = self._new_encoder_cache()
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self.waiting: list[Sequence] = []  # both sorted by `order`
        self.running: list[Sequence] = []
        self.in_flight: deque[list[Sequence]] = deque()
        """For each step without a result yet, its sequences."""
        self.waiting_tokens = 0
        self._transferred = 0
        self._suspects: list[Sequence] = []
        """Those of the waiting that are due to run alone. They go first."""
        self._refused: tuple[object, float] = None, 0
        """The `order` of the last sequence to find too little room, and the cache's usage then."""

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_ORDER)
        self.waiting_tokens += sequence.prompt_length
        if sequence.is_suspect:
            insort(self._suspects, sequence, key=_ORDER)

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        """End it wherever it is. Tokens still in flight will be dropped."""
        if sequence.finish_reason is None:
            sequence.finish_reason = reason
            if sequence.row is None:
                self._dequeue(sequence)
            else:
                self._evict(sequence)

    def restart(self) -> list[Sequence]:
        """Forget all that the ranks held. Return the suspects that have now failed them alone."""
        culprits = [sequence for sequence in self.running if sequence.is_suspect]
        while self.in_flight:
            for sequence in self.in_flight.popleft():
                sequence.in_flight = 0
        for sequence in self.running[::-1]:
            self._evict(sequence)
            sequence.faults += 1
            if sequence.faults % 2 == 0:
                sequence.suspect()
            self.add(sequence)
        self._kv_cache.clear()
        self._slots = AdapterSlots(self._limits.adapter_slots)
        self._images = self._new_encoder_cache()
        self._refused = None, 0
        if self._pace:
            self._pace.on_restart()
        return culprits

    def schedule(self) -> Step | None:
        """Spend one step's token budget: on decodes, then on prefills under way, then new ones."""
        step = StepBuilder(self._limits.max_num_batched_tokens)
        self._make_way()
        preemptions = self._stats.preemptions
        self._images.begin_step()
        self._add_decodes(step)
        prefills = [sequence for sequence in self.running if not sequence.decoding]
        if self._pace and len(prefills) < len(self.running):
            step.long_budget = self._pace.tokens
        urgent = self.waiting[0].order[0] if self.waiting else inf
        outranked = [sequence for sequence in prefills if sequence.order[0] > urgent]
        has_room = self._add_prefills(step, prefills[: len(prefills) - len(outranked)])
        has_room &= self._stats.preemptions == preemptions
        if has_room or not self.running:  # the states of its drafts can crowd out a lone sequence
            self._add_waiting(step)
        if has_room:
            self._add_prefills(step, outranked)
        if step.is_empty and not self._images.has_work:
            return None
        if self._drafts:
            step.draft_plan = self._drafts.plan(step)
        built = step.build(*self._kv_cache.end_step(), self._images.end_step())
        self.in_flight.append(step.sequences)
        self._stats.count_submission(built, sum(step.counts))
        if self._pace:
            self._pace.on_step(sum(step.counts[step.decodes :]))
        return built

    def confirm(self, result: StepResult) -> list[Sequence]:
        """Return the sequences that have been ended because they compute NaN or infinity."""
        if result.non_finite_drafter:
            self._stop_drafting(result)
        failed = self._contain_non_finite(result.non_finite) if result.non_finite else []
        sequences, self._transferred = self.in_flight.popleft(), result.transferred
        if self._pace:
            self._pace.on_result()
        for score in result.logprobs:
            sequences[score.sequence].logprobs[score.position] = score
        if self._drafts:
            self._confirm_drafts(self._drafts, sequences, result)
        self._stats.count_step(sequences[: len(result.tokens)], result.tokens)
        for sequence, tokens in zip(sequences, result.tokens, strict=False):
            sequence.in_flight -= 1
            if sequence.finish_reason is not None:
                continue
            own = sequence.tokens
            for token in tokens:
                if len(own) + 1 < sequence.max_length and token not in sequence.stop_tokens:
                    own.append(token)  # as nearly always, and a call would double the cost
                elif reason := sequence.confirm(token):
                    self.finish(sequence, reason)
                    break
            if not sequence.is_unread:
                sequence.on_tokens(sequence)
        if result.pooled:
            self._confirm_vectors([sequences[index] for index in result.pooled], result.vectors)
        return failed

    def _new_encoder_cache(self) -> EncoderCache:
        limits = self._limits
        return EncoderCache(self._store, limits.max_num_batched_tokens, limits.encoder_step_flops)

    def _stop_drafting(self, result: StepResult) -> None:
        """A drafter's NaN changes no reply, but in a shared block it would spoil others' drafts."""
        for index in result.non_finite_drafter:
            if (sequence := self.in_flight[0][index]).may_draft:
                sequence.may_draft = False
                self._kv_cache.unfollow(sequence)
                if index not in result.non_finite and sequence.finish_reason is None:
                    self._stats.non_finite_drafter_sequences += 1
                    log.warning(
                        "The drafter computed values that are not finite for a sequence, which "
                        "goes on without drafts."
                    )

    def _contain_non_finite(self, indexes: list[int]) -> list[Sequence]:
        """Undo the work of the oldest step's sequences at `indexes`, and of all who read it.

        A sequence may owe its NaN to a shared block or to a wrong draft, so it is computed once
        more without either. If it computes NaN even then, it has failed.
        """
        sources = dict.fromkeys(self.in_flight[0][index] for index in indexes)
        step = self._kv_cache.pool.step - len(self.in_flight)
        newcomers = [x for x in chain(self.running, *self.in_flight) if x.admitted_step >= step]
        spoiled = find_spoiled(sources, newcomers, self._limits.block_size)
        failed = [each for each in sources if each.is_isolated and not each.finish_reason]
        for sequence in failed:
            self.finish(sequence, "abort")
        for sequence in spoiled:
            if sequence.row is not None:
                self._evict(sequence)
                self.add(sequence)
        self._kv_cache.pool.discard(
            {hash for each, column in spoiled.items() for hash in each.block_hashes[column:]}
        )
        ended = Sequence(tokens=array("i"), max_length=0, order=(0, 0), finish_reason="abort")
        for sequences in self.in_flight:  # the results of an ended sequence are dropped
            sequences[:] = [ended if each in spoiled else each for each in sequences]
        for sequence in spoiled:
            sequence.in_flight = 0
            if sequence.finish_reason is None:
                sequence.isolate()
        self._stats.non_finite_sequences += len(failed)
        return failed

    def _confirm_drafts(
        self, policy: DraftPolicy, sequences: list[Sequence], result: StepResult
    ) -> None:
        if not result.drafts:
            for sequence in sequences:
                sequence.drafts = []
            return
        for index, (tokens, wrong) in enumerate(zip(result.tokens, result.rejected, strict=True)):
            sequence = sequences[index]
            sequence.drafts = result.drafts[index]
            if sequence.row is not None:
                sequence.num_computed_tokens -= wrong
            policy.on_verified(sequence, len(tokens) - 1, wrong)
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

    def _add_decodes(self, step: StepBuilder) -> None:
        stages, allocate = self._limits.stages, self._kv_cache.allocate
        share = -(-len(self.running) // stages)  # so that every stage has a batch to work on
        drafts = self._drafts
        max_drafts = drafts.per_row(share) if drafts else 0
        for sequence in self.running:  # preemption only ever shortens this list from its end
            row, position = sequence.row, sequence.num_computed_tokens
            if not sequence.decoding or position + 1 >= sequence.max_length:
                continue
            if stages > 1 and (sequence.in_flight or len(step.rows) == share):
                continue
            count = 1
            if drafts and max_drafts:  # for which nobody is preempted
                count += drafts.to_try(sequence, max_drafts)
                while count > 1 and not allocate(sequence, count):
                    count -= 1
            if position >= sequence.capacity and count == 1 and not self._grow(sequence):
                break
            assert row is not None
            if stages > 1:
                self._send_tokens(step, sequence, row, count)
            sequence.num_computed_tokens += count
            sequence.in_flight += 1
            step.rows.append(row)
            step.counts.append(count)
            step.sequences.append(sequence)
        step.decodes, step.drafting = len(step.rows), max_drafts > 0
        step.budget -= sum(step.counts)

    def _send_tokens(self, step: StepBuilder, sequence: Sequence, row: int, count: int) -> None:
        """Give every pipeline stage a row's next tokens, which only the last one has drawn."""
        position = sequence.num_computed_tokens
        for at, token in enumerate([sequence.tokens[position], *sequence.drafts[: count - 1]]):
            step.new_tokens.extend((row, position + at, token))
        if self._limits.speculation:
            step.rewinds.extend((row, position))

    def _grow(self, sequence: Sequence) -> bool:
        """Find room for one more token, preempting the youngest, which may be itself."""
        while not self._kv_cache.allocate(sequence, 1):
            if self._preempt_youngest() is sequence:
                return False
        return True

    def _make_way(self) -> None:
        """Preempt all for a suspect, or those of a lower priority until the first has room."""
        if self.running and self.running[0].is_suspect:
            return
        while self._suspects and self.running:
            self._preempt_youngest()
        while (
            self.waiting and self.running and self.running[-1].order[0] > self.waiting[0].order[0]
        ):
            first = self.waiting[0]
            if self._free_rows and self._kv_cache.has_room(self._kv_cache.find_hit(first)):
                return
            self._preempt_youngest()

    def _add_prefills(self, step: StepBuilder, prefills: list[Sequence]) -> bool:
        """Return False if one has to wait for room, which no new sequence may then take.

        Only a sliding window can lack room here. It waits while anything else runs, and preempts
        when nothing does. Any one sequence fits an empty cache, so there is no deadlock.
        """
        for index, sequence in enumerate(prefills):
            left = len(sequence.tokens) - sequence.num_computed_tokens
            if sequence.row is None or not step.budget or (step.is_shared and left > step.budget):
                continue
            if not step.long_budget and self._is_long(sequence, sequence.prefill_start):
                continue
            spared = 0
            if left > step.budget and not (sequence.images and sequence.images[0].crop.is_whole):
                spared = self._short_tokens(prefills[index + 1 :], step.budget // 2)
            step.budget -= spared
            while not self._add_chunk(step, sequence):
                if self.in_flight or not step.is_empty or self._preempt_youngest() is sequence:
                    return False
            step.budget += spared
            step.is_shared |= spared > 0
        return True

    def _short_tokens(self, prefills: list[Sequence], most: int) -> int:
        """Those of the prompts behind a long one that could end in this step, if it made room."""
        needs = [len(sequence.tokens) - sequence.num_computed_tokens for sequence in prefills]
        for sequence in self.waiting[: min(_MAX_SHORT, len(self._free_rows))]:
            if sequence.awaits_parent:
                continue
            if self._kv_cache.has_room(hit := self._kv_cache.find_hit(sequence)):
                needs.append(self._uncached(hit))
        total = 0
        for need in needs:
            total += need if total + need <= most else 0
        return total

    def _is_long(self, sequence: Sequence, cached: int) -> bool:
        """Whether a prompt's chunks are paced by the clock.

        Images rule that out where they must be whole, and where the tower's time is not sliced.
        """
        limits, images = self._limits, sequence.images
        if images and (images[0].crop.is_whole or not limits.encoder_step_flops):
            return False
        is_long = len(sequence.tokens) - cached > limits.max_num_batched_tokens // 2
        return is_long and sequence.may_be_chunked

    def _must_wait(self, step: StepBuilder, hit: PrefixHit) -> bool:
        """What a long prefill has left of a step goes only to short prompts."""
        if step.is_shared and self._uncached(hit) > step.budget:
            return True
        cached = hit.blocks * self._limits.block_size
        return not step.long_budget and self._is_long(hit.sequence, cached)

    def _uncached(self, hit: PrefixHit) -> int:
        return len(hit.sequence.tokens) - hit.blocks * self._limits.block_size

    def _add_waiting(self, step: StepBuilder) -> None:
        """In order, but past those whose adapter has no slot, or whose prefix this step computes.

        So that the first kind cannot starve, the adapter that has had its slot longest then gets
        no more sequences.
        """
        slots, passed, lacks_slot, looks = self._slots, 0, False, _LOOKAHEAD
        find_hit, queue = self._kv_cache.find_hit, self._suspects or self.waiting
        while step.budget and looks and passed < len(queue):
            sequence = queue[passed]
            if (adapter := sequence.adapter) is not None and (
                not slots.has_room_for(adapter)
                or (lacks_slot and adapter == slots.longest_resident)
            ):
                passed, lacks_slot = passed + 1, True
            elif sequence.awaits_parent or self._awaits_tower(step, sequence):
                passed += 1  # its prefix is, or may be, under way
            elif not self._may_admit(step, sequence):
                break
            elif not (hit := find_hit(sequence)).is_ready or self._must_wait(step, hit):
                passed, looks = passed + 1, looks - 1
            elif not self._admit(step, hit):
                break

    def _awaits_tower(self, step: StepBuilder, sequence: Sequence) -> bool:
        is_behind = bool(sequence.images) and step.awaits_images
        return is_behind and not self._images.may_overtake(sequence)

    def _may_admit(self, step: StepBuilder, sequence: Sequence) -> bool:
        if not self._free_rows or len(step.admitted) == _MAX_ADMITTED:
            return False
        if self.running and (sequence.is_suspect or self.running[0].is_suspect):
            return False
        if sequence.in_flight:  # it was preempted, and its last token has yet to arrive
            return False
        if not sequence.may_be_chunked and len(sequence.tokens) > step.budget:
            return False
        refused, usage = self._refused  # so that a long prefix is not looked up at every step
        return sequence.order != refused or self._kv_cache.pool.usage < usage

    def _admit(self, step: StepBuilder, hit: PrefixHit) -> bool:
        sequence = hit.sequence
        if not self._kv_cache.has_room(hit):
            self._refused = sequence.order, self._kv_cache.pool.usage
            return False
        if (prompt := self._store(sequence.tokens)) is None:
            return False

        self._dequeue(sequence)
        insort(self.running, sequence, key=_ORDER)
        row = sequence.row = self._free_rows.pop()
        sequence.num_computed_tokens = sequence.prefill_start = cached = self._kv_cache.admit(hit)
        sequence.admitted_step = self._kv_cache.pool.step
        sequence.first_written = min(sequence.first_written, cached)
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.admitted_at = cached, time.monotonic()
            self._stats.count_admission(sequence, cached)
        slot = -1 if sequence.adapter is None else self._slots.take(sequence.adapter, step.swaps)
        step.admitted.append(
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
                grids=[(x.start, *x.crop.grid) for x in sequence.images if not x.first],
            )
        )
        has_room = self._add_chunk(step, sequence)
        assert has_room
        return True

    def _add_chunk(self, step: StepBuilder, sequence: Sequence) -> bool:
        kv_cache, left = self._kv_cache, len(sequence.tokens) - sequence.num_computed_tokens
        if (
            sequence.pending_transfer_id > self._transferred and step.decodes
        ):  # which need not wait with it
            return kv_cache.allocate(sequence, 0)
        is_long = self._is_long(sequence, sequence.prefill_start)
        most = min(left, step.budget, step.long_budget if is_long else left)
        count = kv_cache.chunk_size(sequence, most)
        if sequence.images:
            most, count = count, self._images.ready_tokens(sequence, count)
            step.awaits_images |= count < most
            if count < most and self._images.needs_larger_chunk(sequence, count, most):
                step.budget = count  # or later prompts could keep the budget too small for it
            if not count:
                return True
        if not kv_cache.allocate(sequence, count):
            return False
        if sequence.images:
            self._images.place(sequence, count)
        kv_cache.pool.pending_transfer_id, sequence.pending_transfer_id = (
            max(kv_cache.pool.pending_transfer_id, sequence.pending_transfer_id),
            0,
        )
        sequence.num_computed_tokens += count
        kv_cache.cache_full_blocks(sequence)
        if count == left:
            sequence.decoding = True
            sequence.in_flight += 1
        step.add(sequence, count, draws=sequence.decoding and not sequence.pooling)
        step.long_budget -= count * is_long
        if count < left:  # a remnant is too little to start a prompt for, which would take memory
            step.budget *= step.budget >= self._limits.block_size
            step.long_budget *= step.long_budget >= self._limits.block_size
        return True

    def _preempt_youngest(self) -> Sequence:
        youngest = self.running[-1]
        self._evict(youngest)
        self.add(youngest)
        self._stats.preemptions += 1
        return youngest

    def _dequeue(self, sequence: Sequence) -> None:
        _remove(self.waiting, sequence)
        if self._suspects and sequence in self._suspects:
            self._suspects.remove(sequence)
        self.waiting_tokens -= sequence.prompt_length

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        _remove(self.running, sequence)
        self._kv_cache.release(sequence)
        if sequence.adapter is not None:
            self._slots.release(sequence.adapter)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.num_computed_tokens, sequence.decoding = None, 0, False
        sequence.pending_transfer_id = sequence.drafted = 0


def _remove(queue: list[Sequence], sequence: Sequence) -> None:
    del queue[bisect_left(queue, sequence.order, key=_ORDER)]
