"""gpt-oss as OpenAI publishes it: stacked experts in MXFP4, and everything else in 16 bits."""

from collections.abc import Collection
from typing import Any, Literal

import msgspec
from msgspec import Struct
from torch import Tensor

from aioinfer.checkpoint.tensors import TensorSpec
from aioinfer.quantization.format import Stated, StoredMatrix, one_of
from aioinfer.quantization.fp4 import Fp4Format


class _Config(Struct):
    modules_to_not_convert: list[str] | None = None


def parse(settings: Any) -> Stated:
    config = msgspec.convert(settings, _Config)
    return Stated(Mxfp4(), config.modules_to_not_convert or [], only=["experts"])


class Mxfp4(Fp4Format, frozen=True, kw_only=True):
    """MXFP4 experts are stored [outputs, inputs], although gpt-oss transposes its 16-bit ones."""

    group: Literal[32] = 32

    def tensors(self, matrix: StoredMatrix, stored: Collection[str]) -> dict[str, TensorSpec]:
        if matrix.key("weight") in stored:
            return {}
        grid = (matrix.outputs, self.group_count(matrix.inputs))
        return {
            "blocks": one_of(("U8",), (*grid, self.group // 2)),
            "scales": one_of(("U8", "F8_E8M0"), grid),
        }

    def read(self, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors["blocks"].flatten(1), tensors["scales"]
