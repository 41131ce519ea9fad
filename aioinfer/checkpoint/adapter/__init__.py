"""Checks a PEFT folder against the model. Every tensor that matters is used, or it is refused."""

import re
import stat
from pathlib import Path

from aioinfer.checkpoint.adapter.settings import MERGE, AdapterConfig, read_adapter_config
from aioinfer.checkpoint.adapter.spec import (
    CONFIG_FILE,
    AdapterSpec,
    LowRankPair,
    Projections,
    sha256_of,
)
from aioinfer.checkpoint.adapter.weights import all_zeros, find_weights_file, list_tensors
from aioinfer.checkpoint.identity import identify
from aioinfer.checkpoint.tensors import BACKBONE_PREFIXES, FLOATS, Entry
from aioinfer.errors import ConfigError

_KEY = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_VISION = re.compile(r"\b(visual|vision_\w+|embed_vision|\w+_projector|connector)\.")
_AUDIO = re.compile(r"\b(audio_\w+|embed_audio)\.")
_FOREIGN = {
    r"lora_magnitude_vector": "DoRA is not supported",
    r"embed_tokens|embeddings|lora_embedding|\.w[tp]e\.": "an adapter cannot change the embeddings",
    r"lm_head|score|classifier|pooler": "an adapter cannot change the head",
    r"\.(experts|router|\w*gate)\.": "an adapter cannot change routers or routed experts",
    r"\.bias$": "an adapter cannot change biases",
}
_Halves = dict[str, Entry]


def read_adapter(folder: Path, projections: Projections, max_rank: int) -> AdapterSpec:
    """Check the adapter in `folder`, and describe it. This call blocks on the disk."""
    folder = folder.absolute()
    try:
        _check_folder(folder)
        config = read_adapter_config(folder / CONFIG_FILE)
        file = find_weights_file(folder)
        before = identify(file)
        entries = list_tensors(file)
        idle = _idle_keys(file, entries, projections)
        sha256 = sha256_of(file)
        if identify(file) != before:
            raise ConfigError(f"{file} is being written. Load it once that has ended.")
    except OSError as error:
        raise ConfigError(f"{error.filename or folder} cannot be read: {error.strerror}.") from None
    modules = _by_module([each for each in entries if each.key not in idle], projections, config)
    if idle and not modules:
        raise ConfigError(f"{file} changes none of the language model's projections.")
    if not modules:
        raise ConfigError(
            f"{file} holds no tensors, which is what saving a sharded model without gathering it "
            "leaves. Save the adapter again."
        )
    scalings = config.scalings(modules, folder / CONFIG_FILE)
    pairs = {}
    for module, halves in modules.items():
        name = projections.name_of(module)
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


def _idle_keys(file: Path, entries: list[Entry], projections: Projections) -> set[str]:
    """The keys of pairs that no projection takes, and that could not change a result.

    PEFT's `all-linear` also adapts a model's encoders. Training on text leaves their lora_B zero.
    """
    idle = set()
    downs_by_up = {}
    for key in filter(None, (_KEY.fullmatch(entry.key) for entry in entries)):
        if projections.name_of(key["module"]) in projections:
            continue
        is_unserved_audio = _AUDIO.search(key[0]) and not projections.has_audio
        if is_unserved_audio or (_VISION.search(key[0]) and not projections.has_vision):
            idle.add(key[0])
        elif key["half"] == "B":
            downs_by_up[key[0]] = key[0].removesuffix("B.weight") + "A.weight"
    return idle.union(*((up, downs_by_up[up]) for up in all_zeros(file, downs_by_up)))


def _by_module(
    entries: list[Entry], projections: Projections, config: AdapterConfig
) -> dict[str, _Halves]:
    modules: dict[str, _Halves] = {}
    spellings: dict[str, str] = {}
    for entry in entries:
        key = _KEY.fullmatch(entry.key)
        if key is None or (name := projections.name_of(key["module"])) not in projections:
            raise _unusable(entry, is_half=key is not None, config=config)
        halves = modules.setdefault(key["module"], {})
        if spellings.setdefault(name, key["module"]) != key["module"] or key["half"] in halves:
            raise ConfigError(f"{entry.path} adapts {name} twice, under two names. Remove one.")
        halves[key["half"]] = entry
    return modules


def _unusable(entry: Entry, is_half: bool, config: AdapterConfig) -> ConfigError:
    start = f"{entry.path} holds {entry.key!r:.200}"
    if is_half and _AUDIO.search(entry.key):
        return ConfigError(
            f"{start}, and an adapter cannot change the audio encoder. {MERGE}, or serve no audio "
            "with --limit-mm-per-prompt '{\"audio\": 0}'."
        )
    if is_half and _VISION.search(entry.key):
        return ConfigError(
            f"{start}, and an adapter cannot change the vision encoder. {MERGE}, or serve text "
            "alone with --language-model-only."
        )
    for pattern, reason in _FOREIGN.items():
        if re.search(pattern, entry.key):
            return ConfigError(f"{start}, and {reason}. {MERGE}.")
    if is_half:
        return ConfigError(
            f"{start}, and the model has no such projection that takes an adapter. {_base(config)}"
        )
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
            hint = _base(config)
        raise ConfigError(f"{start} has the shape {list(entry.shape)}, not {list(shape)}. {hint}")


def _base(config: AdapterConfig) -> str:
    base = config.base_model_name_or_path
    named = f"{CONFIG_FILE} names {base!r:.200} as its base model. " if base else ""
    return f"{named}Serve the model that it was trained on, or merge it into that model."
