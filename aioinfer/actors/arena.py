"""Prompts and pixels in POSIX shared memory, which a host's first rank writes and all read.

The memory is unlinked as soon as it is made. Only descriptors hold it, so the kernel frees it with
the last process, however that process ends, and no resource tracker is needed.
"""

import _posixshmem
import mmap
import os
import secrets
from array import array
from collections import deque

import numpy as np
from numpy.typing import NDArray

from aioinfer.errors import ConfigError

TOKEN_BYTES = 4


def arena_tokens(longest_prompt: int, has_images: bool = False) -> int:
    """The arena's size: 4 MiB, or with images 32 MiB, which is half of a container's /dev/shm."""
    return max(8 << 20 if has_images else 1 << 20, longest_prompt)


def create_shared_memory() -> int:
    name = f"/aioinfer-{secrets.token_hex(8)}"
    try:
        fd: int = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    except OSError as error:
        raise ConfigError(
            f"No shared memory can be made in /dev/shm: {error.strerror}. Mount a writable tmpfs "
            "there."
        ) from None
    _posixshmem.shm_unlink(name)
    return fd


def create_host_memory() -> int:
    """An empty file, in which a host's replicas share the tables that stay in host memory."""
    return os.memfd_create("tables")


class ArenaWriter:
    """A ring buffer. Prompts are released in the order that they came, one step's at a time."""

    def __init__(self, fd: int, tokens: int) -> None:
        try:  # without this, a full tmpfs would cause a SIGBUS at some later write
            os.posix_fallocate(fd, 0, tokens * TOKEN_BYTES)
        except OSError as error:
            raise ConfigError(
                f"/dev/shm has no room for {tokens * TOKEN_BYTES >> 10} KiB of prompts: "
                f"{error.strerror}. Free or enlarge it (in Docker, --shm-size=1g)."
            ) from None
        self._memory = _map(fd)
        self._size = tokens
        self._head = self._tail = 0  # counted in tokens since the start, without wrapping
        self._step_ends: deque[int] = deque()

    def store(self, tokens: "array[int]") -> int | None:
        """Return the prompt's id, or None if it has to wait for room."""
        start = self._head
        tail = self._tail
        if start % self._size + len(tokens) > self._size:  # a prompt is never split
            start += -start % self._size
            if tail == self._head:
                tail = start
        if start + len(tokens) - tail > self._size:
            return None
        self._head = start + len(tokens)
        self._tail = tail
        self.write(start, tokens.tobytes())
        return start

    def write(self, prompt: int, tokens: bytes) -> None:
        """A follower calls only this method, with the ids that the leader's ring gave out."""
        offset = prompt % self._size * TOKEN_BYTES
        self._memory[offset : offset + len(tokens)] = tokens

    def end_step(self) -> None:
        """What was stored since the last call belongs to one step."""
        self._step_ends.append(self._head)

    def release_step(self) -> None:
        """Free the oldest step's prompts, which every rank has read."""
        self._tail = max(self._tail, self._step_ends.popleft())

    def clear(self) -> None:
        """Free all prompts, because the ranks that were to read them are gone."""
        self._tail = self._head
        self._step_ends.clear()

    def close(self) -> None:
        self._memory.close()


class ArenaReader:
    def __init__(self, fd: int) -> None:
        self._tokens = np.frombuffer(_map(fd), np.int32)

    def read(self, prompt: int, length: int) -> NDArray[np.int32]:
        start = prompt % len(self._tokens)
        return self._tokens[start : start + length]


def _map(fd: int) -> mmap.mmap:
    """Map all pages now. Lazy mapping would cost requests page faults, and look like a leak."""
    return mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
