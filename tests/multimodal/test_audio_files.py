"""Audio files of every listed format, and those that are damaged, too long or no audio at all."""

import asyncio
import select
import socket
import struct
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest

from aioinfer.multimodal.audio import decode_audio, read_audio
from aioinfer.multimodal.containers import open_track
from aioinfer.multimodal.errors import MediaError
from aioinfer.multimodal.threads import MediaThreads
from tests.multimodal.files import audio_file, footage, tone, video_file

FORMATS = {
    "wav": ("wav", "pcm_s16le", 44100),
    "wav-8-bit": ("wav", "pcm_u8", 11025),
    "wav-24-bit": ("wav", "pcm_s24le", 96000),
    "wav-telephone": ("wav", "pcm_mulaw", 8000),
    "mp3": ("mp3", "libmp3lame", 44100),
    "flac": ("flac", "flac", 22050),
    "ogg-opus": ("ogg", "libopus", 48000),
    "ogg-vorbis": ("ogg", "vorbis", 44100),
    "m4a": ("ipod", "aac", 44100),
    "m4a-lossless": ("ipod", "alac", 48000),
    "aac": ("adts", "aac", 32000),
    "aiff": ("aiff", "pcm_s16be", 22050),
    "webm": ("webm", "libopus", 48000),
}


def stereo(name, seconds=1, **options):
    format, codec, rate = FORMATS[name]
    sound = tone(seconds, rate)
    return audio_file(sound, sound, format=format, codec=codec, rate=rate, **options)


def decoded(data, max_seconds=30):
    return np.concatenate([x for x in decode_audio(data, 16000, max_seconds) if x is not None])


def assert_is_tone(samples, seconds):
    assert samples.dtype == np.float32
    assert len(samples) / 16000 == pytest.approx(seconds, abs=0.15)
    middle = samples[4000:12000]
    assert np.abs(np.fft.rfft(middle)).argmax() * 2 == 440
    assert middle.std() == pytest.approx(0.5**1.5, rel=0.1)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_sound(name):
    assert_is_tone(decoded(stereo(name)), 1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("webm", {}),
        ("wav", {}),
        ("flac", {}),
        ("mp3", {}),
        ("m4a", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_a_recorders_file_states_no_duration(name, options):
    assert_is_tone(decoded(stereo(name, live=True, **options)), 1)


def test_a_videos_sound_is_read():
    assert_is_tone(decoded(video_file(footage(10), sound=tone(1))), 1)


@pytest.mark.parametrize("channels", [1, 2, 3, 6, 8, 16])
def test_channels_are_averaged(channels):
    sounds = [tone(0.2, hertz=100 * (n + 1)) for n in range(channels)]
    np.testing.assert_allclose(decoded(audio_file(*sounds)), np.mean(sounds, 0), atol=1e-6)


def test_tags_and_joined_mp3_files_are_no_damage():
    first = stereo("mp3")
    second = audio_file(tone(1, 22050), format="mp3", codec="libmp3lame", rate=22050)
    assert_is_tone(decoded(first + b"TAG" + bytes(125)), 1)
    assert_is_tone(decoded(first + b"APETAGEX" + bytes(range(200))), 1)
    assert_is_tone(decoded(first + second), 2)


def with_rate(rate):
    data = audio_file(tone(0.1), codec="pcm_s16le")
    return data[:24] + struct.pack("<I", rate) + data[28:]


def with_hole(data):
    middle = len(data) // 2
    return data[:middle] + np.random.default_rng(0).bytes(2000) + data[middle + 2000 :]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"", "is not a WAV, MP3"),
        (lambda: b"<html>Not found</html>" * 20, "is not a WAV, MP3"),
        (lambda: stereo("m4a")[:3000], "or is damaged"),
        (lambda: (x := stereo("flac", 4))[: len(x) // 2], "is damaged .* of its 4.0 seconds"),
        (lambda: (x := stereo("webm", 4))[: len(x) // 2], "is damaged .* of its 4.0 seconds"),
        (lambda: (x := stereo("mp3", 4))[: len(x) // 2], "is damaged .* of its 4.0 seconds"),
        (lambda: stereo("wav")[:9000], "is damaged .* 9,000 of its 176,4"),
        (lambda: with_hole(stereo("m4a", 2)), "is damaged"),
        (lambda: with_hole(stereo("mp3", 2)), "is damaged"),
        (lambda: audio_file(tone(1), codec="pcm_s16le", live=True)[:78], "has no sound"),
        (lambda: audio_file(tone(1) * np.nan), "not finite"),
        (lambda: video_file(footage(2)), "has no audio track"),
        (lambda: with_rate(1), "sample rate of 1 Hz"),
        (lambda: with_rate(2**30), "sample rate of 1,073,741,824 Hz"),
    ],
)
def test_bad_files_are_named(make, words):
    with pytest.raises(MediaError, match=words):
        decoded(make())


def test_a_header_cannot_claim_gigabytes_of_index():
    data = bytearray(stereo("m4a", 0.3))
    for table, offset in (b"stsz", 12), (b"stsc", 16), (b"stts", 12):
        struct.pack_into(">I", data, data.rindex(table) + offset, 50_000_000)
    struct.pack_into(">I", data, data.rindex(b"stsz") + 8, 1)  # every sample has one byte
    with suppress(MediaError), open_track(bytes(data), "audio") as (_, track):
        assert len(track.index_entries) == 0
    with pytest.raises(MediaError, match="damaged"):
        decoded(bytes(data))


def test_a_stated_duration_is_refused_before_decoding():
    with pytest.raises(MediaError, match="is longer than 2 seconds"):
        next(decode_audio(stereo("flac", 3), 16000, 2))


def test_an_unstated_duration_is_refused_as_it_is_reached():
    blocks = []
    with pytest.raises(MediaError, match="is longer than 2 seconds"):
        blocks.extend(decode_audio(stereo("flac", 20, live=True), 16000, 2))
    assert sum(len(block) for block in blocks if block is not None) <= 2.25 * 16000


def test_a_playlist_opens_no_file_and_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp3").write_bytes(stereo("mp3"))
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for playlist in (
            "ffconcat version 1.0\nfile private.mp3\n",
            hls.format(tmp_path / "private.mp3"),
            hls.format(f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3"),
        ):
            with pytest.raises(MediaError, match="is not a WAV"):
                decoded(playlist.encode())
        assert select.select([listener], [], [], 0)[0] == []


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MediaError, match=r"aioinfer\[media\]"):
        decoded(b"RIFF")


async def test_endless_recordings_hold_up_no_other_and_stop_with_their_clients():
    threads = MediaThreads()
    closed = threading.Semaphore(0)

    def endless():
        try:
            yield "started"
            while not threading.Event().wait(0.001):
                yield None
        finally:
            closed.release()

    async def drain(started):
        async for _ in threads.stream("audio", endless()):
            started.set()

    events = [asyncio.Event() for _ in range(4)]
    tasks = [asyncio.create_task(drain(event)) for event in events]
    await asyncio.gather(*(event.wait() for event in events))
    sizes = []
    samples = await read_audio(stereo("wav"), 16000, 30, threads, sizes.append)
    assert_is_tone(samples, 1)
    assert sum(sizes) == samples.nbytes
    while tasks:
        tasks[-1].cancel()
        await asyncio.wait([tasks.pop()])
    for _ in events:
        assert await asyncio.to_thread(closed.acquire, timeout=60)
    threads.close()
