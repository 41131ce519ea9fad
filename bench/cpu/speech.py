"""Transcribes 16 clips at once over HTTP, and with transformers in process, as one batch.

Both detect the language, and decode greedily.
aioinfer runs with its default flags, and transformers in float32. The target is twice its speed.
With --peer, faster-whisper transcribes the same clips, in float32 and in int8.

Then a fresh server transcribes one recording, and another one ten times as long. The targets are
at most twelve times the time, and twice the peak resident memory. espeak-ng speaks the clips.
"""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import wave
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from aioinfer.multimodal.audio import Samples, decode_audio
from aioinfer.specs.audio import SAMPLE_RATE
from bench import flags
from bench.report import Row, table
from bench.server import serve

MIN_SPEEDUP = 2
MAX_TIME_GROWTH = 12
MAX_MEMORY_GROWTH = 2

_SENTENCES = (
    "The old man climbed to the top of the tower every evening, and watched the ships come home.",
    "We should meet again on Friday morning, to talk about the budget for the coming year.",
    "Please remember to close all of the windows before you leave the office tonight.",
    "She opened the letter slowly, read it twice, and then put it back into her pocket.",
    "The weather will be cold and wet in the north, with a little sunshine later in the day.",
    "Nobody in the village could remember when the bridge over the river had been built.",
    "If you have any questions about your order, call the number at the bottom of the page.",
)
_PEER = """
import json, os, sys, tempfile, time
from concurrent.futures import ThreadPoolExecutor
from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel
name, files, repeats = json.load(sys.stdin)
cores, seconds = len(os.sched_getaffinity(0)), {}
with tempfile.TemporaryDirectory() as folder:
    TransformersConverter(name, copy_files=["tokenizer.json"]).convert(folder, force=True)
    for kind in "float32", "int8":
        model = WhisperModel(folder, "cpu", compute_type=kind, cpu_threads=1, num_workers=cores)
        def transcribe(file):
            return [*model.transcribe(file, beam_size=1, temperature=0, without_timestamps=True)[0]]
        transcribe(files[0])
        for _ in range(repeats):
            began = time.perf_counter()
            with ThreadPoolExecutor(cores) as threads:
                [*threads.map(transcribe, files)]
            seconds.setdefault(kind, []).append(time.perf_counter() - began)
json.dump(seconds, sys.stdout)
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.speech", description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--dtype", default="auto", help="the server's")
    parser.add_argument("--peer", help="a Python that has faster-whisper and transformers")
    parser.add_argument("--clips", type=flags.count, default=16)
    parser.add_argument("--seconds", type=flags.count, default=180, help="the shorter recording's")
    parser.add_argument("--repeats", type=flags.count, default=3)
    parser.add_argument("--only", choices=("clips", "recordings"))
    args = parser.parse_args(argv)
    groups = []
    if args.only != "recordings":
        groups.append(_clips(args))
    if args.only != "clips":
        groups.append(_recordings(args))
    print("\n\n".join(map(table, groups)))
    return int(any(row.problem for rows in groups for row in rows))


def speak(text: str, voice: str = "en-us", words_per_minute: int = 150) -> Samples:
    command = ["espeak-ng", "-v", voice, "-s", str(words_per_minute), "-w"]
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run([*command, file.name, text], check=True)
        blocks = decode_audio(file.read(), SAMPLE_RATE, max_seconds=3600)
        return np.concatenate([block for block in blocks if block is not None])


def _clips(args: argparse.Namespace) -> list[Row]:
    """Clips of two to four sentences, which take 10 to 25 seconds."""
    clips = [
        speak(" ".join((_SENTENCES * 2)[n % len(_SENTENCES) :][: 2 + n % 3]), "en-us", 145 + n)
        for n in range(args.clips)
    ]
    with serve(args.model, "--dtype", args.dtype) as server, ThreadPoolExecutor(len(clips)) as pool:
        ask = partial(_transcribe, server.target.url)
        ask(_wav(clips[0][::-1]))
        # Each round's clips differ in their last sample, so that none is in the encoder's cache.
        rounds = iter([[_wav(x[: -1 - n]) for x in clips] for n in range(args.repeats)])
        ours, texts = _timed(lambda: [*pool.map(ask, next(rounds))], args.repeats)
    generate = _transformers(args.model)
    generate(clips[:1])
    theirs, their_texts = _timed(partial(generate, clips), args.repeats)
    told, _ = _timed(partial(generate, clips, language="en"), 1)  # it then encodes only once

    spoken = sum(map(len, clips)) / SAMPLE_RATE

    def figures(seconds: float) -> dict[str, float]:
        return {
            "seconds": seconds,
            "times_real_time": spoken / seconds,
            "speedup": theirs / seconds,
        }

    same = sum(a == b.strip() for a, b in zip(texts, their_texts, strict=True))
    is_slow = theirs / ours < MIN_SPEEDUP
    problem = f"under {MIN_SPEEDUP} times transformers' speed" if is_slow else None
    note = f"{same} of {len(clips)} transcripts equal transformers'. They last {spoken:.0f} s."
    rows = [Row("aioinfer", figures(ours), problem, note), Row("transformers", figures(theirs))]
    rows.append(Row("transformers, told the language", figures(told)))
    if args.peer:
        for kind, seconds in _faster_whisper(args, clips).items():
            rows.append(Row(f"faster-whisper, {kind}", figures(statistics.median(seconds))))
    return rows


def _recordings(args: argparse.Namespace) -> list[Row]:
    """The speech repeats, but at other places in each clip, so no two clips are equal."""
    speech = speak(" ".join(_SENTENCES))
    rows: list[Row] = []
    for seconds in args.seconds, 10 * args.seconds:
        samples = np.resize(speech, seconds * SAMPLE_RATE)
        samples += np.random.default_rng(0).standard_normal(len(samples), np.float32) / 3000
        file = _wav(samples)
        with serve(
            args.model, "--dtype", args.dtype, f"--max-audio-bytes={2 * len(file)}"
        ) as server:
            _transcribe(server.target.url, _wav(speech[: 5 * SAMPLE_RATE]))
            taken, _ = _timed(partial(_transcribe, server.target.url, file), 1)
            gb = server.peak_resident_bytes() / 1e9
        rows.append(Row(f"{seconds} s recording", {"seconds": taken, "peak_resident_gb": gb}))
    growth = {name: rows[1].figures[name] / value for name, value in rows[0].figures.items()}
    is_over = growth["seconds"] > MAX_TIME_GROWTH or growth["peak_resident_gb"] > MAX_MEMORY_GROWTH
    limits = f"over {MAX_TIME_GROWTH} times the time, or {MAX_MEMORY_GROWTH} times the memory"
    return [*rows, Row("growth", growth, limits if is_over else None)]


def _transformers(name: str) -> Callable[..., list[str]]:
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor: Any = WhisperProcessor.from_pretrained(name)
    model: Any = WhisperForConditionalGeneration.from_pretrained(name, dtype="float32")

    def generate(clips: list[Samples], **options: str) -> list[str]:
        inputs = processor(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        tokens = model.generate(**inputs, **options)
        return list(processor.batch_decode(tokens, skip_special_tokens=True))

    return generate


def _faster_whisper(args: argparse.Namespace, clips: list[Samples]) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{index}.wav" for index in range(len(clips))]
        for file, clip in zip(files, clips, strict=True):
            Path(file).write_bytes(_wav(clip))
        task = json.dumps([args.model, files, args.repeats]).encode()
        return dict(json.loads(subprocess.check_output([args.peer, "-c", _PEER], input=task)))


def _timed(work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """The median seconds, and the last result."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), result


def _wav(samples: Samples) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def _transcribe(url: str, file: bytes) -> str:
    boundary = b"aioinfer-benchmark-boundary"
    part = b'Content-Disposition: form-data; name="file"; filename="speech.wav"'
    body = b"--%b\r\n%b\r\n\r\n%b\r\n--%b--\r\n" % (boundary, part, file, boundary)
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary.decode()}"}
    request = urllib.request.Request(f"{url}/v1/audio/transcriptions", body, headers)
    with urllib.request.urlopen(request, timeout=3600) as reply:
        return str(json.load(reply)["text"])


if __name__ == "__main__":
    sys.exit(main())
