"""Qwen3-ASR's prompts and replies. A reply is `language German<asr_text>`, and then the text."""

import numpy as np
from msgspec.structs import replace

from aioinfer.engine.request import Delta, Request
from aioinfer.errors import ConfigError, RequestError
from aioinfer.multimodal.audio import Samples
from aioinfer.multimodal.layout import Layout
from aioinfer.multimodal.recipes import AudioRecipe, Recipe
from aioinfer.specs.audio import SAMPLE_RATE
from aioinfer.speech.recognizer import Reading, Recognizer, SpeechOptions
from aioinfer.text.tokenizer import Tokenizer

_TEXT_MARK = "<asr_text>"
_MAX_CLIP_TOKENS = 512  # a reply that repeats itself would otherwise run to the model's length
_MIN_SAMPLES = SAMPLE_RATE // 2  # the feature extractor pads a shorter clip in the same way
_UNSPACED_LANGUAGES = "zh", "yue", "ja", "th"


class Qwen3AsrRecognizer(Recognizer):
    clip_samples = 30 * SAMPLE_RATE

    def __init__(self, tokenizer: Tokenizer, recipe: Recipe | None) -> None:
        """`recipe` is None if the audio encoder was left out."""
        from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

        super().__init__(tokenizer)
        self._recipe = recipe
        self.languages = {code: name.lower() for code, name in LANGUAGE_CODE_TO_NAME.items()}
        if tokenizer.backend.token_to_id(_TEXT_MARK) is None:
            raise ConfigError(f"The tokenizer lacks {_TEXT_MARK}. Use Qwen3-ASR's own.")

    def request(self, samples: Samples, options: SpeechOptions, cache_scope: str) -> Request:
        """The prompt is the publisher's chat, with the client's `prompt` as its system message."""
        if not isinstance(recipe := self._recipe, AudioRecipe):
            raise RequestError("This model is served without its audio encoder.", "model")
        padded = np.pad(samples, (0, max(0, _MIN_SAMPLES - len(samples))))
        before, _, after = recipe.marks.mark.partition(recipe.marks.placeholder)
        reply = ""
        if len(options.languages) == 1:
            reply = f"language {self.languages[options.languages[0]].title()}{_TEXT_MARK}"
        texts = (
            f"<|im_end|>\n<|im_start|>user\n{before}",
            f"{after}<|im_end|>\n<|im_start|>assistant\n{reply}",
        )
        layout = Layout(texts, [recipe.from_samples(padded, cache_scope)], [recipe.marks])
        start, rest = self._tokenizer.encode_all(["<|im_start|>system\n", layout.text], False)
        tokens = [*start, *options.context, *rest]
        return replace(
            options.request,
            prompts=[tokens],
            media=layout.spans(tokens),
            max_tokens=options.request.max_tokens or _MAX_CLIP_TOKENS,
        )

    def reading(self, samples: Samples, options: SpeechOptions) -> Reading:
        codes = {f"language {name}": code for code, name in self.languages.items()}
        return _Qwen3AsrReading(options, len(samples), self._tokenizer, codes)


class _Qwen3AsrReading(Reading):
    def __init__(
        self, options: SpeechOptions, num_samples: int, tokenizer: Tokenizer, codes: dict[str, str]
    ) -> None:
        """`codes` has each language's code, by its header in lower case."""
        super().__init__(options, num_samples)
        self._tokenizer = tokenizer
        self._codes = codes
        self._mark = tokenizer.backend.token_to_id(_TEXT_MARK)
        self._output = ""
        self._header: str | None = None
        if len(options.languages) == 1:
            self._header = ""
            self.language = options.languages[0]

    def add(self, delta: Delta) -> None:
        self.tokens += delta.tokens
        self.logprobs += (each.logprob for each in delta.logprobs)
        self.finish_reason = delta.finish_reason
        self._output += delta.text
        if self._header is None and self._mark in delta.tokens:
            self._take_header(self.tokens.index(self._mark) + 1)
        if self._header is not None or self.finish_reason:  # with no mark, all is text
            text = self._output[len(self._header or "") :].lstrip()
            self.text = f" {text}" if text and self.language not in _UNSPACED_LANGUAGES else text

    @property
    def may_be_silent(self) -> bool:
        return self.no_speech_prob == 1

    @property
    def is_silent(self) -> bool:
        return self.may_be_silent

    def _take_header(self, length: int) -> None:
        self._header = self._tokenizer.decode(self.tokens[:length], skip_special_tokens=True)
        del self.tokens[:length], self.logprobs[:length]
        stated = self._header.removesuffix(_TEXT_MARK).strip().lower()
        self.language = self._codes.get(stated)
        self.no_speech_prob = float(stated == "language none")
