"""Recognizes a conversation's next turn, and tells the cache what that turn has made useless.

No API names a conversation, so a prompt counts as the next turn of an earlier one if it is longer
and begins with it. The blocks of such a turn are protected from scans. The earlier turn's snapshots
and windows are superseded, and any branch that the new prompt leaves is abandoned: a reply's
stripped reasoning, a reply that was generated again, or the turns after an edited message.

All of this only changes the order of eviction, so a wrong guess costs at most a prefill.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import eq

from aioinfer.engine.kv_cache.eviction import EvictionOrder
from aioinfer.engine.kv_cache.groups import BlockTable
from aioinfer.engine.kv_cache.pool import BlockPool
from aioinfer.engine.sequence import Sequence
from aioinfer.specs.messages import Limits

UNSTABLE_TOKENS = 8
"""A chat template may end a prompt with so many tokens that the next turn's prompt leaves out, such
as an opened think block."""

_MAX_BRANCHES = 3  # a prompt that is continued in more ways is a shared prefix, not a conversation
_MAX_SIZE = 1 << 16  # of all turns together, in hashes of about 50 bytes
_TURN_SIZE = 16  # without its hashes


@dataclass(slots=True, eq=False)
class Turn:
    last_hash: int
    tail: bytes
    """The prompt without its unstable tokens: its last full block's hash, and the tokens after."""
    prompt_length: int
    num_shared_blocks: int
    """The prefix that the conversation's first turn had in common with other prompts."""
    first_column: int
    is_protected: bool
    """Whether the turn continues an earlier one."""
    hashes: list[int] = field(default_factory=list)
    """The hashes from `first_column` on, which cover every block that the turn left behind."""
    ended_at: float = math.inf
    next: "Turn | None" = None
    num_branches: int = 0
    is_forked: bool = False
    """Several branches were alive at once, as in sampling or with subagents. None is abandoned."""
    used_at: int = 0

    def num_blocks_shared_with(self, sequence: Sequence) -> int:
        """How far a sequence that has the turn's `first_column` blocks follows the turn."""
        return self.first_column + sum(
            map(eq, self.hashes, sequence.block_hashes[self.first_column :])
        )

    def branch(self) -> Iterator["Turn"]:
        """This turn and the later ones, up to a fork."""
        turn: Turn | None = self
        while turn is not None:
            yield turn
            turn = None if turn.is_forked else turn.next


class Conversations:
    def __init__(self, limits: Limits, pool: BlockPool) -> None:
        self._block_size = limits.block_size
        self._pool = pool
        num_pages = limits.blocks + limits.host_pages
        self._num_cache_blocks = num_pages * limits.groups[0].blocks_per_page
        self._turns: dict[int, dict[bytes, Turn]] = {}  # by `last_hash` and `tail`
        self._order: EvictionOrder[Turn] = EvictionOrder(pool.protection)

    def begin_turn(
        self, sequence: Sequence, tables: list[BlockTable], num_hit_blocks: int, branch_point: int
    ) -> None:
        """Note a new sequence that holds its hit, and whose prompt has been hashed."""
        if sequence.parent is not None:
            if (turn := sequence.parent.turn) is not None:
                turn.is_forked = True
                sequence.is_returning = turn.is_protected
            return
        if (column := self._stable_blocks(sequence.prompt_length)) < 1:
            return
        num_shared_blocks = branch_point
        own_from = column
        if (previous := self._previous_turn(sequence, column)) is not None:
            self._continue(previous, sequence, tables)
            sequence.is_returning = previous.num_branches <= _MAX_BRANCHES
        if previous is not None and sequence.is_returning:
            num_shared_blocks = previous.num_shared_blocks
            own_from = self._stable_blocks(previous.prompt_length)
            shared = previous.num_blocks_shared_with(sequence)
            num_lost = max(shared - branch_point, own_from - num_hit_blocks)
            if num_lost > 0 and sequence.reads_cache:
                lost_share = num_lost / self._num_cache_blocks
                self._pool.protection.on_miss(previous.is_protected, lost_share)
        tail = sequence.tokens[column * self._block_size : sequence.prompt_length - UNSTABLE_TOKENS]
        sequence.turn = Turn(
            last_hash=sequence.block_hashes[column - 1],
            tail=tail.tobytes(),
            prompt_length=sequence.prompt_length,
            num_shared_blocks=num_shared_blocks,
            first_column=max(num_shared_blocks, own_from - max(table.reach for table in tables)),
            is_protected=sequence.is_returning,
        )
        if previous is not None:
            previous.next = sequence.turn
        self._remember(sequence.turn, sequence, tables)

    def end_turn(self, sequence: Sequence) -> None:
        if (turn := sequence.turn) is not None and self._order.remove(turn):
            turn.hashes = sequence.block_hashes[turn.first_column :]
            turn.ended_at = time.monotonic()
            self._keep(turn)

    def _stable_blocks(self, prompt_length: int) -> int:
        return (prompt_length - UNSTABLE_TOKENS) // self._block_size

    def _previous_turn(self, sequence: Sequence, num_blocks: int) -> Turn | None:
        """The longest of the earlier prompts that this one continues."""
        size = self._block_size
        for column in range(num_blocks, 0, -1):
            if tails := self._turns.get(sequence.block_hashes[column - 1]):
                for end in reversed(range(column * size, (column + 1) * size)):
                    turn = tails.get(sequence.tokens[column * size : end].tobytes())
                    if turn is not None and turn.prompt_length < sequence.prompt_length:
                        return turn
        return None

    def _continue(self, turn: Turn, sequence: Sequence, tables: list[BlockTable]) -> None:
        turn.num_branches += 1
        old_branch = list(turn.next.branch()) if turn.next else []
        is_alive = bool(old_branch) and old_branch[-1].ended_at > sequence.arrived_at
        turn.is_forked |= is_alive or turn.num_branches > _MAX_BRANCHES
        if not turn.is_forked:
            for each in (turn, *old_branch):
                self._demote_abandoned(each, sequence, tables)
            self._demote_superseded(turn, tables)

    def _remember(self, turn: Turn, sequence: Sequence, tables: list[BlockTable]) -> None:
        """The turn replaces one with the same prompt, whose reply is thus being generated again."""
        if (twin := self._turns.get(turn.last_hash, {}).get(turn.tail)) is not None:
            turn.is_forked = twin.is_forked or twin.ended_at > sequence.arrived_at
            if twin.next is not None:  # another conversation began with the same words
                turn.num_branches = twin.num_branches
            elif not turn.is_forked:
                self._demote_abandoned(twin, sequence, tables)
            self._forget(twin)
        self._turns.setdefault(turn.last_hash, {})[turn.tail] = turn
        self._keep(turn)

    def _demote_abandoned(self, turn: Turn, sequence: Sequence, tables: list[BlockTable]) -> None:
        """Demote the turn's blocks that the sequence's prompt does not contain."""
        for hash in turn.hashes[turn.num_blocks_shared_with(sequence) - turn.first_column :]:
            for group in range(len(tables)):
                self._pool.demote(group, hash)

    def _demote_superseded(self, turn: Turn, tables: list[BlockTable]) -> None:
        """Demote the turn's snapshots and windows, except for those that the next turn holds."""
        for group, table in enumerate(tables):
            if not table.needs_whole_prefix:
                for column, hash in enumerate(turn.hashes, turn.first_column):
                    if (held := table.blocks.get(column)) is None or held.hash != hash:
                        self._pool.demote(group, hash)

    def _keep(self, turn: Turn) -> None:
        self._order.append(turn, _TURN_SIZE + len(turn.hashes))
        while self._order.size > _MAX_SIZE and (oldest := self._order.first()):
            self._forget(oldest)

    def _forget(self, turn: Turn) -> None:
        self._order.remove(turn)
        turn.hashes = []
        tails = self._turns[turn.last_hash]
        del tails[turn.tail]
        if not tails:
            del self._turns[turn.last_hash]
