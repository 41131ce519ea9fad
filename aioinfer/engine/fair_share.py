"""Shares one engine among API keys, by the Virtual Token Counter (VTC).

The method is from Sheng and others, "Fairness in Serving Large Language Models". Each key has a
counter of the tokens computed for it, divided by its weight. Within a priority, the key with the
lowest counter is admitted next. A key that had nothing waiting is lifted to the others' level, so
it cannot save up. Nothing is ever held back for a key that has no work.

The paper bounds each key's throughput. Two more rules bound a light key's time to first token:

- A key that is behind, and holds far less than another, preempts that key's youngest sequence.
- While a light key is around, a flood gets short steps, since a newcomer waits for two of them.

With a single key, all of this reduces to the order of `queues.py`.
"""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappushpop
from operator import attrgetter

from aioinfer.engine.pace import PrefillPace
from aioinfer.engine.queues import SequenceQueue, WaitingQueue
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.token_budget import TokenBudget
from aioinfer.specs.messages import Limits

MAX_LIGHT_SEQUENCES = 8
"""A key with more sequences than this is flooding."""
REMEMBERED_SECONDS = 300
"""For this long, an idle key keeps its counter and is expected to return."""
_SHORT_STEP_SECONDS = 0.02  # nobody notices a step this short, and a shorter one wastes a GPU
_EXPECTED_TOKENS = 64
"""Output that a running sequence is expected to add. If only past tokens counted, the key that is
behind would take every free row, and then be far ahead."""
_PREEMPTION_MARGIN = 2  # keys with similar shares must not keep preempting each other
_TOKENS = attrgetter("tokens")


@dataclass(slots=True, eq=False)
class Account:
    """One key's standard requests, or its flex requests, in one engine."""

    key: str
    is_flex: bool
    weight: float = 1
    num_models: int = 1
    """The models on this device in which the key has work. They divide the key's weight."""
    counter: float = 0
    waiting: SequenceQueue = field(default_factory=SequenceQueue)
    running: SequenceQueue = field(default_factory=SequenceQueue)
    last_active_at: float = 0

    @property
    def claim(self) -> float:
        return self.weight / self.num_models

    @property
    def expected_counter(self) -> float:
        return self.counter + _EXPECTED_TOKENS * len(self.running) / self.claim

    @property
    def num_sequences(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def is_flooding(self) -> bool:
        return self.num_sequences > (0 if self.is_flex else MAX_LIGHT_SEQUENCES)

    @property
    def is_light(self) -> bool:
        return not (self.is_flex or self.is_flooding)

    def turn(self, index: int) -> tuple[int, float, int, int, "Account"]:
        """A heap entry for the account's waiting sequence at `index`. The lowest goes next."""
        priority, arrival = self.waiting[index].order
        return priority, self.expected_counter, arrival, index, self


class FairShare:
    """The scheduler's two queues, and the order in which keys take turns in them."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self.waiting = WaitingQueue()
        self.running = SequenceQueue()
        self._limits = limits
        self._clock = clock
        self._accounts: dict[tuple[str, bool], Account] = {}
        self.device_accounts: Collection[Account] = self._accounts.values()
        """The accounts of all models on the device, which `Turns` keeps up to date."""
        self._short_steps = PrefillPace(limits.max_num_batched_tokens, clock, _SHORT_STEP_SECONDS)

    # Sequences come and go.

    def enqueue(self, sequence: Sequence) -> None:
        client = sequence.client
        if (account := self._accounts.get((client.key, client.is_flex))) is None:
            self.forget_idle_accounts()
            account = Account(client.key, client.is_flex)
            self._accounts[client.key, client.is_flex] = account
        if sequence.cached_tokens is None:  # a new sequence, not a preempted one
            account.weight = client.weight
            if not account.waiting:
                self._lift(account)
        account.waiting.add(sequence)
        self.waiting.add(sequence)

    def dequeue(self, sequence: Sequence) -> None:
        account = self._account_of(sequence)
        account.waiting.remove(sequence)
        account.last_active_at = self._clock()
        self.waiting.remove(sequence)

    def start(self, sequence: Sequence, num_uncached_tokens: int) -> None:
        """A key pays for a prompt at admission, but not for computing it again after preemption."""
        account = self._account_of(sequence)
        account.running.add(sequence)
        if sequence.cached_tokens is None:
            account.counter += num_uncached_tokens / account.claim
        self.running.add(sequence)

    def stop(self, sequence: Sequence) -> None:
        account = self._account_of(sequence)
        account.running.remove(sequence)
        account.last_active_at = self._clock()
        self.running.remove(sequence)

    def forget_idle_accounts(self) -> Collection[Account]:
        """Drop the accounts that have been idle for long, and return the others."""
        expiry = self._clock() - REMEMBERED_SECONDS
        for name, account in list(self._accounts.items()):
            if not account.num_sequences and account.last_active_at < expiry:
                del self._accounts[name]
        return self._accounts.values()

    def _account_of(self, sequence: Sequence) -> Account:
        return self._accounts[sequence.client.key, sequence.client.is_flex]

    def _lift(self, account: Account) -> None:
        """Raise the counter to the lowest of the waiting keys', or if none waits to the highest."""
        peers = [each for each in self._accounts.values() if each.is_flex == account.is_flex]
        highest = max(each.counter for each in peers)
        level = min((each.counter for each in peers if each.waiting), default=highest)
        account.counter = max(account.counter, level)

    # Planning a step.

    def in_turn(self) -> Iterator[Sequence]:
        """Yield the waiting sequences in order of admission. The caller may admit each one."""
        turns = [account.turn(0) for account in self._accounts.values() if account.waiting]
        heapify(turns)
        while turns:
            *_, index, account = heappop(turns)
            while index < len(account.waiting):
                if turns:
                    *_, index, account = heappushpop(turns, account.turn(index))
                yield (sequence := account.waiting[index])
                if sequence.row is None:  # it was skipped, and is still in the queue
                    index += 1

    def victim(self, needy: Sequence | None = None) -> Sequence:
        """The sequence to preempt next: in the least urgent priority, the heaviest key's youngest.

        A running sequence that needs room never preempts an older one, which is in the step by now.
        """
        accounts = [
            account
            for account in self._accounts.values()
            if account.running and (needy is None or account.running[-1].order >= needy.order)
        ]
        if len(accounts) == 1:
            return accounts[0].running[-1]
        heaviest = max(accounts, key=lambda each: (each.running[-1].order[0], self._share(each)))
        return heaviest.running[-1]

    def challenger(self) -> Sequence | None:
        """The next waiting sequence, if it may preempt the `victim` to get room."""
        if self.waiting.outranks(self.running[-1]):
            return next(self.in_turn())
        if len(self._accounts) == 1 or not self.waiting:
            return None
        first = next(self.in_turn())
        victim = self.victim()
        if first.awaits_parent or not self._is_behind(first, victim):
            return None
        wanted = self._share(self._account_of(first), first)
        held = self._share(self._account_of(victim))
        return first if _PREEMPTION_MARGIN * wanted <= held else None

    def split_prefills(self, prefills: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Return the running prefills that go before the waiting sequences, and the others."""
        light = None
        if len(self._accounts) > 1 and prefills:
            prefills = sorted(prefills, key=self._prefill_order)
            first = next(self.in_turn(), None)
            light = first if first and self._account_of(first).is_light else None
        ahead: list[Sequence] = []
        outranked: list[Sequence] = []
        for each in prefills:
            yields = light and self._account_of(each).is_flooding and self._is_behind(light, each)
            (outranked if yields or self.waiting.outranks(each) else ahead).append(each)
        return ahead, outranked

    def shorten_step(
        self, budget: TokenBudget, ahead: list[Sequence], outranked: list[Sequence]
    ) -> None:
        """Limit the step's prompt tokens beside a flood, given what `split_prefills` returned."""
        if len(self.device_accounts) == 1:
            return
        first = ahead[0] if ahead else next(self.in_turn(), None)
        if first is None or not self._needs_short_steps(first):
            return
        if any(each.has_unsplittable_images for each in (first, *ahead, *outranked)):
            return
        num_tokens = self._short_steps.tokens
        if self._account_of(first).is_light or not first.may_be_chunked:
            num_tokens = max(num_tokens, first.num_uncomputed_tokens)
        budget.end_after(min(budget.num_tokens, num_tokens))

    def _needs_short_steps(self, first: Sequence) -> bool:
        accounts = self.device_accounts
        if first.client.is_flex:
            return not all(each.is_flex for each in accounts)
        return any(each.is_light for each in accounts) and any(x.is_flooding for x in accounts)

    def _is_behind(self, waiting: Sequence, running: Sequence) -> bool:
        """Whether the sequences have one priority, and the waiting one's key has had less."""
        return (
            waiting.order[0] == running.order[0]
            and self._account_of(waiting).expected_counter
            < self._account_of(running).expected_counter
        )

    def _share(self, account: Account, *newcomers: Sequence) -> float:
        """The larger of a key's shares of the rows and of the KV cache, for each unit of weight."""
        limits = self._limits
        held = [*account.running, *newcomers]
        memory = sum(map(len, map(_TOKENS, held))) / limits.cache_tokens if limits.blocks else 0
        return max(len(held) / limits.max_num_seqs, memory) / account.claim

    def _prefill_order(self, sequence: Sequence) -> tuple[int, bool]:
        return sequence.order[0], self._account_of(sequence).is_flooding

    # Steps come and go.

    def on_step(self, prompt_tokens: int) -> None:
        self._short_steps.on_step(prompt_tokens)

    def on_result(self, sequences: list[Sequence], sampled: list[list[int]]) -> None:
        self._short_steps.on_result()
        if len(self._accounts) == 1:
            return
        for sequence, tokens in zip(sequences, sampled, strict=False):
            if sequence.finish_reason is None:
                account = self._account_of(sequence)
                account.counter += len(tokens) / account.claim
        self.forget_idle_accounts()

    def on_restart(self) -> None:
        self._short_steps.on_restart()
