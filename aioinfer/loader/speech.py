"""Reads Whisper's generation settings, and refuses the flags that Whisper does not support."""

import dataclasses
from typing import Any

from aioinfer.checkpoint.files import convert
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError
from aioinfer.loader import Checkpoint, WhisperSettings
from aioinfer.loader.media_settings import has_pyav
from aioinfer.specs.messages import MAX_BIASES

_ENGLISH_ONLY_VOCAB_SIZE = 51864
_MAX_LANGUAGES = 256  # a request's candidate languages take biases too


def check_encoder_decoder_flags(config: ModelConfig) -> None:
    speculation = config.speculative_config
    if not has_pyav():
        raise ConfigError("Whisper needs PyAV to decode audio. Install `aioinfer[media]`.")
    if config.adapter_slots:
        raise ConfigError(
            "Whisper takes no LoRA adapters. Merge the adapter into the model, with PEFT's "
            "`merge_and_unload`."
        )
    if speculation and speculation.method != "ngram":
        raise ConfigError("Whisper takes no drafter. Remove --speculative-config.")
    if config.runner == "pooling" or config.convert != "auto":
        raise ConfigError("Whisper only transcribes. Remove --runner, --convert and --task.")


def with_whisper_settings(checkpoint: Checkpoint, stated: dict[str, Any]) -> Checkpoint:
    """`stated` is the content of generation_config.json, or of config.json if there is none."""
    vocab_size = checkpoint.spec.vocab_size
    given = {name: value for name, value in stated.items() if value is not None}
    default = {"is_multilingual": vocab_size != _ENGLISH_ONLY_VOCAB_SIZE}
    settings = convert(default | given, WhisperSettings, checkpoint.folder)
    tokens = settings.suppress_tokens
    limit = MAX_BIASES - _MAX_LANGUAGES
    if len(tokens) > limit or not all(0 <= token < vocab_size for token in tokens):
        raise ConfigError(
            f"{checkpoint.folder} cannot be served: suppress_tokens must list at most {limit} "
            f"token ids, from 0 to {vocab_size - 1}."
        )
    return dataclasses.replace(checkpoint, whisper=settings)
