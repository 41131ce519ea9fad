"""The file of --lora-state: `{"version": 1, "adapters": {NAME: FOLDER}}`."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from aioinfer.checkpoint.files import exists, read_text
from aioinfer.errors import ConfigError


class _State(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    adapters: dict[str, str]


def read_state(path: Path) -> dict[str, str]:
    if exists(path) and not path.is_file():
        raise ConfigError(f"--lora-state {path} is not a regular file.")
    text = read_text(str(path), "--lora-state") if exists(path) else ""
    try:
        return msgspec.json.decode(text, type=_State).adapters if text.strip() else {}
    except msgspec.DecodeError as error:
        raise ConfigError(
            f"--lora-state {path} is not a list of adapters: {error}. Fix it, or delete it."
        ) from None


def write_state(path: Path, folders: dict[str, str]) -> None:
    """Whole or not at all, whenever the machine stops."""
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(_State(1, folders))) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"--lora-state {path} cannot be written: {error.strerror}.") from None
