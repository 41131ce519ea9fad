"""Lets new weights store their experts stacked or one by one, whichever the model started from.

transformers keeps a layer's experts stacked in memory, and saves them in either layout. The
manifests of the two layouts pair each expert's old projection with its new one, so the recipes need
not know.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from aioinfer.checkpoint.tensors import FLOATS, TensorSpec
from aioinfer.layers.manifest import Projection
from aioinfer.models.network import Network
from aioinfer.models.registry import manifest_of
from aioinfer.specs.parallel import ParallelState


class ExpertLayout(NamedTuple):
    expected: dict[str, TensorSpec]
    """The tensors that the source must have, with the source's own names for the experts."""
    moved: Mapping[tuple[Projection, int], Projection] = {}
    """For each of the rank's projections and its expert, the projection in the source."""
    renamed: Mapping[str, str] = {}
    """The model's names for other tensors that the layout names anew, such as Mixtral's router."""


def expert_layout(
    model: Network, expected: dict[str, TensorSpec], stored: Collection[str]
) -> ExpertLayout:
    """`expected` has the tensors of the model's own layout, and `stored` the source's names.

    Only experts that are stored as plain floats can change their layout.
    """
    if model.spec.via_transformers or all(name in stored for name in expected):
        return ExpertLayout(expected)
    old_names: set[str] = set()
    new_names: set[str] = set()
    for old, new, _ in _differences(model, ParallelState(), stored):
        old_names.update(part.matrix.key("weight") for part in old.parts)
        new_names.update(part.matrix.key("weight") for part in new.parts)
    old_tensors = manifest_of(model.spec, stored=model.stored_names).tensors
    new_tensors = manifest_of(model.spec, stored=stored).tensors
    specs = [*map(expected.get, old_names & expected.keys()), *map(new_tensors.get, new_names)]
    if old_names.isdisjoint(expected) or any(x is None or x.dtypes != FLOATS for x in specs):
        return ExpertLayout(expected)

    others = {name: spec for name, spec in expected.items() if name not in old_names}
    dropped = [name for name in old_tensors if name in others and name not in new_tensors]
    known = {*new_names, *old_tensors, *model.tied_names}
    added = [name for name in new_tensors if name not in known]
    return ExpertLayout(
        others | {name: new_tensors[name] for name in sorted(new_names)},
        {(old, expert): new for old, new, expert in _differences(model, model.parallel, stored)},
        dict(zip(added, dropped, strict=True)) if len(added) == len(dropped) else {},
    )


def _differences(
    model: Network, parallel: ParallelState, stored: Collection[str]
) -> Iterator[tuple[Projection, Projection, int]]:
    """Each expert's projection that differs between the layouts: old, new, and the expert."""
    old = manifest_of(model.spec, parallel, stored=model.stored_names)
    new = manifest_of(model.spec, parallel, stored=stored)
    for (old_of, count), (new_of, _) in zip(old.all_experts, new.all_experts, strict=True):
        if old_of(0) != new_of(0):
            yield from ((old_of(expert), new_of(expert), expert) for expert in range(count))
