"""Recipes for the parameters of a model that transformers has loaded.

transformers renames a checkpoint's tensors as it loads, and splits or stacks some, such as experts.
Its loader can only make new parameters, so these recipes apply the same conversions to one group of
stored tensors at a time. They are worked out on first use, which keeps them out of a start.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aioinfer.checkpoint.tensors import TensorSpec
from aioinfer.layers.builder import Builder
from aioinfer.layers.parameters import Parameter, Recipe, Slot
from aioinfer.layers.weights import Weights, spec_like


class _Group(NamedTuple):
    """Stored tensors that are converted together."""

    name: str
    """transformers' name for the first parameter that they make."""
    converter: Any
    """None for a single tensor that is only renamed."""
    patterns: dict[str, str]
    """For each stored key, the converter's pattern that it matches."""


class StoredLayout:
    def __init__(self, model: Any, b: Builder) -> None:
        """List the model's parameters and buffers in the builder's `parameters`."""
        weights = b.weights
        assert weights is not None
        self._model = model
        self._state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._checkpoint = {key: _like(weights.peek(key)) for key in weights.source or ()}
        for name, tensor in self._state.items():
            b.parameters.add(name, Parameter(tensor, partial(self._slots, tensor)))
        for name, buffer in model.named_buffers():
            if name not in self._state:
                b.adopt(name, buffer)

    @property
    def tied_names(self) -> dict[str, str]:
        """For each name that a tied tensor may be stored under, the one that is read."""
        tied: dict[str, str] = {}
        read_as = {
            name: group for groups in self._groups.values() for name, group in groups.items()
        }
        for name, tensor in self._state.items():
            if groups := self._groups.get(id(tensor)):
                read = next(iter(groups.values()))
                if read.converter is None and read is not read_as.get(name):
                    keys = read_as[name].patterns if name in read_as else [name]
                    tied |= dict.fromkeys(keys, next(iter(read.patterns)))
        return tied

    def _slots(self, tensor: Tensor) -> list[Slot]:
        if not (groups := self._groups.get(id(tensor))):  # transformers computes it
            return []
        name, group = next(iter(groups.items()))
        sources: dict[str, TensorSpec] = {x: spec_like(self._stored[x]) for x in group.patterns}

        def make(weights: Weights | None, _: object) -> Tensor:
            assert weights is not None
            weights.on_read(tensor.numel())
            return self._convert(group, weights.whole)[name].to(tensor.dtype)

        return [Slot(tensor, Recipe(sources, make))]

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        """The checkpoint on the `meta` device. For made-up weights, as they would be saved."""
        from transformers.core_model_loading import revert_weight_conversion

        if self._checkpoint:
            return self._checkpoint
        state = {name: _like(tensor) for name, tensor in self._state.items()}
        return dict(revert_weight_conversion(self._model, state))

    @cached_property
    def _groups(self) -> dict[int, dict[str, _Group]]:
        """By the id of a model's tensor, and then by its names: the group that makes it."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import (
            WeightConverter,
            WeightRenaming,
            dot_natural_key,
            rename_source_key,
        )

        transforms = get_model_conversion_mapping(self._model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix = self._model.base_model_prefix
        groups: dict[str, _Group] = {}
        for key in sorted(self._stored, key=dot_natural_key):  # experts stack in this order
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._state)
            if name not in self._state and key in self._state:
                name = key
                pattern = None
            if name in self._state:
                group = groups.setdefault(name, _Group(name, by_pattern.get(pattern or ""), {}))
                group.patterns[key] = pattern or key

        by_tensor: dict[int, dict[str, _Group]] = defaultdict(dict)
        for group in groups.values():
            for name in self._convert(group, self._stored.__getitem__).keys() & self._state.keys():
                by_tensor[id(self._state[name])][name] = group
        return by_tensor

    def _convert(self, group: _Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if group.converter is None:
            return {group.name: read(next(iter(group.patterns)))}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.patterns.items():
            converter.add_tensor(group.name, key, pattern, read(key))
        made = converter.convert(group.name, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
