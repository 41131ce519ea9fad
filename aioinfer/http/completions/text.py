"""POST /v1/completions."""

from collections.abc import Iterator, Sequence

from aiohttp import web
from msgspec import UNSET, Raw, Struct, UnsetType

from aioinfer.api.completions import CompletionRequest, prepare
from aioinfer.api.options import prompt_list
from aioinfer.app.assembly import Model
from aioinfer.engine.request import Delta, Request, WeightVersionSpan
from aioinfer.http.completions.offsets import DecodedOffsets, echo_offsets, encoded_offsets
from aioinfer.http.completions.reply import Reply, send_reply
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.core.logprobs import LogprobWriter, PromptLogprobs, TextLogprobs


class TextChoice(Struct, gc=False):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: str | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET
    weight_versions: Sequence[WeightVersionSpan] | UnsetType = UNSET


class _TextFormat:
    """The `ReplyFormat` of text completions."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, body: CompletionRequest, request: Request, echoes: list[str], model: Model
    ) -> None:
        self._body = body
        self._request = request
        self._echoes = echoes
        self._echoes_sent_text = body.echo and body.is_whole_text()
        self._tokenizer = model.tokenizer
        self._writer = LogprobWriter(model, body)
        self._offsets: dict[int, DecodedOffsets] = {}

    def opening_choice(self, index: int) -> None:
        return None

    def chunk_choice(self, delta: Delta) -> TextChoice:
        choice = TextChoice(delta.index, delta.text, None, delta.finish_reason, delta.stop_reason)
        count = self._request.sampling.logprobs
        if count is not None:
            choice.logprobs = TextLogprobs()
        if delta.is_first:
            self._add_prompt(choice, delta)
        if choice.logprobs is not None:
            offsets = map(self._offsets[delta.index].feed, delta.tokens)
            self._writer.extend_text(
                choice.logprobs, delta.tokens, delta.logprobs, offsets, count or 0
            )
        if self._body.return_token_ids:
            choice.token_ids = delta.tokens
        if delta.finish_reason and self._body.return_weight_versions:
            choice.weight_versions = delta.weight_versions
        return choice

    def whole_choice(self, delta: Delta) -> TextChoice:
        choice = self.chunk_choice(delta)
        if not self._body.return_token_ids:
            choice.token_ids = None
        return choice

    def add_prompt_fields(self, reply: Reply[Raw], first: Delta) -> None:
        """There is nothing to add, since each choice carries its own prompt's fields."""

    def _add_prompt(self, choice: TextChoice, delta: Delta) -> None:
        """Fields that were not asked for are null, since SDKs raise on a missing extra field."""
        body = self._body
        prompt_index = delta.index // self._request.n
        prompt = self._request.prompts[prompt_index]
        echo = self._echoes[prompt_index] if body.echo else ""
        choice.text = echo + choice.text
        choice.prompt_token_ids = prompt if body.return_token_ids else None
        choice.prompt_logprobs = None
        if body.prompt_logprobs is not None:
            scored = self._writer.prompt(prompt, delta.prompt_logprobs, body.prompt_logprobs)
            choice.prompt_logprobs = scored
        if choice.logprobs is None:
            return
        skip_special_tokens = self._request.skip_special_tokens
        self._offsets[delta.index] = DecodedOffsets(
            self._tokenizer, prompt, skip_special_tokens, len(echo)
        )
        if body.echo:
            logprobs = [None, *delta.prompt_logprobs]
            offsets = self._echo_offsets(prompt, echo)
            self._writer.extend_text(choice.logprobs, prompt, logprobs, offsets, body.logprobs or 0)

    def _echo_offsets(self, prompt: list[int], echo: str) -> Iterator[int]:
        if self._echoes_sent_text:
            return encoded_offsets(self._tokenizer, echo, self._body.is_framed())
        return echo_offsets(self._tokenizer, prompt, self._body.is_framed())


async def create(exchange: Exchange, model: Model, body: CompletionRequest) -> web.StreamResponse:
    request = await prepare(model, body)
    with model.engine.generate(request) as generation:
        echoes = prompt_list(body.prompt, "prompt") if body.echo else []
        if echoes and not body.is_whole_text():
            echoes = await model.prompter.to_echoes(request.prompts, body.is_framed())
        reply_format = _TextFormat(body, request, echoes, model)
        return await send_reply(exchange, body, generation, reply_format, model)
