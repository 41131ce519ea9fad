"""Namespaced, custom and hosted tools, in requests of the form that the Codex CLI sends."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from aioinfer.http.responses.tools import CustomInput
from tests.fuzz import fuzz
from tests.http.responses.client import PATH, ask, both_ways, sdk
from tests.servers import Server
from tests.text.templates import QWEN
from tests.tiny import make_scripted

SCRIPT = [
    *("<think>", "Plan.", "</think>", "On it", " now."),
    *('<tool_call>{"name": "maps__route", "arguments": {"to": ', '"Oslo"}}</tool_call>'),
    *(
        '\n<tool_call>{"name": "patch", "arguments": {"in',
        'put": "+a\\',
        'n\\"\\ud83e',
        '\\udda9"}}',
    ),
    "</tool_call>",
]
PATCH_TEXT = '+a\n"\N{FLAMINGO}'


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "additionalProperties": False}
    described = {"description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "name": name, "strict": False, **described}


SHELL, ROUTE, ZOOM = function("shell", cmd={"type": "string"}), function("route"), function("zoom")
MAPS = {"type": "namespace", "name": "maps", "description": "Of the world.", "tools": [ROUTE, ZOOM]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /(.|\\n)+/"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files.", "format": GRAMMAR}
HOSTED = [
    {"type": "web_search", "external_web_access": False, "search_content_types": ["text"]},
    {"type": "tool_search", "execution": "server"},
]
TOOLS = [SHELL, MAPS, PATCH, *HOSTED]


def message(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{len(texts[0])}-0f", "role": role, "content": parts}


OPENING = [
    message("developer", "You write code."),
    message("developer", "<skills>None.</skills>", "<permissions>Read only.</permissions>"),
    message("user", "<cwd>/src</cwd>"),
    message("user", "Go"),
]
CODEX = {
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "01a2",
    "text": {"verbosity": "low"},
    "extra_body": {"client_metadata": {"session_id": "01a2"}},
}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    make_scripted(folder, SCRIPT, template=QWEN)
    with Server(folder, "--dtype", "float32", "--kv-cache-memory-bytes", "2M") as server:
        server.tokenizer = AutoTokenizer.from_pretrained(folder)
        yield server.ready()


def calls_of(response):
    return [
        (item.type, item.namespace, item.name, getattr(item, "input", None) or item.arguments)
        for item in response.output
        if item.type.endswith("_call")
    ]


@both_ways
def test_two_turns_of_a_coding_agent(scripted, streamed):
    first = ask(scripted, streamed, input=OPENING, tools=TOOLS, **CODEX)
    assert calls_of(first) == [
        ("function_call", "maps", "route", '{"to": "Oslo"}'),
        ("custom_tool_call", None, "patch", PATCH_TEXT),
    ]
    assert [tool.to_dict() for tool in first.tools] == [SHELL, MAPS, PATCH]

    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": output}
        for call, output in zip(first.output[2:], ("North", "Done"), strict=True)
    ]
    items = [*OPENING, *first.output, *results]
    second = ask(scripted, streamed, input=items, tools=TOOLS, **CODEX)
    assert first.usage.input_tokens - second.usage.input_tokens_details.cached_tokens < 16

    # The same through chat, as plain functions, is the same prompt: it is all in the cache.
    about = "The tool's whole input, as plain text. It must match this lark grammar:\n"
    text = {"input": {"type": "string", "description": about + GRAMMAR["definition"]}}
    shown = [
        SHELL,
        ROUTE | {"name": "maps__route", "description": "Of the world.\n\nDoes route."},
        ZOOM | {"name": "maps__zoom"},
        PATCH | {"parameters": {"type": "object", "properties": text, "required": ["input"]}},
    ]
    calls = {"maps__route": {"to": "Oslo"}, "patch": {"input": PATCH_TEXT}}
    chat = scripted.client().chat.completions.create(
        model="",
        messages=[
            *({"role": each["role"], "content": each["content"]} for each in OPENING),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Plan.", "signature": "s"},
                    {"type": "text", "text": "On it now."},
                ],
                "tool_calls": [{"function": {"name": n, "arguments": a}} for n, a in calls.items()],
            },
            {"role": "tool", "content": "North"},
            {"role": "tool", "content": "Done"},
        ],
        tools=[{"type": "function", "function": each} for each in shown],
        max_tokens=1,
    )
    assert chat.usage.prompt_tokens == second.usage.input_tokens
    assert chat.usage.prompt_tokens - chat.usage.prompt_tokens_details.cached_tokens <= 16


def test_stored_calls_are_replayed_and_counted_like_resent_ones(scripted):
    first = ask(scripted, input="Go", tools=TOOLS)
    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"}
        for call in first.output[2:]
    ]
    resent = {"input": [{"role": "user", "content": "Go"}, *first.output, *results]}
    chained = {"input": results, "previous_response_id": first.id}
    expected = ask(scripted, tools=TOOLS, **resent).usage.input_tokens
    for fields in resent, chained:
        assert sdk(scripted).input_tokens.count(tools=TOOLS, **fields).input_tokens == expected


def test_a_prompt_that_is_too_long_is_still_counted(scripted):
    turns = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "a" * 5000}]
    expected = scripted.tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids
    counted = sdk(scripted).input_tokens.count(instructions="Hi", input="a" * 5000)
    assert counted.input_tokens == len(expected)


def test_tools_may_come_as_an_item(scripted):
    default = {"type": "namespace", "name": "functions", "description": "", "tools": [PATCH]}
    item = {"type": "additional_tools", "role": "developer", "tools": [default, MAPS]}
    response = ask(scripted, input=[item, *OPENING])
    assert [call[1:3] for call in calls_of(response)] == [("maps", "route"), ("functions", "patch")]
    listed = ask(scripted, input=OPENING, tools=[PATCH, MAPS])
    assert response.usage.input_tokens == listed.usage.input_tokens


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ({"type": "custom", "name": "patch"}, (None, "patch")),
        ({"type": "function", "name": "zoom"}, ("maps", "zoom")),
        ({"type": "function", "name": "zoom", "namespace": "maps"}, ("maps", "zoom")),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [HOSTED[0], ZOOM]},
            ("maps", "zoom"),
        ),
    ],
)
def test_any_callable_tool_can_be_forced(scripted, choice, called):
    fields = {"input": "Go", "tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    _, response = scripted.call(PATH, fields | {"temperature": 0, "max_output_tokens": 80})
    assert (response["output"][-1].get("namespace"), response["output"][-1]["name"]) == called


def test_a_hosted_tool_is_left_out_unless_it_is_forced(scripted):
    plain, hosted = (ask(scripted, input="Go", tools=tools) for tools in ([], HOSTED))
    assert (hosted.usage.input_tokens, hosted.tools) == (plain.usage.input_tokens, [])
    with pytest.raises(openai.BadRequestError, match="no tool runs on this server"):
        ask(scripted, input="Go", tools=TOOLS, tool_choice={"type": "web_search"})
    with pytest.raises(openai.BadRequestError, match="same name"):
        ask(scripted, input="Go", tools=[MAPS, function("maps__zoom")])


def test_reasoning_can_be_left_out(scripted):
    response = ask(scripted, True, input="Go", tools=TOOLS, extra_body={"include_reasoning": False})
    assert response.output[0].type == "message"
    assert response.usage.output_tokens_details.reasoning_tokens == 3


def read_input(arguments, size):
    reader = CustomInput()
    pieces = [reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    return "".join(pieces), reader.finish()


@fuzz()
@given(st.text(), st.booleans(), st.sampled_from([None, 1]), st.integers(1, 9))
def test_a_custom_input_streams_however_it_is_split(text, as_ascii, indent, size):
    arguments = json.dumps({"input": text, "more": "x"}, ensure_ascii=as_ascii, indent=indent)
    assert read_input(arguments, size) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"path": "p", "input": "a"}', "a"),
        ('{"path": "p", "text": "a"}', '{"path": "p", "text": "a"}'),
        ('{"input": "\\ud83ea"}', "?a"),
        ('{"input": "cut\\', "cut"),
    ],
)
def test_a_custom_input_in_another_form(arguments, text):
    assert "".join(read_input(arguments, 1)) == text


@both_ways
def test_a_client_searches_for_deferred_tools(scripted, streamed):
    query = {"type": "object", "properties": {"q": {"const": "maps"}}, "required": ["q"]}
    search = {"type": "tool_search", "execution": "client", "description": "Finds."}
    search["parameters"] = query | {"additionalProperties": False}
    found = MAPS | {"tools": [ROUTE | {"defer_loading": True}]}
    tools = [SHELL, search, found]
    count = sdk(scripted).input_tokens.count
    assert count(input="Go", tools=tools) == count(input="Go", tools=[SHELL, search])

    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "tool_search"}]}
    forced = {"tool_choice": choice, "parallel_tool_calls": False, "max_output_tokens": 100}
    first = ask(scripted, streamed, input="Go", tools=tools, **forced)
    call = first.output[-1]
    assert (call.type, call.execution, call.arguments) == (
        "tool_search_call",
        "client",
        {"q": "maps"},
    )

    for limit in range(first.usage.output_tokens - 1, 0, -1):  # until it ends inside the arguments
        fields = forced | {"input": "Go", "tools": tools, "max_output_tokens": limit}
        *_, event, end = sdk(scripted).create(model="", temperature=0, stream=True, **fields)
        if isinstance(end.response.output[-1].arguments, str):
            break
    assert (event.type, end.type) == ("response.output_item.added", "response.incomplete")

    result = {"type": "tool_search_output", "call_id": call.call_id, "tools": [found]}
    common = {"previous_response_id": first.id, "tools": [SHELL, search]}
    second = ask(scripted, streamed, input=[result], **common)
    assert calls_of(second)[0] == ("function_call", "maps", "route", '{"to": "Oslo"}')
    assert first.usage.input_tokens - second.usage.input_tokens_details.cached_tokens < 16
    nothing = count(input=[result | {"tools": []}], **common).input_tokens
    assert second.usage.input_tokens > nothing + len(json.dumps(ROUTE["parameters"]))
    listed = sdk(scripted).input_items.list(second.id, limit=2).data
    assert [item.type for item in listed] == ["tool_search_output", "tool_search_call"]
