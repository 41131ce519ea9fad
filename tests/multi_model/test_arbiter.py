"""Who has the memory when, on a simulated clock."""

import math
from collections import Counter
from types import SimpleNamespace

from aioinfer.app.multi_model.arbiter import arbitrate
from aioinfer.app.multi_model.managed import ManagedModel
from aioinfer.app.multi_model.placement import HOST, Demand, Placement
from aioinfer.config.server import Config

MOVE_TICKS = 10
TICK = 0.1  # seconds


class Simulated(ManagedModel):
    """Every move takes a second, and every request one tick."""

    can_unload = True
    is_recovering = False
    holds_only_flex = False
    has_admins_pause = False

    def __init__(self, name, size=10, **flags):
        config = Config(model=name, on_demand=True, **flags)
        placement = Placement(Demand(config, size, 0, 0, 0), (0,), True, 0)
        super().__init__(config, placement, None, None, None)
        self.arrivals = []
        self.waits = []
        self.refusals = []
        self.moves = Counter()
        self.ticks_left = 0
        self.now = 0

    @property
    def _model(self):
        is_paused = self.has_admins_pause or self.move == "sleeping"
        return SimpleNamespace(control=SimpleNamespace(is_paused=is_paused))

    @property
    def wanted_since(self):
        return min(self.arrivals, default=math.inf)

    def set_open(self, is_open):
        self.is_open = is_open
        if is_open:
            self.num_requests += len(self.arrivals)
            self.waits += [self.now - at for at in self.arrivals]
            self.arrivals = []

    def refuse_held_requests(self, error):
        self.refusals.append(str(error))
        self.arrivals = []

    def _begin(self, move, work):
        self.move = move
        self.moves[move] += 1
        self.ticks_left = MOVE_TICKS

    def tick(self, now):
        self.now = now
        if self.num_requests:
            self.last_used_at = now
            self.num_requests = 0
        self.ticks_left -= 1
        if self.move and not self.ticks_left:
            self.state = {"sleeping": "asleep", "unloading": "unloaded"}.get(self.move, "awake")
            if self.state == "awake":
                self.awake_since = self.last_used_at = now
                self.wake_seconds = MOVE_TICKS * TICK
            self.move = None


class World:
    def __init__(self, models, gpu, host=1000):
        self.models = models
        self.capacity = Counter({0: gpu, HOST: host})
        self.now = 0

    def run(self, seconds, asked=()):
        """Each model in `asked` gets a request in every tick."""
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for model in self.models:
                model.tick(self.now)
            for model in asked:
                model.arrivals.append(self.now)
                model.set_open(model.is_open and not model.move)
            arbitrate(self.models, self.capacity, self.now)
            assert sum(model.memory[0] for model in self.models) <= self.capacity[0]

    def ask(self, *models):
        for model in models:
            self.run(TICK, [model])
            self.run(10)


def test_the_least_recently_used_idle_model_makes_way():
    a, b, c = map(Simulated, "abc")
    World([a, b, c], gpu=20).ask(a, b, a, c)
    assert [model.state for model in (a, b, c)] == ["awake", "asleep", "awake"]


def test_no_more_models_make_way_than_must():
    small, large, new = Simulated("small", 2), Simulated("large", 10), Simulated("new", 10)
    World([small, large, new], gpu=12).ask(small, large, new)
    assert (small.state, large.state) == ("awake", "asleep")


def test_an_idle_model_makes_way_before_a_busy_one_that_came_earlier():
    busy, idle, new = map(Simulated, ("busy", "idle", "new"))
    world = World([busy, idle, new], gpu=20)
    world.ask(busy, idle)
    world.run(20, [busy, new])
    assert (busy.moves["sleeping"], idle.state) == (0, "asleep")


def test_busy_models_neither_thrash_nor_starve():
    models = [*map(Simulated, "abc")]
    World(models, gpu=10).run(210, models)
    for model in models:  # a round is three turns of 5 s, and three switches of 2 s
        assert 9 <= model.moves["sleeping"] <= 10
        assert max(model.waits) < 17


def test_small_models_cannot_keep_a_large_one_waiting():
    a, b, large = Simulated("a", 5), Simulated("b", 5), Simulated("large", 10)
    world = World([a, b, large], gpu=10)
    world.run(3, [a])
    world.run(3, [a, b])
    world.run(30, [a, b, large])
    assert large.waits and max(large.waits) < 12


def test_a_model_is_unloaded_if_the_host_has_no_room_for_it():
    a, b = map(Simulated, "ab")
    World([a, b], gpu=10, host=5).ask(a, b)
    assert a.state == "unloaded"


def test_a_model_whose_ranks_are_restarting_is_unloaded_since_they_would_take_the_memory_back():
    a, b = map(Simulated, "ab")
    a.is_recovering = True
    World([a, b], gpu=10).ask(a, b)
    assert (a.state, b.state) == ("unloaded", "awake")


def test_a_model_with_updated_weights_sleeps_and_is_never_unloaded():
    a, b = map(Simulated, "ab")
    a.can_unload = False
    World([a, b], gpu=10, host=5).ask(a, b)
    assert (a.state, b.state) == ("asleep", "awake")


def test_requests_are_refused_at_once_if_no_model_can_make_way():
    a, b = map(Simulated, "ab")
    world = World([a, b], gpu=10)
    world.ask(a)
    a.has_admins_pause = True
    world.run(TICK, [b])
    assert a.state == "awake" and "no model can make way" in b.refusals[0]


def test_a_successor_is_refused_if_the_model_that_it_replaces_cannot_make_way():
    old, new = map(Simulated, ("old", "new"))
    world = World([old, new], gpu=10)
    world.ask(old)
    old.has_admins_pause = True
    old.successor = new
    world.run(TICK, [new])
    assert "no model can make way" in new.refusals[0]


def test_flex_requests_wait_until_a_model_is_idle_and_keep_no_other_waiting():
    busy, flex, other = map(Simulated, ("busy", "flex", "other"))
    flex.holds_only_flex = True
    world = World([busy, flex, other], gpu=10)
    world.run(3, [busy])
    world.run(60, [busy, flex])
    assert not (busy.moves["sleeping"] or flex.refusals)
    world.run(3, [other])
    assert other.waits and not flex.waits
    world.run(10)
    assert flex.waits


def test_an_idle_model_sleeps_after_its_time():
    model = Simulated("a", sleep_idle_seconds=30)
    world = World([model], gpu=10)
    world.ask(model)
    assert arbitrate([model], world.capacity, world.now) == model.last_used_at + 30
    world.run(25)
    assert model.state == "asleep"
