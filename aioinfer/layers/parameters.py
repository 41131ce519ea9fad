"""The owner of a rank's weights: every tensor that its layers hold, and the recipe that makes it.

A recipe says how a tensor comes from a checkpoint: which stored tensors it reads, and how it cuts,
stacks, converts or packs them. Starting runs each recipe once. Loading other weights runs the
recipes again and copies the results into the same memory, so CUDA graphs and CPU tapes, which hold
addresses, stay valid. Only one recipe's result exists beside the model at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from aioinfer.checkpoint.tensors import TensorSpec
from aioinfer.errors import ConfigError
from aioinfer.kernels.quantized import Weight, tensors_of
from aioinfer.layers.weights import Weights

T = TypeVar("T", covariant=True)
U = TypeVar("U")


@dataclass(frozen=True, slots=True)
class Recipe(Generic[T]):
    sources: Mapping[str, TensorSpec]
    """The stored tensors that `make` reads, by name."""
    make: Callable[[Weights | None, Any], T]
    """Takes the checkpoint's reader, and a tensor to fill or None.

    Filling the tensor saves a temporary, but a recipe may return a new one instead. With no reader,
    it returns a placeholder of the right shape.
    """
    may_refuse: bool = False
    """Whether the stored values, and not only their shapes, decide if the result fits."""


def derive(function: Callable[..., U], *inputs: Recipe[Any], may_refuse: bool = False) -> Recipe[U]:
    """The recipe that applies a function to the results of other recipes."""
    return Recipe(
        {name: spec for recipe in inputs for name, spec in recipe.sources.items()},
        lambda weights, _: function(*(recipe.make(weights, None) for recipe in inputs)),
        may_refuse or any(recipe.may_refuse for recipe in inputs),
    )


class Slot(NamedTuple):
    """The memory that one recipe fills: a whole parameter, or one expert's part of it."""

    value: Weight
    recipe: Recipe[Weight]

    def fill(self, weights: Weights) -> None:
        made = self.recipe.make(weights, self.value)
        if made is not self.value:
            self.store(made)

    def store(self, made: Weight) -> None:
        self.require_fit(made)
        targets = tensors_of(self.value)
        for field, tensor in tensors_of(made).items():
            targets[field].copy_(tensor)

    def require_fit(self, made: Weight) -> None:
        if (found := _layout(made)) != (held := _layout(self.value)):
            raise ConfigError(
                f"{next(iter(self.recipe.sources))} loads as {_describe(found - held)}, and the "
                f"model has room for {_describe(held - found)}."
            )


@dataclass(frozen=True, slots=True)
class Parameter:
    """One weight as the kernels take it: a tensor, or the tensors of a quantized matrix."""

    value: Weight
    slots: Callable[[], Iterable[Slot]]
    """Made on demand, because a large model has tens of thousands of experts."""

    @property
    def sources(self) -> dict[str, TensorSpec]:
        """The stored tensors that the value comes from. A constant, as RoPE's table, has none."""
        return {name: spec for slot in self.slots() for name, spec in slot.recipe.sources.items()}


class Parameters(Mapping[str, Parameter]):
    """All parameters that a rank made from one checkpoint, by name, in the order of loading."""

    def __init__(self) -> None:
        self._by_name: dict[str, Parameter] = {}
        self._value_ids: set[int] = set()

    def __getitem__(self, name: str) -> Parameter:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def add(self, name: str, parameter: Parameter) -> None:
        """A value that layers share is listed once. A name that is taken gets a number."""
        if id(parameter.value) in self._value_ids:
            return
        if name in self._by_name:
            numbered = (f"{name}#{number}" for number in count(2))
            name = next(each for each in numbered if each not in self._by_name)
        self._by_name[name] = parameter
        self._value_ids.add(id(parameter.value))

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._by_name.items():
            for field, tensor in tensors_of(parameter.value).items():
                yield (f"{name}:{field}" if field else name), tensor

    @property
    def sources(self) -> dict[str, TensorSpec]:
        return {name: spec for each in self.values() for name, spec in each.sources.items()}

    @torch.inference_mode()
    def check(self, weights: Weights) -> None:
        """Run the recipes that may refuse their values, and change nothing."""
        for slot in self._slots():
            if slot.recipe.may_refuse:
                slot.require_fit(slot.recipe.make(weights, None))

    @torch.inference_mode()
    def load(self, weights: Weights) -> None:
        for slot in self._slots():
            slot.fill(weights)

    def _slots(self) -> Iterator[Slot]:
        for parameter in self._by_name.values():
            yield from parameter.slots()


_Layout = set[tuple[str, torch.dtype, Sequence[int]]]


def _layout(weight: Weight) -> _Layout:
    return {(field, each.dtype, each.shape) for field, each in tensors_of(weight).items()}


def _describe(layout: _Layout) -> str:
    parts = sorted(f"{dtype} {field or 'values'} {list(shape)}" for field, dtype, shape in layout)
    return " and ".join(parts).replace("torch.", "") or "no such part"
