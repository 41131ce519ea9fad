"""The interface of a speech model's family: how a clip is asked for, and how the reply is read."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aioinfer.engine.request import Delta, Request
from aioinfer.engine.sequence import FinishReason
from aioinfer.errors import RequestError
from aioinfer.multimodal.audio import Samples
from aioinfer.text.tokenizer import Tokenizer

_MAX_COMPRESSION_RATIO = 2.4  # OpenAI's threshold


@dataclass(frozen=True, kw_only=True)
class SpeechOptions:
    """What a client asks of every clip of its recording."""

    request: Request
    """The sampling settings, the adapter and the like, with no prompt yet."""
    translates: bool = False
    """Whether the text is to be English, whatever is spoken."""
    languages: tuple[str, ...] = ()
    """The codes of the languages that may be spoken. Empty means all that the model knows."""
    context: Sequence[int] = ()
    """The tokens of the client's `prompt`."""
    has_timestamps: bool = False


class Span(NamedTuple):
    """A run of a clip's text. `start` and `end` are in samples from the clip's start."""

    start: int
    end: int
    text: str
    tokens: slice
    """The span's part of its reading's `tokens` and `logprobs`."""


class Reading(ABC):
    """One sequence's output for one clip, as far as it has arrived."""

    def __init__(self, options: SpeechOptions, num_samples: int) -> None:
        self.options = options
        self.num_samples = num_samples
        self.text = ""
        """The text so far, with a space first if one belongs between this clip and the last."""
        self.tokens: list[int] = []
        """The text's tokens, timestamps and EOS, with one of `logprobs` for each."""
        self.logprobs: list[float] = []
        self.language: str | None = None
        self.no_speech_prob = 0.0
        self.finish_reason: FinishReason | None = None

    @abstractmethod
    def add(self, delta: Delta) -> None: ...

    @property
    def may_be_silent(self) -> bool:
        """Whether the text must wait for `is_silent`, which is known only at the end."""
        return False

    @property
    def is_silent(self) -> bool:
        """Whether the model heard no speech, so that any text is made up."""
        return False

    def spans(self) -> tuple[list[Span], int]:
        """Return the finished text, and how many of the clip's samples it accounts for."""
        return [Span(0, self.num_samples, self.text, slice(self.length))], self.num_samples

    @property
    def length(self) -> int:
        """The number of `tokens` before EOS."""
        return max(0, len(self.tokens) - (self.finish_reason == "stop"))

    @property
    def avg_logprob(self) -> float:
        return sum(self.logprobs) / max(1, len(self.logprobs))

    @property
    def is_repetitive(self) -> bool:
        return self.compression_ratio > _MAX_COMPRESSION_RATIO

    @property
    def compression_ratio(self) -> float:
        encoded = self.text.strip().encode()
        return len(encoded) / len(zlib.compress(encoded))


class Recognizer(ABC):
    clip_samples: int
    """The length of the longest clip."""
    languages: Mapping[str, str]
    """The English name of each language that the model knows, in lower case, by its code."""
    encoder_tokens = 0
    """The tokens that a clip takes beside its prompt, in a model with cross-attention."""
    can_translate = False
    has_timestamps = False
    language_tokens: frozenset[int] = frozenset()
    """The tokens that state a reply's language, in a model that must keep to one for a recording.
    Later clips are told the language of the first clip with speech."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @abstractmethod
    def request(self, samples: Samples, options: SpeechOptions, cache_scope: str) -> Request:
        """Make the request for one clip. This blocks."""

    @abstractmethod
    def reading(self, samples: Samples, options: SpeechOptions) -> Reading:
        """Make the reader of the reply to that request. This blocks."""

    def encode_context(self, text: str) -> list[int]:
        """Tokenize a client's text, in which any control token stays text. This blocks."""
        return self._tokenizer.encode(self._tokenizer.quoting.quote(text), False)

    def language_code(self, asked: str, field: str) -> str:
        """Take a code such as `de`, a browser's `de-CH`, or a name such as `German`."""
        key = asked.strip().lower()
        by_name = {name: code for code, name in self.languages.items()}
        if (code := by_name.get(key) or re.split("[-_]", key)[0]) in self.languages:
            return code
        known = ", ".join(sorted(self.languages))
        raise RequestError(f"`{field}` is {asked[:50]!r}, and this model knows {known}.", field)
