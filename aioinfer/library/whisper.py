"""Whisper's prompts in `LLM.generate`. The clip goes to the encoder, and has no placeholder."""

import asyncio
from collections.abc import Sequence

from aioinfer.app.assembly import Model
from aioinfer.base.fairness import CLIENT
from aioinfer.engine.request import Request
from aioinfer.errors import RequestError
from aioinfer.multimodal.audio import read_audio
from aioinfer.multimodal.errors import MediaError
from aioinfer.multimodal.prompts import Prompt
from aioinfer.specs.audio import SAMPLE_RATE
from aioinfer.speech.recognizer import SpeechOptions
from aioinfer.text.chat import MediaItem

_FIELD = "multi_modal_data"


async def whisper_prompt(
    model: Model, content: str | list[int], items: Sequence[MediaItem]
) -> Prompt:
    """`content` is the decoder's prompt. An empty one stands for <|startoftranscript|>."""
    recognizer = model.recognizer
    assert recognizer is not None
    if [item.modality for item in items] != ["audio"] or items[0].data is None:
        raise RequestError("This model takes one `audio`, as samples, bytes or a Path.", _FIELD)
    max_seconds = recognizer.clip_samples / SAMPLE_RATE
    try:
        samples = await read_audio(items[0].data, SAMPLE_RATE, max_seconds, model.chats.threads)
    except MediaError as error:
        raise RequestError(f"The audio {error}.", _FIELD) from None
    clip = await asyncio.to_thread(
        recognizer.request,
        samples[: recognizer.clip_samples],
        SpeechOptions(request=Request(prompts=[])),
        CLIENT.get().cache_scope,
    )
    [tokens] = await model.prompter.from_prompts([content], False, None)
    return Prompt(tokens or clip.prompts[0], clip.media)
