"""Calls /v1/responses through OpenAI's SDK, and checks the order of a stream's events."""

import pytest

PATH = "/v1/responses"


def sdk(server):
    return server.client(_strict_response_validation=True).responses


def ask(server, streamed=False, **fields):
    fields = {"model": "", "temperature": 0, "max_output_tokens": 40} | fields
    if not streamed:
        return sdk(server).create(**fields)
    with sdk(server).stream(**fields) as stream:
        return replayed(list(stream))


def replayed(events):
    """Check that the events tell of each item, whole and in order, and return the response."""
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response, rest = events[-1].response, iter(events)

    def expect(kind, event=None, **fields):
        event = event or next(rest)
        assert event.type == f"response.{kind}"
        assert {name: getattr(event, name) for name in fields} == fields
        return event

    for kind in ("created", "in_progress"):
        early = expect(kind).response
        assert (early.id, early.status, early.output) == (response.id, "in_progress", [])
        assert "usage" not in early.to_dict()  # for which OpenAI's schema has no null
    for index, item in enumerate(response.output):
        added = expect("output_item.added", output_index=index).item
        assert (added.id, added.type, added.status) == (item.id, item.type, "in_progress")
        place = {"output_index": index, "item_id": item.id}
        if item.type == "tool_search_call":  # which has no events of its own
            assert expect("output_item.done", output_index=index).item == item
            continue
        if is_call := item.type.endswith("_call"):
            field = "arguments" if item.type == "function_call" else "input"
            topic, whole = f"{item.type}_{field}", getattr(item, field)
            assert (added.call_id, added.name, getattr(added, field)) == (
                item.call_id,
                item.name,
                "",
            )
            assert added.namespace == item.namespace
        else:
            (part,), place["content_index"] = item.content, 0
            topic, field, whole = part.type, "text", part.text
            assert added.content == [] and expect("content_part.added", **place).part.text == ""
        text, scores = "", []
        while (event := next(rest)).type.endswith(".delta"):
            text += expect(f"{topic}.delta", event, **place).delta
            scores += [each.logprob for each in getattr(event, "logprobs", ())]
        if item.type == "message":
            assert scores == [each.logprob for each in event.logprobs]
            assert scores == [each.logprob for each in part.logprobs]
        assert text == getattr(expect(f"{topic}.done", event, **place), field) == whole
        if not is_call:
            assert expect("content_part.done", **place).part.text == whole
        assert expect("output_item.done", output_index=index).item.status == item.status
    expect(response.status)
    assert list(rest) == []
    return response


both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
