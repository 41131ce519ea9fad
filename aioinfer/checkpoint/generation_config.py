"""What a checkpoint says about sampling, and about where a reply ends."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from aioinfer.checkpoint.files import convert, expand, read_json
from aioinfer.config.fields import Count
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError

log = logging.getLogger(__name__)

FILE = "generation_config.json"


class _EosSettings(Struct):
    eos_token_id: int | list[int] | None = None


class _SamplingDefaults(Struct, omit_defaults=True):
    """The keys of generation_config.json that are used. `do_sample` is ignored, as in vLLM."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**30)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    max_new_tokens: Count | None = None


def eos_token_ids(settings: dict[str, Any], source: str | Path, vocab_size: int) -> frozenset[int]:
    """Return the EOS ids, without those outside the vocabulary, such as a -1 that means none."""
    stated = convert(settings, _EosSettings, source).eos_token_id
    tokens = [stated] if isinstance(stated, int) else stated or []
    return frozenset(token for token in tokens if 0 <= token < vocab_size)


def sampling_defaults(config: ModelConfig, own: dict[str, Any], path: Path) -> dict[str, float]:
    """Combine the flags with `own`, the content of the checkpoint's generation config at `path`."""
    settings = own
    overrides = config.override_generation_config or {}
    if config.generation_config == "vllm":
        settings = {}
    elif config.generation_config != "auto":
        path = _named_file(config.generation_config)
        settings = read_json(path)
    if unused := [name for name in overrides if name not in _SamplingDefaults.__struct_fields__]:
        log.warning(
            "--override-generation-config can set only %s, so this has no effect: %s",
            ", ".join(_SamplingDefaults.__struct_fields__),
            ", ".join(unused),
        )
    convert(overrides, _SamplingDefaults, "--override-generation-config")
    defaults: dict[str, float] = msgspec.to_builtins(
        convert(settings | overrides, _SamplingDefaults, path)
    )
    return defaults


def _named_file(name: str) -> Path:
    for path in (expand(name) / FILE, expand(name)):
        if os.path.isfile(path):  # noqa: PTH113 (Path's raises where access is denied)
            return path
    raise ConfigError(
        f"--generation-config must be auto, vllm or a folder with a {FILE}, and there is no "
        f"{expand(name) / FILE}."
    )
