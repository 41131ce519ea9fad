"""Cuts a recording into clips that a model can take, each ending at a quiet point."""

from collections.abc import Generator, Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from aioinfer.multimodal.audio import Samples
from aioinfer.specs.audio import SAMPLE_RATE

_FRAME_SAMPLES = SAMPLE_RATE // 50
_PAUSE_FRAMES = 15  # 0.3 s: longer than the stop in a consonant, and as long as a short breath
_SILENCE_POWER = 1e-7  # -70 dB from full scale, which is ten steps of a 16-bit sample
_SYLLABLE_FRAMES = 10
_MIN_STEADY_SYLLABLES = 5
_BAND_EDGES = np.arange(2, 83, 10)  # in a frame's bins of 50 Hz: eight bands from 100 to 4100 Hz
_SPEECH_RISE = 2.5  # 4 dB. Chance makes a band of steady noise rise by about 2 dB
_CLICK_FRAMES = 3  # 60 ms, which is shorter than any stressed vowel
_PITCH_SAMPLES = SAMPLE_RATE // 20  # three periods of the deepest voice
_PITCH_BINS = 201  # of 20 Hz each, so the autocorrelation is that of sound sampled at 8 kHz
_PITCH_LAGS = slice(16, 134)  # from 500 down to 60 Hz
_PITCH_FRAMES = 3
_MIN_PERIODICITY = 0.125  # noise of any color reaches about 0.1, and a clear voice 0.2 to 0.5


class Clip(NamedTuple):
    start: int
    """The index in the recording of the clip's first sample."""
    samples: Samples
    is_silent: bool
    """Whether the clip is only silence, steady noise and clicks, for which models make up words."""

    @classmethod
    def of(cls, start: int, samples: Samples) -> "Clip":
        return cls(start, samples, not _may_hold_speech(samples))

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    def after(self, samples: int) -> "Clip":
        return Clip.of(self.start + samples, self.samples[samples:])


def cut_into_clips(
    blocks: Iterable[Samples | None], max_samples: int
) -> Generator[Clip | None, None, None]:
    """Yield clips that together are the recording, and None for a block that completes no clip.

    At most one clip and one block are held at a time, however long the recording is.
    """
    start = 0
    pending = bytearray()
    for block in blocks:
        if block is not None:
            pending += block.data
        while len(pending) > 4 * max_samples:
            window = np.frombuffer(pending[: 4 * max_samples], np.float32)
            length = _quietest_point(window)
            yield Clip.of(start, window[:length])
            start += length
            del pending[: 4 * length]
        yield None
    yield Clip.of(start, np.frombuffer(pending, np.float32))


def _quietest_point(window: Samples) -> int:
    """The middle of the quietest pause in the window's last third, and the last of equal ones."""
    start = len(window) * 2 // 3
    pauses = np.convolve(_frames(window[start:]).var(1), np.ones(_PAUSE_FRAMES), "same")
    # The sums at both ends cover fewer frames, and would pass for pauses.
    margin = min(_PAUSE_FRAMES, len(pauses) - 1) // 2
    backwards = pauses[margin : len(pauses) - margin][::-1]
    return start + (len(pauses) - margin - int(backwards.argmin())) * _FRAME_SAMPLES


def _may_hold_speech(samples: Samples) -> bool:
    """Whether some band, for as long as a syllable, rises above both silence and its usual level.

    Hiss, hum, tones and clicks never do. Speech does, also in noise that is louder than it.
    """
    if not len(frames := _frames(samples)):
        return False
    spectra = np.fft.rfft(frames * np.hanning(_FRAME_SAMPLES).astype(np.float32))
    # The factor undoes the window's loss, so that a frame's bins add up to its mean square.
    powers = np.abs(spectra[:, : _BAND_EDGES[-1]]) ** 2 * (16 / 3 / _FRAME_SAMPLES**2)
    bands = np.add.reduceat(powers, _BAND_EDGES[:-1], 1)
    around = np.pad(bands, ((_CLICK_FRAMES, _CLICK_FRAMES), (0, 0)))
    bands = np.median(sliding_window_view(around, 2 * _CLICK_FRAMES + 1, 0), 2)
    syllables = np.add.reduceat(bands, np.arange(0, len(bands), _SYLLABLE_FRAMES))
    syllables /= _SYLLABLE_FRAMES
    usual = np.median(syllables, 0) if len(syllables) >= _MIN_STEADY_SYLLABLES else 0
    return bool((syllables > _SPEECH_RISE * usual + _SILENCE_POWER).any())


def has_pitch(samples: Samples) -> bool:
    """Whether the sound is periodic for as long as a vowel. Breaths and rustling are not.

    Whispers are not either, so a lack of pitch only casts doubt on a clip's text.
    """
    hop = _PITCH_SAMPLES // 2
    padded = np.pad(samples, (0, _PITCH_SAMPLES + _PITCH_FRAMES * hop))
    frames = sliding_window_view(padded, _PITCH_SAMPLES)[::hop]
    spectra = np.fft.rfft(frames * np.hanning(_PITCH_SAMPLES).astype(np.float32))
    magnitudes = np.abs(spectra[:, :_PITCH_BINS])
    # Without the clip's usual spectrum, neither rumble nor hum looks periodic.
    correlations = np.fft.irfft(magnitudes / (magnitudes.mean(0) + _SILENCE_POWER))
    is_periodic = correlations[:, _PITCH_LAGS].max(1) > _MIN_PERIODICITY * correlations[:, 0]
    return bool(sliding_window_view(is_periodic, _PITCH_FRAMES).all(1).any())


def _frames(samples: Samples) -> Samples:
    whole = len(samples) // _FRAME_SAMPLES * _FRAME_SAMPLES
    return samples[:whole].reshape(-1, _FRAME_SAMPLES)
