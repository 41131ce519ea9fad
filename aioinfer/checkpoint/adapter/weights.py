"""Lists the tensors in an adapter's file, and tells which of them are all zeros."""

import os
import zipfile
from collections.abc import Collection
from pathlib import Path

from aioinfer.checkpoint.adapter.spec import WEIGHT_FILES
from aioinfer.checkpoint.files import one_line, read_start
from aioinfer.checkpoint.tensors import Entry, read_header, tensor_spans
from aioinfer.errors import ConfigError

_MAX_HEADER_BYTES = 4 << 20  # thirty times a 70B model's. Parsing one holds the GIL.
_DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}
_SAVE_AGAIN = "Save the adapter again with PEFT's `save_pretrained`."


def find_weights_file(folder: Path) -> Path:
    for name in WEIGHT_FILES:
        if os.path.lexists(folder / name):
            read_start(folder / name, 64)  # raises for a broken link, a pipe or an LFS pointer
            return folder / name
    raise ConfigError(f"{folder} has neither {' nor '.join(WEIGHT_FILES)}. {_SAVE_AGAIN}")


def list_tensors(path: Path) -> list[Entry]:
    if path.suffix == ".bin":
        return _list_pickled(path)
    size = int.from_bytes(read_start(path, 8), "little")
    if _MAX_HEADER_BYTES < size < path.stat().st_size:
        raise ConfigError(f"{path} has a header of {size:,} bytes, which is no adapter's.")
    return read_header(path)


def all_zeros(path: Path, keys: Collection[str]) -> set[str]:
    """The `keys` whose tensors have values, and only zeros. `list_tensors` has checked the file."""
    if not keys:
        return set()
    if path.suffix == ".bin":
        import torch

        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {key for key in keys if tensors[key].numel() and not tensors[key].any()}
    with path.open("rb") as file:
        spans = tensor_spans(file)

        def is_zero(start: int, end: int) -> bool:
            return 0 < end - start == os.pread(file.fileno(), end - start, start).count(0)

        return {key for key in keys if is_zero(*spans[key])}


def _list_pickled(path: Path) -> list[Entry]:
    import torch

    _check_archive(path)
    try:
        tensors = torch.load(path, map_location="meta", weights_only=True)
    except Exception as error:  # torch's own message would advise running the file's code
        raise ConfigError(
            f"{path} is corrupt, or holds more than tensors and could run code "
            f"({type(error).__name__}). {_SAVE_AGAIN}"
        ) from error
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str)
        and isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        for key, tensor in tensors.items()
    ):
        raise ConfigError(f"{path} holds something other than named, dense tensors. {_SAVE_AGAIN}")
    dtypes = {key: str(tensor.dtype).removeprefix("torch.") for key, tensor in tensors.items()}
    return [
        Entry(path, key, tuple(tensors[key].shape), _DTYPES.get(dtype, dtype))
        for key, dtype in dtypes.items()
    ]


def _check_archive(path: Path) -> None:
    """Refuse a compressed archive, which torch never writes and which could fill the memory."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise ConfigError(
            f"{path} is truncated or corrupt at {path.stat().st_size:,} bytes, or is not what "
            f"torch.save writes ({one_line(error)}). Copy it again."
        ) from error
    for member in members:
        huge = member.filename.endswith(".pkl") and member.file_size > _MAX_HEADER_BYTES
        if huge or member.compress_type != zipfile.ZIP_STORED:
            raise ConfigError(f"{path} is compressed, or has too large a header. {_SAVE_AGAIN}")
