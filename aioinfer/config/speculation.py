"""`--speculative-config`, with vLLM's keys."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from aioinfer.config.fields import Count
from aioinfer.errors import ConfigError
from aioinfer.specs.messages import DraftSpec, Speculation

_NGRAM_NAMES = {"ngram", "ngram_gpu", "[ngram]"}
_SEPARATE_METHODS = "eagle3", "dflash", "dspark"
_METHODS = "ngram", "draft_model", "mtp", *_SEPARATE_METHODS
# These keys choose among vLLM's own implementations, and change no reply.
_IGNORED_KEYS = """
    attention_backend code_revision disable_logprobs disable_padded_drafter_batch
    draft_decode_context_parallel_size draft_enable_eplb draft_lm_head_quantization
    draft_load_config draft_sample_method draft_tensor_parallel_size dspark_draft_topk
    enable_adaptive_verification enforce_eager index_share_for_mtp_iteration kv_cache_dtype
    moe_backend parallel_drafting prefill_context_kv_only prefill_skip_draft_verification
    rejection_sample_method use_local_argmax_reduction"""
_DEFAULT_TOKENS = 5
# A step of up to this many tokens costs little more than reading the weights.
_CHEAP_TOKENS_GPU = 128
_CHEAP_TOKENS_CPU = 16
# What one more token adds to a step's time, as a fraction of the step.
_TOKEN_COST_GPU = 0.002
_TOKEN_COST_CPU = 0.125

_TokenCount = Annotated[int, Meta(ge=1, le=32)]
_DraftCount = Annotated[int, Meta(ge=0, le=32)]


class SpeculativeConfig(Struct, frozen=True, forbid_unknown_fields=True, repr_omit_defaults=True):
    method: str | None = None
    """If the method is None, the config.json of `model` decides it."""
    model: str | None = None
    """Set only if the drafter is a checkpoint of its own."""
    revision: str | None = None
    quantization: str | None = None
    max_model_len: Count | None = None
    num_speculative_tokens: _TokenCount | None = None
    """If None, a block drafter's whole block, and `_DEFAULT_TOKENS` for the others."""
    num_speculative_tokens_per_batch_size: tuple[tuple[Count, Count, _DraftCount], ...] | None = (
        None
    )
    """Ranges of batch sizes, each with its most drafts. A range lasts until the next begins."""
    prompt_lookup_min: _TokenCount | None = None
    prompt_lookup_max: _TokenCount = 16
    disable_by_batch_size: Count | None = None


def parse_speculative_config(stated: dict[str, Any]) -> SpeculativeConfig:
    """Check the keys, and reduce vLLM's many names for a method to one of `_METHODS`."""
    if stated.get("rejection_sample_method") == "synthetic":
        raise ConfigError(
            "--speculative-config is invalid: the rejection_sample_method synthetic accepts drafts "
            "at random, for benchmarks, and its replies are not the model's. Leave it out, and the "
            "keys that begin with synthetic."
        )
    stated = {key: value for key, value in stated.items() if key not in _IGNORED_KEYS.split()}
    try:
        flag = msgspec.convert(stated, SpeculativeConfig, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(SpeculativeConfig.__struct_fields__)
        raise ConfigError(f"--speculative-config is invalid: {error}. It takes {keys}.") from None
    named = {flag.method, flag.model} - {None}
    if named and named <= _NGRAM_NAMES:
        return replace(flag, method="ngram", model=None)
    if flag.method and flag.method.endswith("mtp"):
        return replace(flag, method="mtp")
    if flag.model and flag.method in (None, "draft_model", *_SEPARATE_METHODS):
        return flag
    if flag.method == "dspark":
        problem = "dspark needs a model. A DSpark module within the served checkpoint is not run"
    elif flag.method in ("draft_model", *_SEPARATE_METHODS):
        problem = f"{flag.method} needs a model"
    elif flag.method in _NGRAM_NAMES:
        problem = f"{flag.method} takes no model of its own"
    else:
        problem = f"its method must be one of {', '.join(_METHODS)}, and is {flag.method!r}"
    raise ConfigError(f"--speculative-config is invalid: {problem}.")


def speculation_limits(
    flag: SpeculativeConfig, on_gpu: bool, drafter: DraftSpec | None = None
) -> Speculation:
    """How many tokens the scheduler may draft, and for how many sequences, on this device."""
    step_tokens = _CHEAP_TOKENS_GPU if on_gpu else _CHEAP_TOKENS_CPU
    tokens = flag.num_speculative_tokens or _DEFAULT_TOKENS
    if drafter and drafter.block_drafts:
        tokens = min(flag.num_speculative_tokens or drafter.block_drafts, drafter.block_drafts)
    ranges = flag.num_speculative_tokens_per_batch_size or ()
    min_match = flag.prompt_lookup_min or min(3, flag.prompt_lookup_max)
    return Speculation(
        tokens=tokens,
        min_match=min_match,
        max_match=max(flag.prompt_lookup_max, min_match + tokens),
        step_tokens=max(step_tokens, tokens + 1),
        max_rows=flag.disable_by_batch_size or step_tokens,
        tokens_by_batch_size=tuple(sorted((first, limit) for first, _, limit in ranges)),
        token_cost=_TOKEN_COST_GPU if on_gpu else _TOKEN_COST_CPU,
        drafter=drafter,
    )
