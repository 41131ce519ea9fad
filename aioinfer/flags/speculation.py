"""`--speculative-config`, with vLLM's keys."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from aioinfer.config import Config, Count
from aioinfer.errors import ConfigError
from aioinfer.messages import Speculation

_NGRAM = {"ngram", "ngram_gpu", "[ngram]"}
# Up to so many tokens, a step costs little more than reading the weights.
_CHEAP_TOKENS_GPU, _CHEAP_TOKENS_CPU = 128, 16

_Small = Annotated[int, Meta(ge=1, le=32)]


class _Flag(Struct, forbid_unknown_fields=True):
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: _Small = 5
    prompt_lookup_min: _Small = 3
    prompt_lookup_max: _Small = 16
    disable_by_batch_size: Count | None = None


def read_speculation(config: Config, on_gpu: bool) -> Speculation | None:
    if not config.speculative_config:
        return None
    stated = {key: value for key, value in config.speculative_config.items() if value is not None}
    named = {str(stated[key]) for key in ("method", "model") if key in stated}
    if not named or named - _NGRAM:
        raise ConfigError(
            '--speculative-config needs {"method": "ngram"}, which drafts from the prompt. Draft '
            "models are not supported."
        )
    try:
        flag = msgspec.convert(stated, _Flag, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(_Flag.__struct_fields__)
        raise ConfigError(f"--speculative-config is invalid: {error}. It takes {keys}.") from None
    step_tokens = _CHEAP_TOKENS_GPU if on_gpu else _CHEAP_TOKENS_CPU
    tokens, least = flag.num_speculative_tokens, flag.prompt_lookup_min
    if "prompt_lookup_min" not in stated:
        least = min(least, flag.prompt_lookup_max)
    return Speculation(
        tokens=tokens,
        least_match=least,
        longest_match=max(flag.prompt_lookup_max, least + tokens),
        step_tokens=max(step_tokens, tokens + 1),
        most_rows=flag.disable_by_batch_size or step_tokens,
    )
