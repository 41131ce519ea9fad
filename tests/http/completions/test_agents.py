"""What agents ask for and thinking models write, where the two meet awkwardly."""

import json

import pytest

from tests.servers import Server
from tests.text.templates import QWEN
from tests.tiny import make_scripted

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "?"}]
MARKS = ["<think>", "</think>"]
CALL = ["<tool_call>", '{"name": "time", "arguments": {}}', "</tool_", "call>"]
TIME = {"type": "function", "function": {"name": "time"}}


def serving(script):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        make_scripted(folder := tmp_path_factory.mktemp("scripted"), script, MARKS, QWEN)
        with Server(folder) as server:
            yield server.ready()

    return fixture


thinker = serving(["<think>", "The ", "Question:", " is ", "easy", "</think>", "Four."])
hasty = serving(["<think>", "Now.", *CALL])


def choice_of(server, **fields):
    status, reply = server.call(CHAT, {"messages": HI, "temperature": 0, "max_tokens": 60} | fields)
    assert status == 200, reply
    return reply["choices"][0]


def test_stops_apply_to_the_answer(thinker):
    message = choice_of(thinker, stop=["Question:"])["message"]
    assert (message["reasoning"], message["content"]) == ("The Question: is easy", "Four.")
    assert choice_of(thinker, stop=["ur."])["message"]["content"] == "Fo"


def test_a_budget_closes_the_thought(thinker):
    message = choice_of(thinker, thinking_token_budget=2)["message"]
    assert (message["reasoning"], message["content"]) == ("The Question:", "Four.")
    body = {"messages": HI, "temperature": 0, "max_tokens": 60}
    # The prompt opens this thought, so the script's own <think> is one of its tokens.
    _, reply = thinker.call(
        "/v1/messages", body | {"thinking": {"type": "enabled", "budget_tokens": 3}}
    )
    thought, answer = reply["content"]
    assert (thought["thinking"], answer["text"]) == ("The Question:", "Four.")


def test_a_call_that_ends_the_thought_is_a_call(hasty):
    choice = choice_of(hasty, tools=[TIME])
    [call] = choice["message"]["tool_calls"]
    assert (choice["message"]["reasoning"], call["function"]["name"]) == ("Now.", "time")
    assert choice["finish_reason"] == "tool_calls"


def test_a_forced_call_that_is_cut_anywhere_leaves_no_mark_as_text(real):
    ask = {"tools": [TIME], "tool_choice": "required", "parallel_tool_calls": False}
    whole = real.call(CHAT, {"messages": HI, "temperature": 0} | ask)[1]["usage"]
    for tokens in 1, 2, *range(whole["completion_tokens"] - 5, whole["completion_tokens"]):
        assert not choice_of(real, **ask, max_tokens=tokens)["message"]["content"]


def test_a_schema_goes_on_from_a_prefill(real):
    schema = {"properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
    schema |= {"type": "object", "additionalProperties": False}
    begun = [*HI, {"role": "assistant", "content": '{"city": "'}]
    how = {"continue_final_message": True, "add_generation_prompt": False}
    rest = choice_of(real, messages=begun, guided_json=schema, **how)["message"]["content"]
    assert json.loads('{"city": "' + rest)["city"] in ("Oslo", "Rome")
    output = {"format": {"type": "json_schema", "schema": schema}}
    _, reply = real.call(
        "/v1/messages", {"messages": begun, "max_tokens": 20, "output_config": output}
    )
    assert json.loads('{"city": "' + reply["content"][0]["text"])["city"] in ("Oslo", "Rome")


def test_a_strict_tool_with_a_set_is_served(thinker):
    tags = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    function = {"name": "tag", "strict": True, "parameters": {"properties": {"tags": tags}}}
    choice = choice_of(thinker, tools=[{"type": "function", "function": function}])
    assert choice["message"]["content"] == "Four."


def test_a_regex_that_would_fail_midway_is_refused_on_arrival(real):
    body = {"messages": HI, "guided_regex": r"(\w+\s?){100,200}", "max_tokens": 60, "seed": 0}
    status, reply = real.call(CHAT, body)
    assert status == 400 and "`guided_regex` cannot be enforced" in reply["error"]["message"]


def test_a_thinking_part_is_that_turns_reasoning(thinker):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    said = {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}
    as_part, as_field = (
        thinker.call("/tokenize", {"messages": [*HI, turn, *HI]})[1]["tokens"]
        for turn in ({"role": "assistant", "content": parts}, said)
    )
    assert as_part == as_field


def test_logprobs_of_responses_cover_the_answer_alone(thinker):
    body = {"input": "?", "temperature": 0, "include": ["message.output_text.logprobs"]}
    [part] = thinker.call("/v1/responses", body)[1]["output"][1]["content"]
    assert [each["token"] for each in part["logprobs"]] == ["Four."]
