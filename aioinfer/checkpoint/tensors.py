"""Finds each tensor of a model in its safetensors files, reading little but their headers."""

from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import orjson
from safetensors import SafetensorError, safe_open

from aioinfer.checkpoint.families import UnsupportedError, without_prefix
from aioinfer.checkpoint.files import is_inside, one_line, read_json, read_start
from aioinfer.checkpoint.quantization import check_stacks
from aioinfer.checkpoint.quantization.storage import layout, stored_parts
from aioinfer.checkpoint.spec import ModelSpec, Shape, StoredTensor, TensorIndex
from aioinfer.errors import ConfigError

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
FLOATS = ("F16", "BF16", "F32", "F64")
_OTHER_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",  # from the first BERTs
    "LayerNorm.beta": "LayerNorm.bias",
    "classifier.out_proj.": "classifier.",  # RoBERTa's
}
_POOLER, _ROBERTA_POOLER = "pooler.dense.", "classifier.dense."
_WHAT_IS_QUANTIZED = (
    "Only the matrices of attention, MLPs and experts may be quantized, and only as a "
    "quantization_config in config.json says."
)
_OTHER_FORMATS = {
    "pytorch_model*.bin": "pickled .bin files, which can run code",
    "consolidated*": "Mistral's or Meta's own format",
    "*.gguf": "GGUF",
}


class Entry(NamedTuple):
    path: Path
    key: str
    shape: Shape
    dtype: str


def entry_files(model: str, names: Collection[str]) -> list[str]:
    """Of a checkpoint's files, the index of its shards or else the weights themselves."""
    for name in (SINGLE_FILE, SHARD_INDEX):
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


def needed_shards(index: Path, spec: ModelSpec) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(is_inside, weight_map.values())):
        raise ConfigError(f"{index} needs a weight_map from tensors to files in its own folder.")
    files = {_name_of(key): file for key, file in weight_map.items()}
    return sorted({files[name] for name in _stored_names(spec, files, index).values()})


def index_tensors(folder: Path, files: list[str], spec: ModelSpec) -> TensorIndex:
    entries: dict[str, Entry] = {}
    for file in files:
        for entry in read_header(folder / file):
            if (other := entries.setdefault(_name_of(entry.key), entry)) is not entry:
                raise ConfigError(
                    f"{entry.key} is in both {other.path} and {entry.path}. Remove the stale file."
                )
    shapes = spec.tensor_shapes()
    stacks, matrices = spec.naming.stacks(shapes), spec.matrices()
    index = {}
    stored_names = _stored_names(spec, entries, folder)
    for stack, stored_name in stored_names.items():
        module, _, role = stack.rpartition(".")
        entry, parts = entries[stored_name], stacks.get(stack) or stacks[f"{module}.weight"]
        part = next(iter(parts))
        transposed = spec.naming.transposed and part.removesuffix(".weight") in matrices
        shape = (sum(map(len, parts.values())), *shapes[part][1:])
        if spec.quantization and role != "bias" and f"{module}.scales" in stored_names:
            _check(entry, *layout(spec.quantization, role, *shape))
        else:
            _check(entry, FLOATS, [shape[::-1] if transposed else shape])
        for name, rows in parts.items():
            stored = StoredTensor(str(entry.path), entry.key, rows.start, transposed)
            index[f"{name.rpartition('.')[0]}.{role}"] = stored
        bias = stack.removesuffix("weight") + "bias"
        unasked = stack.endswith("weight") and bias in entries and bias not in stacks
        # AutoGPTQ gives every matrix a bias, of zeros where the model has none.
        if unasked and not (spec.quantization and _is_zero(entries[bias])):
            raise ConfigError(
                f"{entries[bias].path} holds {entries[bias].key}, but config.json describes a "
                "model without that bias. Use the config.json that the weights were saved with."
            )
    embedding = spec.naming.of(_EMBEDDING)
    if spec.tied_head and {embedding, _HEAD} <= entries.keys():
        _check_tie(entries[embedding], entries[_HEAD])
    return index


def _name_of(key: str) -> str:
    """As `spec.naming` would call it."""
    name = without_prefix(key)
    for stored, ours in _OTHER_NAMES.items():
        name = name.replace(stored, ours)
    return name


def _stored_names(spec: ModelSpec, present: Collection[str], place: Path) -> dict[str, str]:
    """From each tensor that the spec calls for, in its family's words, to the one that holds it."""
    names = {name: name for name in map(spec.naming.of, spec.tensor_shapes())}
    embedding, maybe_tied = spec.naming.of(_EMBEDDING), spec.tied_head or spec.head != "tokens"
    if maybe_tied and embedding in names and embedding not in present and _HEAD in present:
        names[embedding] = _HEAD
    if spec.encoder and spec.encoder.first_position:  # RoBERTa, whose own pooler goes unused
        names = {name: name.replace(_POOLER, _ROBERTA_POOLER) for name in names}
    names |= _quantized_names(spec, present, place)
    if missing := [name for name in names.values() if name not in present]:
        _refuse_packed(missing, present, place)
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise ConfigError(
            f"{place} lacks {', '.join(missing[:3])}{more}, which config.json calls for. A shard "
            "is missing, or the config is another model's."
        )
    return names


def _quantized_names(spec: ModelSpec, present: Collection[str], place: Path) -> dict[str, str]:
    if spec.quantization is None:
        return {}
    stored = {name: spec.naming.of(name) for name in spec.matrices()}
    parts = {name: stored_parts(spec.quantization, name, present) for name in stored.values()}
    try:
        check_stacks(stored, {ours for ours, theirs in stored.items() if not parts[theirs]})
    except UnsupportedError as error:
        raise ConfigError(f"{place} cannot be served: {error}.") from error
    return {f"{name}.{role}": part for name in parts for role, part in parts[name].items()}


def _refuse_packed(missing: list[str], present: Collection[str], place: Path) -> None:
    for name in missing:
        module = name.removesuffix(".weight")
        if f"{module}.qweight" in present or f"{module}.weight_packed" in present:
            raise ConfigError(f"{module} in {place} is quantized. {_WHAT_IS_QUANTIZED}")


def read_header(path: Path) -> list[Entry]:
    read_start(path, 64)  # names a file that is missing, unreadable or a pointer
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


def _check(entry: Entry, dtypes: tuple[str, ...], shapes: list[Shape]) -> None:
    if entry.dtype not in dtypes:
        raise ConfigError(
            f"{entry.key} in {entry.path} is {entry.dtype}, not {' or '.join(dtypes)}. "
            + _WHAT_IS_QUANTIZED
        )
    if entry.shape not in shapes:
        raise ConfigError(
            f"{entry.key} in {entry.path} has the shape {list(entry.shape)}, but config.json calls "
            f"for {list(shapes[0])}. Use the config.json that the weights were saved with."
        )


def _check_tie(embedding: Entry, head: Entry) -> None:
    """Fine-tuning can train the head apart and leave the config saying that it is tied."""
    if embedding.dtype == head.dtype and _samples(embedding) != _samples(head):
        raise ConfigError(
            f"{head.key} in {head.path} differs from {embedding.key}, but config.json says that "
            "they are one tensor. Set tie_word_embeddings to false there."
        )


def _is_zero(entry: Entry) -> bool:
    return not any(piece.strip(b"\0") for piece in _samples(entry))


def _samples(entry: Entry) -> list[bytes]:
    """Pieces from all over the tensor, as raw bytes because numpy has no bfloat16."""
    with entry.path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        start, end = orjson.loads(file.read(header_size))[entry.key]["data_offsets"]
        pieces = []
        for offset in range(start, end, max(4096, (end - start) // 64)):
            file.seek(8 + header_size + offset)
            pieces.append(file.read(min(4096, end - offset)))
        return pieces
