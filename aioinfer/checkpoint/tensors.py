"""What a checkpoint's safetensors files hold, from little but their headers."""

import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO, NamedTuple

import orjson
from msgspec import Struct
from safetensors import SafetensorError, safe_open

from aioinfer.checkpoint.files import is_inside, one_line, read_json, read_start
from aioinfer.errors import ConfigError

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"

FLOATS = ("F16", "BF16", "F32", "F64")
BACKBONE_PREFIXES = (
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.",
    "backbone.",
    "transformer.",
    "bert.",
    "roberta.",
    "distilbert.transformer.",
    "distilbert.",
    "mpnet.",
    "nomic_bert.",
)
"""The prefixes of the backbone's tensor names, in a model with a head or a vision encoder."""

_STACK_AS_MODULE = re.compile(r"(\.experts\.(?:gate_up|up|down)_proj)\.(.+)")
_OTHER_FORMATS = {
    "pytorch_model*.bin": "pickled .bin files, which can run code",
    "consolidated*": "Mistral's or Meta's own format",
    "*.gguf": "GGUF",
}


Shape = tuple[int, ...]


class Entry(NamedTuple):
    path: Path
    key: str
    shape: Shape
    dtype: str


class TensorSpec(NamedTuple):
    """The types and the shapes that a stored tensor may have. The first shape is the usual one."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]


class StoredTensor(Struct, frozen=True, array_like=True):
    file: str
    key: str


TensorIndex = dict[str, StoredTensor]
"""Where each tensor that the model reads is stored."""
DRAFTER = "drafter/"
"""The prefix, in a TensorIndex, of the tensors of a drafter that is a checkpoint of its own."""


def without_prefix(key: str) -> str:
    return key.removeprefix(next(filter(key.startswith, BACKBONE_PREFIXES), ""))


def usual_name(key: str) -> str:
    """A key without the backbone's prefix, and with stacked experts spelled as transformers does.

    Some quantizers store `experts.down_proj_packed` as `experts.down_proj.weight_packed`.
    """
    return _STACK_AS_MODULE.sub(
        lambda found: found[1] + f"_{found[2]}".removeprefix("_weight"), without_prefix(key)
    )


def entry_files(model: str, names: Collection[str]) -> list[str]:
    """Pick from a checkpoint's file `names` its shard index, or else its safetensors files."""
    for name in (SHARD_INDEX, SINGLE_FILE):
        if name in names:
            return [name]
    if shards := sorted(
        name
        for name in names
        if name.endswith(".safetensors")
        and "/" not in name
        and not name.startswith(("consolidated", "adapter", "."))
    ):
        return shards
    for pattern, form in _OTHER_FORMATS.items():
        if any(fnmatch(name, pattern) for name in names):
            raise ConfigError(
                f"{model} has its weights only in {form}. Use a checkpoint with {SINGLE_FILE} or "
                "its shards, as transformers' `save_pretrained` writes them."
            )
    raise ConfigError(
        f"{model} has no weights: neither {SINGLE_FILE} nor {SHARD_INDEX}. To serve random ones, "
        "pass --load-format dummy."
    )


def read_weight_map(index: Path) -> dict[str, str]:
    """Read a shard index: a map from each tensor's key to the file that holds it."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(is_inside, weight_map.values())):
        raise ConfigError(f"{index} needs a weight_map from tensors to files in its own folder.")
    return weight_map


def read_header(path: Path) -> list[Entry]:
    read_start(path, 64)  # raises a clear error for a missing file or an LFS pointer
    try:
        with safe_open(path, framework="numpy") as file:
            keys = file.keys()
            views = {key: file.get_slice(key) for key in keys}
            return [
                Entry(path, key, tuple(view.get_shape()), view.get_dtype())
                for key, view in views.items()
            ]
    except (SafetensorError, OSError) as error:
        raise ConfigError(
            f"{path} is truncated or corrupt at {path.stat().st_size:,} bytes "
            f"({one_line(error)}). Delete {path.resolve()} and download or copy it again."
        ) from error


def tensor_spans(file: BinaryIO) -> dict[str, tuple[int, int]]:
    """Where each tensor's bytes start and end in a safetensors file that has just been opened."""
    header = orjson.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    offsets = {key: entry["data_offsets"] for key, entry in header.items()}
    first = file.tell()
    return {key: (first + start, first + end) for key, (start, end) in offsets.items()}


def samples(entry: Entry) -> list[bytes]:
    """Read pieces from all over a tensor, as raw bytes because numpy has no bfloat16."""
    with entry.path.open("rb") as file:
        start, end = tensor_spans(file)[entry.key]
        pieces = []
        for offset in range(start, end, max(4096, (end - start) // 64)):
            file.seek(offset)
            pieces.append(file.read(min(4096, end - offset)))
        return pieces
