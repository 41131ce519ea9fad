"""Reads the flags that an administrator sends with a model, as the command line reads them."""

import logging
from collections.abc import Mapping
from typing import Any

import orjson

from aioinfer.cli.flags import Invocation, model_config
from aioinfer.cli.options import Setting, Vocabulary
from aioinfer.cli.words import plain_name
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError

log = logging.getLogger(__name__)

# A list of what is allowed, so that no flag that runs code, names a file to show or write, or
# widens what clients may do is ever among them by oversight.
RUNTIME_FLAGS = frozenset(
    """
    model served-model-name revision load-format dtype model-impl quantization max-model-len
    hf-overrides tokenizer-mode chat-template-content-format default-chat-template-kwargs
    override-generation-config seed max-logprobs logprobs-mode tool-call-parser
    enable-auto-tool-choice enable-reasoning reasoning-parser language-model-only omit-images
    limit-mm-per-prompt mm-processor-kwargs runner convert task pooler-config enable-lora
    lora-modules max-loras max-lora-rank max-cpu-loras max-queued-requests max-queued-tokens
    max-num-seqs max-num-batched-tokens block-size gpu-memory-utilization kv-cache-memory-bytes
    kv-offloading-size kv-cache-dtype enable-prefix-caching scheduling-policy speculative-config
    kernels attention-backend enforce-eager batch-invariant tensor-parallel-size
    decode-context-parallel-size pipeline-parallel-size data-parallel-size devices on-demand
    sleep-idle-seconds on-demand-timeout max-restarts restart-window
    """.split()  # noqa: SIM905 - a list would take a line for each
)


def read_runtime_flags(defaults: Config, flags: Mapping[str, Any]) -> Config:
    vocabulary = Vocabulary({})
    settings: dict[str, Setting] = {}
    for key, value in flags.items():
        if (name := vocabulary.find(plain_name(key))) is None:
            raise ConfigError(vocabulary.unknown(plain_name(key)[:100]))
        flag = name.removeprefix("no-")
        if flag not in RUNTIME_FLAGS:
            raise ConfigError(f"--{flag} can be set only when the server starts.")
        if flag == "lora-modules" and defaults.lora_root is not None:
            raise ConfigError(
                "--lora-root confines this model's adapters. Load them with /v1/load_lora_adapter."
            )
        if flag in settings:
            raise ConfigError(f"--{flag} is set twice. Remove one of the two.")
        settings[flag] = Setting(name, _as_flag_value(value))
    remarks = Invocation("serve")
    config = model_config(defaults, [*settings.values()], remarks)
    for warning in remarks.warnings:
        log.warning("%s", warning)
    return config


def _as_flag_value(value: Any) -> Any:
    """A flag's reader takes text for a number or a switch, as it would from a command line."""
    if isinstance(value, list):
        return [*map(_as_flag_value, value)]
    return orjson.dumps(value).decode() if isinstance(value, int | float) else value
