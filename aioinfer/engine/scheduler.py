"""Continuous batching: decides what each step computes, and applies each step's result.

The scheduler never waits, and knows nothing of devices or of HTTP. It runs ahead of the ranks, so
it plans a step before the results of the steps in flight are known. Each policy has its own file:

    queues.py        the order of admission and preemption
    fair_share.py    which API key is admitted or preempted next
    token_budget.py  how a step's tokens are shared between decodes, long and short prompts
    readiness.py     how many tokens of a prompt have their image features and offloaded blocks
    kv_cache/disk/   which waiting prompts first get blocks back from the disk
    drafts.py        how many speculative tokens a decode verifies
    quarantine.py    which request is to blame for a rank's failure, or for NaN
"""

import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice

from aioinfer.engine.drafts import draft_policy
from aioinfer.engine.encoder_cache import EncoderCache
from aioinfer.engine.fair_share import FairShare
from aioinfer.engine.kv_cache.disk import DiskTier
from aioinfer.engine.kv_cache.manager import KVCacheManager, PrefixHit
from aioinfer.engine.lora import AdapterSlots
from aioinfer.engine.pace import PrefillPace
from aioinfer.engine.quarantine import Quarantine, find_contaminated
from aioinfer.engine.readiness import BlockLoads, PrefillInput
from aioinfer.engine.sequence import FinishReason, Sequence
from aioinfer.engine.stats import Stats
from aioinfer.engine.step_builder import StepBuilder
from aioinfer.engine.token_budget import TokenBudget
from aioinfer.specs.messages import Admission, Limits, Step, StepResult

_MAX_ADMISSIONS = 2048  # per step, which bounds the size of the step's message
_MAX_FRUITLESS_LOOKUPS = 64  # prefix lookups per step for sequences that are then skipped
_MAX_SHORT_CANDIDATES = 8  # waiting prompts that a long prefill considers reserving tokens for
_DISK_LOOKAHEAD = 8  # sequences that may wait for the disk, beyond one for each free row


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        kv_cache: KVCacheManager,
        store: Callable[["array[int]"], int | None],
        stats: Stats,
        pace: PrefillPace | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`store` is `Ranks.store`, which puts a prompt where the ranks can read it."""
        self._limits = limits
        self._kv_cache = kv_cache
        self._store = store
        self._stats = stats
        self._pace = pace
        self.fair_share = FairShare(limits, clock)
        self.waiting = self.fair_share.waiting
        self.running = self.fair_share.running
        self.in_flight: deque[list[Sequence]] = deque()
        """The sequences of each step that has no result yet, oldest step first."""
        self.disk: DiskTier | None = None
        self._quarantine = Quarantine(self.running)
        self._drafts = draft_policy(limits, kv_cache, stats)
        self._block_loads = BlockLoads(kv_cache.pool)
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._reset_device_state()

    def _reset_device_state(self) -> None:
        self._adapter_slots = AdapterSlots(self._limits.adapter_slots)
        self._encoder_cache = EncoderCache(self._store, self._limits)
        self._prefill_inputs: list[PrefillInput] = [self._block_loads, self._encoder_cache]
        # The last sequence that did not fit in the KV cache, and the cache's usage at that time.
        self._refused_order: tuple[int, int] | None = None
        self._refused_usage = 0.0

    # Sequences come and go.

    def add(self, sequence: Sequence) -> None:
        self.fair_share.enqueue(sequence)
        self._quarantine.on_queued(sequence)
        # The next step is planned only after a result, and the lookup can end before that.
        is_due = self.in_flight and len(self.waiting) <= len(self._free_rows)
        if self.disk and is_due and sequence.cached_tokens is None:
            self.disk.reader.look_up(sequence)

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        """End a waiting or running sequence. Its tokens that are still in flight are dropped."""
        if sequence.finish_reason is None:
            sequence.finish_reason = reason
            if sequence.row is None:
                self._dequeue(sequence)
            else:
                self._free(sequence)

    def preempt_all(self) -> None:
        """Send every running sequence back to the queue, and blame none of them."""
        while self.running:
            self._requeue(self.running[-1])

    def reset_prefix_cache(self) -> None:
        self._kv_cache.reset_prefix_cache()
        if self.disk:
            self.disk.on_reset()

    def on_new_weights(self) -> None:
        """Forget all that the weights so far have computed. No step may be in flight."""
        self.preempt_all()
        for sequence in self.waiting:
            sequence.block_hashes = []
        self._kv_cache.reset_prefix_cache()
        self._encoder_cache.clear()
        if self.disk:
            self.disk.on_new_weights()

    def reset_encoder_cache(self) -> None:
        self._encoder_cache.clear()

    def restart(self) -> list[Sequence]:
        """The ranks have failed, and lost all steps and caches. Return the culprits, if any."""
        culprits = self._quarantine.blame_running()
        self.preempt_all()
        for sequence in chain(*self.in_flight):
            sequence.num_steps_in_flight = 0
        self.in_flight.clear()
        self._kv_cache.clear()
        if self.disk:
            self.disk.on_restart()
        self._reset_device_state()
        self.fair_share.on_restart()
        if self._pace:
            self._pace.on_restart()
        return culprits

    # Planning a step.

    def schedule(self) -> Step | None:
        """Plan the next step: decodes first, then running prefills, then waiting sequences."""
        limits = self._limits
        step = StepBuilder(TokenBudget(limits.max_num_batched_tokens, limits.block_size))
        self._encoder_cache.begin_step()
        if self.waiting:
            self._preempt_for_waiting()
        num_preemptions = self._stats.preemptions
        self._schedule_decodes(step)
        if self.waiting or step.num_decodes < len(self.running):
            self._schedule_prompts(step, num_preemptions)
        if step.is_empty and not self._encoder_cache.has_work:
            return None
        if self._drafts:
            step.draft_plan = self._drafts.plan(step)
        built = step.build(*self._kv_cache.end_step(), self._encoder_cache.end_step())
        self.in_flight.append(step.sequences)
        self._stats.count_submission(built, sum(step.num_scheduled_tokens))
        prompt_tokens = sum(step.num_scheduled_tokens[step.num_decodes :])
        self._stats.prefill_tokens += prompt_tokens
        self.fair_share.on_step(prompt_tokens)
        if self._pace:
            self._pace.on_step(prompt_tokens)
        return built

    def _preempt_for_waiting(self) -> None:
        """Empty the batch for a suspect, or make room for an urgent priority or a lighter key."""
        if self._quarantine.has_trial:
            return
        while self.running and self._quarantine.waiting_suspects:
            self._preempt()
        while self.running and (challenger := self.fair_share.challenger()):
            if self._free_rows and self._kv_cache.has_room(self._kv_cache.find_hit(challenger)):
                return
            if self._awaits_disk(challenger):  # the victim would only be admitted again
                return
            self._preempt()

    def _schedule_decodes(self, step: StepBuilder) -> None:
        """This loop runs for every generated token, so its usual path calls none of our code."""
        is_pipelined = self._limits.stages > 1
        batch_size = -(-len(self.running) // self._limits.stages)  # a batch for every stage
        drafts = self._drafts
        max_drafts = drafts.max_drafts(batch_size) if drafts else 0
        for sequence in self.running:  # preemption removes none before the present one
            position = sequence.num_computed_tokens
            if not sequence.is_decoding or position + 1 >= sequence.max_length:
                continue
            if is_pipelined and (sequence.num_steps_in_flight or len(step.rows) == batch_size):
                continue
            num_tokens = 1
            if drafts and max_drafts:
                num_tokens += drafts.allocate_drafts(sequence, max_drafts)
            needs_block = position >= sequence.capacity and num_tokens == 1
            if needs_block and not self._allocate_or_preempt(sequence):
                break
            if is_pipelined:
                step.send_tokens(sequence, num_tokens, rewind=drafts is not None)
            sequence.num_computed_tokens = position + num_tokens
            sequence.num_steps_in_flight += 1
            assert sequence.row is not None
            step.sequences.append(sequence)
            step.rows.append(sequence.row)
            step.num_scheduled_tokens.append(num_tokens)
        step.num_decodes = len(step.rows)
        step.is_drafting = max_drafts > 0
        step.budget.spend(sum(step.num_scheduled_tokens))

    def _allocate_or_preempt(self, sequence: Sequence) -> bool:
        """Find room for one more token. Return False if the sequence itself was preempted."""
        while not self._kv_cache.allocate(sequence, 1):
            if self._preempt(sequence) is sequence:
                return False
        return True

    def _schedule_prompts(self, step: StepBuilder, num_preemptions: int) -> None:
        """Running prefills go before waiting sequences, unless those outrank them.

        A step that has preempted since the count was `num_preemptions` is short of memory, and
        admits nothing.
        """
        prefills = [sequence for sequence in self.running if not sequence.is_decoding]
        if self._pace and len(prefills) < len(self.running):
            step.budget.num_long_tokens = self._pace.tokens
        ahead, outranked = self.fair_share.split_prefills(prefills)
        if not self._quarantine.waiting_suspects:
            self.fair_share.shorten_step(step.budget, ahead, outranked)
        if self._schedule_prefills(step, ahead) and self._stats.preemptions == num_preemptions:
            self._schedule_waiting(step)
            self._schedule_prefills(step, outranked)
        elif not self.running:
            # A lone sequence can be preempted by the recurrent states of its own drafts.
            self._schedule_waiting(step)

    def _schedule_prefills(self, step: StepBuilder, prefills: list[Sequence]) -> bool:
        """Give each running prefill a chunk. Return False if one has to wait for KV cache room.

        Full attention's blocks are reserved at admission, so only a sliding window can lack room
        here. Its prefill waits while anything else runs, and preempts when nothing does. Any one
        sequence fits an empty cache, so there is no deadlock.
        """
        budget = step.budget
        for index, sequence in enumerate(prefills):
            if sequence.row is None or not budget.num_tokens:
                continue
            num_uncomputed = sequence.num_uncomputed_tokens
            if not budget.allows(num_uncomputed, self._is_long(sequence, sequence.prefill_start)):
                continue
            if num_uncomputed > budget.num_tokens and not sequence.has_unsplittable_images:
                budget.reserve_for_short_prompts(self._prompt_lengths(prefills[index + 1 :]))
            while not self._schedule_chunk(step, sequence):
                if self.in_flight or not step.is_empty or self._preempt(sequence) is sequence:
                    return False
            budget.release_reserve()
        return True

    def _is_long(self, sequence: Sequence, num_cached_tokens: int) -> bool:
        """Whether `PrefillPace` limits the prompt's chunks.

        A prompt is exempt if an image must fit in one chunk, or if the vision encoder's work is not
        sliced: the encoder's time would then be taken for the chunk's.
        """
        limits = self._limits
        if sequence.media and (sequence.has_unsplittable_images or not limits.encoder_step_flops):
            return False
        is_long = len(sequence.tokens) - num_cached_tokens > limits.max_num_batched_tokens // 2
        return is_long and sequence.may_be_chunked

    def _prompt_lengths(self, prefills: list[Sequence]) -> Iterator[int]:
        """The uncomputed tokens of these prefills, and of the next prompts that can be admitted."""
        for sequence in prefills:
            yield sequence.num_uncomputed_tokens
        num_candidates = min(_MAX_SHORT_CANDIDATES, len(self._free_rows))
        for sequence in islice(self.fair_share.in_turn(), num_candidates):
            if sequence.awaits_parent:
                continue
            if self._kv_cache.has_room(hit := self._kv_cache.find_hit(sequence)):
                yield hit.num_uncached_tokens

    def _schedule_waiting(self, step: StepBuilder) -> None:
        """Admit sequences in order, until one lacks a row or memory. Skip any other that must wait.

        Once a sequence has been skipped for want of an adapter slot, the adapter that has held its
        slot longest gets no more sequences. That slot then drains, so no adapter starves.
        """
        slots = self._adapter_slots
        lacks_slot = False
        lookups_left = _MAX_FRUITLESS_LOOKUPS
        disk_waits_left = len(self._free_rows) + _DISK_LOOKAHEAD
        for sequence in list(self._quarantine.waiting_suspects) or self.fair_share.in_turn():
            if not (step.budget.num_tokens and lookups_left and disk_waits_left):
                break
            if (adapter := sequence.adapter) is not None and (
                not slots.has_room_for(adapter)
                or (lacks_slot and adapter == slots.longest_resident)
            ):
                lacks_slot = True
            elif sequence.awaits_parent or self._encoder_cache.is_busy_for(sequence):
                continue
            elif not self._may_admit(step, sequence):
                break
            elif self._awaits_disk(sequence):
                disk_waits_left -= 1
            elif not self._may_start(step, hit := self._kv_cache.find_hit(sequence)):
                lookups_left -= 1
            elif not self._admit(step, hit):
                break

    def _may_admit(self, step: StepBuilder, sequence: Sequence) -> bool:
        """The conditions for admission that need no prefix lookup."""
        if not self._free_rows or len(step.admitted) == _MAX_ADMISSIONS:
            return False
        if not self._quarantine.allows(sequence):
            return False
        if sequence.num_steps_in_flight:  # it was preempted, and its last token has yet to arrive
            return False
        if not sequence.may_be_chunked and len(sequence.tokens) > step.budget.num_tokens:
            return False
        # A sequence that did not fit is looked up again only once some memory has been freed.
        was_refused = sequence.order == self._refused_order
        return not was_refused or self._kv_cache.pool.usage < self._refused_usage

    def _awaits_disk(self, sequence: Sequence) -> bool:
        return self.disk is not None and self.disk.reader.is_pending(sequence)

    def _may_start(self, step: StepBuilder, hit: PrefixHit) -> bool:
        """Whether this step can read the cached prefix, and has budget for a chunk after it."""
        if self.disk and self.disk.reader.looks_again(hit):
            return False
        is_long = self._is_long(hit.sequence, hit.num_tokens)
        return hit.is_ready and step.budget.allows(hit.num_uncached_tokens, is_long)

    def _admit(self, step: StepBuilder, hit: PrefixHit) -> bool:
        """Give the sequence a row, blocks and a first chunk. Return False if memory is lacking."""
        sequence = hit.sequence
        if not self._kv_cache.has_room(hit):
            self._refused_order = sequence.order
            self._refused_usage = self._kv_cache.pool.usage
            return False
        if (prompt_id := self._store(sequence.tokens)) is None:
            return False

        self._dequeue(sequence)
        self.fair_share.start(sequence, hit.num_uncached_tokens)
        self._kv_cache.admit(hit)
        row = self._free_rows.pop()
        sequence.start_prefill(row, hit.num_tokens, self._kv_cache.pool.step)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hit.num_tokens
            sequence.admitted_at = time.monotonic()
            self._stats.count_admission(sequence, hit.num_tokens)
        adapter = sequence.adapter
        slot = -1 if adapter is None else self._adapter_slots.take(adapter, step.swaps)
        step.admitted.append(
            Admission(
                row=row,
                prompt=prompt_id,
                length=len(sequence.tokens),
                cached=hit.num_tokens,
                noise_key=sequence.noise_key,
                sampling=sequence.sampling,
                num_output_tokens=len(sequence.tokens) - sequence.prompt_length,
                adapter_slot=slot,
                pooling=sequence.pooling,
                grids=[(x.start, *x.crop.grid, x.crop.time) for x in sequence.media if not x.first],
            )
        )
        has_room = self._schedule_chunk(step, sequence)
        if sequence.num_computed_tokens == hit.num_tokens:
            # No token was ready. Reserve the prompt's blocks anyway, or later prompts take them.
            has_room = has_room and self._kv_cache.allocate(sequence, 0)
        assert has_room
        return True

    def _schedule_chunk(self, step: StepBuilder, sequence: Sequence) -> bool:
        """Schedule the prompt's next tokens that are ready. Return False if they lack blocks."""
        num_uncomputed = sequence.num_uncomputed_tokens
        is_long = self._is_long(sequence, sequence.prefill_start)
        num_tokens = min(num_uncomputed, step.budget.max_chunk(is_long))
        num_tokens = self._kv_cache.chunk_size(sequence, num_tokens)
        for source in self._prefill_inputs:
            num_tokens = source.num_ready_tokens(step, sequence, num_tokens)
            if not num_tokens:
                return True
        if not self._kv_cache.allocate(sequence, num_tokens):
            return False

        for source in self._prefill_inputs:
            source.on_scheduled(sequence, num_tokens)
        sequence.num_computed_tokens += num_tokens
        self._kv_cache.cache_full_blocks(sequence)
        step.budget.spend(num_tokens, is_long)
        if num_tokens == num_uncomputed:
            sequence.is_decoding = True
            sequence.num_steps_in_flight += 1
        else:
            step.budget.drop_remainder()
        step.add_chunk(sequence, num_tokens)
        return True

    # Applying a step's result.

    def confirm(self, result: StepResult) -> list[Sequence]:
        """Apply the oldest step's result. Return the sequences that were ended for NaN."""
        if self._drafts and result.non_finite_drafter:
            self._drafts.on_non_finite(self.in_flight[0], result)
        culprits = self._contain_non_finite(result.non_finite) if result.non_finite else []
        sequences = self.in_flight.popleft()
        self._block_loads.finished_transfer_id = result.transferred
        if self.disk:
            self.disk.on_result(result.transferred)
        if self._pace:
            self._pace.on_result()
        for logprob in result.logprobs:
            sequences[logprob.sequence].logprobs[logprob.position] = logprob
        if self._drafts:
            self._drafts.on_result(sequences, result)
        self._stats.count_step(sequences, result.tokens)
        self.fair_share.on_result(sequences, result.tokens)
        self._append_tokens(sequences, result.tokens)
        if result.pooled:
            self._finish_pooled([sequences[index] for index in result.pooled], result.vectors)
        return culprits

    def _contain_non_finite(self, indexes: list[int]) -> list[Sequence]:
        """Undo the oldest step's work for the sequences at `indexes`, and for all that read it."""
        pool = self._kv_cache.pool
        sources = dict.fromkeys(self.in_flight[0][index] for index in indexes)
        oldest_step = pool.step - len(self.in_flight)
        live = chain(self.running, *self.in_flight)
        newcomers = [sequence for sequence in live if sequence.admitted_step >= oldest_step]
        contaminated = find_contaminated(sources, newcomers, self._limits.block_size)
        culprits = self._quarantine.blame_non_finite(sources)
        for sequence in culprits:
            self.finish(sequence, "abort")
        self._stats.non_finite_sequences += len(culprits)

        bad_hashes: set[int] = set()
        for sequence, column in contaminated.items():
            if sequence.row is not None:
                self._requeue(sequence)
            bad_hashes.update(sequence.block_hashes[column:])
            sequence.num_steps_in_flight = 0
            if sequence.finish_reason is None:
                self._quarantine.isolate(sequence)
        pool.discard(bad_hashes)

        # Results for a finished sequence are dropped, so one stands in for those just undone.
        finished = Sequence(tokens=array("i"), max_length=0, order=(0, 0), finish_reason="abort")
        for sequences in self.in_flight:
            sequences[:] = [finished if each in contaminated else each for each in sequences]
        return culprits

    def _append_tokens(self, sequences: list[Sequence], sampled: list[list[int]]) -> None:
        for sequence, new_tokens in zip(sequences, sampled, strict=False):
            sequence.num_steps_in_flight -= 1
            if sequence.finish_reason is not None:
                continue
            tokens = sequence.tokens
            for token in new_tokens:
                if len(tokens) + 1 < sequence.max_length and token not in sequence.stop_tokens:
                    tokens.append(token)
                else:
                    self.finish(sequence, sequence.append_last_token(token))
                    break
            if not sequence.has_unread_tokens or sequence.finish_reason:
                sequence.on_tokens(sequence)

    def _finish_pooled(self, sequences: list[Sequence], vectors: bytes) -> None:
        self._stats.count_step(sequences, [[]] * len(sequences))
        size = len(vectors) // len(sequences)
        for index, sequence in enumerate(sequences):
            sequence.num_steps_in_flight -= 1
            if sequence.finish_reason is None:
                sequence.vector = vectors[index * size : (index + 1) * size]
                self.finish(sequence, "stop")
                sequence.on_tokens(sequence)

    # Moving a sequence between the queues.

    def _preempt(self, needy: Sequence | None = None) -> Sequence:
        """Preempt a sequence, to be recomputed later. `needy` is a running one that lacks room."""
        sequence = self.fair_share.victim(needy)
        self._requeue(sequence)
        self._stats.preemptions += 1
        return sequence

    def _requeue(self, sequence: Sequence) -> None:
        self._free(sequence)
        self.add(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        self.fair_share.dequeue(sequence)
        self._quarantine.on_dequeued(sequence)
        if self.disk:
            self.disk.reader.on_dequeued(sequence)

    def _free(self, sequence: Sequence) -> None:
        """Take a running sequence's row, blocks and adapter slot."""
        assert sequence.row is not None
        self.fair_share.stop(sequence)
        self._kv_cache.release(sequence)
        if self.disk:
            self.disk.writer.wake()
        if sequence.adapter is not None:
            self._adapter_slots.release(sequence.adapter)
        self._free_rows.append(sequence.row)
        sequence.leave_row()
