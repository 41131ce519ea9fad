"""Finds the weights of an `Update`, checks them against a running model, and loads them.

Every rank does this by itself, from its own host's disk, and keeps nothing between the check and
the load. A restarted rank can thus be told to load an update that it has never seen.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from aioinfer.checkpoint.files import CONFIG_FILE, exists, read_json
from aioinfer.checkpoint.identity import (
    WeightFiles,
    identify_weights,
    unchanged,
    weights_fingerprint,
)
from aioinfer.checkpoint.tensors import DRAFTER, StoredTensor, TensorIndex, read_header
from aioinfer.checkpoint.update import Update, UpdateCheck
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError
from aioinfer.layers.weights import Source
from aioinfer.loader.model_config import read_spec, with_overrides, with_quantization
from aioinfer.loader.reload import check_weights, load_weights
from aioinfer.loader.weight_files import index_weights
from aioinfer.machine.device import Device
from aioinfer.models.network import ModelSpec, Network
from aioinfer.models.registry import FAMILIES, manifest_of

# A trainer's config.json may differ in these without changing what the weights mean.
_SETTLED_AT_START = {
    *("model_type", "dtype", "head", "labels", "tied_head", "default_length"),
    *("quantization", "vision", "audio", "drafter"),
}


class _Found(NamedTuple):
    source: Source
    files: WeightFiles
    """The part of `source` that is in files."""
    stamp: str


def check_config(config: ModelConfig, served: ModelSpec, folder: Path) -> None:
    """Refuse a checkpoint of another model, even if its tensors have the same shapes."""
    path = folder / CONFIG_FILE
    if served.via_transformers or not exists(path):
        return
    settings = with_overrides(read_json(path), config.hf_overrides or {})
    spec = with_quantization(read_spec(settings, str(path)), settings, None, str(path))
    own = asdict(served)
    differing = [
        name
        for name, value in asdict(spec).items()
        if name not in _SETTLED_AT_START and own.get(name, value) != value
    ]
    if spec.quantization and spec.quantization.format != getattr(served.quantization, "format", 0):
        differing.append("quantization")
    if differing:
        raise ConfigError(
            f"{path} describes another model than the one being served: it differs in "
            f"{', '.join(differing)}. Only the weights can be updated."
        )


def check_update(
    model: Network,
    update: Update,
    started_from: WeightFiles,
    device: Device,
    on_progress: Callable[[], None],
) -> UpdateCheck:
    found = _find(model.spec, update, started_from)
    with unchanged(found.files.identities):
        check_weights(model, found.source, device, lambda _: on_progress())
        fingerprint = weights_fingerprint(found.files.tensors) if update.needs_fingerprint else ""
    return UpdateCheck(found.stamp, fingerprint)


def load_update(
    model: Network,
    update: Update | None,
    started_from: WeightFiles,
    device: Device,
    on_progress: Callable[[], None],
) -> None:
    """With no update, load what the start did, which may be random weights."""
    source: Source | None = started_from.tensors
    files = started_from
    if update is not None:
        source, files, stamp = _find(model.spec, update, started_from)
        if stamp not in update.stamps:
            raise ConfigError(f"The files in {update.folder} have changed since they were checked.")
    with unchanged(files.identities):
        load_weights(model, source, device, lambda _: on_progress())


def find_tensors(spec: ModelSpec, update: Update) -> Source:
    """Return the update's tensors, under the names that the layers use."""
    tensor_name = FAMILIES[spec.model_type].tensor_name
    if update.tensors is not None:
        tensors: Mapping[str, Tensor] = update.tensors
        return {tensor_name(key): tensor for key, tensor in tensors.items()}
    if update.folder is None:
        return _index_all(spec, [*map(Path, update.staged_files)])
    folder = Path(update.folder)
    try:
        names = [path.name for path in folder.iterdir()]
    except OSError as error:
        raise ConfigError(f"{folder} cannot be read: {error.strerror}.") from error
    if spec.drafter is not None and spec.drafter.method == "mtp":
        stored = _index_all(spec, [folder / x for x in names if x.endswith(".safetensors")])
        if _mtp_names(spec, stored).isdisjoint(stored):  # transformers does not save the module
            spec = replace(spec, drafter=None)
    return index_weights(update.folder, folder, names, spec, None)


def _find(spec: ModelSpec, update: Update, started_from: WeightFiles) -> _Found:
    """A drafter that the update does not bring is read from the start's files again."""
    source = dict(find_tensors(spec, update))
    index = {name: each for name, each in source.items() if isinstance(each, StoredTensor)}
    identities = identify_weights(index)
    stamp = xxh3_128_hexdigest(msgspec.msgpack.encode(identities))
    first = started_from.tensors or {}
    kept = {name for name in first if name.startswith(DRAFTER)}
    if spec.drafter is not None and spec.drafter.method == "mtp":
        kept = _mtp_names(spec, first) & first.keys()
    if kept.isdisjoint(source):
        for name in kept:
            source[name] = index[name] = stored = first[name]
            identities[stored.file] = started_from.identities[stored.file]
    return _Found(source, WeightFiles(index, identities), stamp)


def _index_all(spec: ModelSpec, files: list[Path]) -> TensorIndex:
    tensor_name = FAMILIES[spec.model_type].tensor_name
    entries = (entry for file in files for entry in read_header(file))
    return {tensor_name(entry.key): StoredTensor(str(entry.path), entry.key) for entry in entries}


def _mtp_names(spec: ModelSpec, stored: TensorIndex) -> set[str]:
    """The tensors that only the MTP module reads."""
    alone = manifest_of(replace(spec, drafter=None), stored=stored)
    return manifest_of(spec, stored=stored).tensors.keys() - alone.tensors.keys()
