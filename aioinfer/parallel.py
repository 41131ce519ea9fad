"""Which part of a model each rank holds. Nothing has to divide evenly."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelState:
    """A rank's place in the group. The ranks of one stage are neighbours."""

    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size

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
