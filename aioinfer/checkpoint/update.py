"""Says where a model's new weights are, in terms that every rank on every host can follow."""

from typing import Any

from msgspec import Struct


class Update(Struct, frozen=True, array_like=True):
    """Either a folder, or staged files, or tensors."""

    folder: str | None = None
    """A checkpoint's folder, which has the same path on every host."""
    staged_files: tuple[str, ...] = ()
    """Safetensors files in the memory of rank 0's process, which hold a trainer's tensors."""
    tensors: Any = None
    """A trainer's own tensors by name. Only a rank in the trainer's process can be given them."""
    stamps: frozenset[str] = frozenset()
    """The `UpdateCheck.stamp` of each host. Files whose stamp has changed are never loaded."""
    needs_fingerprint: bool = False


class UpdateCheck(Struct, frozen=True, array_like=True):
    """The result of one rank's check of an update's files."""

    stamp: str = ""
    """A hash of the files' identities, which any write to them changes."""
    fingerprint: str = ""
    """A hash that is equal for every host's copy, if the update asks for it."""
    problem: str | None = None
