"""Continuous batching: decides what each step computes.

It never waits, and knows nothing of devices or clients.
"""

import time
from array import array
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from operator import attrgetter

from aioinfer.engine.encoder_cache import EncoderCache
from aioinfer.engine.kv_cache.manager import KVCacheManager, PrefixHit
from aioinfer.engine.lora import AdapterSlots
from aioinfer.engine.sequence import FinishReason, Sequence
from aioinfer.engine.stats import Stats
from aioinfer.messages import MAX_STATES, Admission, ImageWork, Limits, Step, StepResult

_ORDER = attrgetter("order")
_LOOKAHEAD = 64  # waiting sequences that may be passed over in one step
_MOST_ADMITTED = 2048  # in one step, which bounds its frame

_POOR_ACCEPTANCE = 0.25  # below this, a sequence tries no drafts
_ACCEPTANCE_DECAY = 0.75
_ACCEPTANCE_RECOVERY = 0.005  # for each step without drafts, so that it tries again


class _StepBuilder:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.decodes = 0
        self.drafting = False
        self.awaits_images = False
        self.admitted: list[Admission] = []
        self.swaps: list[tuple[int, int]] = []
        self.new_tokens, self.rewinds = array("i"), array("i")
        # Until `build`, these three have only the sequences that draw a token.
        self.sequences: list[Sequence] = []
        self.rows, self.counts = array("i"), array("i")
        self._unsampled: list[tuple[Sequence, int]] = []

    @property
    def is_empty(self) -> bool:
        return not (self.rows or self._unsampled or self.admitted)

    def add(self, sequence: Sequence, count: int, draws: bool) -> None:
        self.budget -= count
        if draws:
            self._append(sequence, count)
        else:
            self._unsampled.append((sequence, count))

    def build(self, new_blocks: bytes, copies: bytes, images: ImageWork | None) -> Step:
        sampled = len(self.rows)
        masked = [index for index, each in enumerate(self.sequences) if each.matcher is not None]
        for sequence, count in self._unsampled:
            self._append(sequence, count)
        return Step(
            admitted=self.admitted,
            new_blocks=new_blocks,
            new_tokens=self.new_tokens.tobytes(),
            rows=self.rows.tobytes(),
            counts=self.counts.tobytes(),
            sampled=sampled,
            swaps=self.swaps,
            decodes=self.decodes,
            drafting=self.drafting,
            rewinds=self.rewinds.tobytes(),
            masked=masked,
            copies=copies,
            images=images,
        )

    def _append(self, sequence: Sequence, count: int) -> None:
        assert sequence.row is not None
        self.sequences.append(sequence)
        self.rows.append(sequence.row)
        self.counts.append(count)


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        kv_cache: KVCacheManager,
        store: Callable[["array[int]"], int | None],
        stats: Stats,
    ) -> None:
        self._limits = limits
        self._kv_cache = kv_cache
        self._store = store
        self._stats = stats
        self._slots = AdapterSlots(limits.adapter_slots)
        self._images = EncoderCache(store, limits.max_step_tokens)
        self._free_rows = list(reversed(range(limits.max_rows)))
        self.waiting: list[Sequence] = []  # both sorted by `order`
        self.running: list[Sequence] = []
        self.in_flight: deque[list[Sequence]] = deque()
        """For each step without a result yet, its sequences."""
        self.waiting_tokens = 0
        self._refused: tuple[object, float] = None, 0
        """The `order` of the last sequence to find too little room, and the cache's usage then."""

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
        step = _StepBuilder(self._limits.max_step_tokens)
        preemptions = self._stats.preemptions
        self._images.begin_step()
        self._add_decodes(step)
        has_room = self._add_prefills(step) and self._stats.preemptions == preemptions
        if has_room or not self.running:  # the states of its drafts can crowd out a lone sequence
            self._add_waiting(step)
        if step.is_empty and not self._images.has_work:
            return None
        built = step.build(*self._kv_cache.end_step(), self._images.end_step())
        self.in_flight.append(step.sequences)
        self._stats.step_sizes.observe(sum(step.counts))
        return built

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
            _update_acceptance(sequence, len(tokens) - 1, wrong)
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

    def _add_decodes(self, step: _StepBuilder) -> None:
        stages, allocate = self._limits.stages, self._kv_cache.allocate
        share = -(-len(self.running) // stages)  # so that every stage has a batch to work on
        most_drafts = _drafts_per_row(self._limits, share)
        for sequence in self.running:  # preemption only ever shortens this list from its end
            row, position = sequence.row, sequence.scheduled
            if not sequence.decoding or position + 1 >= sequence.max_length:
                continue
            if stages > 1 and (sequence.in_flight or len(step.rows) == share):
                continue
            count = 1
            if most_drafts:  # for which nobody is preempted
                count += _drafts_to_try(sequence, most_drafts)
                while count > 1 and not allocate(sequence, count):
                    count -= 1
            if position >= sequence.capacity and count == 1 and not self._grow(sequence):
                break
            assert row is not None
            if stages > 1:
                self._send_tokens(step, sequence, row, count)
            sequence.scheduled += count
            sequence.in_flight += 1
            step.rows.append(row)
            step.counts.append(count)
            step.sequences.append(sequence)
        step.decodes, step.drafting = len(step.rows), most_drafts > 0
        step.budget -= sum(step.counts)

    def _send_tokens(self, step: _StepBuilder, sequence: Sequence, row: int, count: int) -> None:
        """Give every pipeline stage a row's next tokens, which only the last one has drawn."""
        position = sequence.scheduled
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

    def _add_prefills(self, step: _StepBuilder) -> bool:
        """Return False if one has to wait for room, which no new sequence may then take.

        Only a sliding window can lack room here. It waits while anything else runs, and preempts
        when nothing does. Any one sequence fits an empty cache, so there is no deadlock.
        """
        for sequence in self.running:
            while not sequence.decoding and step.budget and not self._add_chunk(step, sequence):
                if self.in_flight or not step.is_empty or self._preempt_youngest() is sequence:
                    return False
        return True

    def _add_waiting(self, step: _StepBuilder) -> None:
        """In order, but past those whose adapter has no slot, or whose prefix this step computes.

        So that the first kind cannot starve, the adapter that has had its slot longest then gets
        no more sequences.
        """
        slots, passed, lacks_slot = self._slots, 0, False
        while step.budget and passed < min(len(self.waiting), _LOOKAHEAD):
            sequence = self.waiting[passed]
            if (adapter := sequence.adapter) is not None and (
                not slots.has_room_for(adapter)
                or (lacks_slot and adapter == slots.longest_resident)
            ):
                passed, lacks_slot = passed + 1, True
            elif sequence.images and step.awaits_images:  # it may share the prefix that waits
                passed += 1
            elif not self._may_admit(step, sequence):
                break
            elif not (hit := self._kv_cache.find_hit(sequence)).is_ready:
                passed += 1
            elif not self._admit(step, hit):
                break

    def _may_admit(self, step: _StepBuilder, sequence: Sequence) -> bool:
        if not self._free_rows or len(step.admitted) == _MOST_ADMITTED:
            return False
        if sequence.in_flight:  # it was preempted, and its last token has yet to arrive
            return False
        if not sequence.may_be_chunked and len(sequence.tokens) > step.budget:
            return False
        refused, usage = self._refused  # so that a long prefix is not looked up at every step
        return sequence.order != refused or self._kv_cache.pool.usage < usage

    def _admit(self, step: _StepBuilder, hit: PrefixHit) -> bool:
        sequence = hit.sequence
        if not self._kv_cache.has_room(hit):
            self._refused = sequence.order, self._kv_cache.pool.usage
            return False
        if (prompt := self._store(sequence.tokens)) is None:
            return False

        self._dequeue(sequence)
        insort(self.running, sequence, key=_ORDER)
        row = sequence.row = self._free_rows.pop()
        sequence.scheduled = cached = self._kv_cache.admit(hit)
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

    def _add_chunk(self, step: _StepBuilder, sequence: Sequence) -> bool:
        kv_cache, left = self._kv_cache, len(sequence.tokens) - sequence.scheduled
        count = kv_cache.chunk_size(sequence, min(left, step.budget))
        if sequence.images:
            most, count = count, self._images.ready_tokens(sequence, count)
            step.awaits_images |= count < most
            if count < most and sequence.images[0].crop.is_whole:
                step.budget = count  # or later prompts could keep the budget too small for it
            if not count:
                return True
        if not kv_cache.allocate(sequence, count):
            return False
        if sequence.images:
            self._images.place(sequence, count)
        sequence.scheduled += count
        kv_cache.cache_full_blocks(sequence)
        if count == left:
            sequence.decoding = True
            sequence.in_flight += 1
        step.add(sequence, count, draws=sequence.decoding and not sequence.pooling)
        if count < left and step.budget < self._limits.block_size:
            step.budget = 0  # too little to start another prompt for, which would take its memory
        return True

    def _preempt_youngest(self) -> Sequence:
        youngest = self.running[-1]
        self._evict(youngest)
        self.add(youngest)
        self._stats.preemptions += 1
        return youngest

    def _dequeue(self, sequence: Sequence) -> None:
        _remove(self.waiting, sequence)
        self.waiting_tokens -= sequence.prompt_length

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        _remove(self.running, sequence)
        self._kv_cache.release(sequence)
        if sequence.adapter is not None:
            self._slots.release(sequence.adapter)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.scheduled, sequence.decoding = None, 0, False


def _remove(queue: list[Sequence], sequence: Sequence) -> None:
    del queue[bisect_left(queue, sequence.order, key=_ORDER)]


def _drafts_per_row(limits: Limits, rows: int) -> int:
    """Fewer as the batch grows, since drafts are cheap only while a step is bound by memory."""
    speculation = limits.speculation
    if speculation is None or rows > speculation.most_rows:
        return 0
    tokens = min(speculation.step_tokens, limits.max_step_tokens) // max(rows, 1)
    return max(0, (min(tokens, MAX_STATES) if limits.groups[-1].recurrent else tokens) - 1)


def _drafts_to_try(sequence: Sequence, most: int) -> int:
    """Its drafts are a step old, and stand for how promising those now on the device are."""
    if sequence.acceptance_rate < _POOR_ACCEPTANCE or sequence.matcher is not None:
        return 0
    return min(most, len(sequence.drafts), sequence.max_length - sequence.scheduled - 2)


def _update_acceptance(sequence: Sequence, accepted: int, rejected: int) -> None:
    if accepted + rejected:
        change = accepted / (accepted + rejected) - sequence.acceptance_rate
        sequence.acceptance_rate += (1 - _ACCEPTANCE_DECAY) * change
    elif sequence.acceptance_rate < _POOR_ACCEPTANCE:
        sequence.acceptance_rate += _ACCEPTANCE_RECOVERY
