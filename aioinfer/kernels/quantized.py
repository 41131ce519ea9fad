"""The three layouts that quantized matrices are kept in, whatever the checkpoint's own was.

Like a dense weight, each stands for [outputs, inputs], or for [experts, outputs, inputs], and
has `len`, `weight[expert]` and `nbytes`. Their tensors are contiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

RUN = 32
"""The number of 4-bit codes in a run of four words. Rows are padded to whole runs."""
SCRATCH_BYTES = 256 << 20
"""The most bytes of a 4-bit weight that a large GPU step repacks or dequantizes at once."""


class Layout(NamedTuple):
    """All that the kernels know of a checkpoint's format."""

    kind: Literal["float8", "int4", "mxfp4", "nvfp4"]
    group: int | None = None
    """How many inputs share a scale, or None for a whole row."""
    float4_inputs: bool = False
    """Whether an NVFP4 checkpoint was calibrated for inputs that are rounded to 4 bits too."""


class _Tensors:
    __slots__ = ()

    def __getitem__(self, expert: int) -> Self:
        return self._with({name: each[expert] for name, each in tensors_of(self).items()})

    def __len__(self) -> int:
        return len(next(iter(tensors_of(self).values())))

    def to(self, device: torch.device) -> Self:
        return self._with({name: each.to(device) for name, each in tensors_of(self).items()})

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in tensors_of(self).values())

    def _with(self, tensors: dict[str, Tensor]) -> Self:
        return replace(self, **tensors)  # type: ignore[type-var]


@dataclass(frozen=True, slots=True)
class Float8(_Tensors):
    """The weight is `values * scales`, with each scale repeated over its group of inputs."""

    values: Tensor  # float8_e4m3fn [..., outputs, inputs]
    scales: Tensor  # float32 [..., outputs, groups], which are equally long


@dataclass(frozen=True, slots=True)
class Int4(_Tensors):
    """4-bit integer weights, as `pack_int4` makes them. Only kernels read the fields.

    Word t of a run has column 8 * i + 2 * t + h in nibble 4 * h + i. Those eight are what one
    thread gives a tensor core, and one shift and one mask make two of them 16-bit numbers.
    """

    words: Tensor  # int32 [..., outputs, 4 * runs]
    zeros: Tensor  # int32 [..., groups, outputs / 8], eight to a word
    scales: Tensor  # [..., groups, outputs], in the type they came in, and padded like the zeros
    order: Tensor | None  # int32 [..., columns]
    columns: int


@dataclass(frozen=True, slots=True)
class Float4(_Tensors):
    """FP4 weights from `pack_float4`: e2m1 codes in `Int4`'s order, and a scale byte per group.

    MXFP4's bytes are exponents of two (e8m0). NVFP4's are e4m3, and each row has a further scale.
    """

    words: Tensor  # int32 [..., outputs, 4 * runs]
    scales: Tensor  # int32 [..., groups / 4, outputs], with four groups' bytes in a word
    row_scales: Tensor | None  # float32 [..., outputs], for NVFP4
    columns: int
    group: int
    input_scale: Tensor | None = None  # float32 [1]
    """The global scale of inputs that are rounded to NVFP4. It is None if the checkpoint was not
    calibrated for that, or if `row_scales` are not all equal."""


Quantized = Float8 | Int4 | Float4
Weight = Tensor | Quantized


class ExpertWeights(NamedTuple):
    """A layer's experts, stacked. An activation with no gate has only `size` rows of `gate_up`."""

    gate_up: Weight  # [experts, 2 * size, hidden], gates first
    down: Weight  # [experts, hidden, size]
    gate_up_bias: Tensor | None = None  # [experts, 2 * size]
    down_bias: Tensor | None = None  # [experts, hidden]


def pack_int4(codes: Tensor, zeros: Tensor, scales: Tensor, order: Tensor | None) -> Int4:
    """Column i of `(codes - zeros) * scales` multiplies input `order[i]`, or else input i.

    `codes` is uint8 [outputs, columns], from 0 to 15. `zeros`, likewise, and `scales` are
    [outputs, groups]. Groups are equally long runs of columns. `order` may repeat an input.
    """
    outputs, columns = codes.shape
    if zeros.shape != scales.shape or len(scales) != outputs or columns % scales.shape[1]:
        raise ValueError(
            f"Zeros {list(zeros.shape)} and scales {list(scales.shape)} do not cut "
            f"codes {list(codes.shape)} into equal groups."
        )
    return Int4(
        words=_pack_runs(codes),
        zeros=_pack(F.pad(zeros.T.to(torch.uint8), (0, -outputs % 8))),
        scales=F.pad(scales.T, (0, -outputs % 8)).contiguous(),
        order=None if order is None else order.to(codes.device, torch.int32).contiguous(),
        columns=columns,
    )


def pack_float4(
    codes: Tensor, scales: Tensor, row_scales: Tensor | None, input_scale: float | None = None
) -> Float4:
    """`codes` is uint8 [outputs, columns], and `scales` has the bytes of [outputs, groups].

    A group's length is a power of two, up to 32. `row_scales` [outputs] makes it NVFP4.
    """
    (outputs, columns) = codes.shape
    groups = scales.shape[1]
    if len(scales) != outputs or columns % groups or RUN % (columns // groups):
        raise ValueError(
            f"Scales {list(scales.shape)} do not cut codes {list(codes.shape)} into equal groups "
            f"that divide {RUN}."
        )
    padded = F.pad(scales.view(torch.uint8), (0, -groups % 4))
    return Float4(
        words=_pack_runs(codes),
        scales=padded.flatten().view(torch.int32).view(outputs, -1).T.contiguous(),
        row_scales=None if row_scales is None else row_scales.float().contiguous(),
        columns=columns,
        group=columns // groups,
        input_scale=(
            None if input_scale is None else codes.new_full((1,), input_scale, dtype=torch.float32)
        ),
    )


def stack_experts(weights: Sequence[Weight]) -> Weight:
    first = weights[0]
    if isinstance(first, Tensor):
        return torch.stack([each for each in weights if isinstance(each, Tensor)])
    parts = [tensors_of(each) for each in weights]
    if any(each.keys() != parts[0].keys() for each in parts):
        raise ValueError("Either all of a layer's experts reorder their inputs, or none does.")
    return first._with({name: torch.stack([each[name] for each in parts]) for name in parts[0]})


def empty_stack(like: Weight, count: int) -> Weight:
    """Room for `count` experts that are laid out like one weight."""
    stacks = {name: x.new_empty((count, *x.shape)) for name, x in tensors_of(like).items()}
    return stacks[""] if isinstance(like, Tensor) else like._with(stacks)


def dequantize(weight: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    """The dense weight. If an order repeats inputs, as many columns of zeros follow the last."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    if isinstance(weight, Float8):
        groups = weight.values.float().reshape(*weight.scales.shape, -1)
        return groups.mul_(weight.scales[..., None]).flatten(-2).to(dtype)
    codes = _unpack_runs(weight.words)[..., : weight.columns]
    if isinstance(weight, Float4):
        return _dequantize_float4(codes, weight).to(dtype)

    zeros, scales = (
        each.mT[..., : codes.shape[-2], :, None] for each in (_unpack(weight.zeros), weight.scales)
    )
    dense = codes.float().reshape(*scales.shape[:-1], -1).sub_(zeros).mul_(scales).flatten(-2)
    if weight.order is not None:
        inputs = weight.order.long()[..., None, :].expand_as(dense)
        dense = torch.zeros_like(dense).scatter_add_(-1, inputs, dense)
    return dense.to(dtype)


def _dequantize_float4(codes: Tensor, weight: Float4) -> Tensor:
    # In float16's highest bits, an e2m1 number is 2 ** 14 times too small.
    wide = codes.short()
    values = ((wide & 7) << 9 | (wide & 8) << 12).view(torch.float16).float().mul_(2**14)
    stored = weight.scales.mT.flatten().view(torch.uint8).view(*codes.shape[:-1], -1)
    stored = stored[..., : weight.columns // weight.group]
    if weight.row_scales is None:
        scales = stored.view(torch.float8_e8m0fnu).float()
    else:
        scales = stored.view(torch.float8_e4m3fn).float() * weight.row_scales[..., None]
    return values.reshape(*scales.shape, -1).mul_(scales[..., None]).flatten(-2)


def _pack_runs(codes: Tensor) -> Tensor:
    runs = F.pad(codes, (0, -codes.shape[1] % RUN)).view(len(codes), -1, 4, 4, 2)
    return _pack(runs.permute(0, 1, 3, 4, 2).reshape(len(codes), -1))


def _unpack_runs(words: Tensor) -> Tensor:
    runs: Tensor = _unpack(words).unflatten(-1, (-1, 4, 2, 4)).movedim(-1, -3)
    return runs.flatten(-4)


def _pack(nibbles: Tensor) -> Tensor:
    pairs = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return pairs.flatten().view(torch.int32).view(len(nibbles), -1)


def _unpack(words: Tensor) -> Tensor:
    pairs = words.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def tensors_of(weight: Any) -> dict[str, Tensor]:
    """A quantized weight's tensors by field, or a dense weight under the empty name."""
    if isinstance(weight, Tensor):
        return {"": weight}
    values = {field.name: getattr(weight, field.name) for field in fields(weight)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}
