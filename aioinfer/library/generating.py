"""Runs the prompts of one call to `LLM.generate` or `LLM.chat`.

Prompts are tokenized and checked well ahead of the engine, so a bad one ends the call in its first
seconds. What is kept of each until its turn is the token ids that its output will hold. Requests,
grammars and pixels exist only for the prompts that are running or about to.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import islice
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from aioinfer.api.fields import from_python
from aioinfer.api.options import CountOrAll, Options
from aioinfer.api.waiting_room import WaitingRoom
from aioinfer.app.assembly import Model
from aioinfer.engine.request import MAX_CHOICES, Delta, OutputSpec, Request
from aioinfer.errors import RequestError
from aioinfer.library.adapters import RequestedAdapters
from aioinfer.library.batching import Batch, run_together
from aioinfer.library.outputs import CompletionOutput, Logprob, RequestOutput
from aioinfer.library.params import LoRARequest, SamplingParams
from aioinfer.library.prompts import ChatPrompt, RawPrompt
from aioinfer.multimodal.prompts import Prompt
from aioinfer.specs import messages

_CHECKED_AT_ONCE = 256
_PARAM_NAMES = [field.name for field in fields(SamplingParams)]


class _Options(Options, kw_only=True):
    """`SamplingParams` and a call's keywords, as the fields of a request."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    logprobs: CountOrAll | bool | None = None
    detokenize: bool = True


@dataclass(slots=True)
class Job:
    index: int
    given: Any
    """The prompt or the conversation, in the caller's form."""
    params: SamplingParams
    lora: LoRARequest | None
    priority: int | None
    seed: int
    """The seed to use if `params` has none."""
    text: str | None = None
    tokens: list[int] | None = None
    """None for a prompt with media, which is tokenized only when its turn comes."""
    cache_salt: str | None = None


@dataclass
class GenerationRun:
    model: Model
    room: WaitingRoom
    adapters: RequestedAdapters
    batch: Batch[RequestOutput]
    read: Callable[[Any], RawPrompt | ChatPrompt]
    keywords: dict[str, Any]
    """The request fields that the call gives to all of its prompts."""

    def __post_init__(self) -> None:
        self._checked: asyncio.Queue[Job | None] = asyncio.Queue()
        self._latest: tuple[SamplingParams, int | None, _Options, Request] | None = None

    async def run(self, jobs: Iterable[Job]) -> None:
        # With as many prompts waiting as running, a row that comes free is filled at once.
        num_workers = min(self.batch.size, 2 * self.model.engine.limits.max_num_seqs)
        workers = (self._work() for _ in range(num_workers))
        await run_together([self._check_all(jobs, num_workers), *workers])

    async def _check_all(self, jobs: Iterable[Job], num_workers: int) -> None:
        remaining = iter(jobs)
        while chunk := list(islice(remaining, _CHECKED_AT_ONCE)):
            await run_together(map(self._check, chunk))
            for job in chunk:
                self._checked.put_nowait(job)
        for _ in range(num_workers):
            self._checked.put_nowait(None)

    async def _check(self, job: Job) -> None:
        model = self.model
        with self.batch.blaming(job.index):
            options, template = self._settings(job)
            prompt = self.read(job.given)
            job.cache_salt = prompt.cache_salt
            if not prompt.has_media:
                job.tokens = (await prompt.tokenize(model, options)).tokens
                job.text = prompt.text
                request = replace(template, prompts=[job.tokens])
                request.check(model.checkpoint.spec.vocab_size, model.engine.limits.max_length)

    async def _work(self) -> None:
        while job := await self._checked.get():
            with self.batch.blaming(job.index):
                self.batch.add(job.index, await self._generate(job))

    async def _generate(self, job: Job) -> RequestOutput:
        options, template = self._settings(job)
        async with self.adapters.holding(job.lora) as adapter:
            prepare = partial(self._request, job, options, replace(template, adapter=adapter))
            async with self.room.generate(prepare) as generation:
                deltas = await generation.whole()
                usage = generation.usage
        self.batch.num_generated_tokens += usage.completion_tokens
        request = generation.request
        [tokens] = request.prompts
        prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if request.sampling.prompt_logprobs is not None:
            scored = self._logprobs(tokens[1:], deltas[0].prompt_logprobs, options, is_top=True)
            prompt_logprobs = [None, *scored]
        return RequestOutput(
            request_id=self.batch.request_id(job.index),
            prompt=job.text,
            prompt_token_ids=tokens,
            prompt_logprobs=prompt_logprobs,
            outputs=[self._completion(delta, request, options, job) for delta in deltas],
            lora_request=job.lora,
            num_cached_tokens=usage.cached_tokens,
        )

    def _settings(self, job: Job) -> tuple[_Options, Request]:
        """Return a job's checked options, and its request without a prompt.

        Most calls have one `SamplingParams` for all prompts, which is then converted only once.
        """
        params = job.params
        if (latest := self._latest) and latest[0] is params and latest[1] == job.priority:
            return latest[2:]
        if not isinstance(params, SamplingParams):
            message = f"`sampling_params` has a {type(params).__name__}, and needs SamplingParams."
            raise RequestError(message, "sampling_params")
        stated = {name: x for name in _PARAM_NAMES if (x := getattr(params, name)) is not None}
        options = from_python(_Options, stated | self.keywords | {"priority": job.priority})
        if options.stop and not options.detokenize:
            raise RequestError("`stop` needs the text, and `detokenize` is false.", "stop")
        count = None if options.logprobs is None or options.logprobs is False else +options.logprobs
        count = 0 if options.logprob_token_ids else count
        options.check(self.model, logprobs=count)
        options.output()
        template = options.to_request(self.model, [], "prompt", count, options.prompt_logprobs)
        self._latest = params, job.priority, options, template
        return options, template

    async def _request(self, job: Job, options: _Options, template: Request) -> Request:
        model = self.model
        if job.tokens is None:
            source = self.read(job.given)
            prompt = await source.tokenize(model, options)
            job.text = source.text
        else:
            prompt = Prompt(job.tokens)
        request = replace(
            template,
            prompts=[prompt.tokens],
            images=prompt.images,
            seed=job.seed if template.seed is None else template.seed,
            cache_salt=template.cache_salt + (job.cache_salt or ""),
        )
        output, field = options.output()
        budget = options.thinking_budget()
        if output is None and budget is None:
            return request
        spec = OutputSpec(output=output, output_field=field, thinking_token_budget=budget)
        # As in vLLM, a grammar lets the model think first only if a reasoning parser was named.
        if budget is None and model.config.chosen_reasoning_parser == "auto":
            return await model.structured_outputs.for_text(request, spec)
        return await model.structured_outputs.for_chat(request, spec)

    def _completion(
        self, delta: Delta, request: Request, options: _Options, job: Job
    ) -> CompletionOutput:
        total = logprobs = None
        if request.sampling.logprobs is not None:
            total = sum(entry.logprob for entry in delta.logprobs)
            is_top = not request.sampling.logprob_token_ids
            logprobs = self._logprobs(delta.tokens, delta.logprobs, options, is_top)
        return CompletionOutput(
            index=delta.index,
            text=self._text(delta, request) if options.detokenize else "",
            token_ids=delta.tokens,
            cumulative_logprob=total,
            logprobs=logprobs,
            finish_reason=delta.finish_reason,
            stop_reason=delta.stop_reason,
            lora_request=job.lora,
        )

    def _text(self, delta: Delta, request: Request) -> str:
        """Return the text as it was written, even if a parser has split it into its parts."""
        if delta.events is None:
            return delta.text
        stop = delta.stop_reason
        has_stop_token = isinstance(stop, int) and not request.include_stop
        tokens = delta.tokens[:-1] if has_stop_token else delta.tokens
        text = self.model.tokenizer.decode(tokens, request.skip_special_tokens)
        if isinstance(stop, str):
            return text.rpartition(stop)[0] + (stop if request.include_stop else "")
        return text

    def _logprobs(
        self,
        tokens: Sequence[int],
        entries: Sequence[messages.Logprob],
        options: _Options,
        is_top: bool,
    ) -> list[dict[int, Logprob]]:
        """`is_top` says that each entry's alternatives are the likeliest tokens, in order."""
        token_bytes = self.model.tokenizer.token_bytes

        def logprob(token: int, value: float, rank: int | None) -> Logprob:
            text = token_bytes(token).decode(errors="replace") if options.detokenize else None
            return Logprob(value, rank, text)

        positions = []
        for token, entry in zip(tokens, entries, strict=True):
            position = {token: logprob(token, entry.logprob, entry.rank)}
            listed = zip(entry.top_tokens, entry.top_logprobs, strict=True)
            for rank, (other, value) in enumerate(listed, 1):
                if other != token:
                    position[other] = logprob(other, value, rank if is_top else None)
            positions.append(position)
        return positions
