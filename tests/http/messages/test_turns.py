"""Documents, deferred tools and hidden thoughts, as the conversation that the template gets."""

import json

import msgspec
import pytest

from aioinfer.errors import RequestError
from aioinfer.http.messages.request import MessagesRequest
from aioinfer.http.messages.turns import signature_of
from tests.http.messages.test_messages import CLOCK, SEARCH, WEATHER, assistant, text, user

DEFERRED = WEATHER | {"defer_loading": True}


def request(*messages, **fields):
    return msgspec.convert({"messages": messages, **fields}, MessagesRequest)


def result(*blocks):
    return user([{"type": "tool_result", "tool_use_id": "a", "content": blocks}])


def names(tools):
    return [tool.name for tool in tools]


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        ({"source": {"type": "text", "media_type": "text/plain", "data": "a"}}, "a"),
        ({"source": {"type": "content", "content": [text("a"), text("b")]}}, "a\nb"),
        ({"source": {"type": "content", "content": "a"}, "title": "T", "context": "c"}, "T\nc\na"),
        ({"type": "search_result", "source": "u", "title": "T", "content": [text("a")]}, "T\nu\na"),
    ],
)
def test_a_document_is_its_text(block, shown):
    blocks = [{"type": "document", "citations": {"enabled": True}} | block, text("Why?")]
    messages = request(user(blocks), assistant("So."), result(*blocks)).conversation().messages
    assert messages[0].content == messages[2].content == f"{shown}\nWhy?"


def test_a_deferred_tool_is_described_where_it_is_found_and_the_prefix_stays():
    reference = {"type": "tool_reference", "tool_name": "weather"}
    turns = [user("Hi"), assistant("So."), result(reference), assistant("So."), result(reference)]
    later = request(*turns, tools=[CLOCK, DEFERRED])
    conversation = later.conversation()
    assert conversation.tools == request(turns[0], tools=[CLOCK]).conversation().tools
    assert names(later.output_spec().tools) == ["clock", "weather"]
    notice, described = conversation.messages[2].content.split("\n")
    assert json.loads(described)["parameters"] == WEATHER["input_schema"]
    assert conversation.messages[4].content == notice


def test_a_hosted_tool_is_left_out_and_nothing_waits_for_a_hosted_search():
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    asked = request(user("Hi"), tools=[SEARCH, search, CLOCK, DEFERRED])
    assert names(asked.conversation().tools) == ["clock", "weather"]
    assert names(asked.output_spec().tools) == ["clock", "weather"]


def test_a_thought_that_was_not_shown_comes_back_in_its_signature():
    def reasoning(signature):
        block = {"type": "thinking", "thinking": "", "signature": signature}
        return (
            request(user("a"), assistant([block]), user("b")).conversation().messages[1].reasoning
        )

    assert reasoning(signature_of("Hm…")) == "Hm…"
    assert reasoning("another server's") == ""
    with pytest.raises(RequestError, match="`signature` was changed"):
        reasoning(signature_of("Hm…")[:-1])
