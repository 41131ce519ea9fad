"""Serves a transcription or a translation, whole or as a stream."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from aioinfer.app.assembly import Model
from aioinfer.http.audio.replies import (
    DurationUsage,
    Transcript,
    TranscriptChoice,
    TranscriptContent,
    TranscriptDelta,
    TranscriptDone,
    TranscriptLogprob,
    TranscriptSegment,
    TranscriptUsage,
    VerboseTranscript,
    as_srt,
    as_vtt,
)
from aioinfer.http.audio.request import AudioRequest
from aioinfer.http.core.errors import describe
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.core.sse import DONE, EventStream, data_event
from aioinfer.speech.recording import Recording
from aioinfer.speech.transcription import Transcription


async def create(
    exchange: Exchange, model: Model, body: AudioRequest, translates: bool = False
) -> web.StreamResponse:
    recognizer = model.recognizer
    assert recognizer is not None
    options = await body.options(model, recognizer, translates)
    threads = model.chats.threads
    max_seconds = model.config.max_audio_seconds
    recording = Recording(body.file, recognizer.clip_samples, max_seconds, threads)
    # A few compressed bytes can decode to a whole clip, which waits for the engine in float32.
    with model.chats.pixels.reserve(4 * recognizer.clip_samples):
        await recording.check()
    transcription = Transcription(recognizer, model.engine, threads, options, body.stream)
    reply = _Reply(exchange, model, body, transcription, translates)
    try:
        async with aclosing(transcription.run(recording.clips())) as texts:
            if body.stream:
                return await reply.stream(texts)
            async for _ in texts:
                pass
    finally:
        exchange.usage, exchange.summary = transcription.usage, transcription.summary
        exchange.meter.on_cached(transcription.usage.cached_tokens)
    return await asyncio.to_thread(reply.whole, recording.seconds)


@dataclass(frozen=True)
class _Reply:
    exchange: Exchange
    model: Model
    body: AudioRequest
    transcription: Transcription
    translates: bool

    def whole(self, seconds: float) -> web.Response:
        text = self.transcription.text
        segments = self.transcription.segments
        usage = DurationUsage.of(seconds)
        match self.body.response_format:
            case "json":
                return json_response(Transcript(text, usage, self._logprobs()))
            case "text":
                return web.Response(text=f"{text}\n")
            case "srt":
                return web.Response(text=as_srt(segments))
            case "vtt":
                return web.Response(text=as_vtt(segments), content_type="text/vtt")
        assert self.model.recognizer is not None
        code = "en" if self.translates else self.transcription.language
        return json_response(
            VerboseTranscript(
                task="translate" if self.translates else "transcribe",
                language=self.model.recognizer.languages.get(code or "", ""),
                duration=seconds,
                text=text,
                segments=[TranscriptSegment.of(*each) for each in enumerate(segments)],
                usage=usage,
            )
        )

    async def stream(self, texts: AsyncIterator[str]) -> web.StreamResponse:
        text: str | None = await anext(texts, "")  # a refusal up to here still gets its status
        async with EventStream(self.exchange.http, self.model.config.keep_alive) as events:
            shared = self._shared_fields()
            has_begun = False
            try:
                while text is not None:
                    if text := text if has_begun else text.lstrip():
                        has_begun = True
                        choice = TranscriptChoice(TranscriptContent(text))
                        events.send(data_event(TranscriptDelta(text, choices=[choice], **shared)))
                    text = await anext(texts, None)
                events.send(data_event(await asyncio.to_thread(self._done, shared)) + DONE)
            except ConnectionError:
                raise
            except Exception as error:
                self.exchange.record_error(error)
                events.send(data_event(describe(error)[1]) + DONE)
        return events.response

    def _shared_fields(self) -> dict[str, Any]:
        prefix, kind = ("trsl", "translation") if self.translates else ("trsc", "transcription")
        return {
            "id": f"{prefix}-{self.exchange.id}",
            "object": f"{kind}.chunk",
            "created": int(time.time()),
            "model": self.body.model or self.model.name_of(None),
        }

    def _done(self, shared: dict[str, Any]) -> TranscriptDone:
        transcription = self.transcription
        is_cut = any(each.reading.finish_reason == "length" for each in transcription.segments)
        return TranscriptDone(
            transcription.text,
            TranscriptUsage.of(transcription.usage),
            self._logprobs(),
            choices=[TranscriptChoice(TranscriptContent(""), "length" if is_cut else "stop")],
            **shared,
        )

    def _logprobs(self) -> list[TranscriptLogprob] | None:
        if not self.body.include:
            return None
        spelled = (
            (self.model.tokenizer.token_bytes(token), logprob)
            for segment in self.transcription.segments
            for token, logprob in zip(segment.tokens, segment.logprobs, strict=True)
        )
        return [TranscriptLogprob(x.decode(errors="replace"), p, list(x)) for x, p in spelled]
