"""Keys share an engine, and models share a device, on a simulated device with a simulated clock."""

import itertools
import random
from array import array
from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioinfer.base.fairness import Client
from aioinfer.engine.fair_share import REMEMBERED_SECONDS
from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.queues import FLEX_PRIORITY
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Stats
from aioinfer.engine.turns import Seat, Turns
from aioinfer.specs.messages import CacheGroup, Limits, StepResult
from tests.engine.simulation import Simulation, unscheduled
from tests.fuzz import fuzz

ANN = Client(key="ann")
BOB = Client(key="bob")
FLEX = Client(key="ann", is_flex=True)


class Device:
    """Runs the steps of its models in the order of submission."""

    def __init__(self):
        self.now = 0.0
        self.turns = Turns(lambda: self.now)
        self.models = []
        self.steps = deque()
        self.tokens = Counter()
        self.seconds = Counter()

    def run(self, seconds=1e9, until=lambda: False):
        end = self.now + seconds
        for model in self.models:
            model.submit()
        while self.steps and self.now < end and not until():
            model, step = self.steps.popleft()
            model.compute(step)


class Model:
    """Drives a scheduler as an engine does. A step costs as much as its tokens and 16 more."""

    def __init__(self, device, token_seconds=1e-3, **sizes):
        defaults = {"max_num_seqs": 16, "max_num_batched_tokens": 512, "blocks": 4096}
        limits = Limits(**{"max_length": 4096, "block_size": 16} | defaults | sizes)
        self.device = device
        self.stats = Stats()
        kv_cache = KVCacheManager(limits)
        self.scheduler = Scheduler(
            limits, kv_cache, lambda _: 0, self.stats, clock=lambda: device.now
        )
        self._token_seconds = token_seconds
        self._arrivals = itertools.count()
        self._seat = Seat(self.scheduler.fair_share, self.scheduler.in_flight, self.submit)
        device.turns.join(self._seat)
        device.models.append(self)

    def add(self, client, prompt=64, reply=32, priority=0, then=lambda: None, **options):
        arrival = next(self._arrivals)
        sequence = Sequence(
            tokens=array("i", [arrival] * prompt),
            max_length=prompt + reply,
            order=(priority + FLEX_PRIORITY * client.is_flex, arrival),
            client=client,
            **options,
        )

        def on_tokens(_):
            if sequence.finish_reason:
                self.device.tokens[client] += len(sequence.tokens)
                then()

        sequence.on_tokens = on_tokens
        self.scheduler.add(sequence)
        return sequence

    def flood(self, client, prompt=64, reply=32, concurrency=64):
        lengths = random.Random(0)

        def add():
            length = lengths.randint(reply // 2 + 1, reply * 3 // 2)
            self.add(client, prompt, length, then=add)

        for _ in range(concurrency):
            add()

    def first_token_seconds(self, client, prompt=256):
        """Send one request, wait for its end, and return its time to first token."""
        start = self.device.now
        sequence = self.add(client, prompt, reply=8)
        self.device.run(until=lambda: len(sequence.tokens) > prompt)
        seconds = self.device.now - start
        self.device.run(until=lambda: sequence.finish_reason)
        return seconds

    def compute(self, step):
        counts = array("i", step.counts)
        seconds = (16 + sum(counts)) * self._token_seconds
        self.device.now += seconds
        for sequence, count in zip(self.scheduler.in_flight[0], counts, strict=True):
            self.device.seconds[sequence.client] += seconds * count / sum(counts)
        self.scheduler.confirm(StepResult([[0]] * step.sampled, [], [], b""))
        self.device.turns.charge(self._seat)
        self.submit()
        self.device.turns.wake_waiting()

    def submit(self):
        while (
            len(self.scheduler.in_flight) < 2
            and self.device.turns.may_submit(self._seat)
            and (step := self.scheduler.schedule())
        ):
            self.device.steps.append((self, step))


@pytest.fixture
def device():
    return Device()


@pytest.mark.parametrize("sizes", [{}, {"blocks": 64}], ids=["short of rows", "short of memory"])
@pytest.mark.parametrize("shapes", [[(64, 32)] * 2, [(8, 100)] * 2, [(400, 4), (16, 64)]])
@pytest.mark.parametrize("weight", [1, 3])
def test_saturating_keys_get_tokens_by_weight(device, sizes, shapes, weight):
    heavy = Client(key="ann", weight=weight)
    model = Model(device, **sizes)
    model.flood(heavy, *shapes[0], concurrency=40)
    model.flood(BOB, *shapes[1], concurrency=200)
    device.run(100)
    assert device.tokens[heavy] / device.tokens[BOB] == pytest.approx(weight, rel=0.1)


@pytest.mark.parametrize("sizes", [{}, {"blocks": 64}], ids=["short of rows", "short of memory"])
def test_sharing_costs_no_throughput(sizes):
    totals = []
    for second in ANN, Client(key="bob", weight=3):
        device = Device()
        model = Model(device, **sizes)
        model.flood(ANN)
        model.flood(second)
        device.run(100)
        totals.append(device.tokens.total())
    assert totals[1] >= 0.97 * totals[0]


@pytest.mark.parametrize("flooder", [ANN, FLEX, Client(key="ann", weight=3)])
@pytest.mark.parametrize(
    ("flood", "sizes"),
    [((256, 64), {}), ((2000, 2), {}), ((16, 2000), {}), ((256, 64), {"blocks": 128})],
    ids=["chats", "long prompts", "long replies", "short of memory"],
)
def test_a_light_key_beside_a_flood_is_served_promptly(device, flooder, flood, sizes):
    model = Model(device, **sizes)
    alone = model.first_token_seconds(BOB)
    model.flood(flooder, *flood)
    for _ in range(5):
        device.run(5)
        assert model.first_token_seconds(BOB) <= 3 * alone


def test_one_key_is_served_in_order_of_arrival(device):
    model = Model(device)
    sequences = [model.add(ANN, prompt=16 + 7 * number) for number in range(40)]
    device.run()
    steps = [each.admitted_step for each in sequences]
    assert steps == sorted(steps) and not model.stats.preemptions


def test_an_idle_key_saves_nothing_up(device):
    model = Model(device)
    model.add(BOB)
    model.flood(ANN)
    device.run(30)
    model.flood(BOB)
    device.tokens.clear()
    device.run(15)
    assert device.tokens[BOB] / device.tokens[ANN] == pytest.approx(1, rel=0.25)


def test_one_huge_request_at_a_time_gets_no_more_than_its_share(device):
    model = Model(device)
    model.flood(ANN)
    model.flood(BOB, prompt=3000, reply=2, concurrency=1)
    device.run(100)
    assert 0.8 < device.tokens[BOB] / device.tokens[ANN] < 1.1


def test_a_long_request_is_not_starved_by_a_light_key(device):
    model = Model(device, blocks=200)
    long = model.add(ANN, prompt=3000, reply=100)
    model.flood(BOB, prompt=300, reply=8, concurrency=1)
    device.run(60, until=lambda: long.finish_reason)
    assert long.finish_reason == "length"


def test_a_flood_gets_full_steps_again_once_the_light_key_has_gone(device):
    model = Model(device)

    def largest_step():
        device.run(2)
        return max(sum(array("i", step.counts)) for _, step in device.steps)

    model.flood(ANN, prompt=2000, reply=2)
    model.first_token_seconds(BOB)
    assert largest_step() <= 128
    device.run(REMEMBERED_SECONDS)
    assert largest_step() > 256


def test_steps_that_are_quick_anyway_stay_full(device):
    model = Model(device, token_seconds=1e-5)
    model.flood(ANN, prompt=2000, reply=2)
    model.first_token_seconds(BOB)
    device.run(0.1)
    assert max(sum(array("i", step.counts)) for _, step in device.steps) > 256


def test_prompts_that_cannot_be_split_still_run_in_short_steps(device):
    model = Model(device)
    model.first_token_seconds(BOB)
    whole = [model.add(ANN, prompt=400, reply=1, may_be_chunked=False) for _ in range(20)]
    device.run()
    assert all(each.finish_reason for each in whole)


def test_priority_goes_before_fairness(device):
    model = Model(device)
    model.flood(BOB)
    urgent = [model.add(ANN, priority=-1) for _ in range(100)]
    device.run(until=lambda: all(each.finish_reason for each in urgent[:80]))
    assert device.tokens[BOB] == 0


def test_flex_runs_only_on_spare_capacity(device):
    model = Model(device)
    model.flood(FLEX)
    device.run(5)
    assert len(model.scheduler.running) == 16
    standard = [model.add(ANN, priority=2**63 - 1) for _ in range(100)]
    device.run(3)  # each step preempts one
    device.seconds.clear()
    device.run(until=lambda: standard[-1].row is not None)
    assert device.seconds[FLEX] == 0
    device.run(5)
    assert device.seconds[FLEX] > 0


@pytest.mark.parametrize("weight", [1, 3])
def test_models_share_the_devices_time_by_their_keys_weights(device, weight):
    heavy = Client(key="ann", weight=weight)
    Model(device, token_seconds=1e-3).flood(heavy)
    Model(device, token_seconds=2e-4).flood(BOB)
    device.run(30)
    assert device.now >= 30
    assert device.seconds[heavy] / device.seconds[BOB] == pytest.approx(weight, rel=0.1)


def test_a_key_gains_nothing_by_flooding_two_models(device):
    first, second = Model(device), Model(device)
    first.flood(ANN)
    second.flood(ANN)
    second.flood(BOB)
    device.run(100)
    assert device.tokens[ANN] / device.tokens[BOB] == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("flooder", [ANN, FLEX])
def test_a_flood_on_one_model_barely_delays_a_light_key_on_another(device, flooder):
    flooded, quiet = Model(device), Model(device)
    alone = quiet.first_token_seconds(BOB)
    flooded.flood(flooder, prompt=256)
    for _ in range(10):
        device.run(3)
        assert quiet.first_token_seconds(BOB) <= 3 * alone


def test_a_model_with_only_flex_requests_waits_for_the_others(device):
    spare, busy = Model(device), Model(device)
    spare.flood(FLEX)
    standard = [busy.add(BOB) for _ in range(100)]
    device.run(2)
    device.seconds.clear()
    device.run(until=lambda: standard[-1].finish_reason)
    assert device.seconds[FLEX] == 0
    device.run(1)
    assert device.seconds[FLEX] > 0


def test_a_model_that_was_busy_alone_owes_nothing(device):
    first, second = Model(device), Model(device)
    first.flood(ANN)
    device.run(40)
    second.flood(BOB)
    device.seconds.clear()
    device.run(20)
    assert device.seconds[ANN] / device.seconds[BOB] == pytest.approx(1, rel=0.15)


REQUESTS = st.tuples(
    st.sampled_from([ANN, ANN, BOB, Client(key="cy", weight=4), FLEX]),
    st.lists(st.integers(0, 2), min_size=1, max_size=24),
    st.integers(1, 12),
    st.integers(0, 3),
)
GROUPS = (
    (CacheGroup(),),
    (CacheGroup(), CacheGroup(window=6)),
    (CacheGroup(), CacheGroup(recurrent=True)),
)


@fuzz()
@given(st.lists(REQUESTS, max_size=30), st.sampled_from(GROUPS), st.integers(1, 2), st.booleans())
def test_sharing_changes_no_reply(requests, groups, stages, restarts):
    blocks = 12 + 10 * (len(groups) - 1)
    simulation = Simulation(blocks=blocks, groups=groups, stages=stages, max_length=36)
    seconds = itertools.count(step=2.5)  # steps are short, and idle keys are soon forgotten
    parts = simulation.limits, simulation.kv_cache, simulation._store, simulation.stats
    simulation.scheduler = Scheduler(*parts, clock=seconds.__next__)
    expected = {}
    for client, prompt, reply, num_steps in requests:
        priority = FLEX_PRIORITY * client.is_flex
        sequence = simulation.add(prompt, reply, priority=priority, client=client)
        expected[sequence] = unscheduled(prompt, 0, len(prompt) + reply, ())
        for _ in range(num_steps):
            simulation.advance()
    if restarts:
        assert not simulation.restart()
    simulation.finish()
    assert {each: list(each.tokens) for each in expected} == expected
