"""Tool calls and reasoning in chat completions."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic import BaseModel

from aioinfer.config.model import DEFAULT_MODEL
from tests.servers import Server
from tests.tiny import CHAT_TEMPLATE, make_scripted

CHAT = "/v1/chat/completions"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time", "description": "The time now."}},
]
SCRIPT = [
    *("<think>", "Hm", "m, tools.", "</think>", "\n\nLet me ", "look.", "\n<tool_call>"),
    *('\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Pa', 'ris"}}\n', "</tool_call>"),
    *("\n<tool_", 'call>{"name": "time"}</tool', "_call>"),
]
THINKING = CHAT_TEMPLATE + "{{ '<think>' if opens }}{{ '</think>' if closes }}"
ASK = {"messages": [{"role": "user", "content": "?"}], "tools": TOOLS, "temperature": 0}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    make_scripted(folder, SCRIPT, ["<think>", "</think>", "</tool_call>"], THINKING)
    with Server(folder, "--served-model-name", "m") as server:
        yield server.ready()


def summary(message):
    calls = [(x.function.name, x.function.arguments) for x in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content or None, calls


def both_ways(server, **fields):
    """The whole reply, once the SDK has joined the stream to the same."""
    client, ask = server.client(), {"model": "m", **ASK, **fields}
    whole = client.chat.completions.create(**ask)
    state, reasons = ChatCompletionStreamState(), []
    for chunk in client.chat.completions.create(**ask, stream=True):
        state.handle_chunk(chunk)
        reasons += [(x.index, x.finish_reason) for x in chunk.choices if x.finish_reason]
    assert sorted(reasons) == [(x.index, x.finish_reason) for x in whole.choices]
    joined = state.current_completion_snapshot.choices
    assert [summary(x.message) for x in joined] == [summary(x.message) for x in whole.choices]
    for choice in joined:
        assert all(len(call.id) == 29 for call in choice.message.tool_calls or ())
    return whole


def test_a_thought_some_text_and_two_calls_in_three_choices(scripted):
    reply = both_ways(scripted, n=3)
    calls = [("weather", '{"city": "Paris"}'), ("time", "{}")]
    for choice in reply.choices:
        assert summary(choice.message) == ("Hmm, tools.", "Let me look.", calls)
        assert choice.message.reasoning_content == "Hmm, tools."
        assert choice.finish_reason == "tool_calls"
    assert reply.usage.completion_tokens_details.reasoning_tokens == 3 * 4


def test_a_call_that_is_cut_off_is_length_and_stays_unfinished(scripted):
    [choice] = both_ways(scripted, max_tokens=10).choices
    assert (choice.finish_reason, summary(choice.message)[2]) == (
        "length",
        [("weather", '{"city": "Pa')],
    )


def test_a_call_that_is_cut_off_before_its_name_is_not_shown_as_text(scripted):
    [choice] = both_ways(scripted, max_tokens=8).choices
    assert summary(choice.message)[1:] == ("Let me look.", []) and choice.finish_reason == "length"


def test_a_tool_that_is_not_allowed_is_not_called(scripted):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "time"}}]}
    how = {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}, "max_tokens": 200}
    [choice] = both_ways(scripted, parallel_tool_calls=False, **how).choices
    assert summary(choice.message)[1:] == ("Let me look.", [("time", "{}")])


def test_without_parallel_calls_the_first_ends_the_reply(scripted):
    reply = both_ways(scripted, parallel_tool_calls=False)
    assert [name for name, _ in summary(reply.choices[0].message)[2]] == ["weather"]
    assert reply.choices[0].finish_reason == "tool_calls" and reply.usage.completion_tokens <= 12


def test_with_tool_choice_none_a_call_is_only_text(scripted):
    [choice] = both_ways(
        scripted, tool_choice="none", extra_body={"include_reasoning": False}
    ).choices
    assert summary(choice.message) == (None, "".join(SCRIPT[4:]).lstrip(), [])
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("closes", "parts"),
    [(False, ("Hmm, tools.", "Let me look.")), (True, (None, "\n\nLet me look."))],
)
def test_the_parser_starts_where_the_prompt_ends(scripted, closes, parts):
    variables = {"opens": True, "closes": closes}
    [choice] = both_ways(scripted, extra_body={"chat_template_kwargs": variables}).choices
    assert summary(choice.message)[:2] == parts


def test_constraints_begin_after_the_thought(scripted):
    only = {"type": "function", "function": {"name": "time"}}
    [choice] = both_ways(scripted, tool_choice=only, max_tokens=200).choices
    assert summary(choice.message) == ("Hmm, tools.", None, [("time", "{}")])
    [choice] = both_ways(scripted, tools=[], extra_body={"guided_choice": ["yes"]}).choices
    assert summary(choice.message) == ("Hmm, tools.", "yes", [])


def test_a_strict_tool_overrules_the_models_own_arguments(scripted):
    rome = CITY | {"properties": {"city": {"const": "Rome"}}, "additionalProperties": False}
    strict = {
        "type": "function",
        "function": {"name": "weather", "parameters": rome, "strict": True},
    }
    body = ASK | {"tools": [strict], "parallel_tool_calls": False, "max_tokens": 300}
    message = scripted.call(CHAT, body)[1]["choices"][0]["message"]
    assert message["content"] == "Let me look."
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Rome"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_two_turn_tool_loop_on_the_real_model(real, stream):
    class Weather(BaseModel):
        """The weather in a city."""

        city: str

    def ask(**fields):
        fields |= {"model": DEFAULT_MODEL, "messages": messages, "temperature": 0, "max_tokens": 80}
        fields["tools"] = [openai.pydantic_function_tool(Weather)]
        if not stream:
            return client.chat.completions.parse(**fields).choices[0]
        with client.chat.completions.stream(**fields) as events:
            return events.get_final_completion().choices[0]

    client = real.client(_strict_response_validation=True)
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = ask(tool_choice="required", parallel_tool_calls=False)
    [call] = first.message.tool_calls
    assert (first.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Paris")
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 C"}]
    assert ask(tool_choice="none", stop=["."]).message.content
    _, shown = real.call(
        "/tokenize", {"messages": [*messages[:1], first.message.to_dict(), messages[2]]}
    )
    prompt = real.call("/detokenize", {"tokens": shown["tokens"]})[1]["prompt"]
    assert prompt.index('"city": "Paris"') < prompt.index("Sunny, 23 C") and "None" not in prompt


def test_untidy_history_is_accepted(real):
    call = {"id": "toolu_01", "type": "function", "function": {"name": "time", "arguments": "null"}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": None},
        {"role": "tool", "tool_call_id": "toolu_01", "content": [{"type": "text", "text": "noon"}]},
    ]
    body = {"messages": messages, "tools": TOOLS, "max_tokens": 1, "return_token_ids": True}
    tokens = real.call(CHAT, body)[1]["prompt_token_ids"]
    prompt = real.call("/detokenize", {"tokens": tokens})[1]["prompt"]
    assert "noon" in prompt and "None" not in prompt and "null" not in prompt
