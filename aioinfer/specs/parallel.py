"""Which part of a model each rank holds. No size has to divide evenly among the ranks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from aioinfer.errors import ConfigError


class Split(NamedTuple):
    """A dimension of a weight, and this rank's part of it."""

    size: int
    own: range

    @classmethod
    def whole(cls, size: int) -> "Split":
        return cls(size, range(size))

    def times(self, width: int) -> "Split":
        """Return the same split in smaller units, such as the values of heads of this `width`."""
        return Split(self.size * width, _scaled(self.own, width))


class Heads(NamedTuple):
    queries: Split
    kv: Split


class Shard(NamedTuple):
    """A rank's part of a cache that `size` ranks share out: a sequence's entries `rank`, `rank +
    size` and so on. The methods take integers, arrays or tensors."""

    rank: int = 0
    size: int = 1

    def held_below(self, end: Any) -> Any:
        """How many of a sequence's first `end` entries the rank holds."""
        return (end + (self.size - 1 - self.rank)) // self.size

    def entry(self, held: Any) -> Any:
        """From an index among the entries that the rank holds, to one among all entries."""
        return held if self.size == 1 else held * self.size + self.rank


UNSHARDED = Shard()


@dataclass(frozen=True)
class ParallelState:
    """A rank's place in its replica. The ranks of one pipeline stage have consecutive numbers."""

    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1
    dp_rank: int = 0
    """The index of the rank's replica. `rank` counts from 0 within each replica."""
    dcp_size: int = 1
    """The consecutive ranks of a stage that share out a cache (decode context parallelism)."""

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def global_rank(self) -> int:
        return self.dp_rank * self.world_size + self.rank

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def stage_ranks(self) -> range:
        """The ranks that share this rank's layers."""
        return range(self.pp_rank * self.tp_size, (self.pp_rank + 1) * self.tp_size)

    @property
    def dcp_rank(self) -> int:
        return self.rank % self.dcp_size

    @property
    def dcp_ranks(self) -> range:
        """The ranks that share out a cache with this rank."""
        first = self.rank - self.dcp_rank
        return range(first, first + self.dcp_size)

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @property
    def reports(self) -> bool:
        """Whether this rank sends the results. All ranks of the last stage sample alike."""
        return self.is_last_stage and self.tp_rank == 0

    def own_layers(self, count: int) -> range:
        if self.pp_size > count:
            raise ConfigError(
                f"-pp {self.pp_size} is more than the model's {count} layers. Lower it."
            )
        return _parts(range(count), self.pp_size)[self.pp_rank]

    def split_heads(self, heads: int, kv_heads: int) -> Heads:
        """A query head stays with its KV head, which is copied if ranks outnumber them."""
        if (ranks := self.tp_size) > heads:
            raise ConfigError(
                f"-tp {ranks} is more than the model's {heads} attention heads. "
                "Lower it, and use -pp for the other GPUs."
            )
        group = heads // kv_heads
        if ranks <= kv_heads:
            shares = [(_scaled(kv, group), kv) for kv in _parts(range(kv_heads), ranks)]
        else:
            shares = [
                (queries, range(kv, kv + 1))
                for kv, sharers in enumerate(_parts(range(ranks), kv_heads))
                for queries in _parts(range(kv * group, (kv + 1) * group), len(sharers))
            ]
        queries, kv = shares[self.tp_rank]
        return Heads(Split(heads, queries), Split(kv_heads, kv))

    def cache_shard(self, heads: int, kv_heads: int) -> Shard:
        """The rank's part of an attention layer's cache.

        The cache is sharded if the ranks of each DCP group have the same KV head, and equally many
        query heads. Otherwise each rank keeps every token of its own KV heads.
        """
        if self.tp_size % (kv_heads * self.dcp_size) or heads % self.tp_size:
            return UNSHARDED
        return Shard(self.dcp_rank, self.dcp_size)

    def split_units(self, size: int, group: int | None = None) -> Split:
        """Split an MLP's units, at multiples of 64 if possible, since tensor cores want those.

        A cut through a quantization `group` doubles the scales, which is worse than shares that
        are a little uneven.
        """
        ranks = self.tp_size
        unit = 64 if size % 64 == 0 and size >= 64 * ranks else 1
        if group and group > unit and size % group == 0 and size >= 16 * group * ranks:
            unit = group
        return Split(size, _scaled(_parts(range(size // unit), ranks)[self.tp_rank], unit))

    def split_vocabulary(self, size: int) -> Split:
        """The all-gather needs equal shares, so the last one may run past the vocabulary."""
        share = -(-size // self.tp_size)
        return Split(size, range(self.tp_rank * share, (self.tp_rank + 1) * share))


def _scaled(units: range, width: int) -> range:
    return range(units.start * width, units.stop * width)


def _parts(whole: range, count: int) -> list[range]:
    """Cut `whole` into nearly equal parts. The last part is never longer than another."""
    bounds = [-(-len(whole) * part // count) for part in range(count + 1)]
    return [whole[bounds[part] : bounds[part + 1]] for part in range(count)]
