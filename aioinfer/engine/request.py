"""The requests that the engine takes, and the outputs that it returns."""

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import ClassVar, Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from aioinfer.base.fairness import CLIENT, Client
from aioinfer.engine.meter import METER, Meter
from aioinfer.engine.sequence import FinishReason
from aioinfer.errors import ContextLengthError, RequestError
from aioinfer.multimodal.crops import MediaSpan, distinct_crops
from aioinfer.specs.messages import MAX_BAD_WORD_TOKENS, Logprob, SamplingParams
from aioinfer.text.chat import Tool
from aioinfer.text.events import Event, Text, merged
from aioinfer.text.grammar import Grammar, Matcher, Output, ThinkingBudget
from aioinfer.text.parser import Parser
from aioinfer.text.stops import StopFinder

# Bounds on the memory that one request can take.
MAX_CHOICES = 2048
MAX_PROMPT_TOKENS = 1 << 22
MAX_LOGPROBS = 1 << 23
_MAX_NARROW_LOGPROBS = 1024  # alternatives for a token

REQUEST_ID = ContextVar("request_id", default="")
"""The server sets this in each request's task, so that /abort_requests can name the request."""

_TIKTOKEN_HINT = (
    " LangChain's OpenAIEmbeddings sends tiktoken's ids, unless it is given "
    "`check_embedding_ctx_length=False`."
)


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """The constraints on a reply: structured output, tool calls and reasoning."""

    output: Output | None = None
    output_field: str = "response_format"
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tool: str | None = None
    """The tool that `tool_choice` names, which must be called exactly once."""
    allowed: Sequence[str] | None = None
    """The tools that may be called. The others stay in the prompt, which keeps it cacheable."""
    parallel_calls: bool = True
    thinking_token_budget: int | None = None
    """After this many tokens of reasoning, the model is forced to end its reasoning."""
    enable_thinking: bool | None = None
    """The value that the chat template was given, if any."""
    prefill: str = ""
    """The text of a last message that the reply continues."""

    def callable_tools(self) -> Sequence[Tool]:
        by_name = {tool.name: tool for tool in self.tools}
        if len(by_name) < len(self.tools):
            raise RequestError("Two of `tools` have the same name.", "tools")
        names = self.allowed if self.only_tool is None else [self.only_tool]
        for name in names or ():
            if name not in by_name:
                message = f"`tool_choice` names {name[:200]!r}, which is not in `tools`."
                raise RequestError(message, "tool_choice")
        tools = self.tools if names is None else [by_name[name] for name in dict.fromkeys(names)]
        if self.tool_choice == "required" and not tools:
            message = "`tool_choice` requires a call, and there are no `tools` for it."
            raise RequestError(message, "tool_choice")
        return () if self.tool_choice == "none" else tools


class Request(Struct, frozen=True, kw_only=True):
    prompts: list[list[int]]
    media: tuple[MediaSpan, ...] = ()
    """The prompt's images, in order. A request with images has only one prompt."""
    n: int = 1
    """Choices for each prompt."""
    max_tokens: int | None = None
    """Lowered to what fits after the prompt. None means the model's default, or all that fits."""
    sampling: SamplingParams = SamplingParams()
    allowed_token_ids: Collection[int] = ()
    seed: int | None = None
    seeds: Sequence[int] = ()
    """A seed for each prompt, in place of those that the engine draws if `seed` is None."""
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    include_stop: bool = False
    skip_special_tokens: bool = True
    output_spec: OutputSpec | None = None
    """The source of `grammar`, `thinking_budget` and `parser`, from which a replica makes them."""
    grammar: Grammar | None = None
    thinking_budget: ThinkingBudget | None = None
    parser: Callable[[StopFinder | None], Parser] | None = None
    is_chat: bool = False
    adapter: str | None = None
    priority: int = 0
    cache_salt: str = ""
    client: Client = field(default_factory=CLIENT.get)
    meter: Meter | None = field(default_factory=METER.get)
    id: str = field(default_factory=REQUEST_ID.get)
    prompt_field: str = "prompt"
    """The name of the API's field that holds the prompts, for error messages."""

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts)) * self.n

    @property
    def media_bytes(self) -> int:
        return sum(len(crop.inputs) for crop in distinct_crops(self.media))

    @property
    def num_wide_logprobs(self) -> int:
        """The most logprobs in the reply, if it lists much of the vocabulary, and otherwise 0."""
        params = self.sampling
        is_wide = max(params.logprobs or 0, params.prompt_logprobs or 0) > _MAX_NARROW_LOGPROBS
        return min(self._max_num_logprobs(MAX_LOGPROBS), MAX_LOGPROBS) if is_wide else 0

    def portable(self) -> Self:
        """A copy without the fields that cannot be sent to another process as JSON."""
        return replace(self, media=(), grammar=None, thinking_budget=None, parser=None, meter=None)

    def new_matcher(self) -> Matcher | None:
        is_limited = self.grammar or self.thinking_budget
        return Matcher(self.grammar, self.thinking_budget) if is_limited else None

    def check(self, vocab_size: int, max_length: int) -> None:
        """Raise for anything that would fail in a step, or could never finish."""
        field = self.prompt_field
        params = self.sampling
        check_choices(self.choices, field)
        if self.max_tokens is not None and params.min_tokens > self.max_tokens:
            raise RequestError("`min_tokens` is more than `max_tokens`.", "min_tokens")
        reply = 0 if self.max_tokens == 0 else max(1, params.min_tokens)
        for prompt in self.prompts:
            if not prompt:
                raise RequestError("A prompt is empty.", field)
            if len(prompt) + reply > max_length:
                excess = f"the request needs {len(prompt)} for its prompt and {reply} for the reply"
                raise ContextLengthError(max_length, excess, field)
        if self.grammar is not None and (params.min_tokens or self.allowed_token_ids):
            name = "min_tokens" if params.min_tokens else "allowed_token_ids"
            raise RequestError(f"`{name}` could leave a grammar no token to draw.", name)
        if self.thinking_budget is not None and self.allowed_token_ids:
            message = "`allowed_token_ids` could leave no token with which to end the thought."
            raise RequestError(message, "allowed_token_ids")
        check_size(self.prompt_tokens, MAX_PROMPT_TOKENS, "prompt tokens (times `n`)", field)
        check_size(
            self._max_num_logprobs(max_length),
            MAX_LOGPROBS,
            "log-probabilities (`max_tokens` lowers that)",
            "logprobs",
        )
        for prompt in self.prompts:
            check_token_ids(prompt, vocab_size, field)
        check_token_ids(self.stop_token_ids, vocab_size, "stop_token_ids")
        check_token_ids(params.biases, vocab_size, "logit_bias")
        check_token_ids(self.allowed_token_ids, vocab_size, "allowed_token_ids")
        check_token_ids(params.logprob_token_ids, vocab_size, "logprob_token_ids")
        if params.bad_words:
            self._check_bad_words(vocab_size)

    def _check_bad_words(self, vocab_size: int) -> None:
        words = self.sampling.bad_words
        tokens = list(chain.from_iterable(words))
        check_size(len(tokens), MAX_BAD_WORD_TOKENS, "banned tokens", "bad_words")
        check_token_ids(tokens, vocab_size, "bad_words")
        always_banned = {word[0] for word in words if len(word) == 1}
        if self.allowed_token_ids and always_banned.issuperset(self.allowed_token_ids):
            raise RequestError("`bad_words` bans every one of `allowed_token_ids`.", "bad_words")

    def _max_num_logprobs(self, max_length: int) -> int:
        params = self.sampling
        total = 0
        if params.logprobs is not None:
            max_tokens = max_length if self.max_tokens is None else min(self.max_tokens, max_length)
            total += (params.logprobs + 1) * self.choices * max_tokens
        if params.prompt_logprobs is not None:
            total += (params.prompt_logprobs + 1) * self.prompt_tokens
        return total


class PoolingRequest(Struct, frozen=True, kw_only=True):
    prompts: list[list[int]]
    media: Sequence[tuple[MediaSpan, ...]] = ()
    """Each prompt's images, in order. May be empty if no prompt has any."""
    second_segments: Sequence[int] = ()
    """For a cross-encoder: the position at which each prompt's second text starts."""
    adapter: str | None = None
    priority: int = 0
    cache_salt: str = ""
    client: Client = field(default_factory=CLIENT.get)
    id: str = field(default_factory=REQUEST_ID.get)
    prompt_field: str = "input"
    num_wide_logprobs: ClassVar[int] = 0

    @property
    def choices(self) -> int:
        return len(self.prompts)

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def media_bytes(self) -> int:
        crops = distinct_crops(span for spans in self.media for span in spans)
        return sum(len(crop.inputs) for crop in crops)

    def check(self, vocab_size: int, max_length: int) -> None:
        field = self.prompt_field
        check_choices(len(self.prompts), field)
        check_size(self.prompt_tokens, MAX_PROMPT_TOKENS, "tokens", field)
        for index, prompt in enumerate(self.prompts):
            if not prompt:
                raise RequestError(f"Input {index} is empty.", field)
            check_token_ids(prompt, vocab_size, field, hint=_TIKTOKEN_HINT)
            if len(prompt) > max_length:
                cure = "Shorten it, or set `truncate_prompt_tokens` to -1"
                raise ContextLengthError(
                    max_length, f"input {index} has {len(prompt)}", field, cure
                )


class Handover(Struct, frozen=True, array_like=True):
    """What a replica needs beside the request, to give the same output or to continue it."""

    max_length: int
    seeds: Sequence[int] = ()
    """A seed for each prompt, if the request has no seed."""
    replies: Sequence[list[int] | None] = ()
    """Each choice's output tokens so far, or None if it has finished. Empty for a new request."""
    is_suspect: bool = False
    """The request is suspected of making ranks fail, and must run alone at first."""


def check_choices(choices: int, field: str) -> None:
    check_size(choices, MAX_CHOICES, "results (prompts times `n`)", field)


def check_size(size: int, limit: int, what: str, field: str) -> None:
    if size > limit:
        raise RequestError(
            f"The request asks for {size:,} {what}, and the limit is {limit:,}. Split it.", field
        )


def check_token_ids(tokens: Collection[int], vocab_size: int, field: str, hint: str = "") -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"`{field}` has token id {token}, and this model's are 0 to {vocab_size - 1}."
                + hint,
                field,
            )


class WeightVersionSpan(Struct, frozen=True, gc=False):
    """A choice's output tokens from `start` up to `end` came from the weights with this label."""

    version: str
    start: int
    end: int


class Delta(Struct, array_like=True, gc=False):
    """What one choice has produced since its last delta."""

    index: int
    """The choice's index. All choices of the first prompt come before those of the second."""
    text: str
    tokens: list[int]
    is_first: bool
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or stop token of the request that ended the choice."""
    logprobs: Sequence[Logprob] = ()
    """A logprob for each of `tokens`, if the request asked for them."""
    prompt_logprobs: Sequence[Logprob] = ()
    """In the first delta, a logprob for each prompt token but the first, if asked for."""
    events: list[Event] | None = None
    """The text split into content, reasoning and tool calls, if the request has a parser."""
    text_tokens: Sequence[int] | None = None
    """With a parser, the indices of the content's tokens: no reasoning, tool call or marker."""
    called: bool = False
    """The choice finished by itself with complete tool calls, so its reason is `tool_calls`."""
    thought: int = 0
    """How many of all the choice's tokens so far were reasoning."""
    weight_versions: Sequence[WeightVersionSpan] = ()
    """In the last delta, the versions of the weights that made all of the choice's tokens."""
    cached_tokens: int = 0
    """In the last delta, the prompt's tokens that the prefix cache held."""

    @property
    def parts(self) -> list[Event]:
        """The delta as events, whether or not the request has a parser."""
        if self.events is not None:
            return self.events
        return [Text(self.text)] if self.text else []

    @staticmethod
    def join(deltas: "list[Delta]") -> "Delta":
        events = text_tokens = None
        if deltas[0].events is not None:
            events = merged(event for delta in deltas for event in delta.parts)
            starts = accumulate((len(delta.tokens) for delta in deltas), initial=0)
            pairs = zip(deltas, starts, strict=False)
            text_tokens = [start + at for delta, start in pairs for at in delta.text_tokens or ()]
        return replace(
            deltas[-1],
            text="".join(delta.text for delta in deltas),
            tokens=list(chain.from_iterable(delta.tokens for delta in deltas)),
            is_first=deltas[0].is_first,
            logprobs=list(chain.from_iterable(delta.logprobs for delta in deltas)),
            prompt_logprobs=deltas[0].prompt_logprobs,
            events=events,
            text_tokens=text_tokens,
        )

    @staticmethod
    def join_by_choice(deltas: "list[Delta]") -> "list[Delta]":
        runs: dict[int, list[Delta]] = {}
        for delta in deltas:
            runs.setdefault(delta.index, []).append(delta)
        return [run[0] if len(run) == 1 else Delta.join(run) for run in runs.values()]


class Usage(Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
