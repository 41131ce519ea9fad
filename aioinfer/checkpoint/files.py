"""Reads a checkpoint's files, and says what is wrong with one that cannot be read."""

import io
import json
import os
import stat
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import msgspec

from aioinfer.errors import ConfigError

T = TypeVar("T")

CONFIG_FILE = "config.json"
QUANT_CONFIG_FILE = "hf_quant_config.json"
"""The file in which ModelOpt describes its quantization, if config.json does not."""
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model"),
    *("sentencepiece.bpe.model", "spiece.model", "vocab.json", "vocab.txt"),
)
"""transformers can build a tokenizer from any one of these files."""

_LFS_POINTER = b"version https://git-lfs"


def no_config(model: str, names: list[str]) -> ConfigError:
    """Explain why a folder or a Hub repository with the files `names` has no config.json."""
    if "snapshots" in names:
        hint = "It is a folder of the Hub's cache: name one of its snapshots, or the model itself."
    elif "adapter_config.json" in names:
        hint = "It is an adapter: name the model that it was trained on."
    else:
        hint = "Name a checkpoint in transformers' format."
    return ConfigError(f"{model} has no {CONFIG_FILE}. {hint}")


def read_start(path: Path, size: int = -1) -> bytes:
    """Read the first `size` bytes of a checkpoint's file, or by default all of them."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for its writer
            raise ConfigError(f"{path} is a folder, a pipe or a device, and must be a file.")
        with path.open("rb") as file:
            data = file.read(size)
    except FileNotFoundError:
        state = f"a link to {path.readlink()}, which is missing" if path.is_symlink() else "missing"
        raise ConfigError(f"{path} is {state}. Download or copy the checkpoint again.") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from error
    if data.startswith(_LFS_POINTER):
        raise ConfigError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
    return data


def read_json(path: Path, limit: int | None = None) -> dict[str, Any]:
    value = read_json_value(path, limit)
    if not isinstance(value, dict):
        raise ConfigError(f"{path} does not hold a JSON object. Fix or replace it.")
    return value


def read_json_value(path: Path, limit: int | None = None) -> object:
    """Parse a JSON file, in UTF-8 or UTF-16. A file of over `limit` bytes is refused."""
    data = read_start(path, -1 if limit is None else limit + 1)
    if limit is not None and len(data) > limit:
        raise ConfigError(f"{path} is larger than {limit:,} bytes, which no such file needs to be.")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. Fix or replace it.") from error


def convert(value: object, kind: type[T], source: str | Path) -> T:
    """Convert settings to the struct `kind`. `source` is the file or flag that an error names."""
    try:
        return msgspec.convert(value, kind, strict=False)  # 40.0 and "40" can only mean 40
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"{source} has a bad value: {one_line(error)}. Fix or remove it."
        ) from error


def read_text(path: str, flag: str) -> str:
    """Read the text file that `flag` names."""
    try:
        return decode(expand(path).read_bytes(), path)
    except OSError as error:
        raise ConfigError(f"{flag} {expand(path)} cannot be read: {error.strerror}.") from None


def decode(data: bytes, path: str | Path) -> str:
    """Decode a text file, in any encoding that `json.loads` takes. `path` is for the error."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None


def one_line(error: BaseException) -> str:
    """Return a library's error message on one line, to be quoted in one of our messages."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def expand(path: str) -> Path:
    """Make a path absolute and expand `~`, as no shell does in `--model=~/x` or in a unit file."""
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:  # no such home
        return Path(path).absolute()


def is_inside(file: object) -> bool:
    """Whether a path that a checkpoint states stays within the checkpoint's folder."""
    if not isinstance(file, str) or "\0" in file:
        return False
    return not file.startswith("/") and ".." not in PurePosixPath(file).parts


def exists(path: Path) -> bool:
    """Like `Path.exists`, but False where that raises: for a long name or a forbidden folder."""
    return os.path.exists(path)  # noqa: PTH110
