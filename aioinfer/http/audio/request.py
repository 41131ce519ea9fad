"""The form that both audio routes take, and its meaning to a speech model."""

import asyncio
from typing import Annotated, Any, Literal, Self

import msgspec
from aiohttp import hdrs, web
from msgspec import Meta

from aioinfer.api.fields import invalid_field
from aioinfer.api.options import (
    CountOrAll,
    Fraction,
    Options,
    Penalty,
    RepetitionPenalty,
    Temperature,
)
from aioinfer.api.scheduling import Int64, Scheduling, ShortStr
from aioinfer.api.unsupported import Refused, refuse_unsupported, unsupported
from aioinfer.app.assembly import Model
from aioinfer.engine.request import Request
from aioinfer.errors import RequestError
from aioinfer.http.audio.form import form_parts
from aioinfer.speech.recognizer import Recognizer, SpeechOptions

_MAX_FIELD_BYTES = 64 << 10
_LISTS = "timestamp_granularities", "include", "languages", "keywords"
_TIMED_FORMATS = "verbose_json", "srt", "vtt"


class AudioRequest(Scheduling, kw_only=True):
    """A field that is empty counts as left out, and unknown fields are ignored."""

    file: bytes
    model: str | None = None
    language: ShortStr | None = None
    languages: tuple[ShortStr, ...] = ()
    prompt: str = ""
    keywords: tuple[ShortStr, ...] = ()
    hotwords: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: tuple[Literal["segment", "word"], ...] = ()
    include: tuple[Literal["logprobs"], ...] = ()
    stream: bool = False
    to_language: ShortStr | None = None

    temperature: Temperature = 0
    top_p: Fraction | None = None
    top_k: CountOrAll | None = None
    min_p: Fraction | None = None
    seed: Int64 | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1, le=2**30)] | None = None
    ignore_eos: bool = False
    n: Annotated[int, Meta(ge=1, le=1)] = 1

    use_beam_search: Refused = None
    known_speaker_names: Refused = None
    known_speaker_references: Refused = None
    transcript_mode: Refused = None
    vllm_xargs: Refused = None
    watermarking: Refused = None

    @classmethod
    async def from_upload(cls, request: web.Request, body: bytearray) -> Self:
        content_type = request.headers.get(hdrs.CONTENT_TYPE, "")
        fields = await asyncio.to_thread(_fields, content_type, body)
        try:
            decoded = msgspec.convert(fields, cls, strict=False)
        except msgspec.ValidationError as error:
            raise invalid_field(str(error)) from None
        refuse_unsupported(decoded)
        return decoded

    async def options(
        self, model: Model, recognizer: Recognizer, translates: bool
    ) -> SpeechOptions:
        self._check(recognizer, translates)
        field = "language" if self.language else "languages"
        asked = [self.language] if self.language else self.languages
        hints = self.prompt.strip(), self.hotwords, ", ".join(self.keywords)
        context = " ".join(filter(None, hints))
        return SpeechOptions(
            request=self._request(model),
            translates=translates,
            languages=tuple(dict.fromkeys(recognizer.language_code(x, field) for x in asked)),
            context=await asyncio.to_thread(recognizer.encode_context, context) if context else (),
            has_timestamps=self.response_format in _TIMED_FORMATS,
        )

    def _check(self, recognizer: Recognizer, translates: bool) -> None:
        format = self.response_format
        if translates and not recognizer.can_translate:
            raise RequestError(
                "This model only transcribes. Use /v1/audio/transcriptions.", "model"
            )
        if self.to_language and not (
            translates and recognizer.language_code(self.to_language, "to_language") == "en"
        ):
            raise unsupported("to_language", "/v1/audio/translations translates into English.")
        if "word" in self.timestamp_granularities:
            raise unsupported("timestamp_granularities.word", "Ask for `segment`.")
        if self.stream and format in _TIMED_FORMATS:
            raise RequestError(f"`{format}` cannot be streamed. Use `json` or `text`.", "stream")
        if self.include and format != "json":
            raise RequestError("`include` needs the `response_format` `json`.", "include")

    def _request(self, model: Model) -> Request:
        """The sampling fields mean what they mean in a completion, and have the same defaults."""
        shared = set(self.__struct_fields__) & set(Options.__struct_fields__)
        fields: dict[str, Any] = {name: getattr(self, name) for name in shared}
        options = Options(**fields, max_tokens=self.max_completion_tokens)
        return options.to_request(model, [], "prompt", logprobs=0, prompt_logprobs=None)


def _fields(content_type: str, body: bytearray) -> dict[str, Any]:
    """A list's items are repeated fields, named as in `include[]` or as in `include`."""
    fields: dict[str, Any] = {}
    for name, content in form_parts(content_type, body):
        name = name.removesuffix("[]")
        if name not in AudioRequest.__struct_fields__:
            continue
        if name in fields and name not in _LISTS:
            raise RequestError(f"The form has `{name}` more than once.", name)
        if name == "file":
            fields[name] = bytes(content)
        elif text := _text(name, content):
            fields[name] = [*fields.get(name, ()), text] if name in _LISTS else text
    return fields


def _text(name: str, content: memoryview) -> str:
    if len(content) > _MAX_FIELD_BYTES:
        raise RequestError(f"`{name}` is longer than {_MAX_FIELD_BYTES:,} bytes.", name)
    try:
        text = str(content, "utf-8")
    except UnicodeDecodeError:
        raise RequestError(f"`{name}` is not text in UTF-8.", name) from None
    is_switched_off = name in ("use_beam_search", "watermarking") and text.lower() == "false"
    return "" if is_switched_off else text
