"""A transcript in each `response_format`, and the events of its stream."""

import html
from collections.abc import Sequence
from math import ceil
from typing import Self

from msgspec import Struct

from aioinfer.engine.request import Usage
from aioinfer.specs.audio import HOP_SAMPLES, SAMPLE_RATE
from aioinfer.speech.transcription import Segment


class DurationUsage(Struct, tag="duration"):
    seconds: int

    @classmethod
    def of(cls, seconds: float) -> Self:
        return cls(ceil(seconds))


class TranscriptUsage(Struct, tag="tokens"):
    """Token counts under OpenAI's names, and again under vLLM's."""

    input_tokens: int
    output_tokens: int
    total_tokens: int
    prompt_tokens: int
    completion_tokens: int

    @classmethod
    def of(cls, usage: Usage) -> Self:
        counts = usage.prompt_tokens, usage.completion_tokens
        return cls(*counts, sum(counts), *counts)


class TranscriptLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class Transcript(Struct, omit_defaults=True):
    text: str
    usage: DurationUsage
    logprobs: list[TranscriptLogprob] | None = None


class TranscriptSegment(Struct):
    id: int
    seek: int
    """Where the segment's clip starts, in hundredths of a second."""
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @classmethod
    def of(cls, id: int, segment: Segment) -> Self:
        reading = segment.reading
        return cls(
            id=id,
            seek=round(segment.seek * SAMPLE_RATE / HOP_SAMPLES),
            start=round(segment.start, 3),
            end=round(segment.end, 3),
            text=segment.text,
            tokens=segment.tokens,
            temperature=reading.options.request.sampling.temperature,
            avg_logprob=reading.avg_logprob,
            compression_ratio=reading.compression_ratio,
            no_speech_prob=reading.no_speech_prob,
        )


class VerboseTranscript(Struct):
    task: str
    language: str
    duration: float
    text: str
    segments: list[TranscriptSegment]
    usage: DurationUsage


class TranscriptContent(Struct):
    content: str


class TranscriptChoice(Struct):
    delta: TranscriptContent
    finish_reason: str | None = None


class _Event(Struct, kw_only=True, omit_defaults=True):
    """The fields of vLLM's chunks. An event has those beside OpenAI's, so both kinds of client
    can read it."""

    id: str
    object: str
    created: int
    model: str
    choices: list[TranscriptChoice]


class TranscriptDelta(_Event, tag="transcript.text.delta"):
    delta: str


class TranscriptDone(_Event, tag="transcript.text.done"):
    text: str
    usage: TranscriptUsage
    logprobs: list[TranscriptLogprob] | None = None


def as_srt(segments: Sequence[Segment]) -> str:
    """SubRip has no escapes, so only the arrow that marks a line of times is altered."""
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{_line(segment).replace('-->', '->')}\n\n"
        for number, segment in enumerate(segments, 1)
    )


def as_vtt(segments: Sequence[Segment]) -> str:
    cues = (f"{_times(x, '.')}\n{html.escape(_line(x), quote=False)}\n\n" for x in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    """The text on one line, since an empty line would end its cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        minutes, seconds = divmod(seconds, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{decimal_mark}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
