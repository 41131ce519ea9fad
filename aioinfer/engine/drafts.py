"""How many drafts a step tries and makes, by its size and by how often drafts have been right."""

from array import array

from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.step_builder import StepBuilder
from aioinfer.specs.messages import MAX_STATES, DraftPlan, Limits, Speculation

_POOR_ACCEPTANCE = 0.25  # below this, a sequence tries no drafts from its prompt
_ACCEPTANCE_DECAY = 0.75
_ACCEPTANCE_RECOVERY = 0.005  # for each step without drafts, so that it tries again

_PRIOR_ACCEPTANCE, _PRIOR_TRIALS = 0.7, 8
_MEMORY = 0.99  # what a step keeps of a learned drafter's record, so the prior returns in time


class DraftPolicy:
    """For prompt lookup, whose drafts cost nothing to make."""

    def __init__(self, limits: Limits, how: Speculation) -> None:
        self._limits = limits
        self._how = how

    def per_row(self, rows: int) -> int:
        """Fewer as the batch grows, since drafts are cheap only while a step is bound by memory."""
        limits = self._limits
        if rows > self._how.max_rows:
            return 0
        tokens = min(self._how.step_tokens, limits.max_num_batched_tokens) // max(rows, 1)
        return max(0, (min(tokens, MAX_STATES) if limits.groups[-1].recurrent else tokens) - 1)

    def to_try(self, sequence: Sequence, most: int) -> int:
        if not sequence.may_draft:
            return 0
        return min(
            most, self._promising(sequence), sequence.max_length - sequence.num_computed_tokens - 2
        )

    def plan(self, step: StepBuilder) -> DraftPlan | None:
        """Once the step is full."""
        return None

    def on_verified(self, sequence: Sequence, accepted: int, rejected: int) -> None:
        if accepted + rejected:
            change = accepted / (accepted + rejected) - sequence.acceptance_rate
            sequence.acceptance_rate += (1 - _ACCEPTANCE_DECAY) * change
        elif sequence.acceptance_rate < _POOR_ACCEPTANCE:
            sequence.acceptance_rate += _ACCEPTANCE_RECOVERY

    def _promising(self, sequence: Sequence) -> int:
        """Its drafts are a step old, and stand for those now on the device."""
        return len(sequence.drafts) if sequence.acceptance_rate >= _POOR_ACCEPTANCE else 0


class LearnedDraftPolicy(DraftPolicy):
    """A draft is a forward pass for the whole batch, so one length serves all its rows."""

    def __init__(self, limits: Limits, how: Speculation, kv_cache: KVCacheManager) -> None:
        super().__init__(limits, how)
        assert how.drafter is not None
        self._cost = how.drafter.cost
        self._lags = how.drafter.method == "draft_model"
        self._longest = min(how.drafter.max_length, limits.max_length)
        self._kv_cache = kv_cache
        self._right = self._trials = 0.0

    def per_row(self, rows: int) -> int:
        """The length that gives the most tokens for the time."""
        rate = (self._right + _PRIOR_ACCEPTANCE * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)
        each = self._cost + rows * self._how.token_cost
        lengths = range(min(super().per_row(rows), self._how.tokens) + 1)
        return max(lengths, key=lambda n: (1 - rate ** (n + 1)) / (1 + n * each))

    def plan(self, step: StepBuilder) -> DraftPlan | None:
        self._right *= _MEMORY
        self._trials *= _MEMORY
        length = self.per_row(len(step.sequences)) if step.drafting else 0
        was_drafting, chosen = [each.drafted > 0 for each in step.sequences], []
        for sequence in step.sequences:
            sequence.drafted = 0
        if not length:
            return None
        reads = _Reads(self._limits.max_num_batched_tokens, self._kv_cache)
        for index, sequence in enumerate(step.sequences):
            if not (sequence.may_draft and self._has_room(sequence, length)):
                continue
            if not self._lags or reads.to_drawn(sequence, was_drafting[index]):
                sequence.drafted = length
                chosen.append(index)
        for sequence, _ in step.unsampled if self._lags else ():
            if sequence.may_draft and not sequence.pooling and len(sequence.tokens) < self._longest:
                reads.part_of(sequence)
        return DraftPlan(length, chosen, reads.packed())

    def on_verified(self, sequence: Sequence, accepted: int, rejected: int) -> None:
        self._right += accepted
        self._trials += accepted + (rejected > 0)  # those after a wrong one had no chance

    def _promising(self, sequence: Sequence) -> int:
        return sequence.drafted

    def _has_room(self, sequence: Sequence, length: int) -> bool:
        """For the drafter's own keys and values, and in the reply for a draft."""
        return (
            sequence.num_computed_tokens + length <= self._longest
            and len(sequence.tokens) + sequence.in_flight + 1 < sequence.max_length
            and self._kv_cache.reserve(sequence, length)
        )


class _Reads:
    """What a draft model computes to catch up with its target, within one step's budget."""

    def __init__(self, budget: int, kv_cache: KVCacheManager) -> None:
        self._budget = budget
        self._kv_cache = kv_cache
        self._whole, self._parts = array("i"), array("i")

    def to_drawn(self, sequence: Sequence, was_drafting: bool) -> bool:
        """Up to the token that this step draws, if it can."""
        known = len(sequence.tokens) + sequence.in_flight  # at least, once this step has drawn
        if was_drafting:  # it lacks the new token, and its own last draft if all were right
            start, count = -1, 2
        elif known == sequence.num_computed_tokens + 1:
            start, count = (
                sequence.num_draft_computed_tokens,
                known - sequence.num_draft_computed_tokens,
            )
        else:  # drafts are in flight, so its end is not known
            return False
        if count > self._budget:
            if not was_drafting:
                self.part_of(sequence)
            return False
        self._add(self._whole, sequence, start, count, known)
        return True

    def part_of(self, sequence: Sequence) -> None:
        start = sequence.num_draft_computed_tokens
        if (count := min(self._budget, sequence.num_computed_tokens - start)) > 0:
            self._add(self._parts, sequence, start, count, start + count)

    def packed(self) -> bytes:
        return (self._whole + self._parts).tobytes()

    def _add(
        self, reads: "array[int]", sequence: Sequence, start: int, count: int, end: int
    ) -> None:
        assert sequence.row is not None
        reads.extend((sequence.row, start, count))
        self._budget -= count
        self._kv_cache.follow(sequence, end)


def draft_policy(limits: Limits, kv_cache: KVCacheManager) -> DraftPolicy | None:
    if (how := limits.speculation) is None:
        return None
    return LearnedDraftPolicy(limits, how, kv_cache) if how.drafter else DraftPolicy(limits, how)
