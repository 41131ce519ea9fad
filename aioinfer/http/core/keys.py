"""The API keys that a server accepts, with each key's limits and what it has used.

A key is identified by its secret, never by its name or its place in a list. A key that is renamed,
or replaced by its hash, keeps its prefix cache, its stored responses and its limits' state. A new
secret under an old name inherits none of them.
"""

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from msgspec import Struct


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).digest()


class KeyEntry(Struct, frozen=True):
    """What the keys file, or `--api-key`, says about a key. None means no limit."""

    name: str
    digest: bytes
    weight: float = 1
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    models: tuple[str, ...] | None = None
    admin: bool = False


@dataclass(slots=True)
class ModelUsage:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0


class TokenBucket:
    """Holds a minute's tokens, and refills evenly. Output can overdraw it, since none is cut."""

    def __init__(self, tokens_per_minute: int, clock: Callable[[], float]) -> None:
        self.capacity = tokens_per_minute
        self._clock = clock
        self._num_spent = 0.0
        self._updated_at = clock()

    @property
    def remaining(self) -> int:
        self.spend(0)
        return max(0, int(self.capacity - self._num_spent))

    def spend(self, num_tokens: int) -> None:
        now = self._clock()
        refill = (now - self._updated_at) * self.capacity / 60
        self._num_spent = max(0, self._num_spent - refill) + num_tokens
        self._updated_at = now

    def seconds_until(self, num_tokens: int) -> float:
        """The wait for so many tokens. A prompt that is larger than the bucket needs a full one."""
        self.spend(0)
        missing = self._num_spent + min(num_tokens, self.capacity) - self.capacity
        return max(0, missing * 60 / self.capacity)


@dataclass(eq=False)
class Key:
    entry: KeyEntry
    bucket: TokenBucket | None = None
    is_revoked: bool = False
    num_requests: int = 0
    """The requests that are under way, over all models."""
    usage: defaultdict[str, ModelUsage] = field(default_factory=lambda: defaultdict(ModelUsage))
    refusals: Counter[str] = field(default_factory=Counter)
    """The requests that got a 429, by the limit that they met."""
    id: str = field(init=False)
    """The same on every server and at every start, because cached blocks on disk carry it."""

    def __post_init__(self) -> None:
        self.id = hashlib.sha256(b"aioinfer key id " + self.entry.digest).hexdigest()[:32]


class Keyring:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._keys: dict[bytes, Key] = {}
        self.is_stale = False
        """The keys file has been edited into one that cannot be used."""

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys.values())

    def find(self, secret: str) -> Key | None:
        """The lookup's timing depends only on the digest, so it tells nothing about a secret."""
        return self._keys.get(digest_of(secret))

    def replace(self, entries: Iterable[KeyEntry]) -> None:
        """Accept exactly these keys from now on."""
        previous = self._keys
        self._keys = {}
        for entry in entries:
            key = self._keys[entry.digest] = previous.pop(entry.digest, Key(entry))
            key.entry = entry
            if entry.tokens_per_minute is None:
                key.bucket = None
            elif key.bucket is None:
                key.bucket = TokenBucket(entry.tokens_per_minute, self._clock)
            else:
                key.bucket.spend(0)  # the time so far refills it at the old rate
                key.bucket.capacity = entry.tokens_per_minute
        for key in previous.values():
            key.is_revoked = True
