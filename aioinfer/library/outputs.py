"""The results of `LLM`'s calls, in vLLM's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from aioinfer.engine.request import WeightVersionSpan
from aioinfer.library.params import LoRARequest

T = TypeVar("T")


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    """1 for the likeliest token. None for a token that only `logprob_token_ids` listed."""
    decoded_token: str | None = None


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    """The text as the model wrote it. Reasoning and tool calls are not parsed."""
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    """For each token: itself, and then its alternatives. None unless they were asked for."""
    finish_reason: str | None = None
    """`stop`, `length`, or `abort` if another thread put the model to sleep."""
    stop_reason: int | str | None = None
    """The stop string or the one of `stop_token_ids` that ended the reply."""
    lora_request: LoRARequest | None = None
    weight_versions: Sequence[WeightVersionSpan] = ()
    """Which version of the weights made which of the tokens."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    """None for a prompt of token ids. For a chat, the text that the template rendered."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """For each token of the prompt. The first entry is None, since nothing predicts that token."""
    outputs: list[CompletionOutput]
    finished: bool = True
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0
    metrics: None = None
    """Always None, as it is by default in vLLM."""


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    __slots__ = ()


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    __slots__ = ()


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    __slots__ = ()
