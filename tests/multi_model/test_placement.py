"""The plan, on machines that exist only as numbers."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioinfer.app.multi_model.placement import HOST, Demand, Machine, place, total
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from tests.fuzz import fuzz

GIB = 1 << 30


def machine(gpus, gib=80):
    return Machine(Counter({HOST: 500 * GIB} | dict.fromkeys(range(gpus), gib * GIB)), gib * GIB)


def demand(name, gib, cache=1, **flags):
    config = Config(model=name, **flags)
    return Demand(config, gib * GIB, GIB, cache * GIB, math.inf if cache else 0)


def devices(placements):
    return {each.demand.name: each.devices for each in placements}


def test_models_spread_over_the_gpus_and_keep_to_their_devices():
    demands = [
        demand("small", 1, cache=0),
        demand("chat", 30, tensor_parallel_size=2),
        demand("pinned", 40, devices=(1,)),
    ]
    assert devices(place(demands, machine(4))) == {"pinned": (1,), "chat": (0, 2), "small": (3,)}


def test_gpus_are_packed_if_spreading_leaves_no_gap_large_enough():
    demands = [demand(name, gib) for name, gib in zip("abcde", (37, 37, 24, 24, 24), strict=True)]
    placed = devices(place(demands, machine(2)))
    assert placed["a"] == placed["b"] != placed["c"] == placed["d"] == placed["e"]


def test_caches_take_what_is_left_or_half_of_it():
    demands = [demand("chat", 18), demand("embedder", 9, cache=0)]
    assert [each.cache for each in place(demands, machine(1))] == [51 * GIB, 0]
    assert place(demands, machine(1), cache_share=0.5)[0].cache == 26 * GIB


@pytest.mark.parametrize(
    ("demands", "message"),
    [
        (
            [demand("a", 50), demand("b", 40)],
            "'b' does not fit beside 'a'.*GPU 0 is 14.00 GiB short",
        ),
        ([demand("a", 1, tensor_parallel_size=2)], "needs 2 GPUs, and 1 are visible"),
        ([demand("a", 1, devices=(3,))], "needs GPU 3"),
    ],
)
def test_no_plan_comes_with_the_reason(demands, message):
    with pytest.raises(ConfigError, match=message):
        place(demands, machine(1))


@fuzz()
@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 2), st.booleans()), max_size=6))
def test_the_resident_models_always_fit_beside_any_on_demand_one(models):
    demands = [
        demand(str(index), gib, tensor_parallel_size=ranks, on_demand=on_demand)
        for index, (gib, ranks, on_demand) in enumerate(models)
    ]
    try:
        placements = place(demands, three := machine(3))
    except ConfigError:
        assert sum(gib + 2 for gib, _, _ in models) > 80
        return
    resident = total(each.awake for each in placements if not each.demand.config.on_demand)
    assert not resident - three.capacity
    for each in placements:
        assert len(set(each.devices)) == each.config.world_size and each.cache >= GIB
        if each.config.on_demand:
            assert not resident + each.awake - three.capacity
