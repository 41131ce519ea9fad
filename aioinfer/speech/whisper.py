"""Whisper's prompts and replies.

A prompt ends with <|startoftranscript|>, even if the language is known, and the sampler's rules
make the model write the rest of the header. So one sequence gives the probability that the clip
has no speech, the language and the text, and the clip is encoded once.
"""

import math
import re
from dataclasses import dataclass

from msgspec.structs import replace

from aioinfer.engine.request import Delta, Request
from aioinfer.errors import ConfigError
from aioinfer.loader import Checkpoint
from aioinfer.multimodal.audio import Samples
from aioinfer.multimodal.crops import MediaSpan, make_crop
from aioinfer.specs.audio import SAMPLE_RATE, WHISPER_TOKEN_SAMPLES
from aioinfer.specs.messages import LOWEST_LOGPROB, WhisperRules
from aioinfer.speech.clips import has_pitch
from aioinfer.speech.recognizer import Reading, Recognizer, Span, SpeechOptions
from aioinfer.text.tokenizer import Tokenizer

_CONTROL_TOKENS = "endoftext startoftranscript translate transcribe startofprev notimestamps"
_TIMESTAMP = re.compile(r"<\|\d+\.\d\d\|>")
_NO_SPEECH_THRESHOLD = 0.6  # OpenAI's threshold
_LOGPROB_THRESHOLD = -1.0  # OpenAI's threshold
_PITCHLESS_NO_SPEECH_THRESHOLD = 0.4  # whisper-tiny gives whispers under 0.3, and breaths over 0.5
_MIN_RESUMED_SAMPLES = SAMPLE_RATE  # both the part that is done, and the rest that is decoded again


@dataclass(frozen=True)
class _Vocabulary:
    """The ids of the control tokens. The languages lie between `start` and `translate`."""

    eos: int
    start: int
    translate: int
    transcribe: int
    start_of_previous: int
    no_timestamps: int

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "_Vocabulary":
        ids = []
        for name in _CONTROL_TOKENS.split():
            if (id := tokenizer.backend.token_to_id(f"<|{name}|>")) is None:
                raise ConfigError(f"The tokenizer lacks <|{name}|>. Use Whisper's own.")
            ids.append(id)
        return cls(*ids)

    @property
    def no_speech(self) -> int:
        """The token is spelled <|nocaptions|> before large-v3, and <|nospeech|> since."""
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1


def _language_code(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.decode([token]).strip("<|>")


class WhisperRecognizer(Recognizer):
    has_timestamps = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, max_length: int) -> None:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        super().__init__(tokenizer)
        assert checkpoint.whisper is not None
        self._encoder_flops = checkpoint.spec.encoder_flops
        self.encoder_tokens = checkpoint.spec.encoder_tokens
        self._ids = ids = _Vocabulary.of(tokenizer)
        self._blank = tokenizer.encode(" ", False)[0]
        self._suppressed = dict.fromkeys(checkpoint.whisper.suppress_tokens, LOWEST_LOGPROB)
        self._max_context = max_length // 2 - 1
        self._language_ids = {
            _language_code(tokenizer, id): id for id in range(ids.start + 1, ids.translate)
        }
        self.language_tokens = frozenset(self._language_ids.values())
        self._is_multilingual = self.can_translate = checkpoint.whisper.is_multilingual
        codes = self._language_ids if self._is_multilingual else ["en"]
        self.languages = {code: LANGUAGES.get(code, code) for code in codes}
        self.clip_samples = self.encoder_tokens * WHISPER_TOKEN_SAMPLES

    def encode_context(self, text: str) -> list[int]:
        """As in OpenAI's API, only the end of a long prompt counts."""
        tokens = super().encode_context(f" {text}")
        return tokens[max(0, len(tokens) - self._max_context) :]

    def request(self, samples: Samples, options: SpeechOptions, cache_scope: str) -> Request:
        ids = self._ids
        request = options.request
        header = self._header(options)
        rules = WhisperRules(
            header=header,
            has_timestamps=options.has_timestamps,
            blank=self._blank,
            eos=ids.eos,
            first_timestamp=ids.first_timestamp,
        )
        biases = self._suppressed
        if len(options.languages) > 1:
            others = (
                id for code, id in self._language_ids.items() if code not in options.languages
            )
            biases = biases | dict.fromkeys(others, LOWEST_LOGPROB)
        previous = [ids.start_of_previous, *options.context] if options.context else []
        grid = 1, self.encoder_tokens
        clip = make_crop({"samples": samples}, cache_scope, grid, self._encoder_flops)
        return replace(
            request,
            prompts=[[*previous, ids.start]],
            media=(MediaSpan(0, 1, clip, 0),),
            max_tokens=request.max_tokens and request.max_tokens + len(header),
            sampling=replace(
                request.sampling,
                whisper=rules,
                biases=biases,
                logprobs=1,
                logprob_token_ids=(ids.no_speech,),
            ),
        )

    def reading(self, samples: Samples, options: SpeechOptions) -> Reading:
        header_tokens = len(self._header(options))
        return _WhisperReading(options, samples, self._tokenizer, self._ids, header_tokens)

    def _header(self, options: SpeechOptions) -> tuple[tuple[int, int], ...]:
        ids = self._ids
        forced = [] if options.has_timestamps else [ids.no_timestamps]
        if self._is_multilingual:
            forced.insert(0, ids.translate if options.translates else ids.transcribe)
            if len(options.languages) != 1:
                return (ids.start + 1, ids.translate), *((id, id + 1) for id in forced)
            forced.insert(0, self._language_ids[options.languages[0]])
        return tuple((id, id + 1) for id in forced)


class _WhisperReading(Reading):
    def __init__(
        self,
        options: SpeechOptions,
        samples: Samples,
        tokenizer: Tokenizer,
        ids: _Vocabulary,
        header_tokens: int,
    ) -> None:
        super().__init__(options, len(samples))
        self._has_pitch = has_pitch(samples)
        self._tokenizer = tokenizer
        self._ids = ids
        self._header_left = header_tokens

    def add(self, delta: Delta) -> None:
        ids = self._ids
        if delta.is_first:
            self.no_speech_prob = math.exp(delta.logprobs[0].top_logprobs[0])
            first = delta.tokens[0]
            is_language = ids.start < first < ids.translate
            self.language = _language_code(self._tokenizer, first) if is_language else "en"
        self.tokens += delta.tokens[self._header_left :]
        self.logprobs += (each.logprob for each in delta.logprobs[self._header_left :])
        self._header_left = max(0, self._header_left - len(delta.tokens))
        self.text += _TIMESTAMP.sub("", delta.text)
        self.finish_reason = delta.finish_reason

    @property
    def may_be_silent(self) -> bool:
        return self.no_speech_prob > _NO_SPEECH_THRESHOLD or not self._has_pitch

    @property
    def is_silent(self) -> bool:
        """OpenAI's rule needs two signs. A sound with no pitch needs only one."""
        is_unsure = self.avg_logprob < _LOGPROB_THRESHOLD or self.is_repetitive
        if self._has_pitch:
            return is_unsure and self.no_speech_prob > _NO_SPEECH_THRESHOLD
        return is_unsure or self.no_speech_prob > _PITCHLESS_NO_SPEECH_THRESHOLD

    def spans(self) -> tuple[list[Span], int]:
        """Each span lies between two timestamps.

        A reply that ends with a span still open says that the speech goes on from where the last
        span closed. The model was trained to leave that speech to a clip that starts there.
        """
        if not self.options.has_timestamps:
            return super().spans()
        spans = []
        first = 0  # the index of the open span's first token
        for index, token in enumerate(self.tokens):
            if token >= self._ids.first_timestamp and index > first:
                spans.append(self._span(slice(first, index + 1), self._place(token)))
                first = index + 1
        is_open = first < self.length
        done = spans[-1].end if spans else 0
        goes_on = is_open or self.finish_reason == "length"
        if goes_on and min(done, self.num_samples - done) >= _MIN_RESUMED_SAMPLES:
            return spans, done
        if is_open:
            spans.append(self._span(slice(first, self.length), self.num_samples))
        return spans, self.num_samples

    def _span(self, part: slice, end: int) -> Span:
        tokens = self.tokens[part]
        text = self._tokenizer.decode([token for token in tokens if token < self._ids.eos])
        return Span(self._place(tokens[0]), end, text, part)

    def _place(self, timestamp: int) -> int:
        """The sample that a timestamp names. The model may name one in the clip's padding."""
        steps = timestamp - self._ids.first_timestamp
        return min(steps * WHISPER_TOKEN_SAMPLES, self.num_samples)
