"""Transcribes one recording: its clips run side by side, and their text is put back in order."""

import asyncio
import dataclasses
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from aioinfer.base.fairness import CLIENT
from aioinfer.engine.client import EngineClient
from aioinfer.engine.generation import Generation, Summary
from aioinfer.engine.request import Request, Usage
from aioinfer.errors import OverloadedError, UnavailableError
from aioinfer.multimodal.threads import MediaThreads
from aioinfer.specs.audio import SAMPLE_RATE
from aioinfer.speech.clips import Clip
from aioinfer.speech.recognizer import Reading, Recognizer, Span, SpeechOptions

MAX_CLIPS_AT_ONCE = 16
"""The clips of one recording in the engine. This bounds its memory, and its share of the queue."""

_FALLBACK_TEMPERATURES = 0.2, 0.4, 0.6, 0.8, 1.0
_OVERLOAD_PAUSE = 0.2  # seconds


@dataclass(frozen=True)
class Segment:
    """A run of text. `seek` is where its clip starts, and all three times are in seconds."""

    seek: float
    start: float
    end: float
    text: str
    tokens: list[int]
    logprobs: list[float]
    reading: Reading

    @classmethod
    def of(cls, clip: Clip, reading: Reading, span: Span) -> "Segment":
        seek, start, end = ((clip.start + x) / SAMPLE_RATE for x in (0, span.start, span.end))
        tokens = reading.tokens[span.tokens]
        return cls(seek, start, end, span.text, tokens, reading.logprobs[span.tokens], reading)


@dataclass
class _Job:
    """The work on one clip."""

    task: "asyncio.Task[list[Segment]]" = field(init=False)
    text: str = ""
    """The text that is final, while the clip is being streamed."""
    lets_next_start: bool = False
    """The engine has taken the clip, and the next clip has no language to learn from this one."""


class Transcription:
    def __init__(
        self,
        recognizer: Recognizer,
        engine: EngineClient,
        threads: MediaThreads,
        options: SpeechOptions,
        is_streamed: bool = False,
    ) -> None:
        self.segments: list[Segment] = []
        self.usage = Usage(0, 0, 0)
        """The sum over all clips and attempts. The prompts include the encoder's tokens."""
        self.summary: Summary | None = None
        self._recognizer = recognizer
        self._engine = engine
        self._threads = threads
        self._options = options
        self._is_streamed = is_streamed
        self._has_begun = False
        self._has_news = asyncio.Event()

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def language(self) -> str | None:
        """The code of the language of the first speech, or else of the one that was stated."""
        heard = (segment.reading.language for segment in self.segments)
        return next(filter(None, (*heard, *self._options.languages)), None)

    async def run(self, clips: AsyncIterator[Clip]) -> AsyncGenerator[str, None]:
        """Fill `segments`, and yield the text as it comes. Closing the generator aborts the rest.

        The first text may be empty. A request that the engine refuses fails before that text.
        """
        jobs: deque[_Job] = deque()
        sent = 0  # characters of the oldest job's text
        try:
            while True:
                while _has_room(jobs) and (clip := await anext(clips, None)):
                    if not clip.is_silent:
                        jobs.append(self._start(clip))
                if not jobs:
                    return
                oldest = jobs[0]
                if not oldest.task.done():
                    await self._has_news.wait()
                    self._has_news.clear()
                if oldest.task.done():
                    self.segments += (segments := jobs.popleft().task.result())
                    text = "".join(segment.text for segment in segments)[sent:]
                    sent = 0
                else:
                    text = oldest.text[sent:]
                    sent += len(text)
                yield text
        finally:
            for job in jobs:
                job.task.cancel()
            await asyncio.gather(*(job.task for job in jobs), return_exceptions=True)

    def _start(self, clip: Clip) -> _Job:
        job = _Job()
        job.task = asyncio.create_task(self._transcribe(clip, job))
        job.task.add_done_callback(lambda _: self._has_news.set())
        return job

    async def _transcribe(self, clip: Clip, job: _Job) -> list[Segment]:
        segments: list[Segment] = []
        while not clip.is_silent:
            reading = await self._best_reading(clip, job)
            if reading.is_silent:
                break
            spans, done = reading.spans()
            segments += (Segment.of(clip, reading, span) for span in spans if span.text.strip())
            if reading.finish_reason == "length" and self._options.request.max_tokens:
                break
            clip = await self._threads.run(len(clip.samples), clip.after, done)
        return segments

    @property
    def _seeks_language(self) -> bool:
        candidates = self._options.languages or self._recognizer.languages
        return bool(self._recognizer.language_tokens) and len(candidates) > 1

    async def _best_reading(self, clip: Clip, job: _Job) -> Reading:
        """Decode the clip, and try again if the text ran into the model's limit on tokens.

        With timestamps, speech that did not fit is resumed where the text ends. Greedy text that
        only repeats itself is sampled at rising temperatures. Streamed text cannot be taken back.
        """
        options = self._options
        if self._seeks_language and (options.context or options.request.sampling.temperature):
            options = _in_language_of(await self._detect_language(clip), options)
        reading = await self._read(clip, job, options)
        is_cut = reading.finish_reason == "length" and not reading.is_silent
        if not is_cut or self._is_streamed or options.request.max_tokens:
            return reading
        options = _in_language_of(reading, options)
        if self._recognizer.has_timestamps and not options.has_timestamps:
            options = dataclasses.replace(options, has_timestamps=True)
            reading = await self._read(clip, job, options)
        if options.request.sampling.temperature or not _loops(reading):
            return reading
        for seed, temperature in enumerate(_FALLBACK_TEMPERATURES):
            sampling = replace(options.request.sampling, temperature=temperature)
            request = replace(options.request, sampling=sampling, seed=seed)
            warmer = await self._read(clip, job, dataclasses.replace(options, request=request))
            if not _loops(warmer):
                return warmer
        return reading

    async def _detect_language(self, clip: Clip) -> Reading:
        """Decode only the language's token, greedily and with no prompt.

        A prompt would bring in its own language, and a temperature would draw one by chance. The
        encoder's cache keeps the clip for the request that follows.
        """
        request = self._options.request
        greedy = replace(request.sampling, temperature=0)
        request = replace(request, sampling=greedy, stop_token_ids=self._recognizer.language_tokens)
        options = dataclasses.replace(self._options, request=request, context=())
        return await self._read(clip, _Job(), options)

    async def _read(self, clip: Clip, job: _Job, options: SpeechOptions) -> Reading:
        recognizer = self._recognizer
        samples = clip.samples
        scope = CLIENT.get().cache_scope
        request = await self._threads.run(len(samples), recognizer.request, samples, options, scope)
        reading = await self._threads.run(len(samples), recognizer.reading, samples, options)
        with await self._generate(request) as generation:
            job.lets_next_start |= not self._seeks_language
            self._has_news.set()
            try:
                async for [delta] in generation:
                    if delta.finish_reason == "abort":
                        raise UnavailableError("The transcription was aborted. Try again.")
                    reading.add(delta)
                    if delta.is_first:
                        self._settle_language(reading)
                        job.lets_next_start = True
                    if self._is_streamed and not reading.may_be_silent:
                        job.text = reading.text
                    if delta.is_first or self._is_streamed:
                        self._has_news.set()
            finally:
                self._count(generation)
        return reading

    async def _generate(self, request: Request) -> Generation:
        """A full queue refuses only a recording's first clip. Later ones wait for room."""
        while True:
            try:
                generation = self._engine.generate(request)
            except OverloadedError:
                if not self._has_begun:
                    raise
                await asyncio.sleep(_OVERLOAD_PAUSE)
            else:
                self._has_begun = True
                return generation

    def _settle_language(self, reading: Reading) -> None:
        if self._seeks_language and not reading.may_be_silent:
            self._options = _in_language_of(reading, self._options)

    def _count(self, generation: Generation) -> None:
        own = generation.usage
        self.usage = Usage(
            self.usage.prompt_tokens + own.prompt_tokens + self._recognizer.encoder_tokens,
            self.usage.cached_tokens + own.cached_tokens,
            self.usage.completion_tokens + own.completion_tokens,
        )
        latest = generation.summary
        self.summary = replace(self.summary or latest, last_token_at=latest.last_token_at)


def _has_room(jobs: deque[_Job]) -> bool:
    return not jobs or (len(jobs) < MAX_CLIPS_AT_ONCE and jobs[-1].lets_next_start)


def _in_language_of(reading: Reading, options: SpeechOptions) -> SpeechOptions:
    if reading.language is None:
        return options
    return dataclasses.replace(options, languages=(reading.language,))


def _loops(reading: Reading) -> bool:
    return reading.finish_reason == "length" and reading.is_repetitive and not reading.is_silent
