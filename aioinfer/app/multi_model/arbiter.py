"""Decides which models have the memory now.

Models get memory in the order in which their requests came. If there is too little, on-demand
models make way, the idle one that was used least recently first. Two rules keep models that are
wanted in turn from thrashing, and a busy one from starving the others:

- An idle model keeps its place for about as long as it took to wake, since its next request
  is likely to come soon.
- A busy model keeps its place for a turn several times that long. Its new requests are then held,
  while those that run come to their end.

A model that only flex requests want takes an idle model's place, and never a busy one's.
"""

import math
from collections import Counter
from collections.abc import Sequence

from aioinfer.app.multi_model.managed import ManagedModel
from aioinfer.app.multi_model.placement import HOST, Memory, pool_name, total
from aioinfer.errors import UnavailableError

MIN_GRACE = 0.25  # seconds
MAX_GRACE = 5.0
MIN_TURN = 2.0
TURN_IN_WAKES = 5  # so that about a sixth of the time goes to switching
_TURNS_IN_TIMEOUT = 4  # a turn is at most this share of what a held request will wait


def arbitrate(models: Sequence[ManagedModel], capacity: Memory, now: float) -> float:
    """Start every move that is due. Return when the next may be, unless a model changes first."""
    return _Round(models, capacity, now).run()


class _Round:
    def __init__(self, models: Sequence[ManagedModel], capacity: Memory, now: float) -> None:
        self._models = models
        self._capacity = capacity
        self._now = now
        self._next = math.inf
        self._yielding: set[ManagedModel] = set()

    def run(self) -> float:
        for model in self._models:
            if model.move is None and model.state != "unloaded":
                self._tidy(model)
        awaited_pools: set[int] = set()
        for model in sorted(filter(_is_wanted, self._models), key=_place_in_line):
            if not self._is_due(model.retry_at):
                continue
            needed = model.placement.awake - model.memory if model.placement else Counter()
            if not awaited_pools.isdisjoint(needed):
                continue  # or small models could keep a large one waiting for ever
            if not (shortage := self._shortage(needed)):
                model.rouse()
            elif self._make_room(model, shortage):
                awaited_pools.update(shortage)
        for model in self._models:
            is_awake = model.state == "awake" and model.move is None
            model.set_open(is_awake and model not in self._yielding)
        return self._next

    def _is_due(self, at: float) -> bool:
        if at > self._now:
            self._next = min(self._next, at)
        return at <= self._now

    def _shortage(self, needed: Memory) -> Memory:
        excess = total(each.memory for each in self._models) + needed - self._capacity
        return Counter({pool: excess[pool] for pool in needed.keys() & excess.keys()})

    def _tidy(self, model: ManagedModel) -> None:
        """Unload a model that has failed or is no longer listed, and let an idle one sleep."""
        config = model.config
        is_idle = not (model.num_requests or model.has_held_requests)
        if model.has_faulted or (model.is_retired and is_idle):
            model.unload()
        elif model.is_retired and model.is_paused:  # no route reaches it, so none could resume it
            model.rouse()
        elif is_idle and model.state == "awake" and config.on_demand and not model.is_paused:
            sleeps_at = model.last_used_at + (config.sleep_idle_seconds or math.inf)
            if self._is_due(max(sleeps_at, model.retry_at)):
                self._put_away(model)

    def _make_room(self, model: ManagedModel, shortage: Memory) -> bool:
        """Have other models make way. Return False if waiting is of no use."""
        victims = self._choose_victims(model, shortage)
        if victims is None:
            if model.holds_only_flex:  # its requests wait, but keep no other model waiting
                return False
            if any(each.move or each.successor not in (None, model) for each in self._models):
                return True
            model.refuse_held_requests(
                UnavailableError(
                    f"There is no room on {pool_name(next(iter(shortage)))}, and no model can make "
                    "way: those that are paused, or have updated weights or adapters that clients "
                    "loaded, keep their memory."
                )
            )
            return False
        for victim in victims:
            if victim.move is None and self._is_due(_makes_way_at(victim, model)):
                self._yielding.add(victim)
                if not victim.num_requests:
                    self._put_away(victim)
        return True

    def _choose_victims(self, model: ManagedModel, shortage: Memory) -> list[ManagedModel] | None:
        """Return as few models as free enough memory, or None if all together do not."""

        def are_enough(victims: list[ManagedModel]) -> bool:
            return not shortage - total(map(_releasable, victims))

        def reluctance(each: ManagedModel) -> tuple[object, ...]:
            is_leaving = each.is_retired or each.move in ("sleeping", "unloading")
            is_busy = bool(each.num_requests or each.move)
            is_draining = is_busy and each.move is None and not each.is_open
            return (
                each.successor is model,
                not is_leaving,
                is_busy,
                not is_draining,
                each.last_used_at,
            )

        victims = [each for each in self._models if _may_make_way(each, model)]
        if not are_enough(victims):
            return None
        for spared in sorted(victims, key=reluctance, reverse=True):
            if are_enough(others := [each for each in victims if each is not spared]):
                victims = others
        return victims

    def _put_away(self, model: ManagedModel) -> None:
        """A model sleeps if the host has room for its weights, and is unloaded if it sleeps."""
        assert model.placement is not None
        has_room = HOST not in self._shortage(model.placement.asleep - model.memory)
        may_sleep = (has_room and not model.is_recovering) or not model.can_unload
        if model.state == "awake" and not model.is_retired and may_sleep:
            model.sleep()
        else:
            model.unload()


def _is_wanted(model: ManagedModel) -> bool:
    """A model that is being replaced stays away, and its successor will take its requests."""
    if model.state == "awake" or model.move or model.successor:
        return False
    return model.is_resident or model.has_held_requests


def _place_in_line(model: ManagedModel) -> tuple[bool, float]:
    return model.holds_only_flex, model.wanted_since


def _may_make_way(other: ManagedModel, model: ManagedModel) -> bool:
    if other is model or not _releasable(other):
        return False
    if other.is_retired:
        return True
    if model.holds_only_flex and other.num_requests:
        return False
    return (other.config.on_demand or other.successor is model) and not other.is_paused


def _releasable(model: ManagedModel) -> Memory:
    if model.placement is None or model.can_unload:
        return model.memory
    return model.memory - model.placement.asleep


def _makes_way_at(victim: ManagedModel, model: ManagedModel) -> float:
    if victim.state == "asleep" or victim.successor is model:
        return victim.retry_at
    turn = max(MIN_TURN, TURN_IN_WAKES * victim.wake_seconds)
    at = victim.awake_since + min(turn, model.config.on_demand_timeout / _TURNS_IN_TIMEOUT)
    if victim.num_requests or victim.has_held_requests:
        return max(at, victim.retry_at)
    grace = min(max(MIN_GRACE, victim.wake_seconds), MAX_GRACE)
    idle_at = victim.last_used_at + grace
    return max(idle_at if model.holds_only_flex else min(at, idle_at), victim.retry_at)
