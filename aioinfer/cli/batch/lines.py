"""Reads a batch's requests, a line at a time. A bad line spoils only itself."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import msgspec
import xxhash

from aioinfer.config.server import Config
from aioinfer.errors import ConfigError

ID_PREFIX = "batch_req_"


class _Named(msgspec.Struct):
    custom_id: str | int


class _Request(_Named):
    url: str
    body: dict[str, Any]
    method: str = "POST"


@dataclass(frozen=True)
class Line:
    number: int
    id: str
    """A hash of the line's text and the model, by which a later run recognises its result."""
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    problem: str = ""


def read_lines(path: Path, config: Config) -> Iterator[Line]:
    """Yield each request. Blank lines are skipped, but count in the line numbers."""
    first_uses: dict[str | int | None, int] = {}
    for number, text in enumerate(_texts(path, config.max_body_bytes), 1):
        if text == "":
            continue
        digest = xxhash.xxh3_128_hexdigest(f"{config.model}\n{text}".encode(errors="replace"))
        line = _parse(Line(number, ID_PREFIX + digest), text)
        if not line.problem and (first := first_uses.setdefault(line.custom_id, number)) != number:
            line = replace(line, problem=f"Line {first} has the same `custom_id`.")
        yield line


def _parse(line: Line, text: str | None) -> Line:
    if text is None:
        return replace(line, problem="It is longer than --max-body-bytes.")
    try:
        line = replace(line, custom_id=msgspec.json.decode(text, type=_Named).custom_id)
        request = msgspec.json.decode(text, type=_Request)
    except UnicodeError:
        return replace(line, problem="It is not UTF-8.")
    except (msgspec.ValidationError, RecursionError) as error:
        return replace(line, problem=f"It is not a batch request: {str(error)[:200]}.")
    except msgspec.DecodeError as error:
        return replace(line, problem=f"{error}. Each line must be one whole JSON object.")
    if request.method.upper() != "POST":
        return replace(line, problem="`method` must be POST.")
    if request.url.endswith("_lora_adapter"):
        return replace(line, problem="Lines run in any order, so adapters need --lora-modules.")
    return replace(line, url=request.url, body=request.body)


def _texts(path: Path, max_length: int) -> Iterator[str | None]:
    """Yield each line's text, or None for a line of over `max_length` characters."""
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a file, and a batch reads its requests twice.")
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape")
            while text := file.readline(max_length + 1):
                if len(text) <= max_length or text.endswith("\n"):
                    yield text.lstrip("\ufeff").strip()
                else:
                    _skip_line(file)
                    yield None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8, nor whole UTF-16. Save it as UTF-8.") from None


def _skip_line(file: IO[str]) -> None:
    while (rest := file.readline(1 << 20)) and not rest.endswith("\n"):
        pass
