"""Hashes of all that a replica reads from the disk by itself, and that its replies depend on."""

from collections.abc import Mapping

import msgspec
from xxhash import xxh3_128_hexdigest

from aioinfer.checkpoint.identity import FileIdentity, changed
from aioinfer.errors import ConfigError
from aioinfer.loader import Checkpoint
from aioinfer.text.tokenizer import Tokenizer

ReplicaIdentity = dict[str, str]
"""A digest for each part of the model, under the name that an error gives to that part."""


def identify_replica(
    checkpoint: Checkpoint, tokenizer: Tokenizer, weights: Mapping[str, FileIdentity]
) -> ReplicaIdentity:
    """Identify a replica on host 0, where all replicas read the very same files."""
    parts = _parts(checkpoint, tokenizer, str(checkpoint.folder), str(checkpoint.tokenizer_folder))
    return _digests(parts | dict(weights))


def identify_copy(
    checkpoint: Checkpoint, tokenizer: Tokenizer, fingerprint: str
) -> ReplicaIdentity:
    """Identify a replica by content alone, since another host has its own folders and files."""
    parts = _parts(checkpoint, tokenizer, "the model", "use")
    return _digests(parts | {"The content of the weights": fingerprint})


def check_same(first: ReplicaIdentity, other: ReplicaIdentity) -> None:
    if name := _first_difference(first, other):
        raise changed(name)


def check_same_copy(host_0: ReplicaIdentity, other: ReplicaIdentity, host: int) -> None:
    if name := _first_difference(host_0, other):
        raise ConfigError(
            f"{name} is not the same on host {host} as on host 0. Give every host the same files, "
            "or the same --revision."
        )


def _parts(
    checkpoint: Checkpoint, tokenizer: Tokenizer, folder: str, tokenizer_folder: str
) -> dict[str, object]:
    generation = checkpoint.eos_token_ids | tokenizer.eos_ids, checkpoint.sampling_defaults
    named_tokens = tokenizer.pretrained.special_tokens_map  # a template writes `bos_token`
    return {
        f"The config of {folder}, or its drafter's,": checkpoint.encoded_spec,
        f"The generation config of {folder}": generation,
        f"The pooling config of {folder}": (checkpoint.pooler.method, checkpoint.pooler.padding),
        f"The tokenizer in {tokenizer_folder}": (tokenizer.backend.to_str(), named_tokens),
        "The chat template": tokenizer.pretrained.chat_template,
    }


def _digests(parts: Mapping[str, object]) -> ReplicaIdentity:
    return {
        name: xxh3_128_hexdigest(msgspec.msgpack.encode(part, order="deterministic"))
        for name, part in parts.items()
    }


def _first_difference(first: ReplicaIdentity, other: ReplicaIdentity) -> str | None:
    return next((name for name in first | other if first.get(name) != other.get(name)), None)
