"""Shares a device's time among the models on it, in proportion to the keys that they serve.

Tokens of different models cost very different amounts, so models are charged in seconds. A model's
claim is the sum of its keys' weights, and a key that has work in several models divides its weight
among them. A key therefore gains nothing by flooding more than one. The model that has had the
least time for its claim submits the next step. A model with only flex requests goes last.
"""

import time
from collections import Counter
from collections.abc import Callable, Sized
from dataclasses import dataclass

from aioinfer.engine.fair_share import FairShare


@dataclass(slots=True, eq=False)
class Seat:
    """One engine's place among those that share a device."""

    fair_share: FairShare
    steps_in_flight: Sized
    submit_steps: Callable[[], object]
    virtual_seconds: float = 0
    """Seconds of the device's time, divided by the model's claim at the time."""
    is_waiting: bool = False
    """The engine was refused a step, and has to be woken."""
    claim: float = 1
    has_only_flex: bool = False

    @property
    def is_contending(self) -> bool:
        return self.is_waiting or bool(self.steps_in_flight)

    @property
    def place(self) -> tuple[bool, float]:
        return self.has_only_flex, self.virtual_seconds


class Turns:
    """The turns of the engines whose models are on one device. A lone engine is never refused."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seats: list[Seat] = []
        self._step_started_at = 0.0
        self._virtual_now = 0.0
        """The time of the contending model that is furthest behind. No model may lag more."""

    def join(self, seat: Seat) -> None:
        self._seats.append(seat)
        self._step_started_at = self._clock()

    def leave(self, seat: Seat) -> None:
        if seat in self._seats:
            self._seats.remove(seat)
            self._update_claims()
            self.wake_waiting()

    def may_submit(self, seat: Seat) -> bool:
        """Whether the engine may submit a step now. If not, `wake_waiting` will call it again."""
        if len(self._seats) <= 1:
            return True
        self._update_claims()
        rivals = [each for each in self._seats if each is not seat and each.is_contending]
        if not (seat.steps_in_flight or any(each.steps_in_flight for each in rivals)):
            self._step_started_at = self._clock()
        # A rival's last step is reported only once the rival has said that none follows, which it
        # does when it has one in flight. A step put before that notice would delay the report.
        must_wait = any(each.place < seat.place or len(each.steps_in_flight) > 1 for each in rivals)
        seat.is_waiting = must_wait and bool(seat.fair_share.waiting or seat.fair_share.running)
        return not must_wait

    def charge(self, seat: Seat) -> None:
        """Charge an engine for the step whose result has just come."""
        if len(self._seats) <= 1:
            return
        contending = (each.place for each in self._seats if each is seat or each.is_contending)
        self._virtual_now = min(contending, default=seat.place)[1]
        now = self._clock()
        seat.virtual_seconds += (now - self._step_started_at) / seat.claim
        self._step_started_at = now

    def wake_waiting(self) -> None:
        """Call this whenever an engine's steps in flight have become fewer."""
        waiting = [each for each in self._seats if each.is_waiting]
        for seat in waiting:  # or one might wait for another that turns out to have no step
            seat.is_waiting = False
        for seat in sorted(waiting, key=lambda each: each.place):
            seat.submit_steps()

    def _update_claims(self) -> None:
        by_seat = {seat: seat.fair_share.forget_idle_accounts() for seat in self._seats}
        accounts = [account for each in by_seat.values() for account in each]
        num_models = Counter((x.key, x.is_flex) for x in accounts if x.num_sequences)
        for account in accounts:
            account.num_models = num_models[account.key, account.is_flex] or 1
        for seat, own in by_seat.items():
            seat.fair_share.device_accounts = accounts if len(by_seat) > 1 else own
            seat.virtual_seconds = max(seat.virtual_seconds, self._virtual_now)
            if active := [account for account in own if account.num_sequences]:
                seat.has_only_flex = all(account.is_flex for account in active)
                seat.claim = sum(x.claim for x in active if x.is_flex == seat.has_only_flex)
