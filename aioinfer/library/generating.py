"""Runs the prompts of one call to `LLM.generate` or `LLM.chat`.

Prompts are tokenized and checked well ahead of the engine, so a bad one ends the call early. What
is kept of each until its turn is the token ids that its output will hold. Requests, grammars and
pixels exist only for the prompts that are running or about to.

Neighbours with equal settings form a group, which is tokenized at once and is one request.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from itertools import groupby, islice
from typing import Annotated, Any, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from aioinfer.api.fields import from_python
from aioinfer.api.options import CountOrAll, Options
from aioinfer.api.waiting_room import WaitingRoom
from aioinfer.app.assembly import Model
from aioinfer.engine.request import MAX_CHOICES, Delta, OutputSpec, Request
from aioinfer.errors import RequestError
from aioinfer.library.adapters import RequestedAdapters
from aioinfer.library.batching import Batch, run_together, task_group
from aioinfer.library.completions import OutputWriter
from aioinfer.library.outputs import RequestOutput
from aioinfer.library.params import LoRARequest, SamplingParams
from aioinfer.library.prompts import Source, tokenize_all
from aioinfer.multimodal.prompts import Prompt

_CHECKED_AT_ONCE = 256
_GROUP_CHOICES = 64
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
    """Drawn for the prompt, and replaced by the seed of `params` if that has one."""
    text: str | None = None
    tokens: list[int] | None = None
    """None for a prompt with media, which is tokenized only when its turn comes."""
    cache_salt: str = ""


class _Read(NamedTuple):
    job: Job
    source: Source
    options: _Options
    """Without the seed, so that prompts that differ in nothing else share a group."""


class GenerationRun:
    def __init__(
        self,
        model: Model,
        room: WaitingRoom,
        adapters: RequestedAdapters,
        batch: Batch[RequestOutput],
        read: Callable[[Any], Source],
        keywords: dict[str, Any],
    ) -> None:
        """`keywords` are the request fields that the call gives to all of its prompts."""
        self._model = model
        self._room = room
        self._adapters = adapters
        self._batch = batch
        self._read_source = read
        self._keywords = keywords
        self._checked: asyncio.Queue[list[Job] | None] = asyncio.Queue()
        # With as many prompts waiting as running, a row that comes free is filled at once.
        self._places = asyncio.Semaphore(2 * model.engine.limits.max_num_seqs)
        self._latest: tuple[Job, _Options] | None = None

    async def run(self, jobs: Iterable[Job]) -> None:
        async with task_group() as tasks:
            tasks.create_task(self._check_all(iter(jobs)))
            while group := await self._checked.get():
                for _ in group:
                    await self._places.acquire()
                tasks.create_task(self._run_group(group))

    async def _check_all(self, jobs: Iterator[Job]) -> None:
        while wave := [*map(self._read, islice(jobs, _CHECKED_AT_ONCE))]:
            groups = [*self._groups(wave)]
            await run_together(
                self._batch.settle(group, self._check, lambda each: each.job.index)
                for group in groups
            )
            for group in groups:
                self._checked.put_nowait([each.job for each in group])
            await asyncio.sleep(0)  # prompts of token ids would hold the loop until the last
        self._checked.put_nowait(None)

    def _read(self, job: Job) -> _Read:
        with self._batch.blaming(job.index):
            options = self._options_of(job)
            source = self._read_source(job.given)
        job.cache_salt = source.cache_salt or ""
        if options.seed is not None:
            job.seed = options.seed
            options = replace(options, seed=None)
        return _Read(job, source, options)

    def _groups(self, wave: list[_Read]) -> Iterator[list[_Read]]:
        def settings(each: _Read) -> tuple[Any, ...]:
            is_alone = each.source.has_media or self._follows_thought(each.options)
            alone = each.job.index if is_alone else None
            return each.options, each.job.lora, each.job.cache_salt, alone

        max_num_seqs = self._model.engine.limits.max_num_seqs
        for (options, *_), alike in groupby(wave, settings):
            size = max(1, min(_GROUP_CHOICES, max_num_seqs) // (options.n or 1))
            while group := list(islice(alike, size)):
                yield group

    async def _check(self, group: list[_Read]) -> None:
        model = self._model
        options = group[0].options
        prompts = []
        if not group[0].source.has_media:
            prompts = await tokenize_all([each.source for each in group], model, options)
        request = self._bare_request(options, prompts)
        request.check(model.checkpoint.spec.vocab_size, model.engine.limits.max_length)
        for each, tokens in zip(group, prompts, strict=False):
            each.job.tokens = tokens
            each.job.text = each.source.text

    async def _run_group(self, group: list[Job]) -> None:
        with self._batch.blaming(group[0].index):
            async with self._adapters.holding(group[0].lora) as adapter:
                await self._batch.settle(group, partial(self._generate, adapter))

    async def _generate(self, adapter: str | None, group: list[Job]) -> None:
        batch = self._batch
        if not (jobs := [job for job in group if batch.outputs[job.index] is None]):
            return  # these prompts finished before another of their group failed
        options = self._options_of(jobs[0])
        finished: dict[int, list[Delta]] = {}

        def take(delta: Delta) -> None:
            place = delta.index // request.n
            choices = finished.setdefault(place, [])
            choices.append(delta)
            batch.num_generated_tokens += len(delta.tokens)
            if len(choices) == request.n:
                job = jobs[place]
                id = batch.request_id(job.index)
                batch.add(job.index, writer.output(id, job.text, finished.pop(place)))
                self._places.release()

        prepare = partial(self._request, jobs, options, adapter)
        async with self._room.generate(prepare) as generation:
            request = generation.request
            writer = OutputWriter(request, self._model.tokenizer, jobs[0].lora, options.detokenize)
            await generation.relay_whole(take, skips_progress=True)

    def _options_of(self, job: Job) -> _Options:
        """Most calls have one `SamplingParams` for all prompts, which is converted only once."""
        params = job.params
        if self._latest:
            earlier, options = self._latest
            if earlier.params is params and earlier.priority == job.priority:
                return options
        if not isinstance(params, SamplingParams):
            message = f"`sampling_params` has a {type(params).__name__}, and needs SamplingParams."
            raise RequestError(message, "sampling_params")
        stated = {name: x for name in _PARAM_NAMES if (x := getattr(params, name)) is not None}
        options = from_python(_Options, stated | self._keywords | {"priority": job.priority})
        if options.stop and not options.detokenize:
            raise RequestError("`stop` needs the text, and `detokenize` is false.", "stop")
        if options.logprob_token_ids:
            options.logprobs = 0
        elif isinstance(options.logprobs, bool):
            options.logprobs = 1 if options.logprobs else None
        options.check(self._model, logprobs=options.logprobs)
        options.output()
        self._latest = job, options
        return options

    def _bare_request(self, options: _Options, prompts: list[list[int]]) -> Request:
        logprobs = options.logprobs, options.prompt_logprobs
        return options.to_request(self._model, prompts, "prompt", *logprobs)

    async def _request(self, jobs: list[Job], options: _Options, adapter: str | None) -> Request:
        model = self._model
        prompts = [Prompt(job.tokens) for job in jobs if job.tokens is not None]
        if not prompts:
            [job] = jobs
            source = self._read_source(job.given)
            prompts = [await source.tokenize(model, options)]
            job.text = source.text
        request = self._bare_request(options, [prompt.tokens for prompt in prompts])
        request = replace(
            request,
            media=prompts[0].media,
            seed=None,
            seeds=[job.seed for job in jobs],
            adapter=adapter,
            cache_salt=request.cache_salt + jobs[0].cache_salt,
        )
        output, field = options.output()
        spec = OutputSpec(
            output=output, output_field=field, thinking_token_budget=options.thinking_budget()
        )
        if self._follows_thought(options):
            return await model.structured_outputs.for_chat(request, spec)
        return await model.structured_outputs.for_text(request, spec)

    def _follows_thought(self, options: _Options) -> bool:
        """Whether the request must know where the model's reasoning ends.

        As in vLLM, a grammar lets the model think first only if a reasoning parser was named.
        """
        has_parser = self._model.config.chosen_reasoning_parser != "auto"
        has_budget = options.thinking_budget() is not None
        return has_budget or (has_parser and options.structured_outputs is not None)
