"""What stays cached when room runs out, on the simulated device."""

import random

import pytest

from aioinfer.engine.kv_cache.eviction import EvictionOrder, Protection
from aioinfer.specs.messages import CacheGroup
from tests.engine.simulation import VOCABULARY, Simulation

FULL = CacheGroup()
GROUPS = {
    "full": (FULL,),
    "windows": (FULL, CacheGroup(window=9)),
    "states": (FULL, CacheGroup(recurrent=True)),
}


class Client:
    """Sends one request at a time. Blocks have 4 tokens."""

    def __init__(self, kind="full", **sizes):
        sizes = {"max_length": 200, "max_num_batched_tokens": 64, "blocks": 200} | sizes
        self.device = Simulation(groups=GROUPS[kind], **sizes)
        self._random = random.Random(0)

    def words(self, count):
        return self._random.choices(range(VOCABULARY), k=count)

    def send(self, prompt, new_tokens=9, **options):
        sequence = self.device.add(prompt, new_tokens, **options)
        self.device.finish()
        return sequence

    def answer(self, previous, **options):
        return self.send([*previous.tokens, *self.words(15)], **options)

    def evict(self, num_blocks):
        """Make the pool evict exactly so many blocks, and leave the rest as they are."""
        pool = self.device.pool
        num_free = self.device.limits.blocks - len(list(pool._evictable))
        taken = [pool.allocate(0, 0) for _ in range(num_free + num_blocks)]
        for block in taken:
            pool.release(block)

    def columns(self, sequence, group=0):
        """The columns in which a finished sequence still has a cached block."""
        hashes = enumerate(sequence.block_hashes)
        return [column for column, hash in hashes if self.device.pool.cached(group, column, hash)]


@pytest.mark.parametrize("sizes", [{}, {"blocks": 60, "host_pages": 200}], ids=["device", "host"])
@pytest.mark.parametrize("kind", GROUPS)
def test_a_scan_does_not_flush_conversations_that_keep_returning(kind, sizes):
    client = Client(kind, **sizes)
    system = client.words(24)
    turns = [client.answer(client.send(system + client.words(40))) for _ in range(4)]
    for _ in range(2):
        for _ in range(60):  # five times the cache, and all with the same system prompt
            client.send(system + client.words(60))
        lengths = [len(turn.tokens) for turn in turns]
        turns = [client.answer(turn) for turn in turns]
        assert [turn.cached_tokens for turn in turns] == [(n - 1) // 4 * 4 for n in lengths]


def test_conversations_that_have_ended_do_not_keep_new_ones_out():
    client = Client()
    for _ in range(12):  # more than the cache holds
        client.answer(client.send(client.words(60)))
    for _ in range(6):  # in which the misses shrink the protected share
        firsts = [client.send(client.words(60)) for _ in range(3)]
        seconds = [client.answer(each) for each in firsts]
    assert [each.cached_tokens for each in seconds] == [68] * 3


def test_a_conversation_is_protected_even_if_its_first_turn_was_evicted():
    client = Client()
    turn = client.send(client.words(60))
    hits = []
    for _ in range(2):
        for _ in range(20):
            client.send(client.words(60))
        turn = client.answer(turn)
        hits.append(turn.cached_tokens)
    assert hits == [0, 92]


@pytest.mark.parametrize("kind", ["windows", "states"])
def test_superseded_snapshots_and_windows_go_before_an_older_prompts_blocks(kind):
    client = Client(kind)
    older = client.answer(client.send(client.words(40)))
    client.evict(3)  # what its own second turn has superseded
    turns = [client.send(client.words(40))]
    for _ in range(3):
        turns.append(client.answer(turns[-1]))
    last = turns[-1]
    kept = client.columns(older), client.columns(older, 1)[-1], client.columns(last)
    resumed_from = last.cached_tokens // 4 - (2 if kind == "windows" else 1)
    superseded = [column for column in client.columns(last, 1) if 8 <= column < resumed_from]
    assert len(superseded) >= 6

    while any(column in client.columns(last, 1) for column in superseded):
        client.evict(1)
    assert (client.columns(older), client.columns(older, 1)[-1], client.columns(last)) == kept
    assert client.answer(last).cached_tokens == (len(last.tokens) - 1) // 4 * 4


@pytest.mark.parametrize("change", ["stripped reasoning", "generated again", "edited"])
def test_an_abandoned_branch_goes_before_an_older_prompts_blocks(change):
    client = Client()
    older = client.send(client.words(40))
    first = client.send(client.words(40))
    old = client.answer(first, new_tokens=40)
    prompt = list(old.tokens[: old.prompt_length])
    if change == "stripped reasoning":
        new = client.send(prompt[:-2] + client.words(20))
    elif change == "generated again":
        new = client.send(prompt, key=2)
    else:
        old = client.answer(old)
        new = client.answer(first)
    abandoned = len(set(old.block_hashes) - set(new.block_hashes))
    assert abandoned >= 9

    client.evict(abandoned)
    assert len(client.columns(old)) == len(old.block_hashes) - abandoned
    for each in older, new:
        assert len(client.columns(each)) == len(each.block_hashes)


@pytest.mark.parametrize("is_one_request", [True, False])
def test_no_reply_is_abandoned_if_several_were_sampled_at_once(is_one_request):
    client = Client()
    older = client.send(client.words(40))
    prompt = client.words(40)
    first = client.device.add(prompt, 20)
    second = client.device.add(prompt, 20, key=2, parent=first if is_one_request else None)
    client.device.finish()
    client.answer(second if is_one_request else first)
    client.evict(3)
    assert len(client.columns(older)) == len(older.block_hashes) - 3


def test_a_greeting_does_not_turn_all_that_share_its_system_prompt_into_one_conversation():
    client = Client()
    system = client.words(40)
    client.send(system + client.words(5))
    prompts = [client.send(system + client.words(30)) for _ in range(8)]
    assert not any(each.is_returning for each in prompts[3:])


def test_protection_expires():
    class Item:
        def __init__(self, is_protected):
            self.is_protected = is_protected

    protection = Protection()
    order = EvictionOrder(protection)
    protected, ordinary = Item(True), Item(False)
    order.append(protected, 1)
    order.append(ordinary, 1)
    assert order.first() is ordinary
    protection.now += 3600 * 10**9
    assert order.first() is protected
