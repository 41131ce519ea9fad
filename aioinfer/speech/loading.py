"""Picks a checkpoint's recognizer."""

from aioinfer.loader import Checkpoint
from aioinfer.multimodal.prompts import ChatPrompter
from aioinfer.speech.qwen3_asr import Qwen3AsrRecognizer
from aioinfer.speech.recognizer import Recognizer
from aioinfer.speech.whisper import WhisperRecognizer
from aioinfer.text.tokenizer import Tokenizer


def recognizer_for(
    checkpoint: Checkpoint, tokenizer: Tokenizer, chats: ChatPrompter, max_length: int
) -> Recognizer | None:
    """Return None unless the model transcribes."""
    if checkpoint.whisper is not None:
        return WhisperRecognizer(checkpoint, tokenizer, max_length)
    if checkpoint.spec.transcribes:
        return Qwen3AsrRecognizer(tokenizer, chats.recipes.get("audio") if chats.recipes else None)
    return None
