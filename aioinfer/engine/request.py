"""What a caller asks of the engine, and what it gets back."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from aioinfer.engine.sequence import FinishReason
from aioinfer.errors import ContextLengthError, RequestError
from aioinfer.messages import Sampling


class Request(Struct, frozen=True, kw_only=True):
    prompts: list[list[int]]
    n: int = 1
    """Choices for each prompt."""
    max_tokens: int | None = None
    """None allows as many as fit."""
    sampling: Sampling = Sampling()
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    include_stop: bool = False
    skip_special_tokens: bool = True
    priority: int = 0
    cache_salt: str = ""
    prompt_field: str = "prompt"
    """What the caller calls the prompts, for errors to name."""

    def check(self, vocab_size: int, max_length: int) -> None:
        """Refuse here all that would fail in a step, or could never finish."""
        for prompt in self.prompts:
            if not prompt:
                raise RequestError("A prompt is empty.", self.prompt_field)
            reply = 1 if self.max_tokens is None else self.max_tokens
            if len(prompt) + reply > max_length:
                excess = f"the request needs {len(prompt)} for its prompt and {reply} for the reply"
                raise ContextLengthError(max_length, excess, self.prompt_field)
            check_token_ids(prompt, vocab_size, self.prompt_field)
        check_token_ids(self.stop_token_ids, vocab_size, "stop_token_ids")


def check_token_ids(tokens: Collection[int], vocab_size: int, field: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"`{field}` has token id {token}, and this model's are 0 to {vocab_size - 1}.",
                field,
            )


class Delta(Struct, gc=False):
    """What one choice has produced since its last delta."""

    index: int
    """Counts through the first prompt's choices, then the second's."""
    text: str
    tokens: list[int]
    is_first: bool
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The request's stop string or stop token that ended it."""

    @staticmethod
    def join(deltas: "list[Delta]") -> "Delta":
        return replace(
            deltas[-1],
            text="".join(delta.text for delta in deltas),
            tokens=[token for delta in deltas for token in delta.tokens],
            is_first=deltas[0].is_first,
        )


class Usage(Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
