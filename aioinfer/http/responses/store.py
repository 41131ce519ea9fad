"""Keeps finished responses in memory, for later requests to read and to continue."""

import re
import secrets
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from aioinfer.base.fairness import CLIENT, Shares
from aioinfer.errors import NotFoundError

MAX_RESPONSES = 10_000

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,9})")
_PER_ITEM = 64  # about the bytes of Python's overhead for each item
_PER_TURN = 256


def new_response_id() -> str:
    """A random id. It grants access, so it is never the request's id, which a client may choose."""
    return f"resp_{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An item's id holds its response's id and its position, so references need no lookup table."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Turn:
    """The items that one request and its reply added, as JSON. Branches share earlier turns."""

    __slots__ = ("chain_bytes", "chain_items", "client", "items", "previous", "ref_count", "size")

    def __init__(self, previous: "Turn | None", items: Sequence[bytes]) -> None:
        self.client = CLIENT.get().name
        self.previous = previous
        self.items = items
        self.size = _PER_TURN + sum(map(len, items)) + _PER_ITEM * len(items)
        self.chain_bytes: int = self.size + (previous.chain_bytes if previous else 0)
        self.chain_items: int = len(items) + (previous.chain_items if previous else 0)
        self.ref_count = 0
        """One for the turn's own response while it is stored, and one for each kept successor."""

    def chain(self) -> list[bytes]:
        """All items of the conversation, up to and including this turn's."""
        turns: list[Turn] = [self]
        while (previous := turns[-1].previous) is not None:
            turns.append(previous)
        return [item for turn in reversed(turns) for item in turn.items]


@dataclass(frozen=True, slots=True)
class Stored:
    body: bytes
    turn: Turn
    num_outputs: int
    """The number of items, at the end of the turn, that are the reply."""
    key: str = field(default_factory=lambda: CLIENT.get().key)
    """The label of the API key that made the response. No other key can see the response."""


class Store:
    """An LRU cache of responses. An evicted response's turn is kept while a later turn needs it.

    A client that holds over half of the store evicts only its own responses.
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
            return  # storing it would evict every other response, and then itself
        self._responses[id] = stored
        self._account(stored, 1)
        while len(self._responses) > self._max_responses:
            self._evict(self._counts.hog())
        while self.size > self._max_bytes:
            self._evict(self._bytes.hog())

    def get(self, id: str, field: str | None = None) -> Stored:
        if (stored := self._lookup(id)) is None:
            code = "previous_response_not_found" if field else "response_not_found"
            raise self._missing(f"The response {id[:200]!r}", field, code)
        return stored

    def item(self, id: str) -> bytes:
        """Return an output item of a stored response, by the item's id."""
        if (parts := _ITEM_ID.fullmatch(id)) and (stored := self._lookup(f"resp_{parts[1]}")):
            index = int(parts[2])
            if index < stored.num_outputs:
                return stored.turn.items[index - stored.num_outputs]
        raise self._missing(f"The item {id[:200]!r}", "input", "item_not_found")

    def delete(self, id: str) -> None:
        self._account(self.get(id), -1)
        del self._responses[id]

    def _lookup(self, id: str) -> Stored | None:
        stored = self._responses.get(id)
        if stored is None or stored.key != CLIENT.get().key:
            return None
        self._responses.move_to_end(id)
        return stored

    def _evict(self, hog: str | None) -> None:
        ids = (id for id, each in self._responses.items() if hog in (None, each.turn.client))
        oldest = next(ids, next(iter(self._responses)))
        self._account(self._responses.pop(oldest), -1)

    def _account(self, stored: Stored, change: int) -> None:
        """Add a response to the totals (`change` 1), or remove it (-1).

        A turn's bytes count while anything refers to it, and for that long it holds a reference to
        the turn before it.
        """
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
