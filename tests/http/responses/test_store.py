"""Stored responses: chains, references, deletion and the bounds on memory."""

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioinfer.errors import NotFoundError
from aioinfer.http.responses.store import Store, Stored, Turn
from tests.fuzz import fuzz
from tests.http.core.test_fairness import as_client
from tests.http.responses.client import PATH, ask, both_ways, sdk


def test_a_chain_holds_all_but_the_instructions(server):
    first = ask(server, input="one", instructions="old")
    second = ask(server, input="two", previous_response_id=first.id)
    ask(server, input="a branch", previous_response_id=first.id)
    sdk(server).delete(first.id)
    third = ask(server, input="three", instructions="new", previous_response_id=second.id)

    def user(text):
        return {"role": "user", "content": text}

    items = [user("one"), *first.output, user("two"), *second.output, user("three")]
    assert third.output_text == ask(server, input=items, instructions="new").output_text
    items[3] = {"type": "item_reference", "id": second.output[0].id}
    assert third.output_text == ask(server, input=items, instructions="new").output_text
    assert third.output_text != ask(server, input=items[2:], instructions="new").output_text
    assert third.previous_response_id == second.id


@both_ways
def test_a_response_is_stored_until_it_is_deleted(server, streamed):
    made = ask(server, streamed, input="a", extra_headers={"X-Request-Id": "chosen"})
    assert "chosen" not in made.id
    assert sdk(server).retrieve(made.id).to_dict() == made.to_dict()
    with pytest.raises(openai.BadRequestError, match="cannot be streamed again"):
        sdk(server).retrieve(made.id, stream=True)
    sdk(server).delete(made.id)
    for gone in (made, ask(server, streamed, input="a", store=False)):
        for path, body, method, param in (
            (f"{PATH}/{gone.id}", None, "GET", None),
            (f"{PATH}/{gone.id}", None, "DELETE", None),
            (PATH, {"input": "b", "previous_response_id": gone.id}, "POST", "previous_response_id"),
            (PATH, {"input": [{"id": gone.output[0].id}]}, "POST", "input"),
        ):
            status, reply = server.call(path, body, method=method)
            assert (status, reply["error"]["param"]) == (404, param)
            assert "is not stored" in reply["error"]["message"]


def stored(previous=None, size=1000):
    return Stored(b"b" * 100, Turn(previous and previous.turn, [b"i" * size]), 1)


def test_the_least_recently_used_response_goes_first():
    for store in (Store(1 << 20, max_responses=2), Store(max_bytes=3000)):
        store.add("a", first := stored())
        store.add("b", stored())
        store.get("a")
        store.add("c", stored())
        assert store.get("a") is first and store.get("c")
        with pytest.raises(NotFoundError, match="'b' is not stored"):
            store.get("b")
    store.add("huge", stored(size=3000))
    assert store.get("a") and store.get("c")


def test_a_long_chain_takes_linear_memory_and_outlives_its_first_responses():
    store, last = Store(1 << 28, max_responses=10), None
    for number in range(5000):
        store.add(str(number), last := stored(last))
    assert len(store.get("4999").turn.chain()) == 5000
    assert 5000 * 1000 < store.size < 5000 * 1500
    for number in range(4990, 5000):
        store.delete(str(number))
    assert store.size == 0


@fuzz()
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3000), st.booleans()), max_size=40))
def test_the_store_counts_exactly_what_it_keeps_alive(steps):
    """A request may continue a response that goes while the request runs."""
    store, made = Store(max_responses=6, max_bytes=10_000), []
    for earlier, size, deletes in steps:
        made.append(stored(made[earlier] if earlier < len(made) else None, size))
        store.add(str(len(made) - 1), made[-1])
        if deletes and str(earlier) in store._responses:
            store.delete(str(earlier))
        kept, turns = store._responses.values(), set()
        for each in kept:
            turn = each.turn
            while turn:
                turns.add(turn)
                turn = turn.previous
        alive = sum(len(each.body) for each in kept) + sum(turn.size for turn in turns)
        assert store.size == alive <= 10_000 and len(kept) <= 6


def test_a_client_that_floods_the_store_pushes_out_only_its_own():
    for store in (Store(1 << 20, max_responses=10), Store(max_bytes=15_000)):
        as_client("other", lambda store=store: store.add("kept", stored()))
        for number in range(50):
            store.add(str(number), stored())
        assert store.get("kept") and store.get("49") and len(store._responses) == 10


def test_input_items_are_listed_a_page_at_a_time(server):
    first = ask(server, input="one")
    items = [
        {"type": "reasoning", "id": "twice", "content": [{"type": "reasoning_text", "text": "So"}]},
        {"type": "function_call", "id": "twice", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [{"text": "Done"}]},
        {"role": "user", "content": "two"},
    ]
    second = ask(server, input=items, previous_response_id=first.id)
    listed = list(sdk(server).input_items.list(second.id, limit=2, order="asc"))
    assert [item.type for item in listed] == [x.get("type", "message") for x in [{}, {}, *items]]
    texts = [listed[at].content[0].text for at in (0, 1, 5)]
    assert texts == ["one", first.output_text, "two"] and listed[1].id == first.output[0].id
    assert len({item.id for item in listed}) == 6
    assert list(sdk(server).input_items.list(second.id)) == listed[::-1]
    assert ask(server, input=[item.to_dict() for item in listed]).output_text == second.output_text
    for query, status in ("limit=101", 400), ("order=up", 400), ("after=absent", 404):
        refused, reply = server.call(f"{PATH}/{second.id}/input_items?{query}")
        assert (refused, reply["error"]["param"]) == (status, query.partition("=")[0])
