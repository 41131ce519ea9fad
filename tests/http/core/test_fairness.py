"""Shares of a limit, and turns at a thread pool."""

import asyncio
import contextvars
import threading
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioinfer.base.fairness import CLIENT, Client, FairExecutor, Shares
from aioinfer.errors import RequestError
from aioinfer.text.grammar import Constraint, Grammars, Regex, compiler
from tests.fuzz import fuzz


def as_client(name, function, *arguments):
    context = contextvars.copy_context()
    context.run(CLIENT.set, Client(name))
    return context.run(function, *arguments)


def test_one_client_can_use_the_limit_and_still_leaves_room():
    shares = Shares(100)
    assert shares.has_room("a", 100)
    shares.add("a", 100)
    assert not shares.has_room("a", 1)
    assert shares.has_room("b", 50) and not shares.has_room("b", 51)


@pytest.mark.parametrize("floods", ["a", "ab", "abc"])
def test_several_floods_leave_room_too(floods):
    shares = Shares(100)
    for _ in range(200):  # whenever a request ends, every flood takes all that it can
        for client in floods:
            while shares.has_room(client):
                shares.add(client, 1)
        assert shares.has_room("light")
        shares.add(max(floods, key=shares.held_by), -1)
    assert min(map(shares.held_by, floods)) >= 100 // len(floods) - 2


@fuzz()
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(-100, 100))))
def test_the_total_is_bounded(requests):
    shares, held = Shares(100), dict.fromkeys("abcd", 0)
    for client, amount in requests:
        amount = max(amount, -held[client])
        if amount < 0 or shares.has_room(client, amount):
            shares.add(client, amount)
            held[client] += amount
        assert shares.total == sum(held.values()) <= 150 and held[client] <= 100


def test_clients_take_turns_and_a_cancelled_job_is_freed():
    pool, done = FairExecutor(1, "test"), []
    busy, release = threading.Event(), threading.Event()
    pool.submit(lambda: (busy.set(), release.wait()))
    busy.wait()
    for client, job in ("a", 1), ("a", 2), ("a", 3), ("b", 4), ("c", 5), ("b", 6):
        as_client(client, pool.submit, done.append, job)
    abandoned = threading.Event()
    is_alive = weakref.ref(abandoned)
    assert as_client("d", pool.submit, done.append, abandoned).cancel()
    del abandoned
    assert is_alive() is None
    release.set()
    pool.shutdown()
    assert done == [1, 4, 5, 2, 6, 3]


async def test_a_job_gives_its_result_or_its_error():
    pool, run = FairExecutor(2, "test"), asyncio.get_running_loop().run_in_executor
    assert await run(pool, int, "7") == 7
    with pytest.raises(ValueError, match="seven"):
        await run(pool, int, "seven")
    pool.shutdown()


async def test_a_grammar_that_nobody_waits_for_leaves_the_queue(monkeypatch):
    built, release = [], threading.Event()

    def build(_, constraint, vocabulary):
        built.append(constraint.output)
        release.wait(60)
        raise RequestError("built")

    monkeypatch.setattr(Grammars, "_build", build)
    monkeypatch.setattr(compiler, "Vocabulary", lambda *_: None)
    grammars = Grammars(None, None, 2, [1])
    constraints = [Constraint(output=Regex(str(number))) for number in range(21)]
    leavers = [asyncio.create_task(grammars.compile(each)) for each in constraints[:20]]
    while len(built) < 4:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    for leaver in leavers:
        leaver.cancel()
    await asyncio.wait(leavers)
    await asyncio.sleep(0.01)
    release.set()
    with pytest.raises(RequestError, match="built"):
        await grammars.compile(constraints[20])
    grammars.close()
    assert len(built) == 5
