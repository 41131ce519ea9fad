"""POST /inference/v1/generate: token ids in, and token ids out."""

import time
from collections.abc import Sequence
from typing import Annotated, Literal

from aiohttp import web
from msgspec import UNSET, Meta, Raw, Struct, UnsetType
from msgspec.structs import replace

from aioinfer.api.completions import CompletionRequest, prepare
from aioinfer.api.options import (
    Count,
    CountOrAll,
    Fraction,
    Prompts,
    RepetitionPenalty,
    StreamOptions,
    Temperature,
)
from aioinfer.api.unsupported import Extensions, Refused, refuse_unsupported
from aioinfer.app.assembly import Model
from aioinfer.engine.request import Delta, WeightVersionSpan
from aioinfer.http.completions.reply import Reply, send_reply
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.core.logprobs import ChatLogprobs, LogprobWriter
from aioinfer.specs.messages import Logprob

_ID_PREFIX = "generate-tokens"


class TokenSampling(CompletionRequest, kw_only=True):
    """vLLM's `SamplingParams`, which are the fields of /v1/completions."""

    prompt: Prompts = ""
    max_tokens: Count | None = None
    # vLLM's clients leave out a field that has its default. generation_config.json must not fill
    # it in, or rollouts would come from another distribution than the trainer assumes.
    temperature: Temperature | None = 1.0
    top_p: Fraction | None = 1.0
    top_k: CountOrAll | None = 0
    min_p: Fraction | None = 0.0
    repetition_penalty: RepetitionPenalty | None = 1.0

    extra_args: Refused = None
    prompt_logprob_token_ids: Refused = None
    trace_decode_token_ids: Refused = None


class TokensRequest(Extensions, kw_only=True):
    token_ids: Annotated[list[int], Meta(min_length=1)]
    sampling_params: TokenSampling
    model: str | None = None
    output_mode: Literal["tokens", "text"] = "tokens"
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    features: Refused = None
    content_parts: Refused = None


class TokenIdLogprob(Struct, gc=False):
    token_id: int
    logprob: float
    rank: int


class SampledLogprob(TokenIdLogprob, gc=False):
    top_logprobs: list[TokenIdLogprob]
    """The sampled token, and then the likeliest others."""


class TokenIdLogprobs(Struct):
    content: list[SampledLogprob]


class TokensChoice(Struct, gc=False):
    index: int
    token_ids: list[int]
    logprobs: TokenIdLogprobs | None
    """With `output_mode: "text"`, these are in the shape of a chat completion's."""
    finish_reason: str | None
    stop_reason: str | int | None
    weight_versions: Sequence[WeightVersionSpan] | None
    text: str | UnsetType = UNSET


class _TextChoice(TokensChoice, gc=False):
    logprobs: ChatLogprobs | None  # type: ignore[assignment]  # a schema has one struct to a field


class TokensReply(Reply[TokensChoice], kw_only=True):
    request_id: str
    output_mode: Literal["tokens", "text"]


class _TokensFormat:
    """The `ReplyFormat` of this route."""

    id_prefix = _ID_PREFIX
    whole_object = chunk_object = "generate"

    def __init__(self, body: TokensRequest, prompt: list[int], model: Model) -> None:
        self._params = body.sampling_params
        self._has_text = body.output_mode == "text"
        self._prompt = prompt
        self._writer = LogprobWriter(model, body.sampling_params)

    def opening_choice(self, index: int) -> None:
        return None

    def chunk_choice(self, delta: Delta) -> TokensChoice:
        has_logprobs = bool(delta.logprobs)
        ending = delta.finish_reason, delta.stop_reason, delta.weight_versions or None
        if self._has_text:
            named = self._writer.chat(delta.tokens, delta.logprobs) if has_logprobs else None
            return _TextChoice(delta.index, delta.tokens, named, *ending, delta.text)
        logprobs = TokenIdLogprobs([*map(_sampled, delta.tokens, delta.logprobs)])
        return TokensChoice(delta.index, delta.tokens, logprobs if has_logprobs else None, *ending)

    whole_choice = chunk_choice

    def add_prompt_fields(self, reply: Reply[Raw], first: Delta) -> None:
        reply.prompt_logprobs = None
        if (count := self._params.prompt_logprobs) is not None:
            reply.prompt_logprobs = self._writer.prompt(self._prompt, first.prompt_logprobs, count)


async def generate(exchange: Exchange, model: Model, body: TokensRequest) -> web.StreamResponse:
    refuse_unsupported(body.sampling_params)
    options = replace(
        body.sampling_params,
        prompt=[body.token_ids],
        model=body.model,
        stream=body.stream,
        stream_options=body.stream_options,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )
    request = await prepare(model, options)
    with model.engine.generate(replace(request, prompt_field="token_ids")) as generation:
        id = f"{_ID_PREFIX}-{exchange.id}"
        name = model.name_of(request.adapter)
        envelope = TokensReply(
            id, "generate", int(time.time()), name, [], request_id=id, output_mode=body.output_mode
        )
        reply_format = _TokensFormat(body, request.prompts[0], model)
        return await send_reply(exchange, options, generation, reply_format, model, envelope)


def _sampled(token: int, entry: Logprob) -> SampledLogprob:
    listed = enumerate(zip(entry.top_tokens, entry.top_logprobs, strict=True), 1)
    others = (TokenIdLogprob(id, logprob, rank) for rank, (id, logprob) in listed if id != token)
    own = TokenIdLogprob(token, entry.logprob, entry.rank)
    return SampledLogprob(token, entry.logprob, entry.rank, [own, *others])
