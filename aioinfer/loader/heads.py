"""Updates the small heads that rank 0 keeps on the host, and that are in no rank's layers."""

from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer

from aioinfer.checkpoint.pooling import Dense
from aioinfer.checkpoint.sentence_files import read_dense_modules
from aioinfer.checkpoint.update import Update
from aioinfer.errors import ConfigError
from aioinfer.loader import Checkpoint
from aioinfer.loader.answers import read_answers
from aioinfer.loader.update import find_tensors


def read_heads(
    checkpoint: Checkpoint, tokenizer: Tokenizer, answers: Dense | None, update: Update
) -> Callable[[], None]:
    """Read and check an update's heads, and return a function that puts them in place.

    The heads are an embedder's Dense modules, which only a folder has, and a reranker's `answers`.
    """
    held: list[Dense] = []
    new: list[Dense] = []
    if update.folder is not None and checkpoint.spec.head is None:
        held += checkpoint.pooler.dense
        new += read_dense_modules(Path(update.folder))
        if [*map(_form_of, new)] != [*map(_form_of, held)]:
            raise ConfigError(f"{update.folder} has other Dense modules than the model.")
    if answers is not None:
        rows = read_answers(checkpoint, tokenizer, find_tensors(checkpoint.spec, update))
        if rows is not None:  # else the ranks refuse the update, which lacks the head
            held.append(answers)
            new.append(rows)

    def put_in_place() -> None:
        for old_layer, new_layer in zip(held, new, strict=True):
            old_layer.weight[...] = new_layer.weight
            if old_layer.bias is not None:
                old_layer.bias[...] = new_layer.bias

    return put_in_place


def _form_of(layer: Dense) -> object:
    return layer.weight.shape, layer.bias is None, layer.tanh
