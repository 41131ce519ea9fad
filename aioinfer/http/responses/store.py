"""Finished responses, in memory, for later requests to read and to continue."""

import re
import secrets
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from aioinfer.base.fairness import CLIENT, Shares
from aioinfer.errors import NotFoundError

MAX_RESPONSES = 10_000

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,9})")
_PER_ITEM = 64  # bytes that Python needs around each, about
_PER_TURN = 256


def new_response_id() -> str:
    """Never the request's id, which a client may choose: to know this one is to have access."""
    return f"resp_{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is, so that a reference to it needs no index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Turn:
    """The items that one request and its reply added, as JSON. A chain shares the earlier ones."""

    __slots__ = ("chain_bytes", "chain_items", "client", "items", "previous", "ref_count", "size")

    def __init__(self, previous: "Turn | None", items: Sequence[bytes]) -> None:
        self.client = CLIENT.get().name
        self.previous = previous
        self.items = items
        self.size = _PER_TURN + sum(map(len, items)) + _PER_ITEM * len(items)
        self.chain_bytes: int = self.size + (previous.chain_bytes if previous else 0)
        self.chain_items: int = len(items) + (previous.chain_items if previous else 0)
        self.ref_count = 0
        """Its own response, while that is stored, and the kept turns that continue it."""

    def chain(self) -> list[bytes]:
        """Every item, from the conversation's first."""
        turns: list[Turn] = [self]
        while (previous := turns[-1].previous) is not None:
            turns.append(previous)
        return [item for turn in reversed(turns) for item in turn.items]


@dataclass(frozen=True, slots=True)
class Stored:
    body: bytes
    turn: Turn
    outputs: int
    """How many of the turn's items, at its end, are the reply."""
    key: str = field(default_factory=lambda: CLIENT.get().key)
    """The API key that it was made with. To any other key, it does not exist."""


class Store:
    """The least recently used response goes first. Its turn stays while a later one needs it.

    A client that holds over half of the store loses its own responses, and pushes out no others.
    """

    def __init__(self, max_bytes: int, max_responses: int = MAX_RESPONSES) -> None:
        self._max_responses = max_responses
        self._max_bytes = max_bytes
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._bytes = Shares(max_bytes)
        self._counts = Shares(max_responses)

    @property
    def size(self) -> int:
        return self._bytes.total

    def add(self, id: str, stored: Stored) -> None:
        if len(stored.body) + stored.turn.chain_bytes > self._max_bytes:
            return  # it would push out every other, and then itself
        self._responses[id] = stored
        self._count(stored, 1)
        while len(self._responses) > self._max_responses:
            self._evict(self._counts.hog())
        while self.size > self._max_bytes:
            self._evict(self._bytes.hog())

    def get(self, id: str, field: str | None = None) -> Stored:
        if (stored := self._use(id)) is None:
            code = "previous_response_not_found" if field else "response_not_found"
            raise self._missing(f"The response {id[:200]!r}", field, code)
        return stored

    def item(self, id: str) -> bytes:
        """One of a response's output."""
        if (parts := _ITEM_ID.fullmatch(id)) and (stored := self._use(f"resp_{parts[1]}")):
            index = int(parts[2])
            if index < stored.outputs:
                return stored.turn.items[index - stored.outputs]
        raise self._missing(f"The item {id[:200]!r}", "input", "item_not_found")

    def delete(self, id: str) -> None:
        self._count(self.get(id), -1)
        del self._responses[id]

    def _use(self, id: str) -> Stored | None:
        stored = self._responses.get(id)
        if stored is None or stored.key != CLIENT.get().key:
            return None
        self._responses.move_to_end(id)
        return stored

    def _evict(self, hog: str | None) -> None:
        ids = (id for id, each in self._responses.items() if hog in (None, each.turn.client))
        oldest = next(ids, next(iter(self._responses)))
        self._count(self._responses.pop(oldest), -1)

    def _count(self, stored: Stored, change: int) -> None:
        """A turn counts while anything refers to it, and so long it refers to the one before."""
        self._counts.add(stored.turn.client, change)
        self._bytes.add(stored.turn.client, change * len(stored.body))
        turn: Turn | None = stored.turn
        while turn is not None:
            was_held = turn.ref_count > 0
            turn.ref_count += change
            if was_held and turn.ref_count:
                return
            self._bytes.add(turn.client, change * turn.size)
            turn = turn.previous

    def _missing(self, what: str, field: str | None, code: str) -> NotFoundError:
        kept = (
            f"This server keeps the {self._max_responses:,} responses last used, in "
            f"{self._max_bytes / 2**20:g} MiB, until it stops, and none that was deleted, did not "
            "finish or had `store` false. Each API key sees only its own"
            if self._max_bytes
            else "This server keeps no responses (--responses-store-bytes 0)"
        )
        message = f"{what} is not stored. {kept}. Send the conversation's items as `input`."
        return NotFoundError(message, field, code)
