"""What a replica's replies depend on, of all that it reads from the disk by itself."""

from collections.abc import Mapping

import msgspec
from xxhash import xxh3_128_hexdigest

from aioinfer.checkpoint.identity import FileIdentity, changed
from aioinfer.loader import Checkpoint
from aioinfer.text.tokenizer import Tokenizer

ReplicaIdentity = dict[str, str]
"""A digest for each part of the model, under the name that an error gives to that part."""


def identify_replica(
    checkpoint: Checkpoint, tokenizer: Tokenizer, weights: Mapping[str, FileIdentity]
) -> ReplicaIdentity:
    folder, pooler = checkpoint.folder, checkpoint.pooler
    generation = checkpoint.eos_token_ids | tokenizer.eos_ids, checkpoint.sampling_defaults
    parts = {
        f"The config of {folder}, or its drafter's,": checkpoint.encoded_spec,
        f"The generation config of {folder}": generation,
        f"The pooling config of {folder}": (pooler.method, pooler.padding),
        f"The tokenizer in {checkpoint.tokenizer_folder}": tokenizer.backend.to_str(),
        "The chat template": tokenizer.pretrained.chat_template,  # which picks the reply's parser
        **weights,
    }
    return {
        name: xxh3_128_hexdigest(msgspec.msgpack.encode(part, order="deterministic"))
        for name, part in parts.items()
    }


def check_same(first: ReplicaIdentity, other: ReplicaIdentity) -> None:
    for name in first | other:
        if first.get(name) != other.get(name):
            raise changed(name)
