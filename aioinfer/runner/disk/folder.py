"""The private folder that holds the records, a file for each.

A file is a checksum and then a block's bytes. The checksum also covers the file's name, so a file
that is damaged, half written or another block's is a miss. Files therefore need no fsync, rename
or lock. This module imports no torch.
"""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_128

from aioinfer.checkpoint.files import expand
from aioinfer.errors import ConfigError

CHECKSUM_BYTES = 16
BUCKETS = [f"{number:02x}" for number in range(256)]
"""The subfolders. A record lies in the one that its name begins with."""

_NO_TRAPS = os.O_NOFOLLOW | os.O_NONBLOCK  # neither a link nor a pipe is a record


class Folder:
    """Names are relative to a descriptor, so they stay in the folder that was checked."""

    def __init__(self, path: Path, fd: int) -> None:
        self.path = path
        self._fd = fd

    def has(self, name: str, nbytes: int) -> bool:
        try:
            return os.lstat(_place(name), dir_fd=self._fd).st_size == CHECKSUM_BYTES + nbytes
        except FileNotFoundError:
            return False

    def read(self, name: str, memory: memoryview) -> bool:
        """Fill the memory, and return whether the record is intact. If not, it is deleted."""
        checksum = bytearray(CHECKSUM_BYTES)
        try:
            with self._open(name, os.O_RDONLY) as fd:
                num_read = os.readv(fd, [checksum, memory])
        except FileNotFoundError:  # evicted since it was found
            return False
        except OSError:
            self.delete(name)
            raise
        if num_read == CHECKSUM_BYTES + len(memory) and checksum == _checksum(name, memory):
            return True
        self.delete(name)
        return False

    def write(self, name: str, memory: memoryview) -> None:
        try:
            self._create(name, memory)
        except (FileNotFoundError, FileExistsError):  # no subfolder yet, or a killed writer's file
            with suppress(FileExistsError):
                os.mkdir(name[:2], 0o700, dir_fd=self._fd)
            self.delete(name)
            with suppress(FileExistsError):  # another writer has the same block
                self._create(name, memory)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(_place(name), dir_fd=self._fd)

    def names_in(self, bucket: str) -> list[str]:
        try:
            return os.listdir(self.path / bucket)  # noqa: PTH208 - there may be millions
        except FileNotFoundError:
            return []

    def free_bytes(self) -> int:
        status = os.statvfs(self._fd)
        return status.f_bavail * status.f_frsize

    def _create(self, name: str, memory: memoryview) -> None:
        with self._open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            try:
                if os.writev(fd, [_checksum(name, memory), memory]) < CHECKSUM_BYTES + len(memory):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            except OSError:
                self.delete(name)
                raise

    @contextmanager
    def _open(self, name: str, flags: int) -> Iterator[int]:
        fd = os.open(_place(name), flags | _NO_TRAPS, 0o600, dir_fd=self._fd)
        try:
            yield fd
        finally:
            os.close(fd)


@contextmanager
def open_folder(parent: str) -> Iterator[Folder]:
    """Open this user's folder in --kv-offloading-dir, and make it if it is missing.

    Nothing else in `parent` is ever read, changed or deleted, so `parent` may be any folder.
    """
    path = expand(parent) / f"aioinfer-{os.geteuid()}"
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        fd = os.open(path, flags)
    except FileNotFoundError:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        fd = os.open(path, flags)
    try:
        status = os.fstat(fd)
        if status.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, f"{path.name} belongs to another user")
        if status.st_mode & 0o077:
            os.fchmod(fd, 0o700)
        yield Folder(path, fd)
    finally:
        os.close(fd)


def check_folder(parent: str) -> None:
    """Refuse at the start a folder that cannot be used. Later, its failures are only misses."""
    try:
        with open_folder(parent) as folder:
            tempfile.TemporaryFile(dir=folder.path).close()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # there may be room later
            return
        raise ConfigError(
            f"--kv-offloading-dir {parent} cannot be used: {error.strerror}. Name a folder that "
            "the server may write to. Under systemd, that is one in /var/cache/aioinfer or in "
            "the unit's ReadWritePaths=."
        ) from None


def _place(name: str) -> str:
    return f"{name[:2]}/{name}"


def _checksum(name: str, memory: memoryview) -> bytes:
    digest = xxh3_128(name.encode())
    digest.update(memory)
    return digest.digest()
