"""AutoGPTQ's and GPTQModel's layout, which packs eight inputs in a word."""

from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.tensors import TensorSpec
from aioinfer.quantization.format import (
    HEAD,
    SCALES,
    Piece,
    Stated,
    StoredMatrix,
    Upload,
    one_of,
    require,
    window,
)
from aioinfer.quantization.int4 import GroupSize, Int4Format, group_of


class _Config(Struct):
    bits: int
    group_size: GroupSize = 128
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    dynamic: dict[str, Any] | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None


def parse(settings: Any) -> Stated:
    config = msgspec.convert(settings, _Config)
    usual = _format_of(config)
    skip = []
    named = []
    for pattern, changes in (config.dynamic or {}).items():
        if pattern.startswith("-:"):
            skip.append(f"re:{pattern[2:]}")
            continue
        own = msgspec.convert(settings | msgspec.convert(changes, dict[str, Any]), _Config)
        named.append((_format_of(own, f" for {pattern!r}"), [f"re:{pattern.removeprefix('+:')}"]))
    if config.lm_head:
        named.append((usual, [HEAD]))
    else:
        skip.append(HEAD)
    blocks = config.modules_in_block_to_quantize
    return Stated(usual, skip, [name for run in blocks for name in run] if blocks else None, named)


def _format_of(config: _Config, place: str = "") -> "Gptq":
    layout = config.checkpoint_format or config.format or "gptq"
    require(f"bits{place}", config.bits, 4)
    require("checkpoint_format", layout, "gptq", "gptq_v2")
    require("is_marlin_format", config.is_marlin_format, False)
    require("pack_dtype", config.pack_dtype, "int32")
    group = group_of(config.group_size)
    act_order = config.desc_act and not config.static_groups and group is not None
    return Gptq(group=group, act_order=act_order, v2=layout == "gptq_v2")


class Gptq(Int4Format, frozen=True, kw_only=True):
    v2: bool = False
    """GPTQ v2 stores zero points as they are. v1 stores each minus 1, borrowing across nibbles."""

    def tensors(self, matrix: StoredMatrix, stored: Collection[str]) -> dict[str, TensorSpec]:
        if matrix.key("weight") in stored:
            return {}
        groups = self.group_count(matrix.inputs)
        tensors = {
            "qweight": one_of(("I32",), (matrix.inputs // 8, matrix.outputs)),
            "scales": one_of(SCALES, (groups, matrix.outputs)),
            "qzeros": one_of(("I32",), (groups, matrix.outputs // 8)),
        }
        if self.act_order or not stored or matrix.key(self.ORDER) in stored:
            tensors[self.ORDER] = one_of(("I32", "I64"), (matrix.inputs,))
        return tensors

    def read(self, piece: Piece, columns: range, upload: Upload) -> tuple[Tensor, Tensor, Tensor]:
        _, tensors, rows = piece
        zeros = tensors["qzeros"] if self.v2 else tensors["qzeros"] + 0x11111111
        return (
            self.unpack(tensors["qweight"].T[window(rows)], columns, upload),
            self.unpack(zeros, rows, upload).T,
            upload(tensors["scales"][:, window(rows)]).T,
        )
