"""The parameters of `LLM`'s calls, with vLLM's names and defaults. A call checks their values."""

import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self


@dataclass(slots=True, kw_only=True)
class StructuredOutputsParams:
    """Binds a reply to one of a JSON Schema, a regex, a list of choices, a grammar, or any JSON."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    # As over HTTP, a call refuses these unless they ask for nothing.
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    """How replies are sampled. Each field means what the HTTP API's field of that name does."""

    n: int = 1
    max_tokens: int | None = 16
    """None means all that fit."""
    min_tokens: int = 0

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None

    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False

    logprobs: int | None = None
    """The alternatives to list beside each sampled token. -1 lists the whole vocabulary."""
    logprob_token_ids: list[int] | None = None
    """The alternatives to list, in place of the likeliest."""
    prompt_logprobs: int | None = None

    truncate_prompt_tokens: int | None = None
    detokenize: bool = True
    """If false, the outputs have token ids and no text."""
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    """No effect, as in vLLM with a fast tokenizer."""

    def clone(self) -> Self:
        return copy.deepcopy(self)


@dataclass(slots=True, kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    """Keep this many of an embedding's first values."""
    use_activation: bool | None = None
    """Whether to normalize an embedding, or turn logits into scores. None is the model's choice."""


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """An adapter for a call. The first call with this id and path loads it."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    """A folder or a Hub name. Without one, `lora_name` names an adapter of `lora_modules`."""
    _: KW_ONLY
    base_model_name: str | None = None
    load_inplace: bool = False
    """Read the folder again at each call, since a trainer has saved new weights there."""
