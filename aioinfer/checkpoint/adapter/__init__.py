"""Checks a PEFT folder against the model. Every tensor in it is used, or it is refused."""

import re
import stat
from collections.abc import Container, Mapping
from pathlib import Path

from aioinfer.checkpoint.adapter.settings import MERGE, AdapterConfig, read_adapter_config
from aioinfer.checkpoint.adapter.spec import CONFIG_FILE, AdapterSpec, LowRankPair, sha256_of
from aioinfer.checkpoint.adapter.weights import find_weights_file, list_tensors
from aioinfer.checkpoint.identity import identify
from aioinfer.checkpoint.tensors import BACKBONE_PREFIXES, FLOATS, Entry, without_prefix
from aioinfer.errors import ConfigError

_KEY = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_FOREIGN = {
    r"lora_magnitude_vector": "DoRA is not supported",
    r"embed_tokens|embeddings|lora_embedding|\.w[tp]e\.": "an adapter cannot change the embeddings",
    r"lm_head|score|classifier|pooler": "an adapter cannot change the head",
    r"\.(experts|router|\w*gate)\.": "an adapter cannot change routers or routed experts",
    r"\.bias$": "an adapter cannot change biases",
}
_Halves = dict[str, Entry]


def read_adapter(
    folder: Path, projections: Mapping[str, tuple[int, int]], max_rank: int
) -> AdapterSpec:
    """Check the adapter in `folder`, and describe it. This call blocks on the disk.

    `projections` gives the output and input sizes of each matrix that an adapter may change.
    """
    folder = folder.absolute()
    try:
        _check_folder(folder)
        config = read_adapter_config(folder / CONFIG_FILE)
        file = find_weights_file(folder)
        before = identify(file)
        entries = list_tensors(file)
        sha256 = sha256_of(file)
        if identify(file) != before:
            raise ConfigError(f"{file} is being written. Load it once that has ended.")
    except OSError as error:
        raise ConfigError(f"{error.filename or folder} cannot be read: {error.strerror}.") from None
    modules = _by_module(entries, projections, config)
    if not modules:
        raise ConfigError(
            f"{file} holds no tensors, which is what saving a sharded model without gathering it "
            "leaves. Save the adapter again."
        )
    scalings = config.scalings(modules, folder / CONFIG_FILE)
    pairs = {}
    for module, halves in modules.items():
        name = without_prefix(module)
        rank, scale = scalings[module]
        _check_pair(halves, *projections[name], rank, config)
        pairs[name] = LowRankPair(halves["A"].key, halves["B"].key, scale)
    if (rank := max(each.rank for each in scalings.values())) > max_rank:
        raise ConfigError(
            f"{folder} has rank {rank}, and --max-lora-rank is {max_rank}. Start the server with "
            f"--max-lora-rank {rank}."
        )
    bare = not any(module.startswith(BACKBONE_PREFIXES) for module in modules)
    return AdapterSpec(
        file=str(file),
        sha256=sha256,
        rank=rank,
        pairs=pairs,
        on_backbone=bare or config.task_type == "FEATURE_EXTRACTION",
    )


def _check_folder(folder: Path) -> None:
    try:
        mode = folder.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise ConfigError(f"There is no adapter at {folder}: the folder does not exist.") from None
    except ValueError:  # a null byte or a lone surrogate
        raise ConfigError(f"{str(folder)!r} cannot be the name of a folder.") from None
    if not stat.S_ISDIR(mode):
        raise ConfigError(f"{folder} is not a folder. Name the one with {CONFIG_FILE}.")
    try:
        (folder / CONFIG_FILE).lstat()
    except FileNotFoundError:
        inner = next(folder.glob(f"*/{CONFIG_FILE}"), None)
        hint = f"Did you mean {inner.parent}?" if inner else "Name a folder that PEFT saved."
        raise ConfigError(f"{folder} has no {CONFIG_FILE}. {hint}") from None


def _by_module(
    entries: list[Entry], projections: Container[str], config: AdapterConfig
) -> dict[str, _Halves]:
    modules: dict[str, _Halves] = {}
    spellings: dict[str, str] = {}
    for entry in entries:
        key = _KEY.fullmatch(entry.key)
        if key is None or (name := without_prefix(key["module"])) not in projections:
            raise _unusable(entry, is_half=key is not None, config=config)
        halves = modules.setdefault(key["module"], {})
        if spellings.setdefault(name, key["module"]) != key["module"] or key["half"] in halves:
            raise ConfigError(f"{entry.path} adapts {name} twice, under two names. Remove one.")
        halves[key["half"]] = entry
    return modules


def _unusable(entry: Entry, is_half: bool, config: AdapterConfig) -> ConfigError:
    start = f"{entry.path} holds {entry.key!r:.200}"
    for pattern, reason in _FOREIGN.items():
        if re.search(pattern, entry.key):
            return ConfigError(f"{start}, and {reason}. {MERGE}.")
    if is_half:
        return ConfigError(f"{start}, and the model has no such projection. {_other_base(config)}")
    return ConfigError(f"{start}, which is not a lora_A.weight or a lora_B.weight. {MERGE}.")


def _check_pair(
    halves: _Halves, outputs: int, inputs: int, rank: int, config: AdapterConfig
) -> None:
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    for half, entry in halves.items():
        start = f"{entry.key} in {entry.path}"
        shape = shapes[half]
        if len(halves) == 1:
            raise ConfigError(f"{start} lacks its other half. Save the adapter again.")
        if entry.dtype not in FLOATS:
            raise ConfigError(f"{start} is {entry.dtype}, and must be a float of 16 bits or more.")
        if entry.shape == shape:
            continue
        side = 1 if half == "A" else 0
        if 0 in entry.shape:
            hint = "A sharded model was saved without gathering it. Save the adapter again."
        elif len(entry.shape) == 2 and entry.shape[side] == shape[side]:
            hint = f"{CONFIG_FILE} gives it rank {rank}: use the one it was saved with."
        else:
            hint = _other_base(config)
        raise ConfigError(f"{start} has the shape {list(entry.shape)}, not {list(shape)}. {hint}")


def _other_base(config: AdapterConfig) -> str:
    base = config.base_model_name_or_path
    return "The adapter was trained on another model" + (f": {base!r:.200}." if base else ".")
