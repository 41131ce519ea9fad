"""For each kernel shape, picks the first candidate that passes its check on every rank.

Ranks must agree, since two that rounded differently could route or sample a token differently.
Every rank calls the same methods in the same order. Between ranks, a shape's key is its `repr`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from aioinfer.distributed.collectives import Collectives
from aioinfer.kernels.selection import KernelCheck
from aioinfer.kernels.shapes import KernelShape
from aioinfer.kernels.table import Candidate, KernelTable


class Rejection(NamedTuple):
    operation: str
    shape: str
    rejected: str
    successor: str
    cause: str


class _Offer(NamedTuple):
    operation: str
    names: list[str]
    """The candidates that are left, best first. The last is the reference, which always stays."""


class KernelChoice:
    def __init__(
        self,
        candidates: Mapping[KernelShape, Sequence[Candidate]],
        check: KernelCheck,
        collectives: Collectives,
        on_rejection: Callable[[Rejection], None],
    ) -> None:
        self._shapes = {repr(shape): shape for shape in candidates}
        self._candidates = {
            repr(shape): {candidate.name: candidate for candidate in ranked}
            for shape, ranked in candidates.items()
        }
        self._check = check
        self._collectives = collectives
        self._on_rejection = on_rejection
        self._offers = self._common_offers()
        self._check_until_passing(self._offers)

    @property
    def suspects(self) -> list[str]:
        """The keys of all ranks' shapes whose chosen kernel is not the reference."""
        return [key for key, offer in self._offers.items() if len(offer.names) > 1]

    @property
    def uncapturable(self) -> list[str]:
        """This rank's operations whose chosen kernel a CUDA graph cannot hold."""
        chosen = {key: self._candidates[key][self._offers[key].names[0]] for key in self._shapes}
        return sorted({self._offers[key].operation for key in chosen if not chosen[key].capturable})

    def names(self) -> dict[KernelShape, str]:
        return {shape: self._offers[key].names[0] for key, shape in self._shapes.items()}

    def table(self, only: Collection[str] | None = None) -> KernelTable:
        """The chosen kernels. With `only`, every other shape gets the reference."""
        table = {}
        for key, shape in self._shapes.items():
            name = self._offers[key].names[0 if only is None or key in only else -1]
            table[shape] = self._candidates[key][name].for_shape(shape)
        return table

    def reject(self, key: str, cause: str) -> None:
        """Move one of the `suspects` on to its next candidate that passes."""
        self._drop_first(key, cause)
        self._check_until_passing([key])

    def _common_offers(self) -> dict[str, _Offer]:
        """Keep the candidates that all ranks offer. Their GPUs, packages and tuning may differ."""
        own = {
            key: _Offer(shape.kernel, list(self._candidates[key]))
            for key, shape in self._shapes.items()
        }
        common: dict[str, _Offer] = {}
        for offers in self._collectives.all_gather_values(own, dict[str, _Offer]):
            for key, offer in offers.items():
                names = common.setdefault(key, offer).names
                names[:] = [name for name in names if name in offer.names]
        return dict(sorted(common.items()))

    def _check_until_passing(self, unchecked: Collection[str]) -> None:
        """Check each shape's first candidate, and drop those that fail, until all ranks pass."""
        while unchecked:
            own = {key: fault for key in unchecked if (fault := self._fault(key)) is not None}
            faults: dict[str, str] = {}
            for theirs in self._collectives.all_gather_values(own, dict[str, str]):
                faults = theirs | faults
            unchecked = sorted(faults)
            for key in unchecked:
                self._drop_first(key, faults[key])

    def _fault(self, key: str) -> str | None:
        names = self._offers[key].names
        if key not in self._shapes or len(names) == 1:
            return None
        shape = self._shapes[key]
        candidates = self._candidates[key]
        seed = list(candidates).index(names[0])
        return self._check.fault(candidates[names[0]].for_shape(shape), shape, seed)

    def _drop_first(self, key: str, cause: str) -> None:
        operation, names = self._offers[key]
        rejected = names.pop(0)
        self._on_rejection(Rejection(operation, key, rejected, names[0], cause))
