"""Audio and video files, as recorders, phones and browsers write them."""

import base64
import io

import av
import numpy as np


class Pipe:
    """A browser's recorder cannot seek back, so its WebM has no duration and no index."""

    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data
        return len(data)

    def getvalue(self):
        return bytes(self.data)


def tone(seconds, rate=16000, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def add_sound(container, codec, rate, layout):
    track = container.add_stream(codec, rate, layout=layout)
    track.options = {"strict": "experimental"}
    return track


def write_sound(container, track, channels):
    interleaved = np.stack(channels, 1).reshape(1, -1).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(interleaved, "flt", track.layout)
    frame.sample_rate, frame.pts = track.rate, 0
    container.mux([*track.encode(frame), *track.encode()])


def audio_file(*channels, format="wav", codec="pcm_f32le", rate=16000, live=False, **options):
    file = Pipe() if live else io.BytesIO()
    with av.open(file, "w", format, options=options) as container:
        layout = {1: "mono", 2: "stereo"}.get(len(channels), f"{len(channels)}c")
        write_sound(container, add_sound(container, codec, rate, layout), channels)
    return file.getvalue()


def footage(count, width=64, height=48, seed=0):
    """Smooth frames that all differ, as [count, height, width, 3]."""
    phases = np.random.default_rng(seed).uniform(0, 6, 3)
    t, y, x = np.ogrid[:count, :height, :width]
    waves = [np.sin(x / (5 + n) + y / (9 - 2 * n) + t / 3 + phases[n]) for n in range(3)]
    return (128 + 100 * np.stack(waves, -1)).astype(np.uint8)


def video_file(
    frames,
    fps=10,
    format="mp4",
    codec="libx264",
    *,
    pixels="yuv420p",
    rotation=None,
    ticks=None,
    sound=None,
    live=False,
    muxer=None,
    **options,
):
    """`ticks` has each frame's time, in units of 1 / fps."""
    file = Pipe() if live else io.BytesIO()
    with av.open(file, "w", format, options=muxer or {}) as container:
        track = container.add_stream(codec, fps, options=options)
        track.height, track.width = frames[0].shape[:2]
        track.pix_fmt = pixels
        track.codec_context.thread_count = 1
        if rotation:
            track.set_display_rotation(**rotation)
        voice = sound is not None and add_sound(container, "aac", 16000, "mono")
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = ticks[index] if ticks else index
            container.mux(track.encode(frame))
        container.mux(track.encode())
        if voice:
            write_sound(container, voice, [sound])
    return file.getvalue()


def all_frames(data):
    """Every frame, decoded in the plainest way, as transformers' PyAV backend does it."""
    with av.open(io.BytesIO(data)) as container:
        return np.stack([x.to_ndarray(format="rgb24") for x in container.decode(video=0)])


def encoded(data):
    return base64.b64encode(data).decode()
