"""Checks a checkpoint's tensors against the ones that its model's layers ask for."""

import logging
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec.structs import replace

from aioinfer.checkpoint.files import exists, one_line
from aioinfer.checkpoint.leftovers import CALIBRATION, HARMLESS_IF_ZERO, LEFTOVERS
from aioinfer.checkpoint.tensors import (
    Entry,
    StoredTensor,
    TensorIndex,
    TensorSpec,
    read_header,
    samples,
)
from aioinfer.errors import ConfigError, UnsupportedError
from aioinfer.models.network import ModelSpec
from aioinfer.models.registry import FAMILIES, manifest_of
from aioinfer.quantization import UNUSED_TENSORS

log = logging.getLogger(__name__)

_HEAD = "lm_head.weight"


def needed_shards(weight_map: Mapping[str, str], index: Path, spec: ModelSpec) -> list[str]:
    """Pick shards by the index alone, so that a wrong checkpoint is refused before its download."""
    family = FAMILIES[spec.model_type]
    files = {family.tensor_name(key): file for key, file in weight_map.items()}
    if spec.via_transformers:
        return sorted({*files.values()})
    stored = _Names(spec, files)
    needed = stored.needed(index)
    unread = stored.unread(needed)
    if spec.quantization:  # `index_tensors` checks later that these tensors are all zeros
        unread = [name for name in unread if not name.endswith(HARMLESS_IF_ZERO)]
    _refuse_unread(unread, index)
    shards = {files[stored.source(name)] for name in needed}
    if stored.has_second_head:
        # A tied head is compared with the embedding. It is nearly always a copy, so its shard is
        # not fetched if every other shard is already here.
        is_here = [exists(index.parent / shard) for shard in (files[_HEAD], *shards)]
        if is_here[0] or not all(is_here[1:]):
            shards.add(files[_HEAD])
    return sorted(shards)


def index_tensors(
    folder: Path, files: list[str], spec: ModelSpec, weight_map: Mapping[str, str] | None = None
) -> TensorIndex:
    """Locate and check each tensor. `needed_shards` has checked the names in a `weight_map`."""
    listed = weight_map or {}
    entries = _read_headers(folder, files, spec, listed)
    if spec.via_transformers:  # transformers renames and checks the tensors as it loads
        return {name: StoredTensor(str(entry.path), entry.key) for name, entry in entries.items()}
    stored = _Names(spec, entries)
    if stored.has_second_head and _differ(entries[stored.embedding], entries[_HEAD]):
        log.warning(
            "config.json ties the head to the embedding, but %s holds another. Using that one.",
            entries[_HEAD].path,
        )
        stored.present.add(_HEAD)
    needed = stored.needed(folder)
    index = {}
    for name, expected in needed.items():
        _check(entry := entries[stored.source(name)], expected, spec)
        index[name] = StoredTensor(str(entry.path), entry.key)
    unread = stored.unread(needed)
    if spec.quantization:
        unread = [x for x in unread if not (x.endswith(HARMLESS_IF_ZERO) and _is_zero(entries[x]))]
    if biases := _stray_biases(unread, needed):
        raise ConfigError(
            f"{entries[biases[0]].path} holds {entries[biases[0]].key}, but config.json describes "
            "a model without that bias. Use the config.json that the weights were saved with."
        )
    _refuse_unread([x for x in unread if not listed or x.endswith(HARMLESS_IF_ZERO)], folder)
    return index


class _Names:
    """The stored tensors as the layers see them. A tied head may be under either name, or both."""

    def __init__(self, spec: ModelSpec, names: Collection[str]) -> None:
        self._spec = spec
        self.embedding = FAMILIES[spec.model_type].EMBEDDING
        self.present = set(names)
        self.has_second_head = spec.tied_head and {self.embedding, _HEAD} <= self.present
        self._head_embeds = False
        if (spec.tied_head or spec.head != "tokens") and _HEAD in names:
            self._head_embeds = self.embedding not in names
            self.present = self.present - {_HEAD} | {self.embedding}

    def source(self, name: str) -> str:
        return _HEAD if name == self.embedding and self._head_embeds else name

    def needed(self, place: Path) -> dict[str, TensorSpec]:
        try:
            needed = manifest_of(self._spec, stored=self.present).tensors
        except UnsupportedError as error:
            raise ConfigError(f"{place} cannot be served: {one_line(error)}.") from error
        if missing := [name for name in needed if name not in self.present]:
            for module in (name.removesuffix(".weight") for name in missing):
                if {f"{module}.qweight", f"{module}.weight_packed"} & self.present:
                    raise ConfigError(f"{module} in {place} is quantized. {_stated(self._spec)}")
            alone = manifest_of(replace(self._spec, drafter=None), stored=self.present)
            if alone.tensors.keys().isdisjoint(missing):
                raise ConfigError(
                    f"{place} lacks {_some(missing)}, so it has no MTP module. Choose another "
                    "method in --speculative-config."
                )
            unread = self.unread(needed)
            instead = f" It holds {_some(unread)}, which no layer reads." if unread else ""
            raise ConfigError(
                f"{place} lacks {_some(missing)}, which config.json calls for.{instead} Use all "
                "the files that were saved with that config.json."
            )
        return needed

    def unread(self, needed: Collection[str]) -> list[str]:
        """List the stored tensors that no layer reads, except for known leftovers."""
        spec = self._spec
        ignored = (*LEFTOVERS, *FAMILIES[spec.model_type].unread(spec))
        ignored += (*UNUSED_TENSORS, *CALIBRATION) if spec.quantization else ()
        return sorted(
            name
            for name in self.present.difference(needed, [self.embedding])
            if not any(fnmatchcase(name, pattern) for pattern in ignored)
            or _stray_biases([name], needed)
        )


def _read_headers(
    folder: Path, files: list[str], spec: ModelSpec, weight_map: Mapping[str, str]
) -> dict[str, Entry]:
    """If several files hold a tensor, the copy that `weight_map` names is the one that counts."""
    name_of = FAMILIES[spec.model_type].tensor_name
    entries: dict[str, Entry] = {}
    for file in files:
        for entry in read_header(folder / file):
            name = name_of(entry.key)
            if (other := entries.setdefault(name, entry)) is entry:
                continue
            if other.key == entry.key and entry.key in weight_map:
                entries[name] = entry if weight_map[entry.key] == file else other
            else:
                raise ConfigError(
                    f"{entry.key} is in both {other.path} and {entry.path}. Remove the stale file."
                )
    return entries


def _stray_biases(unread: Iterable[str], needed: Collection[str]) -> list[str]:
    """List the unread biases of layers whose weights are read."""
    modules = (name.removesuffix("bias") for name in unread if name.endswith(".bias"))
    suffixes = ("weight", "qweight", "weight_packed")
    return [f"{each}bias" for each in modules if any(each + x in needed for x in suffixes)]


def _is_zero(entry: Entry) -> bool:
    return not any(piece.strip(b"\0") for piece in samples(entry))


def _refuse_unread(unread: list[str], place: Path) -> None:
    if unread:
        raise ConfigError(
            f"{place} holds {_some(unread)}, which no layer of this model reads. Results "
            "would be wrong without it. Use the config.json that the weights were saved with."
        )


def _stated(spec: ModelSpec) -> str:
    what = "another format" if spec.quantization else "no quantization"
    return f"config.json describes {what}. Use the one that the weights were saved with."


def _check(entry: Entry, expected: TensorSpec, spec: ModelSpec) -> None:
    if entry.dtype not in expected.dtypes:
        raise ConfigError(
            f"{entry.key} in {entry.path} is {entry.dtype}, not {' or '.join(expected.dtypes)}. "
            + _stated(spec)
        )
    if entry.shape not in expected.shapes:
        raise ConfigError(
            f"{entry.key} in {entry.path} has the shape {list(entry.shape)}, but config.json calls "
            f"for {list(expected.shapes[0])}. Use the config.json that the weights were saved with."
        )


def _differ(embedding: Entry, head: Entry) -> bool:
    """Whether a head differs from its embedding, as after fine-tuning a model that was tied."""
    return embedding.dtype == head.dtype and samples(embedding) != samples(head)


def _some(names: list[str]) -> str:
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:3])
    return shown + (f" and {len(names) - 3} more" if len(names) > 3 else "")
