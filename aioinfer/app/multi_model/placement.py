"""Chooses each model's devices, and shares out the memory that is left as KV cache.

Memory is counted in pools: one for each GPU, and one for the host. The plan promises that all
resident models fit together, with room beside them for any one on-demand model.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from aioinfer.app.assembly import Task
from aioinfer.base.units import gib
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.specs.media import Modality

HOST = -1
"""The pool of host memory. Every other pool has its GPU's number."""

Memory = Counter[int]
"""Bytes in each pool."""


@dataclass(frozen=True)
class Machine:
    capacity: Memory
    """The bytes that all models together may take."""
    total_bytes: int
    """The whole memory of the smallest GPU, or of a host without GPUs."""
    capability: int | None = None

    @property
    def gpus(self) -> list[int]:
        return sorted(self.capacity.keys() - {HOST})


@dataclass(frozen=True)
class Demand:
    """What is known of a model before it loads. Sizes are one rank's, in bytes."""

    config: Config
    weights: int
    working: int
    """A step's activations, graphs and buffers."""
    min_cache: int
    max_cache: float
    retained: int = 0
    """The part of `working` that stays on a GPU while the model sleeps."""
    host_bytes: int = 0
    """The tables and the offloaded KV cache of all ranks."""
    tasks: tuple[Task, ...] = ()
    max_length: int = 0
    modalities: frozenset[Modality] = frozenset()

    @property
    def name(self) -> str:
        return self.config.model_names[0]


@dataclass(frozen=True)
class Placement:
    demand: Demand
    devices: tuple[int, ...]
    """The device of each rank of each replica."""
    on_gpu: bool
    cache: int

    @property
    def config(self) -> Config:
        """The settings that the model is loaded with."""
        return msgspec.structs.replace(
            self.demand.config, devices=self.devices, kv_cache_memory_bytes=self.cache or None
        )

    @property
    def pools(self) -> tuple[int, ...]:
        """The pool of each rank."""
        return self.devices if self.on_gpu else (HOST,) * len(self.devices)

    @property
    def rank_bytes(self) -> int:
        return self.demand.weights + self.demand.working + self.cache

    @cached_property
    def awake(self) -> Memory:
        return self._for_each_rank(self.rank_bytes) + Counter({HOST: self.demand.host_bytes})

    @cached_property
    def asleep(self) -> Memory:
        on_host = self.demand.host_bytes + self.demand.weights * len(self.devices)
        return self._for_each_rank(self.demand.retained) + Counter({HOST: on_host})

    def describe(self) -> str:
        demand = self.demand
        kind = "GPU" if self.on_gpu else "CPU process"
        where = f"{kind} {', '.join(map(str, self.devices))}"
        sizes = f"{gib(demand.weights)} of weights, {gib(demand.working)} for steps"
        if self.cache:
            sizes += f" and {gib(self.cache)} of KV cache"
        each = " on each" if len(self.devices) > 1 else ""
        return f"{where}{', on demand' if demand.config.on_demand else ''}, with {sizes}{each}"

    def _for_each_rank(self, nbytes: int) -> Memory:
        return Counter({pool: nbytes * ranks for pool, ranks in Counter(self.pools).items()})


def place(
    demands: Sequence[Demand],
    machine: Machine,
    others: Sequence[Placement] = (),
    cache_share: float = 1,
) -> list[Placement]:
    """Place models beside `others`, which stay as they are, or raise a ConfigError.

    The new caches grow by `cache_share` of the memory that is left.
    """
    try:
        placed = _choose_devices(demands, machine, others, spreads=True)
    except ConfigError:  # packing the GPUs one by one leaves larger gaps
        placed = _choose_devices(demands, machine, others, spreads=False)
    growth = {
        pool: cache_share * _growth(pool, capacity, placed, others)
        for pool, capacity in machine.capacity.items()
    }
    return [_grown(each, min(growth[pool] for pool in each.pools)) for each in placed]


def total(memories: Iterable[Memory]) -> Memory:
    return sum(memories, Counter())


def pool_name(pool: int) -> str:
    return "the host" if pool == HOST else f"GPU {pool}"


def _choose_devices(
    demands: Sequence[Demand], machine: Machine, others: Sequence[Placement], spreads: bool
) -> list[Placement]:
    """The models with the least choice go first: those with `devices`, and then the largest."""

    def order(demand: Demand) -> tuple[bool, bool, int]:
        size = demand.weights + demand.working + demand.min_cache
        return not demand.config.devices, demand.config.on_demand, -size

    placed: dict[str, Placement] = {}
    for demand in sorted(demands, key=order):
        taken = [*others, *placed.values()]
        placement = _on_best_devices(demand, machine, taken, spreads)
        if shortage := _promised([*taken, placement]) - machine.capacity:
            raise _no_room(placement, taken, *shortage.most_common(1)[0])
        placed[demand.name] = placement
    return [placed[demand.name] for demand in demands]


def _on_best_devices(
    demand: Demand, machine: Machine, taken: Sequence[Placement], spreads: bool
) -> Placement:
    count = demand.config.devices_per_host
    gpus = machine.gpus
    allowed = demand.config.devices or gpus or range(count)

    def on(devices: Iterable[int]) -> Placement:
        return Placement(demand, tuple(devices), bool(gpus), demand.min_cache)

    if gpus and (len(gpus) < count or not {*allowed} <= {*gpus}):
        wish = f"GPU {max(allowed)}" if len(gpus) >= count else f"{count} GPUs"
        raise ConfigError(
            f"{demand.name!r} needs {wish}, and {len(gpus)} are visible. GPUs are numbered from 0, "
            "in the order of CUDA_VISIBLE_DEVICES."
        )
    if len(allowed) == count or not gpus:
        return on(allowed[:count])
    in_use = total(each.awake for each in taken)

    def preference(gpu: int) -> tuple[int, int]:
        shortage = _promised([*taken, on([gpu])]) - machine.capacity
        free = machine.capacity[gpu] - in_use[gpu]
        return shortage[gpu], -free if spreads else free

    return on(sorted(sorted(allowed, key=preference)[:count]))


def _promised(placements: Iterable[Placement]) -> Memory:
    """The memory of all resident models, and of the largest on-demand model in each pool."""
    resident: Memory = Counter()
    on_demand: Memory = Counter()
    for each in placements:
        if each.demand.config.on_demand:
            on_demand |= each.awake
        else:
            resident += each.awake
    return resident + on_demand


def _growth(
    pool: int, capacity: int, placed: Sequence[Placement], others: Sequence[Placement]
) -> float:
    """The share of its own size by which each model in the pool may enlarge its cache.

    If all models fit at once, they still do afterwards, and none ever has to make way.
    """
    everyone = [*others, *placed]
    growing = [each for each in placed if each.demand.max_cache > each.cache]
    used = total(each.awake for each in everyone)[pool]
    sizes = total(each.awake for each in growing)[pool]
    if used > capacity:
        used = _promised(everyone)[pool]
        sizes = _promised(growing)[pool]
    return (capacity - used) / sizes if sizes else 0


def _grown(placement: Placement, growth: float) -> Placement:
    cache = min(placement.cache + growth * placement.rank_bytes, placement.demand.max_cache)
    return replace(placement, cache=int(cache))


def _no_room(
    placement: Placement, taken: Sequence[Placement], pool: int, shortage: int
) -> ConfigError:
    neighbours = [each.demand for each in taken if each.awake[pool]]
    beside = f" beside {', '.join(repr(each.name) for each in neighbours)}" if neighbours else ""
    remedies = ["a lower `max-model-len` or `kv-cache-memory-bytes`"]
    if any(not each.config.on_demand for each in neighbours):
        remedies.append("`on-demand` for the models that may take turns")
    if placement.on_gpu:
        remedies.append("a higher `tensor-parallel-size`")
    return ConfigError(
        f"{placement.demand.name!r} does not fit{beside}: on {placement.describe()}, "
        f"{pool_name(pool)} is {gib(shortage)} short. Try {', or '.join(remedies)}."
    )
