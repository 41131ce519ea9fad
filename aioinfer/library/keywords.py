"""Converts the library's keyword arguments to the flags and request fields of the same names."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from aioinfer.app.validation import check_together
from aioinfer.config.json_flags import parse_json_flag
from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, RequestError
from aioinfer.http.core.body import decode

S = TypeVar("S", bound=msgspec.Struct)

_HTTP_ONLY_FIELDS = {"stream", "stream_options", "echo", "return_token_ids", "encoding_format"}


def to_config(flags: Mapping[str, Any]) -> Config:
    defaults = msgspec.structs.asdict(Config())
    if problem := _describe_unknown(flags, defaults):
        raise ConfigError(problem)
    plain = {}
    for name, value in flags.items():
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        is_single_item = isinstance(value, str) and isinstance(defaults[name], tuple)
        plain[name] = parse_json_flag(name, [value] if is_single_item else value)
    try:
        config = msgspec.convert(plain, Config)
    except msgspec.ValidationError as error:
        raise ConfigError(
            re.sub(r"(.*) - at `\$\.(.*)`", r"`\2` is invalid: \1.", str(error))
        ) from None
    check_together(config)
    if config.node_rank:
        raise ConfigError("Only host 0 can be embedded. On the others, run `aioinfer serve`.")
    return config


async def to_options(kind: type[S], options: Mapping[str, Any]) -> S:
    """Build a request's body from keywords. Unlike over HTTP, an unknown name is an error."""
    if problem := _describe_unknown(options, set(kind.__struct_fields__) - _HTTP_ONLY_FIELDS):
        raise RequestError(problem)
    return await to_body(kind, options)


async def to_body(kind: type[S], fields: Mapping[str, Any]) -> S:
    """Build a request's body through JSON, so that it gets the server's checks and messages."""
    try:
        encoded = msgspec.json.encode(fields, enc_hook=_as_list)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The request cannot be written as JSON: {error}.") from None
    return await decode(bytearray(encoded), kind)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # arrays and tensors of token ids have it
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _describe_unknown(names: Collection[str], known: Collection[str]) -> str | None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean `{close[0]}`?" if close else ""
            return f"There is no keyword `{name}`.{hint}"
    return None
