"""OpenAI's Whisper over HTTP, through OpenAI's SDK, on speech that espeak-ng makes."""

import html
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from functools import cache
from itertools import pairwise, zip_longest

import numpy as np
import pytest
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.convert_slow_tokenizer import bytes_to_unicode

from bench.cpu.speech import speak
from tests.conftest import downloaded
from tests.multi_model.conftest import serve
from tests.multimodal.files import audio_file
from tests.servers import Server
from tests.speech.making import RATE, post_form, shortfall, whisper_logits

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),  # the SDK's `translations`
    pytest.mark.skipif(not (shutil.which("espeak-ng") or os.environ.get("CI")), reason="espeak-ng"),
]

TINY, BASE = "openai/whisper-tiny", "openai/whisper-base"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # more would spin against the other tests
SAID = {
    "en-us": "Please remember to close the windows. We will meet again on Friday morning.",
    "de": "Guten Morgen. Ich habe heute keine Zeit.",
    "es": "Buenos días. Me gusta mucho la comida de mi madre.",
}


@cache
def spoken(voice="en-us"):
    return speak(SAID[voice], voice)


def similarity(text, right):
    return SequenceMatcher(None, text.lower(), right.lower(), autojunk=False).ratio()


@pytest.fixture(scope="module")
def server():
    downloaded(TINY)
    flags = "--dtype float32 --max-audio-seconds 200 --max-body-bytes 100000"
    with Server(TINY, *flags.split(), "--max-audio-bytes", 20_000_000, env=ONE_THREAD) as server:
        yield server.ready()


def transcribe(server, samples, model=TINY, **fields):
    file = samples if isinstance(samples, bytes) else audio_file(samples)
    return server.client().audio.transcriptions.create(model=model, file=file, **fields)


def reference(name):
    folder = downloaded(name)
    model = WhisperForConditionalGeneration.from_pretrained(folder, dtype="float32")
    return model, WhisperProcessor.from_pretrained(folder)


def assert_greedy_tokens(server, name):
    """The tokens may differ from transformers' only from a near tie on."""
    model, processor = reference(name)
    tokenizer = processor.tokenizer
    clips = [*map(spoken, SAID)]

    def tokens_of(samples):
        reply = transcribe(server, samples, name, include=["logprobs"])
        return reply.text, [bytes(map(int, each.bytes)) for each in reply.logprobs]

    with ThreadPoolExecutor(len(clips)) as clients:
        together = [*clients.map(tokens_of, clips)]
    alone = tokens_of(clips[0])
    inputs = processor(clips, sampling_rate=RATE, return_tensors="pt")
    expected = model.generate(**inputs, return_dict_in_generate=True, output_scores=True)
    for index, (text, spelled) in [*enumerate(together), (0, alone)]:
        right = [x for x in expected.sequences[index, 4:].tolist() if x != tokenizer.eos_token_id]
        pieces = tokenizer.convert_ids_to_tokens(right)
        ours = [piece.decode("latin-1").translate(bytes_to_unicode()) for piece in spelled]
        if ours == pieces:
            assert text == tokenizer.decode(right).strip()
            continue
        at = next(n for n, (a, b) in enumerate(zip_longest(ours, pieces)) if a != b)
        best, second = expected.scores[at][index].topk(2).values
        assert best - second < 1e-3, (text, tokenizer.decode(right))


def test_timestamps_the_language_and_a_prompt_follow_transformers(server):
    model, processor = reference(TINY)
    clip, prompt = spoken("de"), "Kubernetes, OpenAI, Anna"  # after which the model says English
    reply = transcribe(server, clip, response_format="verbose_json", prompt=prompt)
    assert reply.language == "german"
    names = ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|nocaptions|>"]
    *header, no_speech = processor.tokenizer.convert_tokens_to_ids(names)
    header = [*processor.get_prompt_ids(prompt).tolist(), *header]
    first_pass = [x for segment in reply.segments if not segment.seek for x in segment.tokens]
    assert first_pass and shortfall(model, clip, header + first_pass, len(header)) < 1e-3
    expected = float(whisper_logits(model, clip, header[:-2])[-1].softmax(0)[no_speech])
    assert reply.segments[0].no_speech_prob == pytest.approx(expected, rel=0.01)


def test_tiny_gives_transformers_greedy_tokens_alone_and_in_a_batch(server):
    assert_greedy_tokens(server, TINY)


def test_base_gives_them_too_beside_a_chat_model_on_one_port(tiny, tmp_path):
    cache = {"kv-cache-memory-bytes": 1 << 27}
    models = {"chat": tiny.folder, BASE: (downloaded(BASE), cache)}
    hello = [{"role": "user", "content": "Hello"}]
    with serve(tmp_path, models, ONE_THREAD) as server, ThreadPoolExecutor(1) as other:
        chats = server.ready().client().chat.completions
        chat = other.submit(chats.create, model="chat", messages=hello, max_tokens=200, seed=0)
        assert_greedy_tokens(server, BASE)
        assert chat.result().usage.completion_tokens
        assert post_form(server, audio_file(spoken()), model="chat")[0] == 400
        assert server.call("/v1/chat/completions", {"model": BASE, "messages": hello})[0] == 400


def test_every_format_and_the_stream_tell_the_same_text(server):
    text = (reply := transcribe(server, spoken())).text
    assert similarity(text, SAID["en-us"]) > 0.8
    assert reply.usage.seconds == np.ceil(len(spoken()) / RATE)
    assert transcribe(server, spoken(), response_format="text", language="en-US") == f"{text}\n"

    *deltas, done = transcribe(server, spoken(), stream=True)
    assert {each.type for each in deltas} == {"transcript.text.delta"}
    assert "".join(each.delta for each in deltas) == done.text == text
    assert "".join(each.choices[0]["delta"]["content"] for each in deltas) == text  # vLLM's form
    assert (done.type, done.usage.input_tokens) == ("transcript.text.done", 1501)

    timed = {"response_format": "verbose_json", "timestamp_granularities": ["segment"]}
    verbose = transcribe(server, spoken(), **timed)
    assert verbose.duration == len(spoken()) / RATE and similarity(verbose.text, text) > 0.8
    for format, mark in ("srt", ","), ("vtt", r"\."):
        subtitles = transcribe(server, spoken(), response_format=format)
        cues = re.findall(rf"00:00:(\d\d){mark}(\d+) --> .*\n(.*)\n\n", subtitles)
        found = [(float(f"{seconds}.{rest}"), line) for seconds, rest, line in cues]
        assert found == [(x.start, x.text.strip()) for x in verbose.segments]


def test_translation_and_temperature(server):
    translations = server.client().audio.translations
    english = translations.create(model=TINY, file=audio_file(spoken("de"))).text
    assert re.search(r"\b(morning|have|time|today)\b", english.lower())
    hot = {"temperature": 3, "language": "en"}
    bodies = [{"seed": seed, "max_completion_tokens": 8} for seed in (1, 1, 2)]
    first, same, other = (transcribe(server, spoken(), extra_body=x, **hot).text for x in bodies)
    assert first == same != other


def test_a_browsers_recording_as_open_webui_sends_it(server):
    samples = np.interp(np.arange(3 * len(spoken())) / 3, np.arange(len(spoken())), spoken())
    webm = audio_file(samples, samples, format="webm", codec="libopus", rate=48000, live=True)
    status, reply = post_form(server, webm, model=TINY, language="")
    assert status == 200 and similarity(json.loads(reply)["text"], SAID["en-us"]) > 0.8


def test_a_long_recording_keeps_its_order_and_times_and_its_silence_is_empty(server):
    other = "The weather will be cold and wet in the north, with a little sunshine later."
    hiss = np.random.default_rng(0).normal(0, 0.003, 100 * RATE).astype(np.float32)
    samples = hiss.copy()
    samples[24 * RATE :][: RATE // 2] /= 2  # the quietest point, however espeak-ng pauses
    for second, words in (26, spoken()), (90, speak(other)):  # the first lies across 30 s
        samples[second * RATE :][: len(words)] += words
    reply = transcribe(server, samples, response_format="verbose_json")
    assert similarity(reply.text, f"{SAID['en-us']} {other}") > 0.75 and reply.duration == 100
    assert all(a.start <= a.end <= b.start for a, b in pairwise(reply.segments))
    assert reply.segments[0].start > 20 and reply.segments[-1].end > 90
    rising = hiss[: 6 * RATE] * np.geomspace(0.3, 4, 6 * RATE)  # a microphone's automatic gain
    for silence in hiss[: 40 * RATE], hiss[:RATE] * 0, hiss[:1], rising:
        assert transcribe(server, silence).text == ""
    assert [x.type for x in transcribe(server, hiss[:RATE], stream=True)] == [
        "transcript.text.done"
    ]
    server.await_idle()


@pytest.mark.parametrize(
    ("fields", "param", "reason"),
    [
        ({"language": "klingon"}, "language", "knows af, am"),
        ({"response_format": "diarized_json"}, "response_format", "is invalid"),
        ({"temperature": "warm"}, "temperature", "is invalid"),
        ({"temperature": "nan"}, "temperature", "is invalid"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities", "not supported"),
        ({"stream": "true", "response_format": "srt"}, "stream", "cannot be streamed"),
        ({"use_beam_search": "true"}, "use_beam_search", "not supported"),
        ({"n": "2"}, "n", "is invalid"),
        ({"to_language": "de"}, "to_language", "into English"),
        ({"language": ["en", "de"]}, "language", "more than once"),
        ({"prompt": b"\xff"}, "prompt", "UTF-8"),
        ({"prompt": "x" * 70_000}, "prompt", "longer than"),
        ({"file": b"not audio", "stream": "true"}, "file", "The file "),
        ({"file": b""}, "file", "The file "),
    ],
)
def test_bad_fields_get_a_400_that_names_them(server, fields, param, reason):
    status, reply = post_form(server, **{"file": audio_file(spoken())} | fields)
    error = json.loads(reply)["error"]
    assert (status, error["param"]) == (400, param) and reason in error["message"]


def test_limits_and_other_routes(server):
    too_long = audio_file(np.zeros(201 * RATE), format="flac", codec="flac", live=True)
    status, reply = post_form(server, too_long)
    assert status == 400 and "longer than 200 seconds" in reply
    status, reply = post_form(server, bytes(20_000_001))
    assert status == 413 and "--max-audio-bytes" in reply
    assert post_form(server, audio_file(spoken()), model="another")[0] == 404
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="other"\r\n\r\n\r\n'
    for body, headers, reason in [
        ({"file": "x"}, None, "must be multipart"),
        (part, form, "cut short"),
        (part + b"--b--", form, "`file` is required"),
        (part * 300 + b"--b--", form, "more than 256 fields"),
    ]:
        status, reply = server.call("/v1/audio/transcriptions", body, headers=headers)
        assert status == 400 and reason in reply["error"]["message"]
    for path, body in ("/v1/completions", {"prompt": "Hi"}), ("/pooling", {"input": "Hi"}):
        status, reply = server.call(path, body)
        assert status == 400 and "/v1/audio/transcriptions" in reply["error"]["message"]


def test_the_examples_of_the_reference_work(server, tmp_path):
    (tmp_path / "speech.mp3").write_bytes(audio_file(spoken(), format="mp3", codec="libmp3lame"))
    with server.open("/docs") as response:
        commands = re.findall("<pre>(.*/v1/audio/.*)</pre>", response.read().decode())
    assert len(commands) == 2
    for command in commands:
        script = f"URL={server.url}; {html.unescape(command)} -s --noproxy '*'"
        reply = json.loads(subprocess.check_output(["sh", "-c", script], cwd=tmp_path))
        assert similarity(reply["text"], SAID["en-us"]) > 0.7
