"""Converts the library's keyword arguments to the flags and request fields of the same names."""

import difflib
import logging
import os
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from aioinfer.api.fields import from_python
from aioinfer.cli.flags import interpret
from aioinfer.cli.options import Setting, Vocabulary
from aioinfer.cli.words import CommandLine
from aioinfer.config.adapters import parse_lora_modules
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, RequestError

log = logging.getLogger(__name__)

S = TypeVar("S", bound=msgspec.Struct)

_HTTP_ONLY_FIELDS = {"stream", "stream_options", "echo", "return_token_ids", "encoding_format"}


def to_config(keywords: Mapping[str, Any]) -> Config:
    """Treat each keyword as the flag of its name, whether that is ours or vLLM's."""
    vocabulary = Vocabulary({})
    settings = []
    for keyword, value in keywords.items():
        name = keyword.replace("_", "-")
        if vocabulary.find(name) != name:  # unlike a flag, a keyword cannot be abbreviated
            known = [each.replace("-", "_") for each in (*vocabulary.options, *vocabulary.foreign)]
            raise ConfigError(_describe_unknown(keyword, known))
        if value is None or (isinstance(value, list | tuple) and not value):
            continue
        if keyword == "lora_modules" and not isinstance(value, str):
            value = parse_lora_modules(value)
        settings.append(Setting(name, _as_written(keyword, value)))
    # The other variables are for a server: its keys, and the place that torchrun gave it.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("VLLM_") and name != "VLLM_API_KEY"
    }
    invocation = interpret(CommandLine(settings), vocabulary, environment)
    for notice in invocation.notices:
        log.info("%s", notice)
    for warning in invocation.warnings:
        log.warning("%s", warning)
    if invocation.config.node_rank:
        raise ConfigError("Only host 0 can be embedded. On the others, run `aioinfer serve`.")
    return invocation.config


def to_options(kind: type[S], options: Mapping[str, Any]) -> S:
    """Build a request's body from keywords. Unlike over HTTP, an unknown name is an error."""
    check_keywords(options, set(kind.__struct_fields__) - _HTTP_ONLY_FIELDS)
    return from_python(kind, options)


def check_keywords(names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise RequestError(_describe_unknown(str(name), known), str(name))


def _as_written(keyword: str, value: Any) -> Any:
    """Return a value as a config file gives it: as text, a list of values, or a JSON object."""
    if isinstance(value, list | tuple | set):
        return [_as_written(keyword, each) for each in value]
    if isinstance(value, dict | msgspec.Struct):
        try:
            return msgspec.to_builtins(value, enc_hook=os.fspath, str_keys=True)
        except TypeError:
            raise ConfigError(f"`{keyword}` holds a value that JSON cannot express.") from None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        raise ConfigError(f"`{keyword}` cannot be code, since every rank needs its value.")
    return str(value).removeprefix("torch.") if keyword.endswith("dtype") else str(value)


def _describe_unknown(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    hint = f" Did you mean `{close[0]}`?" if close else ""
    return f"There is no keyword `{name}`.{hint}"
