"""/v1/responses through OpenAI's SDK, which checks every reply and event against its types."""

import json
import signal
from typing import Literal

import openai
import pydantic
import pytest
from jsonschema import Draft202012Validator
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.http.responses.client import PATH, ask, both_ways, sdk
from tests.models.lora.making import make_adapter
from tests.servers import Server
from tests.text.templates import QWEN
from tests.tiny import make_scripted

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": CITY,
    "strict": True,
}
CLOCK = {"type": "function", "name": "clock", "description": "The time.", "parameters": None}
LOGPROBS = "message.output_text.logprobs"
CALL = ["<tool_call>", '{"name": "weather", "arguments": {"city": ', '"Oslo"}}', "</tool_call>"]
AGAIN = ['\n<tool_call>{"name": "clock", ', '"arguments": {}}</tool_call>']
SCRIPT = ["<think>", "Hm", "m…", "</think>", "Sure", " thing", *CALL, *AGAIN]


def as_chat(tool):
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    """A model that recites SCRIPT, from wherever in it the prompt ends."""
    folder = tmp_path_factory.mktemp("script")
    make_scripted(folder, SCRIPT, template=QWEN.replace("\n\n", "").replace("<think>\n", "<think>"))
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.folder, model.tokenizer = folder, AutoTokenizer.from_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def scripted(script, tmp_path_factory):
    make_adapter(script, adapter := tmp_path_factory.mktemp("adapter"), lora_alpha=256)
    flags = "--dtype float32 --kv-cache-memory-bytes 2M --max-body-bytes 100000 --enable-lora"
    with Server(script.folder, *flags.split(), "--lora-modules", f"tuned={adapter}") as server:
        yield server.ready()


def outline(response):
    return [
        (item.type, item.status, item.name + item.arguments)
        if item.type == "function_call"
        else (item.type, item.status, item.content[0].text)
        for item in response.output
    ]


@both_ways
def test_a_tool_loop_by_resent_items_and_by_id_equals_chat(real, streamed):
    question = {"role": "user", "content": "What is the weather in Oslo?"}
    common = {"tools": [WEATHER], "parallel_tool_calls": False}
    first = ask(real, streamed, input=[question], tool_choice="required", **common)
    (call,) = first.output
    assert (first.status, call.name) == ("completed", "weather")
    Draft202012Validator(CITY).validate(json.loads(call.arguments))

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow, -3 C"}
    common |= {"max_output_tokens": 12, "tool_choice": "none"}
    resent = ask(real, streamed, input=[question, *first.output, result], **common)
    chained = ask(real, streamed, input=[result], previous_response_id=first.id, **common)
    function = {"name": call.name, "arguments": call.arguments}
    chat = real.client().chat.completions.create(
        model="",
        messages=[
            question,
            {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]},
            {"role": "tool", "tool_call_id": call.call_id, "content": "Snow, -3 C"},
        ],
        tools=[as_chat(WEATHER)],
        max_tokens=1,
    )
    assert resent.output_text and chained.output_text
    assert resent.usage.input_tokens == chained.usage.input_tokens == chat.usage.prompt_tokens
    # The cache holds only equal prompts, and all of one but its last block.
    assert chained.usage.input_tokens - chained.usage.input_tokens_details.cached_tokens <= 16
    assert chat.usage.prompt_tokens - chat.usage.prompt_tokens_details.cached_tokens <= 16


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    is_cold: bool


def test_the_sdk_parses_text_and_arguments(real):
    fields = {"model": "", "input": "Describe Oslo.", "temperature": 0, "max_output_tokens": 60}
    assert isinstance(sdk(real).parse(text_format=Place, **fields).output_parsed, Place)
    with sdk(real).stream(text_format=Place, **fields) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Place)
    tools, choice = [openai.pydantic_function_tool(Place)], {"type": "function", "name": "Place"}
    (call,) = sdk(real).parse(tools=tools, tool_choice=choice, **fields).output
    assert isinstance(call.parsed_arguments, Place)
    anything = ask(real, input="Hi", text={"format": {"type": "json_object"}}, max_output_tokens=4)
    assert anything.output_text.startswith("{")


@pytest.mark.parametrize("name", ["weather", "clock"])
def test_tool_choice_decides_which_tool_is_called(real, name):
    one = {"type": "function", "name": name}
    for choice in (one, {"type": "allowed_tools", "mode": "required", "tools": [one]}):
        response = ask(
            real, input="Hi", tools=[WEATHER, CLOCK], tool_choice=choice, parallel_tool_calls=False
        )
        assert [(item.name, item.status) for item in response.output] == [(name, "completed")]
        assert response.tool_choice.to_dict() == choice


@both_ways
def test_text_and_sampling_equal_chat(server, streamed):
    """The tiny model's text changes with any token of the prompt, and with any setting."""
    sampling = {"temperature": 1.5, "top_p": 0.9}
    extras = {"seed": 3, "top_k": 30, "repetition_penalty": 1.2, "ignore_eos": True}
    parts = [{"type": "input_text", "text": "a"}, {"type": "text", "text": "b"}]
    said = [{"type": "output_text", "text": "c"}, {"type": "refusal", "refusal": "d"}]
    response = ask(
        server,
        streamed,
        instructions="Be brief.",
        input=[
            {"role": "user", "content": parts},
            {"type": "message", "role": "assistant", "id": "msg_1", "content": said},
            {"role": "assistant", "content": "e"},
            {"role": "developer", "content": "f"},
        ],
        metadata={"run": "7"},
        extra_body=extras,
        **sampling,
    )
    turns = ["system Be brief.", "user a\nb", "assistant c\nd", "assistant e", "system f"]
    messages = [dict(zip(("role", "content"), each.split(" ", 1), strict=True)) for each in turns]
    chat = server.client().chat.completions.create(
        model="", messages=messages, max_tokens=40, extra_body=extras, **sampling
    )
    assert outline(response) == [("message", "incomplete", chat.choices[0].message.content)]
    assert response.status == "incomplete" and response.completed_at is None
    assert response.incomplete_details.reason == "max_output_tokens"
    used, prompt = response.usage, chat.usage.prompt_tokens
    assert (used.input_tokens, used.output_tokens, used.total_tokens) == (prompt, 40, prompt + 40)
    assert (response.model, response.instructions) == ("tiny", "Be brief.")
    assert (response.metadata, response.temperature, response.top_p) == ({"run": "7"}, 1.5, 0.9)


@both_ways
def test_reasoning_text_and_calls_are_items_in_order(scripted, script, streamed):
    tools = [WEATHER | {"strict": False}, CLOCK]
    first = ask(scripted, streamed, input="Go", tools=tools)
    assert outline(first) == [
        ("reasoning", "completed", "Hmm…"),
        ("message", "completed", "Sure thing"),
        ("function_call", "completed", 'weather{"city": "Oslo"}'),
        ("function_call", "completed", "clock{}"),
    ]
    assert first.usage.output_tokens_details.reasoning_tokens == 4
    assert first.usage.output_tokens == len(SCRIPT) + 1

    calls = first.output[2:]
    results = [
        {"type": "function_call_output", "call_id": calls[0].call_id, "output": "Snow"},
        {
            "type": "function_call_output",
            "call_id": calls[1].call_id,
            "output": [{"type": "input_text", "text": "Noon"}],
        },
    ]
    functions = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]
    turn = {"role": "assistant", "content": "Sure thing", "reasoning_content": "Hmm…"}
    messages = [
        question := {"role": "user", "content": "Go"},
        turn | {"tool_calls": [{"function": function} for function in functions]},
        {"role": "tool", "content": "Snow"},
        {"role": "tool", "content": "Noon"},
    ]
    expected = script.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    for fields in (
        {"input": [question, *first.output, *results]},
        {"input": [question, *({"id": item.id} for item in first.output), *results]},
        {"input": results, "previous_response_id": first.id},
    ):
        assert ask(scripted, streamed, **fields).usage.input_tokens == len(expected["input_ids"])


@both_ways
@pytest.mark.parametrize(
    ("fields", "reason", "last"),
    [
        ({"max_output_tokens": 0}, "max_output_tokens", ("message", "")),
        ({"max_output_tokens": 2}, "max_output_tokens", ("reasoning", "Hm")),
        ({"max_output_tokens": 8}, "max_output_tokens", ("function_call", "weather{")),
        ({"extra_body": {"stop": "lo"}}, None, ("function_call", 'weather{"city": "Os')),
    ],
)
def test_a_reply_that_is_cut_is_incomplete(scripted, streamed, fields, reason, last):
    response = ask(scripted, streamed, input="Go", tools=[CLOCK], **fields)
    *earlier, (kind, status, text) = outline(response)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", reason)
    assert (kind, status, text) == (last[0], "incomplete", last[1])
    assert all(status == "completed" for _, status, _ in earlier)


def test_effort_and_tool_settings_reach_the_model(scripted):
    def kinds(tools=(CLOCK,), **fields):
        return [item.type for item in ask(scripted, input="Go", tools=tools, **fields).output]

    calls = ["function_call"] * 2
    assert kinds(reasoning={"effort": "high"}) == ["reasoning", "message", *calls]
    assert kinds(reasoning={"effort": "none"}) == ["message", *calls]
    assert kinds(parallel_tool_calls=False) == ["reasoning", "message", "function_call"]
    assert kinds(tool_choice="none") == ["reasoning", "message"]
    choice = {"type": "allowed_tools", "tools": [{"type": "function", "name": "clock"}]}
    narrowed = ask(scripted, input="Go", tools=[WEATHER, CLOCK], tool_choice=choice)
    free = ask(scripted, input="Go", tools=[WEATHER, CLOCK])
    assert narrowed.usage.input_tokens == free.usage.input_tokens
    assert {item.name for item in narrowed.output if item.type == "function_call"} == {"clock"}


@both_ways
def test_logprobs_equal_chats(server, streamed):
    fields = {"top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    response = ask(server, streamed, input="Hi", include=[LOGPROBS], **fields)
    chat = server.client().chat.completions.create(
        model="",
        messages=[{"role": "user", "content": "Hi"}],
        temperature=0,
        max_tokens=40,
        logprobs=True,
        **fields,
    )
    ours, theirs = response.output[0].content[0].logprobs, chat.choices[0].logprobs.content
    assert len(ours) > 30 and response.top_logprobs == 2
    for own, other in zip(ours, theirs, strict=False):  # less an unfinished character
        assert (own.token, own.bytes) == (other.token, other.bytes)
        assert own.logprob == pytest.approx(other.logprob, abs=1e-3)
        assert [x.token for x in own.top_logprobs] == [x.token for x in other.top_logprobs]


@both_ways
def later_logprobs_are_of_the_text_alone(scripted, streamed):
    response = ask(scripted, streamed, input="Go", tools=[WEATHER, CLOCK], include=[LOGPROBS])
    scored = response.output[1].content[0].logprobs
    assert [(each.token, each.top_logprobs) for each in scored] == [("Sure", []), (" thing", [])]


def test_model_names_an_adapter(scripted):
    fields = {"model": "tuned", "extra_body": {"ignore_eos": True}}
    response = ask(scripted, input="Go", reasoning={"effort": "none"}, **fields)
    fields["extra_body"]["chat_template_kwargs"] = {"enable_thinking": False}
    chat = scripted.client().chat.completions.create(
        messages=[{"role": "user", "content": "Go"}], temperature=0, max_tokens=40, **fields
    )
    assert (response.model, response.output_text) == ("tuned", chat.choices[0].message.content)
    assert not response.output_text.startswith("Sure thing<tool_call>")
    with pytest.raises(openai.NotFoundError, match="not served"):
        ask(scripted, input="Go", model="other")


def test_a_chain_is_bounded_like_a_body(scripted):
    fields = {"input": "x" * 60_000, "extra_body": {"truncate_prompt_tokens": 8}}
    first = ask(scripted, **fields)
    with pytest.raises(openai.BadRequestError, match="--max-body-bytes"):
        ask(scripted, previous_response_id=first.id, **fields)


def user_part(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "required"),
        (user_part({"type": "input_image", "image_url": "data:,"}), "input", "text alone"),
        (user_part({"type": "input_file", "file_id": "f"}), "input", "'input_file'"),
        (user_part({"type": "input_audio"}), "input", "'input_audio'"),
        (user_part({"type": "input_text"}), "input", "no `text`"),
        ({"input": [{"content": "a"}]}, "input", "no `role`"),
        ({"input": [{"type": "shell_call", "id": "a"}]}, "input", "'shell_call'"),
        ({"input": [{"type": "function_call", "call_id": "a"}]}, "input", "no `name`"),
        ({"input": [{"type": "reasoning", "encrypted_content": "a"}]}, "input", "encrypted"),
        (
            {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
            "input",
            "no earlier function_call",
        ),
        ({"input": "a" * 5000}, "input", "maximum context length"),
        ({"input": "a" * 500_000}, "input", "maximum context length"),
        ({"tools": [{"type": "local_shell"}]}, "tools", "'local_shell'"),
        ({"tools": [{"type": "fuction", "name": "a"}]}, "tools", "'fuction'"),
        ({"tools": [{"type": "custom"}]}, "tools", "no `name` beside"),
        ({"tools": [as_chat(CLOCK)]}, "tools", "no `name` beside"),
        ({"tool_choice": "required"}, "tool_choice", "no `tools`"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"tool_choice": {"type": "function", "name": "a"}}, "tool_choice", "not in `tools`"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [CLOCK]}}, "tool_choice", "'clock'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "no schema"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"uniqueItems": True}}}},
            "text.format",
            "uniqueItems",
        ),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "guided_regex", "two"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "not supported"),
        ({"top_logprobs": 21}, "top_logprobs", "--max-logprobs"),
        ({"prompt_logprobs": 0}, "prompt_logprobs", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"metadata": {"a": "b" * 513}}, "metadata", "512"),
    ],
)
def test_what_cannot_be_served_is_a_400_before_any_event(server, body, param, words):
    status, reply = server.call(PATH, {"input": "a", "stream": True} | body)
    assert (status, reply["error"]["param"]) == (400, param)
    assert words in reply["error"]["message"]


def test_fields_that_ask_for_nothing_are_taken(server):
    harmless = {
        "background": False,
        "conversation": None,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "top_logprobs": 0,
        "truncation": "auto",
        "prompt_cache_key": "k",
        "stream_options": {"include_obfuscation": False},
        "text": {},
        "tools": [],
    }
    plain = ask(server, input="a")
    assert ask(server, input="a", extra_body=harmless).output_text == plain.output_text


def raw_events(reply):
    for block in reply.read().decode().removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        yield event


def test_events_are_named_and_openapi_describes_them(scripted):
    _, document = scripted.call("/openapi.json")
    operation = document["paths"][PATH]["post"]

    def check(value, part, media="application/json"):
        Draft202012Validator(document | part["content"][media]["schema"]).validate(value)

    body = {"input": [{"role": "user", "content": "Go"}], "tools": [CLOCK]}
    check(body, operation["requestBody"])
    check(scripted.call(PATH, body)[1], operation["responses"]["200"])
    with scripted.open(PATH, body | {"stream": True}) as reply:
        events = list(raw_events(reply))
    assert len({event["type"] for event in events}) == 13
    for event in events:
        check(event, operation["responses"]["200"], "text/event-stream")
    assert not [name for name in document["components"]["schemas"] if "aioinfer" in name]


def test_a_client_that_leaves_ends_the_reply_and_nothing_is_stored(tiny):
    fields = {"model": "", "input": "a", "extra_body": {"ignore_eos": True}}
    with Server(tiny.folder) as server:  # the shared server's longest reply may take under a second
        with sdk(server.ready()).stream(max_output_tokens=30_000, **fields) as stream:
            id = next(stream).response.id
            next(event for event in stream if event.type.endswith(".delta"))
        server.await_idle()
        assert server.metric("vllm:request_success_total", finished_reason="abort") == 1
        assert server.metric("vllm:generation_tokens_total") < 30_000
        assert server.call(f"{PATH}/{id}")[0] == 404


def test_an_error_in_a_stream_is_raised_by_the_sdk(tiny):
    body = {"model": "", "input": "a", "stream": True}
    with Server(tiny.folder, "--shutdown-timeout", 0.2) as server:
        stream = sdk(server.ready()).create(**body, extra_body={"ignore_eos": True})
        with server.open(PATH, body | {"ignore_eos": True}) as reply:
            server.process.send_signal(signal.SIGTERM)
            *_, error, failed = raw_events(reply)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
    openai.types.responses.ResponseErrorEvent.model_validate(error)
    response = openai.types.responses.ResponseFailedEvent.model_validate(failed).response
    assert (response.status, response.error.code) == ("failed", "server_error")
    assert "in_progress" not in [item.status for item in response.output]
