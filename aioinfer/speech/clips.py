"""Cuts a recording into clips that a model can take, each ending at a quiet point."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from aioinfer.multimodal.audio import Samples
from aioinfer.specs.audio import SAMPLE_RATE

_FRAME_SAMPLES = SAMPLE_RATE // 50
_PAUSE_FRAMES = 15  # 0.3 s: longer than the stop in a consonant, and as long as a short breath
_SILENCE_POWER = 1e-7  # -70 dB from full scale, which is ten steps of a 16-bit sample


class Clip(NamedTuple):
    start: int
    """The index in the recording of the clip's first sample."""
    samples: Samples
    is_silent: bool
    """Whether no frame is loud enough to be speech. Models make up words for such a clip."""

    @classmethod
    def of(cls, start: int, samples: Samples) -> "Clip":
        return cls(start, samples, bool(_frame_powers(samples).max(initial=0) < _SILENCE_POWER))

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    def after(self, samples: int) -> "Clip":
        return Clip.of(self.start + samples, self.samples[samples:])


def cut_into_clips(blocks: Iterable[Samples | None], max_samples: int) -> Iterator[Clip | None]:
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
    pauses = np.convolve(_frame_powers(window[start:]), np.ones(_PAUSE_FRAMES), "same")
    # The sums at both ends cover fewer frames, and would pass for pauses.
    margin = min(_PAUSE_FRAMES, len(pauses) - 1) // 2
    backwards = pauses[margin : len(pauses) - margin][::-1]
    return start + (len(pauses) - margin - int(backwards.argmin())) * _FRAME_SAMPLES


def _frame_powers(samples: Samples) -> Samples:
    """Each whole frame's variance, which a microphone's constant offset does not change."""
    whole = len(samples) // _FRAME_SAMPLES * _FRAME_SAMPLES
    powers: Samples = samples[:whole].reshape(-1, _FRAME_SAMPLES).var(1)
    return powers
