"""Anthropic's Messages API, through Anthropic's SDK with its validation of replies turned on."""

import json
from itertools import pairwise

import anthropic
import msgspec
import pydantic
import pytest
import torch
from jsonschema import Draft202012Validator, validate

from aioinfer.http.messages.request import MessagesRequest
from aioinfer.text.chat import Message, ToolCall
from tests.lifecycle.faults import inject
from tests.models.lora.making import make_adapter
from tests.servers import Server
from tests.text.templates import QWEN
from tests.tiny import EOS, VOCAB_SIZE, byte_tokenizer, make_checkpoint

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
KEY = {"x-api-key": "secret"}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city.", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "additionalProperties": False}}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}

# Each is one token, and the scripted model follows it with the next.
SCRIPT = [
    *("<|assistant|>", "<think>\n", "Let me", " see.", "</think>\n\n", "One", " moment."),
    *("<tool_call>", '{"name": "weather", ', '"arguments": {"city"', ': "Ro', 'me"}}'),
    '</tool_call>\n<tool_call>{"name": "clock", "arguments": {',
    "}}</tool_call>",
]
THOUGHT, SPEECH = ("thinking", "Let me see."), ("text", "One moment.")
CALLS = [("weather", {"city": "Rome"}), ("clock", {})]
LENGTH = 32768


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def text(words, **more):
    return {"type": "text", "text": words, **more}


HELLO = {"messages": [user("Hello")]}
ENDLESS = {"messages": [user("Hello"), assistant("a")], "max_tokens": 10**6, "stream": True}


def sdk(server, api_key="secret"):
    return anthropic.Anthropic(
        base_url=server.url, api_key=api_key, max_retries=0, _strict_response_validation=True
    )


def ask(server, streamed, **fields):
    fields = {"model": "", "max_tokens": 40, "extra_body": {"temperature": 0}} | HELLO | fields
    with sdk(server) as client:
        if not streamed:
            return client.messages.create(**fields, timeout=120)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()


def gist(message):
    return [
        (b.name, b.input) if b.type == "tool_use" else (b.type, getattr(b, b.type))
        for b in message.content
    ]


def prompt_length(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def read_events(response):
    """Each event's JSON, whose type must be the event's name."""
    for name in response:
        event = json.loads(next(response).removeprefix(b"data: "))
        assert (name.decode(), next(response)) == (f"event: {event['type']}\n", b"\n")
        yield event


def events_of(server, **fields):
    with server.open(PATH, HELLO | {"stream": True} | fields, KEY) as response:
        return list(read_events(response))


def refusal(server, status, kind, body, path=PATH, headers=KEY):
    with server.open(path, body, headers) as response:
        error = json.load(response)
    assert (response.status, error["type"], error["error"]["type"]) == (status, "error", kind)
    assert error["request_id"] == response.headers["request-id"]
    assert ("Retry-After" in response.headers) == (status in (429, 503))
    return error["error"]["message"]


@pytest.fixture(scope="module")
def script_folder(tmp_path_factory):
    """A model whose layers add nothing, so that its head maps each token to the next."""
    folder, size = tmp_path_factory.mktemp("scripted"), VOCAB_SIZE + len(SCRIPT)
    model = make_checkpoint(folder, vocab_size=size, max_position_embeddings=LENGTH)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = QWEN
    tokenizer.add_tokens(SCRIPT)
    steps = [*pairwise([*tokenizer.convert_tokens_to_ids(SCRIPT), EOS]), (ord("a"), ord("a"))]
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for feature, (token, following) in enumerate(steps):
            model.model.embed_tokens.weight[token, feature] = 1
            model.lm_head.weight[following, feature] = 8
        unscripted = ~model.model.embed_tokens.weight.any(1)
        model.model.embed_tokens.weight[unscripted, -1] = 1  # a state of zeros counts as overflow
        # One hidden unit sees "a". Only the adapter passes it on, to a feature that stands for "b".
        mlp, of_a, for_b = model.model.layers[0].mlp, len(steps) - 1, len(steps)
        mlp.gate_proj.weight[0, of_a] = mlp.up_proj.weight[0, of_a] = 1
        model.lm_head.weight[ord("b"), for_b] = 8
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    adapted = make_adapter(model, folder / "other", target_modules=r".*\.0\.mlp\.down_proj")
    with torch.no_grad():
        down = adapted.get_base_model().model.layers[0].mlp.down_proj
        down.lora_A["default"].weight.zero_()[0, 0] = 1
        down.lora_B["default"].weight.zero_()[for_b, 0] = 1
    adapted.save_pretrained(folder / "other")
    return folder


@pytest.fixture(scope="module")
def scripted(script_folder):
    flags = f"""--served-model-name scripted --api-key secret --root-path /llm --max-body-bytes 1M
        --max-num-seqs 1 --max-queued-requests 1 --exclude-tools-when-tool-choice-none
        --enable-lora --lora-modules other={script_folder / "other"}"""
    with Server(script_folder, *flags.split()) as server:
        yield server.ready()
        assert "Traceback" not in server.log


both = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@both
def test_a_tool_loop_on_the_real_model(real, streamed):
    turns, tools = [user("What is the weather in Rome?")], [CLOCK, WEATHER | {"strict": True}]
    choice = {"type": "tool", "name": "weather"}
    first = ask(real, streamed, messages=turns, tools=tools, tool_choice=choice, max_tokens=80)
    [call] = first.content
    assert (first.stop_reason, call.type, call.name) == ("tool_use", "tool_use", "weather")
    validate(call.input, CITY)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [text("Sunny, 31 C.")]}
    turns += [assistant(first.content), user([result])]
    fields = {"messages": turns, "tools": tools, "tool_choice": {"type": "none"}}
    second = ask(real, streamed, max_tokens=12, **fields)
    assert [block.type for block in second.content] == ["text"] and second.content[0].text
    assert second.usage.cache_read_input_tokens > prompt_length(first) - 32
    counted = sdk(real).messages.count_tokens(model="", **fields)
    assert counted.input_tokens == prompt_length(second) > prompt_length(first)


def test_any_tool_is_one_call_when_parallel_use_is_off(real):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    reply = ask(real, True, tools=[CLOCK, WEATHER], tool_choice=choice, max_tokens=80)
    [call] = reply.content
    assert reply.stop_reason == "tool_use"
    validate(call.input, {"weather": CITY, "clock": CLOCK["input_schema"]}[call.name])


def test_text_is_that_of_chat_completions_and_counts_as_in_transformers(real, real_tokenizer):
    turns = [{"role": "system", "content": "Be brief."}, user("Name a river.")]
    chat = real.client().chat.completions.create(
        model="", messages=turns, max_tokens=6, temperature=0
    )
    fields = {"system": "Be brief.", "messages": turns[1:], "metadata": {"user_id": "u"}}
    reply = ask(real, False, max_tokens=6, **fields)
    assert gist(reply) == [("text", chat.choices[0].message.content)]
    assert reply.usage.output_tokens == chat.usage.completion_tokens
    prompt = real_tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert prompt_length(reply) == len(prompt)


def test_structured_output(real):
    class Verdict(pydantic.BaseModel):
        is_wet: bool

    turns = [user("Is water wet?")]
    reply = sdk(real).messages.parse(model="", max_tokens=60, messages=turns, output_format=Verdict)
    assert isinstance(reply.parsed_output, Verdict) and reply.stop_reason == "end_turn"
    older = {"output_format": {"type": "json_schema", "schema": CITY}}
    validate(json.loads(ask(real, True, extra_body=older).content[0].text), CITY)


def test_the_prefix_cache_outlasts_billing_headers_and_later_system_turns(real):
    def send(stamp, turns):
        rules = text("Keep to the point. " * 20, cache_control={"type": "ephemeral"})
        system = [text(f"x-anthropic-billing-header: cch={stamp};"), rules]
        return ask(real, True, system=system, messages=turns, max_tokens=1)

    turns = [user("Tell me about rivers. " * 20)]
    first = send("1a", turns)
    later = [assistant("They flow."), user("More."), {"role": "system", "content": "Rhyme."}]
    second = send("2b", turns + later)
    assert first.usage.cache_read_input_tokens == 0
    assert second.usage.cache_read_input_tokens > prompt_length(first) - 32


def test_blocks_become_one_conversation():
    def result(id, **fields):
        return {"type": "tool_result", "tool_use_id": id, **fields}

    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    calls = [{"type": "tool_use", "id": id, "name": "f", "input": {"n": 1}} for id in "abc"]
    body = {
        "system": [text("x-anthropic-billing-header: 1"), text("One."), text("Two.")],
        "messages": [
            user("Hello."),
            user([text("Again.")]),
            assistant([thought, {"type": "redacted_thinking", "data": "x"}, text("Wait.")]),
            assistant(calls),
            user([text("So?"), result("a", content="A"), result("b")]),
            user([result("c", content=[text("No"), text("way")], is_error=True)]),
            {"role": "system", "content": [text("Later.")]},
            assistant("Well"),
        ],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low"},
    }
    conversation = msgspec.convert(body, MessagesRequest).conversation()
    past_calls = tuple(ToolCall(id, "f", '{"n":1}') for id in "abc")
    assert conversation.messages == [
        Message("system", "One.\nTwo."),
        Message("user", "Hello.\nAgain."),
        Message("assistant", "Wait.", reasoning="Hm.", tool_calls=past_calls),
        Message("tool", "A", tool_call_id="a"),
        Message("tool", "", tool_call_id="b"),
        Message("tool", "Error: No\nway", tool_call_id="c"),
        Message("user", "So?"),
        Message("system", "Later."),
        Message("assistant", "Well"),
    ]
    assert conversation.continue_final_message and not conversation.add_generation_prompt
    assert conversation.variables == {"enable_thinking": True, "reasoning_effort": "low"}


@both
@pytest.mark.parametrize(
    ("fields", "blocks", "thinking_tokens"),
    [
        ({}, [THOUGHT, SPEECH, *CALLS], 4),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, [THOUGHT, SPEECH, *CALLS], 3),
        ({"thinking": {"type": "disabled"}}, [SPEECH, *CALLS], 0),
        (
            {"thinking": {"type": "adaptive", "display": "omitted"}},
            [("thinking", ""), SPEECH, *CALLS],
            3,
        ),
        (
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            [THOUGHT, SPEECH, CALLS[0]],
            4,
        ),
        ({"messages": [user("Hello"), assistant("One")]}, [("text", " moment."), *CALLS], 0),
        ({"messages": [user("Hello"), assistant("")]}, [THOUGHT, SPEECH, *CALLS], 4),
    ],
)
def test_thoughts_text_and_calls(scripted, streamed, fields, blocks, thinking_tokens):
    reply = ask(scripted, streamed, tools=[WEATHER, CLOCK], **fields)
    assert (gist(reply), reply.stop_reason, reply.model) == (blocks, "tool_use", "scripted")
    assert reply.usage.output_tokens_details.thinking_tokens == thinking_tokens
    assert all(block.signature for block in reply.content if block.type == "thinking")
    ids = [block.id for block in reply.content if block.type == "tool_use"]
    assert len(set(ids)) == len(ids)


def test_a_reply_sent_back_is_the_prompt_that_chat_completions_make_of_it(scripted):
    reply = ask(scripted, False, tools=[WEATHER, CLOCK], max_tokens=11)
    call = reply.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny."}
    turns = [user("Hello"), assistant(reply.content), user([result])]
    function = {"name": "weather", "arguments": json.dumps(call.input)}
    past = {"reasoning": THOUGHT[1], "tool_calls": [{"id": call.id, "function": function}]}
    same = [user("Hello"), assistant(SPEECH[1]) | past, {"role": "tool", "content": "Sunny."}]
    _, expected = scripted.call("/tokenize", {"messages": same}, headers=KEY)
    # The server's flag leaves out the tools that cannot be called, in a count as in a prompt.
    fields = {"messages": turns, "tools": [WEATHER], "tool_choice": {"type": "none"}}
    counted = sdk(scripted).messages.count_tokens(model="scripted", **fields)
    assert counted.input_tokens == expected["count"] == prompt_length(ask(scripted, True, **fields))


@pytest.mark.parametrize(
    ("max_tokens", "whole_calls", "unfinished"),
    [(8, 0, None), (10, 0, '{"city": "Ro'), (11, 1, None), (12, 1, "{")],
)
def test_a_call_that_is_cut_off_does_not_look_whole(scripted, max_tokens, whole_calls, unfinished):
    fields = {"tools": [WEATHER, CLOCK], "max_tokens": max_tokens}
    reply, blocks = ask(scripted, False, **fields), [THOUGHT, SPEECH, *CALLS[:whole_calls]]
    assert (gist(reply), reply.stop_reason) == (blocks, "max_tokens")

    events = events_of(scripted, **fields)
    started, stopped = (
        [event["index"] for event in events if event["type"] == f"content_block_{edge}"]
        for edge in ("start", "stop")
    )
    assert stopped == list(range(len(blocks)))
    assert started == stopped + [len(blocks)] * (unfinished is not None)
    rest = [e["delta"] for e in events if e.get("index") == len(blocks) and "delta" in e]
    assert "".join(piece["partial_json"] for piece in rest) == (unfinished or "")
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"


@both
def test_stop_reasons(scripted, streamed):
    def ending(**fields):
        reply = ask(scripted, streamed, **fields)
        return gist(reply), reply.stop_reason, reply.stop_sequence

    assert ending(stop_sequences=["x", "e mo"]) == (
        [THOUGHT, ("text", "On")],
        "stop_sequence",
        "e mo",
    )
    assert ending() == ([THOUGHT, ("text", "".join(SCRIPT[5:]))], "end_turn", None)
    assert ending(max_tokens=2) == ([("thinking", "Let me")], "max_tokens", None)
    assert ending(max_tokens=0) == ([], "max_tokens", None)


def test_an_adapter_is_chosen_by_model(scripted):
    fields = {"messages": [user("Hello"), assistant("a")], "max_tokens": 1}
    replies = [ask(scripted, True, model=name, **fields) for name in ("scripted", "other")]
    assert [(each.model, each.content[0].text) for each in replies] == [
        ("scripted", "a"),
        ("other", "b"),
    ]


def test_openapi_describes_real_exchanges(scripted):
    _, document = scripted.call("/openapi.json")
    names = document["components"]["schemas"]
    assert not [name for name in names if "aioinfer" in name]  # as two of one name would be

    def check(value, content, media="application/json"):
        Draft202012Validator(document | content["content"][media]["schema"]).validate(value)

    body = HELLO | {"tools": [WEATHER, CLOCK]}
    for path in COUNT, PATH:
        operation = document["paths"][path]["post"]
        check(body, operation["requestBody"])
        check(scripted.call(path, body, headers=KEY)[1], operation["responses"]["200"])
        check(scripted.call(path, body)[1], operation["responses"]["default"])
    events = events_of(scripted, **body)
    assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")
    for event in events:
        check(event, operation["responses"]["200"], "text/event-stream")


FORMAT = {"type": "json_schema", "schema": CITY}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [user([IMAGE])]}, "served for text alone"),
        ({"messages": [user([{"type": "document", "source": {}}])]}, "'document'"),
        ({"messages": [user([{"type": "tool_result", "content": [IMAGE]}])]}, "text alone"),
        ({"messages": [user([{"type": "tool_result", "content": {}}])]}, "a string or a list"),
        ({"messages": [assistant([{"type": "compaction", "content": "a"}])]}, "'compaction'"),
        ({"messages": [user([{"type": "tool_use", "name": "f"}])]}, "A turn of the user"),
        ({"messages": [user([{"type": "text"}])]}, "no `text`"),
        ({"messages": [assistant([{"type": "tool_use"}]), user("a")]}, "no `name`"),
        ({"messages": [assistant([{"type": "tool_use", "name": "f"}])]}, "Add its tool_result"),
        ({"messages": [assistant("")]}, "no content"),
        ({"messages": []}, "`messages` is invalid"),
        ({"system": [IMAGE]}, "`system` has a block"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "an `input_schema`"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "hosted"),
        ({"tools": [{"input_schema": CITY}]}, "no `name`"),
        ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers` is not supported"),
        ({"tool_choice": {"type": "tool"}}, "has no name"),
        ({"output_format": FORMAT, "output_config": {"format": FORMAT}}, "Send one"),
    ],
)
def test_what_cannot_be_served_is_a_clear_400(scripted, fields, words):
    for path in PATH, COUNT:
        assert words in refusal(scripted, 400, "invalid_request_error", HELLO | fields, path)


def test_what_cannot_be_enforced_names_its_field(scripted):
    schema = {"type": "array", "uniqueItems": True}
    strict = WEATHER | {"input_schema": CITY | {"not": CITY}, "strict": True}
    for fields, words in (
        ({"output_config": {"format": FORMAT | {"schema": schema}}}, "`output_config.format`"),
        ({"tools": [strict], "tool_choice": {"type": "any"}}, "strict"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "f"}}, "`tool_choice`"),
    ):
        assert words in refusal(scripted, 400, "invalid_request_error", HELLO | fields)


def test_the_key_comes_in_either_header_on_every_route(scripted):
    for headers in KEY, {"Authorization": "Bearer secret", "x-api-key": "other"}:
        assert scripted.call(COUNT, HELLO, headers=headers)[0] == 200
    assert scripted.call("/v1/models", headers=KEY | {"Authorization": "Bearer other"})[0] == 200
    for headers in {}, {"x-api-key": ""}, {"x-api-key": "secre"}, {"x-api-key": "\xff"}:
        assert "x-api-key" in refusal(scripted, 401, "authentication_error", HELLO, PATH, headers)
        status, other = scripted.call("/v1/models", headers=headers)
        assert (status, other["error"]["code"]) == (401, "invalid_api_key")
    with pytest.raises(anthropic.AuthenticationError) as raised:
        sdk(scripted, "wrong").messages.count_tokens(model="", **HELLO)
    assert raised.value.request_id == raised.value.body["request_id"]


def test_errors_before_any_handler_have_the_shape_too(scripted):
    for path in PATH, COUNT, f"/llm{PATH}?beta=true":
        refusal(scripted, 404, "not_found_error", HELLO | {"model": "claude"}, path)
        refusal(scripted, 400, "invalid_request_error", b"{", path)
        refusal(scripted, 405, "invalid_request_error", None, path)
        refusal(scripted, 413, "request_too_large", b"", path, KEY | {"Content-Length": "9999999"})
    refusal(scripted, 404, "not_found_error", HELLO, f"{PATH}/batches")


def test_a_full_queue_is_a_429_and_leaving_frees_it(scripted):
    with scripted.open(PATH, ENDLESS, KEY), scripted.open(PATH, ENDLESS, KEY):
        refusal(scripted, 429, "rate_limit_error", HELLO)
    scripted.await_idle()
    assert ask(scripted, False).stop_reason == "end_turn"


def test_a_server_from_start_to_failure(script_folder, tmp_path):
    """With two ranks, so that one can be held back and then lost."""
    env = inject(tmp_path, f"while RANK and not os.path.exists('{tmp_path}/go'): time.sleep(0.01)")
    with Server(script_folder, "-tp", 2, "--max-model-len", 4096, env=env) as server:
        worker = server.worker(1)
        assert "starting" in refusal(server, 503, "overloaded_error", HELLO)
        (tmp_path / "go").touch()
        server.ready()

        def filling(free):
            turns = [user("b" * (4096 - 18 - free)), assistant("a")]
            counted = sdk(server).messages.count_tokens(model="", messages=turns)
            assert counted.input_tokens == 4096 - free
            return {"messages": turns, "max_tokens": 2**40}

        for streamed in False, True:
            reply = ask(server, streamed, **filling(3))
            assert gist(reply) == [("text", "aaa")]
            assert reply.stop_reason == "model_context_window_exceeded"
        assert ask(server, False, **filling(3) | {"max_tokens": 3}).stop_reason == "max_tokens"
        for free in 0, -100:
            message = refusal(server, 400, "invalid_request_error", filling(free))
            assert message.startswith("prompt is too long") and "4096" in message

        stream = sdk(server).messages.create(model="", **ENDLESS)
        assert next(stream).type == "message_start"
        worker.kill()
        with pytest.raises(anthropic.APIStatusError, match="Rank 1") as raised:
            list(stream)
        assert raised.value.body["error"]["type"] == "overloaded_error"
