"""Which part of a model each rank holds. Nothing has to divide evenly."""

from dataclasses import dataclass
from typing import NamedTuple

from aioinfer.errors import ConfigError


class Split(NamedTuple):
    """A dimension of a weight, and this rank's part of it."""

    size: int
    own: range

    @classmethod
    def whole(cls, size: int) -> "Split":
        return cls(size, range(size))

    def times(self, width: int) -> "Split":
        """From heads, say, to their values."""
        return Split(self.size * width, _scaled(self.own, width))


class Heads(NamedTuple):
    queries: Split
    kv: Split


@dataclass(frozen=True)
class ParallelState:
    """A rank's place in the group. The ranks of one stage are neighbours."""

    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1
    dp_rank: int = 0
    """Its replica. Each has a group of its own, in which `rank` counts from 0."""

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
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @property
    def reports(self) -> bool:
        """Every rank of the last stage draws the same tokens, and one of them reports."""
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

    def split_units(self, size: int, group: int | None = None) -> Split:
        """An MLP's, cut at multiples of 64 where that is possible: tensor cores want aligned rows.

        A cut through a quantized `group` doubles the scales, which is worse than being a little
        uneven.
        """
        ranks = self.tp_size
        unit = 64 if size % 64 == 0 and size >= 64 * ranks else 1
        if group and group > unit and size % group == 0 and size >= 16 * group * ranks:
            unit = group
        return Split(size, _scaled(_parts(range(size // unit), ranks)[self.tp_rank], unit))

    def split_vocabulary(self, size: int) -> Split:
        """Equally long on every rank, for the all-gather, so it may run past the end."""
        share = -(-size // self.tp_size)
        return Split(size, range(self.tp_rank * share, (self.tp_rank + 1) * share))


def _scaled(units: range, width: int) -> range:
    return range(units.start * width, units.stop * width)


def _parts(whole: range, count: int) -> list[range]:
    """Nearly equal ones, of which the last is never longer than another."""
    bounds = [-(-len(whole) * part // count) for part in range(count + 1)]
    return [whole[bounds[part] : bounds[part + 1]] for part in range(count)]
