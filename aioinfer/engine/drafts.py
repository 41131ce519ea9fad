"""Speculative decoding's policy: how many draft tokens a step verifies, and how many it makes."""

import logging
from array import array

from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Stats
from aioinfer.engine.step_builder import StepBuilder
from aioinfer.specs.messages import MAX_STATES, DraftPlan, Limits, StepResult

log = logging.getLogger(__name__)

# Prompt lookup keeps an acceptance rate for each sequence.
_MIN_ACCEPTANCE = 0.25  # a sequence with a lower rate verifies no drafts
_ACCEPTANCE_DECAY = 0.75
_ACCEPTANCE_RECOVERY = 0.005  # added in each step without drafts, so that the sequence tries again

# A learned drafter has one acceptance rate for the whole batch.
_PRIOR_ACCEPTANCE = 0.7
_PRIOR_TRIALS = 8
_HISTORY_DECAY = 0.99  # per step, so that the rate returns to the prior while nothing is drafted


class DraftPolicy:
    """The policy for prompt lookup (n-gram), whose drafts cost nothing to make."""

    def __init__(self, limits: Limits, kv_cache: KVCacheManager, stats: Stats) -> None:
        assert limits.speculation is not None
        self._limits = limits
        self._speculation = limits.speculation
        self._kv_cache = kv_cache
        self._stats = stats

    def max_drafts(self, batch_size: int) -> int:
        """Drafts per sequence. They are cheap only while a step is small, and bound by memory."""
        limits = self._limits
        if batch_size > self._speculation.max_rows:
            return 0
        max_step_tokens = min(self._speculation.step_tokens, limits.max_num_batched_tokens)
        tokens_per_sequence = max_step_tokens // max(batch_size, 1)
        if limits.has_states:
            tokens_per_sequence = min(tokens_per_sequence, MAX_STATES)
        num_drafts = max(0, tokens_per_sequence - 1)
        for min_batch_size, limit in reversed(self._speculation.tokens_by_batch_size):
            if batch_size >= min_batch_size:
                return min(num_drafts, limit)
        return num_drafts

    def allocate_drafts(self, sequence: Sequence, max_drafts: int) -> int:
        """Return how many drafts a decode verifies. If any, the decode now has its blocks.

        Drafts take only free memory, and never cause a preemption.
        """
        if not sequence.may_draft:
            return 0
        room_in_output = sequence.max_length - sequence.num_computed_tokens - 2
        num_drafts = min(max_drafts, self._num_promising(sequence), room_in_output)
        while num_drafts and not self._kv_cache.allocate(sequence, 1 + num_drafts):
            num_drafts -= 1
        return num_drafts

    def plan(self, step: StepBuilder) -> DraftPlan | None:
        """Plan a learned drafter's work, once all of the step's sequences are scheduled."""
        return None

    def on_result(self, sequences: list[Sequence], result: StepResult) -> None:
        """Take back the rejected drafts, and note the new ones."""
        if not result.drafts:
            for sequence in sequences:
                sequence.drafts = []
            return
        outcomes = zip(sequences, result.tokens, result.rejected, result.drafts, strict=False)
        for sequence, tokens, num_rejected, drafts in outcomes:
            sequence.drafts = drafts
            if sequence.row is not None:
                sequence.num_computed_tokens -= num_rejected
            num_accepted = len(tokens) - 1
            self._update_acceptance(sequence, num_accepted, num_rejected)
            self._stats.count_drafts(num_accepted, num_rejected)

    def on_non_finite(self, sequences: list[Sequence], result: StepResult) -> None:
        """A drafter's NaN changes no output, but in a shared block it would ruin others' drafts."""
        for index in result.non_finite_drafter:
            if (sequence := sequences[index]).may_draft:
                sequence.may_draft = False
                self._kv_cache.invalidate_draft_kv(sequence)
                if index not in result.non_finite and sequence.finish_reason is None:
                    self._stats.non_finite_drafter_sequences += 1
                    log.warning(
                        "The drafter computed values that are not finite for a sequence, which "
                        "goes on without drafts."
                    )

    def _num_promising(self, sequence: Sequence) -> int:
        """`sequence.drafts` are a step old, and serve as an estimate of those on the device."""
        return len(sequence.drafts) if sequence.acceptance_rate >= _MIN_ACCEPTANCE else 0

    def _update_acceptance(self, sequence: Sequence, num_accepted: int, num_rejected: int) -> None:
        if num_drafts := num_accepted + num_rejected:
            change = num_accepted / num_drafts - sequence.acceptance_rate
            sequence.acceptance_rate += (1 - _ACCEPTANCE_DECAY) * change
        elif sequence.acceptance_rate < _MIN_ACCEPTANCE:
            sequence.acceptance_rate += _ACCEPTANCE_RECOVERY


class LearnedDraftPolicy(DraftPolicy):
    """The policy for a drafter with weights.

    A drafter's forward pass costs the whole batch time, so all sequences draft equally many.
    """

    def __init__(self, limits: Limits, kv_cache: KVCacheManager, stats: Stats) -> None:
        super().__init__(limits, kv_cache, stats)
        drafter = self._speculation.drafter
        assert drafter is not None
        self._drafter_cost = drafter.cost
        self._block_size = drafter.block_size
        self._is_draft_model = drafter.method == "draft_model"
        self._max_length = min(drafter.max_length, limits.max_length)
        self._num_accepted = 0.0
        self._num_trials = 0.0

    def max_drafts(self, batch_size: int) -> int:
        """The number of drafts that yields the most expected tokens per unit of time."""
        num_accepted = self._num_accepted + _PRIOR_ACCEPTANCE * _PRIOR_TRIALS
        rate = num_accepted / (self._num_trials + _PRIOR_TRIALS)
        draft_cost = batch_size * self._speculation.token_cost
        block_cost = 0.0
        if self._block_size:  # one pass over the whole block, however few drafts are verified
            block_cost = self._drafter_cost * (1 + (self._block_size - 1) * draft_cost)
        else:
            draft_cost += self._drafter_cost

        def tokens_per_time(num_drafts: int) -> float:
            time = 1 + num_drafts * draft_cost + (block_cost if num_drafts else 0)
            return (1 - rate ** (num_drafts + 1)) / time

        candidates = range(min(super().max_drafts(batch_size), self._speculation.tokens) + 1)
        return max(candidates, key=tokens_per_time)

    def plan(self, step: StepBuilder) -> DraftPlan | None:
        self._num_accepted *= _HISTORY_DECAY
        self._num_trials *= _HISTORY_DECAY
        num_drafts = self.max_drafts(len(step.sequences)) if step.is_drafting else 0
        was_drafting = [sequence.num_planned_drafts > 0 for sequence in step.sequences]
        for sequence in step.sequences:
            sequence.num_planned_drafts = 0
        if not num_drafts:
            return None
        catch_up = _CatchUp(self._limits.max_num_batched_tokens, self._kv_cache)
        indexes = []
        for index, sequence in enumerate(step.sequences):
            if not (sequence.may_draft and self._reserve_room(sequence, num_drafts)):
                continue
            if not self._is_draft_model or catch_up.add_complete(sequence, was_drafting[index]):
                sequence.num_planned_drafts = num_drafts
                indexes.append(index)
        if self._is_draft_model:
            for sequence, _ in step.unsampled:
                fits = len(sequence.tokens) < self._max_length
                if fits and sequence.may_draft and not sequence.pooling:
                    catch_up.add_partial(sequence)
        return DraftPlan(num_drafts, indexes, catch_up.pack())

    def _reserve_room(self, sequence: Sequence, num_drafts: int) -> bool:
        """Whether a draft fits in the output, and the drafter's keys and values in the cache."""
        num_tokens = self._block_size or num_drafts
        return (
            sequence.num_computed_tokens + num_tokens <= self._max_length
            and len(sequence.tokens) + sequence.num_steps_in_flight + 1 < sequence.max_length
            and self._kv_cache.allocate_lookahead(sequence, num_tokens)
        )

    def _num_promising(self, sequence: Sequence) -> int:
        return sequence.num_planned_drafts

    def _update_acceptance(self, sequence: Sequence, num_accepted: int, num_rejected: int) -> None:
        self._num_accepted += num_accepted
        # Only the first rejected draft was a trial. The later ones had no chance.
        self._num_trials += num_accepted + min(num_rejected, 1)


class _CatchUp:
    """The chunks that a draft model computes in one step, to catch up with the target model."""

    def __init__(self, max_num_tokens: int, kv_cache: KVCacheManager) -> None:
        self._budget = max_num_tokens
        self._kv_cache = kv_cache
        self._complete = array("i")
        self._partial = array("i")

    def add_complete(self, sequence: Sequence, was_drafting: bool) -> bool:
        """Compute everything up to the token that this step samples. Return whether that fits."""
        min_length = len(sequence.tokens) + sequence.num_steps_in_flight  # after this step
        if was_drafting:
            # The draft model lacks the new token, and its own last draft if all were accepted.
            start = -1
            num_tokens = 2
        elif min_length == sequence.num_computed_tokens + 1:
            start = sequence.num_draft_computed_tokens
            num_tokens = min_length - start
        else:  # drafts are in flight, so only the device knows the sequence's length
            return False
        if num_tokens > self._budget:
            if not was_drafting:
                self.add_partial(sequence)
            return False
        self._add(self._complete, sequence, start, num_tokens, min_length)
        return True

    def add_partial(self, sequence: Sequence) -> None:
        """Compute as much as the budget allows, with no drafts after it."""
        start = sequence.num_draft_computed_tokens
        if (num_tokens := min(self._budget, sequence.num_computed_tokens - start)) > 0:
            self._add(self._partial, sequence, start, num_tokens, start + num_tokens)

    def pack(self) -> bytes:
        return (self._complete + self._partial).tobytes()

    def _add(
        self, chunks: "array[int]", sequence: Sequence, start: int, num_tokens: int, end: int
    ) -> None:
        assert sequence.row is not None
        chunks.extend((sequence.row, start, num_tokens))
        self._budget -= num_tokens
        self._kv_cache.mark_draft_kv(sequence, end)


def draft_policy(limits: Limits, kv_cache: KVCacheManager, stats: Stats) -> DraftPolicy | None:
    if limits.speculation is None:
        return None
    policy = LearnedDraftPolicy if limits.speculation.drafter else DraftPolicy
    return policy(limits, kv_cache, stats)
