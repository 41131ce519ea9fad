"""Tells whether a file of weights is still the one that the server started with.

Hashing hundreds of gigabytes would double a start. A file's identity is therefore its size and its
times, which any write or replacement moves, and samples of its content for file systems whose
times are fixed.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash
from msgspec import Struct

from aioinfer.checkpoint.tensors import TensorIndex, tensor_spans
from aioinfer.errors import CheckpointChangedError

_SAMPLE_BYTES = 1024
_IDENTITY_SAMPLES = 8  # few, because each may be a request to a file server
_FINGERPRINT_SAMPLES = 256  # of each file


class FileIdentity(Struct, frozen=True, array_like=True):
    """A file's size, times and samples. Network mounts change inode numbers, so none is kept."""

    size: int
    modified_ns: int
    changed_ns: int
    """`st_ctime_ns`, which a program that restores the modification time cannot set back."""
    samples: str


class WeightFiles(NamedTuple):
    tensors: TensorIndex | None
    """None for random weights."""
    identities: dict[str, FileIdentity]
    """The files of `tensors`, as they must be whenever they are read."""


def identify(path: str | Path) -> FileIdentity:
    with Path(path).open("rb") as file:  # opening it makes NFS ask its server for the times
        status = os.fstat(file.fileno())
        samples = _digest(file, _spread(0, status.st_size, _IDENTITY_SAMPLES))
    return FileIdentity(status.st_size, status.st_mtime_ns, status.st_ctime_ns, samples)


def identify_weights(tensors: TensorIndex | None) -> dict[str, FileIdentity]:
    return {path: identify(path) for path in _files_of(tensors)}


def weights_fingerprint(tensors: TensorIndex | None) -> str:
    """Hash samples of the weights, so that hosts can check that they have the same checkpoint.

    Every tensor gets as many samples as any other, so that a change to a small one shows too.
    """
    digest = xxhash.xxh3_128()
    for path in _files_of(tensors):
        with Path(path).open("rb") as file:
            spans = sorted(tensor_spans(file).values())
            spans = spans[:: -(-len(spans) // _FINGERPRINT_SAMPLES)]
            each = _FINGERPRINT_SAMPLES // len(spans)
            offsets = [offset for span in spans for offset in _spread(*span, each)]
            digest.update(_digest(file, offsets).encode())
    return digest.hexdigest()


@contextmanager
def unchanged(files: Mapping[str, FileIdentity]) -> Iterator[None]:
    """Check the files before and after they are read. A change is the cause of any other error."""
    _check(files)
    try:
        yield
    finally:
        _check(files)


def changed(what: str) -> CheckpointChangedError:
    return CheckpointChangedError(
        f"{what} has changed since the server started, and serving on would mix two models. "
        "Start the server again, and put new checkpoints in folders of their own."
    )


def _check(files: Mapping[str, FileIdentity]) -> None:
    for path, identity in files.items():
        try:
            is_same = identify(path) == identity
        except OSError as error:
            raise CheckpointChangedError(
                f"{path} can no longer be read: {error.strerror}. Keep a checkpoint in place while "
                "it is served."
            ) from error
        if not is_same:
            raise changed(path)


def _files_of(tensors: TensorIndex | None) -> list[str]:
    """List the files in the order of their tensors' names, since paths differ between hosts."""
    return list(dict.fromkeys(stored.file for _, stored in sorted((tensors or {}).items())))


def _spread(start: int, end: int, samples: int) -> range:
    return range(start, end, max(_SAMPLE_BYTES, -(-(end - start) // samples)))


def _digest(file: BinaryIO, offsets: Iterable[int]) -> str:
    pieces = (os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
    return xxhash.xxh3_128_hexdigest(b"".join(pieces))
