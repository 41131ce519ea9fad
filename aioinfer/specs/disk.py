"""The messages between the engine and the ranks about the KV cache's tier on disk.

A record is one rank's part of one block, in a file. The engine names a block by a namespace, a
group and a digest, and each rank adds its own number.
"""

from typing import Protocol

from msgspec import Struct

from aioinfer.specs.messages import Transfers

DIGEST_BYTES = 16


class DiskScope(Struct, frozen=True, array_like=True):
    namespace: bytes
    """A digest of all that a block's bytes depend on besides its prompt, such as the weights."""
    generation: int
    """The number that the ranks' host memory was opened under. A rank refuses work for an older
    generation, since a sleep or a restart may have replaced that memory."""


class BlockRun(Struct, frozen=True, array_like=True):
    group: int
    digests: bytes
    """The digests of the blocks, one after another."""
    stops_at_miss: bool = False


class Record(Struct, frozen=True, array_like=True, gc=False):
    group: int
    digest: bytes
    host_id: int
    used_at: int
    """Nanoseconds since 1970, or 0 for a record that is to be evicted first."""
    is_protected: bool


class FindBlocks(Struct, frozen=True, array_like=True, tag=True):
    runs: list[BlockRun]


class ReadBlocks(Struct, frozen=True, array_like=True, tag=True):
    """Fills blocks in host memory from their files."""

    records: list[Record]


class SaveBlocks(Struct, frozen=True, array_like=True, tag=True):
    """Writes the records that the folder lacks, and marks all of them as used."""

    records: list[Record]
    demoted: list[BlockRun] = []
    """Records that are to be evicted first."""


class EraseBlocks(Struct, frozen=True, array_like=True, tag=True):
    """Deletes every record of the namespace."""


DiskWork = FindBlocks | ReadBlocks | SaveBlocks | EraseBlocks


class DiskResult(Struct, frozen=True, array_like=True):
    flags: bytes = b""
    """A byte for each block, which is 1 if it was found, read or newly written."""
    problem: str | None = None
    is_stale: bool = False
    """The work was for an older generation, and was not done."""
    folder_bytes: int | None = None
    """The size of all records in the folder, if the work has changed it."""


class DiskRanks(Protocol):
    """Each method returns every rank's answer, and raises `UnavailableError` during a restart."""

    async def open(self, generation: int) -> list[bytes | None]:
        """Begin a generation. The answer is a digest of the rank's weights and cache layout, or
        None if it is asleep."""

    async def transfer(self, transfers: Transfers | None) -> list[int]:
        """Start transfers without a step. The answer is the id up to which all have finished."""

    async def run(self, scope: DiskScope, work: DiskWork) -> list[DiskResult]:
        """Do the work beside the steps, for however long the disk takes."""
