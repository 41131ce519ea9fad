"""RoPE's settings: the frequencies that transformers makes of them, and the context they allow."""

import copy
import math
from typing import Any

import msgspec
from msgspec import Struct

from aioinfer.checkpoint.families.family import Positive, UnsupportedError
from aioinfer.checkpoint.files import one_line
from aioinfer.checkpoint.spec import RopeSpec
from aioinfer.config import Count

_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


class Rope(Struct):
    rope_type: str
    rope_theta: Positive
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: Positive | None = None

    def max_length(self, stated: int) -> int:
        """As vLLM has it, but for `dynamic`, whose frequencies change past the original length."""
        length: float = stated
        if self.rope_type == "yarn" and self.factor:
            length = (self.original_max_position_embeddings or stated) * self.factor
        elif self.rope_type == "linear" and self.factor:
            length *= self.factor
        if not 2 <= length <= 2**30:
            raise UnsupportedError(f"a context of {length:g} positions makes no sense")
        return int(length)


def read_rope(config: Any, parameters: dict[str, Any], head_dim: int, partial: bool) -> RopeSpec:
    """`partial` says whether the family's own code honours `partial_rotary_factor`."""
    rope = msgspec.convert(parameters, Rope)
    if rope.rope_type not in _TYPES:
        raise UnsupportedError(
            f"the RoPE type {rope.rope_type!r} is not one of {', '.join(_TYPES)}"
        )
    share = rope.partial_rotary_factor or 1.0
    pairs, odd = divmod(int(head_dim * share), 2)
    if share != 1 and (not partial or share > 1 or odd or not pairs):
        allowed = "it must leave whole pairs of a head" if partial else "this family has only 1"
        raise UnsupportedError(f"partial_rotary_factor is {share}, and {allowed}")
    if rope.rope_type in ("default", "dynamic"):
        # Linear scaling by 1 gives the same bits, and spares importing a model's code (seconds).
        parameters = parameters | {"rope_type": "linear", "factor": 1}
    config = copy.copy(config)
    config.rope_parameters = dict(parameters)

    frequencies, amplitude = _frequencies(config, pairs)
    if rope.rope_type != "longrope":
        return RopeSpec(frequencies=frequencies, amplitude=amplitude)
    short = rope.original_max_position_embeddings or config.max_position_embeddings
    return RopeSpec(
        frequencies=frequencies,
        amplitude=amplitude,
        long_frequencies=_frequencies(config, pairs, seq_len=short + 1)[0],
        long_after=short,
    )


def _frequencies(config: Any, pairs: int, **length: int) -> tuple[tuple[float, ...], float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    try:
        compute = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]]
        frequencies, amplitude = compute(config, **length)
        values = (*frequencies.tolist(), float(amplitude))
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"its RoPE settings are incomplete: {one_line(error)}") from error
    if len(values) != pairs + 1 or not all(0 < value < math.inf for value in values):
        raise UnsupportedError(f"its RoPE settings make no sense: {config.rope_parameters}")
    return values[:-1], values[-1]
