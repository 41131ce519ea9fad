"""`--speculative-config`, with vLLM's keys."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from aioinfer.config.fields import Count
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError
from aioinfer.specs.messages import DraftSpec, Speculation

_NGRAM = {"ngram", "ngram_gpu", "[ngram]"}
_METHODS = "ngram", "draft_model", "mtp", "eagle3"
# These choose among vLLM's own implementations, and change no reply.
_IGNORED = """
    attention_backend code_revision disable_logprobs disable_padded_drafter_batch enforce_eager
    draft_sample_method draft_tensor_parallel_size moe_backend use_local_argmax_reduction"""
# Up to so many tokens, a step costs little more than reading the weights.
_CHEAP_TOKENS_GPU, _CHEAP_TOKENS_CPU = 128, 16
_TOKEN_COST_GPU, _TOKEN_COST_CPU = 0.002, 0.125

_Small = Annotated[int, Meta(ge=1, le=32)]


class SpeculationFlag(Struct, frozen=True, forbid_unknown_fields=True):
    method: str | None = None
    """Without one, the config of `model` says what it is."""
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    max_model_len: Count | None = None
    num_speculative_tokens: _Small = 5
    prompt_lookup_min: _Small | None = None
    prompt_lookup_max: _Small = 16
    disable_by_batch_size: Count | None = None


def read_speculation_flag(config: ModelConfig) -> SpeculationFlag | None:
    """It has a `model` only if the drafter is a checkpoint of its own."""
    if not config.speculative_config:
        return None
    stated = {
        key: value
        for key, value in config.speculative_config.items()
        if value is not None and key not in _IGNORED.split()
    }
    try:
        flag = msgspec.convert(stated, SpeculationFlag, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(SpeculationFlag.__struct_fields__)
        raise ConfigError(f"--speculative-config is invalid: {error}. It takes {keys}.") from None
    named = {flag.method, flag.model} - {None}
    if named and named <= _NGRAM:
        return replace(flag, method="ngram", model=None)
    if flag.method and flag.method.endswith("mtp") and flag.model in (None, config.model):
        return replace(flag, method="mtp", model=None)
    if flag.model and flag.method in (None, "draft_model", "eagle3"):
        return flag
    if flag.method in ("draft_model", "eagle3"):
        problem = f"{flag.method} needs a model"
    elif flag.method in _NGRAM or (flag.method or "").endswith("mtp"):
        problem = f"{flag.method} takes no model of its own"
    else:
        problem = f"its method must be one of {', '.join(_METHODS)}"
    raise ConfigError(f"--speculative-config is invalid: {problem}.")


def read_speculation(
    config: ModelConfig, on_gpu: bool, drafter: DraftSpec | None = None
) -> Speculation | None:
    if (flag := read_speculation_flag(config)) is None:
        return None
    step_tokens = _CHEAP_TOKENS_GPU if on_gpu else _CHEAP_TOKENS_CPU
    tokens = flag.num_speculative_tokens
    least = flag.prompt_lookup_min or min(3, flag.prompt_lookup_max)
    return Speculation(
        tokens=tokens,
        min_match=least,
        max_match=max(flag.prompt_lookup_max, least + tokens),
        step_tokens=max(step_tokens, tokens + 1),
        max_rows=flag.disable_by_batch_size or step_tokens,
        token_cost=_TOKEN_COST_GPU if on_gpu else _TOKEN_COST_CPU,
        drafter=drafter,
    )
