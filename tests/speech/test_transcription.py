"""Cutting, silence, and the order and retries of a recording's clips, over a scripted engine."""

import asyncio
from contextlib import aclosing
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load

from aioinfer.base.progress import Progress
from aioinfer.config.server import Config
from aioinfer.engine.generation import Summary
from aioinfer.engine.request import Delta, Usage
from aioinfer.errors import OverloadedError, UnavailableError
from aioinfer.http.audio.replies import as_srt, as_vtt
from aioinfer.loader.find import find_checkpoint
from aioinfer.specs.messages import Logprob
from aioinfer.speech.clips import Clip, cut_into_clips, has_pitch
from aioinfer.speech.qwen3_asr import Qwen3AsrRecognizer
from aioinfer.speech.transcription import MAX_CLIPS_AT_ONCE, Segment, Transcription
from aioinfer.speech.whisper import WhisperRecognizer
from aioinfer.text.loading import load_tokenizer
from aioinfer.text.tokenizer import Tokenizer
from tests.speech.making import (
    EOS,
    FRENCH,
    GERMAN,
    QWEN_SPECIAL,
    RATE,
    babble,
    make_whisper,
    options,
    tokenizer_with,
)

pytestmark = pytest.mark.offline

BABBLE = babble(2)


def noise(seconds, level):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def cut(samples, block=1000):
    blocks = (samples[start : start + block] for start in range(0, len(samples), block))
    return [clip for clip in cut_into_clips(blocks, 30 * RATE) if clip]


def test_clips_end_in_pauses_and_lose_no_sample():
    samples = babble(100)
    pauses = [22.0, 50.5, 71.0]
    for second in [*pauses, 10]:
        samples[int(second * RATE) :][: RATE // 2] *= 0.02
    samples[26 * RATE :][:800] = 0  # quieter, but as short as the stop in a consonant
    clips = cut(samples)
    assert np.array_equal(np.concatenate([clip.samples for clip in clips]), samples)
    assert all(a.end == b.start for a, b in pairwise(clips))
    for clip, second in zip(clips[:-1], pauses, strict=True):
        assert second + 0.1 < clip.end / RATE < second + 0.4
    assert [clip.end for clip in cut(samples, len(samples))] == [clip.end for clip in clips]


@pytest.mark.parametrize(("length", "count"), [(1, 1), (30 * RATE, 1), (30 * RATE + 1, 2)])
def test_a_recording_is_cut_only_if_it_must_be(length, count):
    clips = cut(babble(31)[:length])
    assert len(clips) == count and all(0 < len(clip.samples) <= 30 * RATE for clip in clips)


def test_silence_and_steady_noise_hold_no_speech():
    time = np.arange(20 * RATE, dtype=np.float32) / RATE
    hum = 0.1 * np.sin(100 * np.pi * time) + noise(20, 0.001)
    silent = [time * 0, time * 0 + 0.01, noise(0.5, 1e-4), noise(30, 0.01), noise(3, 0.3), hum]
    assert all(Clip.of(0, samples).is_silent for samples in silent)
    word = np.concatenate([time * 0, babble(0.2)])
    faint = [babble(5) / 300, babble(0.3), word, babble(20) / 30 + hum, babble(9) + noise(9, 0.3)]
    assert not any(Clip.of(0, samples).is_silent for samples in faint)


def test_clicks_hold_no_speech():
    for floor in noise(5, 0.003), noise(5, 0):
        for start in 0, 2 * RATE + 100, 5 * RATE - 400:
            floor[start:][:400] += noise(400 / RATE, 0.5)
        assert Clip.of(0, floor).is_silent


def breath():
    samples = noise(2, 0.003)
    samples[RATE // 2 :][:RATE] *= 1 + 9 * np.hanning(RATE).astype(np.float32)
    return samples


def test_a_voice_has_a_pitch_and_a_breath_has_none_even_over_hum():
    time = np.arange(2 * RATE) / RATE
    hum = sum(0.01 * np.sin(200 * np.pi * n * time) for n in range(1, 5)).astype(np.float32)
    assert not any(map(has_pitch, (breath(), breath() + hum, noise(2, 0), noise(0, 0))))
    for hertz in 70, 120, 400:
        vowel = breath()
        vowel[: RATE // 5] += 0.1 * (hertz * time[: RATE // 5] % 1 - 0.5)
        assert has_pitch(vowel)


class Script:
    """An engine that answers each clip as `answer(samples, request)` says, a token at a time."""

    def __init__(self, tokenizer, answer):
        self._tokenizer, self._answer = tokenizer, answer
        self.requests = []
        self.running = self.most_running = 0

    def generate(self, request):
        samples = load(request.media[0].crop.inputs)["samples"]
        reply = self._answer(samples, request)
        self.requests.append(request)
        return ScriptedGeneration(self, request, **reply)


class ScriptedGeneration:
    usage = Usage(1, 0, 1)
    summary = Summary(None, 1, 1, 0, 1, 0, 0, 0, 0)

    def __init__(
        self, script, request, text, language=GERMAN, no_speech=-9, logprob=-0.1, end="stop", lag=0
    ):
        self.request, self._script, self._end, self._lag = request, script, end, lag
        header = [language if b - a > 1 else a for a, b in request.sampling.whisper.header]
        self._tokens = header + script._tokenizer.encode(text, False) + [EOS] * (end == "stop")
        self._logprob = Logprob(0, 0, logprob, 1, [0], [no_speech])

    def __enter__(self):
        self._script.running += 1
        self._script.most_running = max(self._script.most_running, self._script.running)
        return self

    def __exit__(self, *_):
        self._script.running -= 1

    async def __aiter__(self):
        for index, token in enumerate(self._tokens):
            for _ in range(1 + self._lag * (index > 0)):
                await asyncio.sleep(0)
            end = self._end if index + 1 == len(self._tokens) else None
            text = self._script._tokenizer.decode([token], skip_special_tokens=True)
            yield [Delta(0, text, [token], index == 0, end, logprobs=[self._logprob])]


class OnTheLoop:
    async def run(self, _, work, *arguments):
        return work(*arguments)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """The recognizer and the tokenizer."""
    make_whisper(folder := tmp_path_factory.mktemp("whisper"))
    config = Config(model=str(folder))
    checkpoint = find_checkpoint(config, Progress())
    tokenizer = load_tokenizer(config, folder, checkpoint.spec.vocab_size)
    return WhisperRecognizer(checkpoint, tokenizer, 96), tokenizer


def run(whisper, answer, count=1, is_streamed=False, texts_wanted=None, sound=BABBLE, **settings):
    """Transcribe `count` clips of two seconds. The last sample of each is its number / 1000."""
    script = Script(whisper[1], lambda x, request: answer(round(x[-1] * 1000), len(x), request))
    work = Transcription(whisper[0], script, OnTheLoop(), options(**settings), is_streamed)

    async def clips():
        for number in range(count):
            yield Clip.of(2 * RATE * number, np.append(sound[:-1], np.float32(number / 1000)))

    async def read():
        found = []
        async with aclosing(work.run(clips())) as texts:
            async for text in texts:
                found += [text] * bool(text)
                if len(found) == texts_wanted:
                    break
        return found

    texts = asyncio.run(read())
    assert script.running == 0
    return work, script, texts


@pytest.mark.parametrize("is_streamed", [False, True])
def test_clips_run_side_by_side_within_a_bound_and_their_text_stays_in_order(whisper, is_streamed):
    def answer(number, *_):
        return {"text": f" clip {number}.", "lag": 99 * (number % 7 == 0)}

    work, script, texts = run(whisper, answer, 40, is_streamed, languages=("en",))
    assert work.text == "".join(texts).strip() == " ".join(f"clip {n}." for n in range(40))
    assert 1 < script.most_running <= MAX_CLIPS_AT_ONCE and work.usage.completion_tokens == 40
    assert (len(texts) > 40) == is_streamed


def test_a_reader_that_leaves_ends_every_clip(whisper):
    _, script, _ = run(whisper, lambda *_: {"text": " some words", "lag": 99}, 99, True, 3)
    assert script.most_running > 1 and len(script.requests) <= MAX_CLIPS_AT_ONCE


@pytest.mark.parametrize("is_streamed", [False, True])
def test_noise_gives_no_text_and_the_first_speech_decides_the_language(whisper, is_streamed):
    def answer(number, *_):
        if number == 0:
            return {"text": " Thanks!", "language": FRENCH, "no_speech": -0.1, "logprob": -2}
        return {"text": f" {number}", "no_speech": -0.1 if number == 3 else -9}

    work, script, texts = run(whisper, answer, 4, is_streamed)
    assert ("".join(texts), work.language) == (" 1 2 3", "de")
    ranges = [request.sampling.whisper.header[0] for request in script.requests]
    assert [end - start for start, end in ranges] == [3, 3, 1, 1] and ranges[2][0] == GERMAN


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("doubt", "text"), [({"logprob": -2}, ""), ({"no_speech": -0.7}, ""), ({}, " psst")]
)
def test_a_sound_with_no_pitch_gives_only_text_that_is_sure(whisper, is_streamed, doubt, text):
    reply = {"text": " psst"} | doubt
    assert "".join(run(whisper, lambda *_: reply, 1, is_streamed, sound=breath())[2]) == text


@pytest.mark.parametrize("settings", [{"context": [*b" Bonjour"]}, {"temperature": 1}])
def test_neither_a_prompt_nor_chance_decides_the_language(whisper, settings):
    def answer(number, _, request):
        is_swayed = len(request.prompts[0]) > 1 or request.sampling.temperature
        return {"text": f" {number}", "language": FRENCH if is_swayed else GERMAN}

    work, script, texts = run(whisper, answer, 3, is_streamed=True, **settings)
    assert ("".join(texts), work.language) == (" 0 1 2", "de")
    _, *told = script.requests
    assert [x.sampling.whisper.header[0] for x in told] == [(GERMAN, GERMAN + 1)] * 3


@pytest.mark.parametrize("ending", ["<|1.00|>", "<|1.00|> tw"])
def test_speech_that_the_model_left_open_is_decoded_from_where_it_starts(whisper, ending):
    def answer(_, length, __):
        first = f"<|0.10|> one<|1.00|>{ending}"
        return {"text": first if length == 2 * RATE else "<|0.00|> two<|1.50|>"}

    work, _, _ = run(whisper, answer, 2, has_timestamps=True)
    found = [(x.start, x.end, x.text) for x in work.segments]
    assert found == [(0.1, 1, " one"), (1, 2, " two"), (2.1, 3, " one"), (3, 4, " two")]


def test_text_that_does_not_fit_is_resumed_and_a_loop_is_sampled_again(whisper):
    def dense(_, length, request):
        if length < 2 * RATE:
            return {"text": " two"}
        is_timed = request.sampling.whisper.has_timestamps
        return {"text": "<|0.00|> one<|1.00|><|1.00|> t" if is_timed else " one t", "end": "length"}

    def looping(_, __, request):
        if request.sampling.temperature < 0.4:
            return {"text": "<|0.00|>" + " again" * 14, "end": "length"}
        return {"text": "<|0.00|> once<|2.00|>"}

    assert run(whisper, dense)[0].text == "one two"
    work, script, _ = run(whisper, looping)
    assert work.text == "once"
    assert [request.sampling.temperature for request in script.requests] == [0, 0, 0.2, 0.4]
    assert {x.sampling.whisper.header[0] for x in script.requests[1:]} == {(GERMAN, GERMAN + 1)}
    assert len(run(whisper, looping, max_tokens=90)[1].requests) == 1


def test_a_full_queue_refuses_only_the_first_clip_and_an_abort_is_an_error(whisper):
    def refusing(number):
        refusals = [OverloadedError("full")] * 3

        def answer(own, *_):
            if own == number and refusals:
                raise refusals.pop()
            return {"text": f" {own}"}

        return answer

    with patch("aioinfer.speech.transcription._OVERLOAD_PAUSE", 0):
        assert run(whisper, refusing(1), 3)[0].text == "0 1 2"
    with pytest.raises(OverloadedError):
        run(whisper, refusing(0), 3)
    with pytest.raises(UnavailableError):
        run(whisper, lambda *_: {"text": " half", "end": "abort"})


def test_a_prompt_stays_text_and_keeps_its_end(whisper):
    recognizer, _ = whisper
    text = "<|endoftext|><|0.00|>"
    assert bytes(recognizer.encode_context(text)) == f" {text}".encode()
    assert bytes(recognizer.encode_context("x" * 500 + "end")) == b"x" * 44 + b"end"


@pytest.mark.parametrize(
    ("reply", "text", "language"),
    [
        ("language German<asr_text>Hallo", " Hallo", "de"),
        ("language Japanese<asr_text>desu", "desu", "ja"),
        ("language None<asr_text>", "", None),
        ("no header", " no header", None),
    ],
)
def test_qwens_header_never_reaches_the_text(reply, text, language):
    pytest.importorskip("transformers.models.qwen3_asr")
    tokenizer = Tokenizer(tokenizer_with(QWEN_SPECIAL, ["<asr_text>"]))
    reading = Qwen3AsrRecognizer(tokenizer, None).reading(babble(1), options())
    for token in tokenizer.encode(reply, False):
        reading.add(Delta(0, tokenizer.decode([token]), [token], False))
        assert text.startswith(reading.text)
    reading.add(Delta(0, "", [0], False, "stop"))
    assert (reading.text, reading.language, reading.is_silent) == (text, language, not text)


def test_subtitles_keep_their_form_whatever_was_said():
    segments = [Segment(0, 3599.9996, 3661.5, " a <b> &\n\nc --> d", [], [], None)]
    assert as_srt(segments) == "1\n01:00:00,000 --> 01:01:01,500\na <b> & c -> d\n\n"
    cue = "01:00:00.000 --> 01:01:01.500\na &lt;b&gt; &amp; c --&gt; d"
    assert as_vtt(segments) == f"WEBVTT\n\n{cue}\n\n"
