"""Whatever a template's quirks, the prompt shows each parameter and each result in its place."""

import json
import random
import re
from functools import cache

import pytest
from jsonschema import Draft202012Validator

from aioinfer.text.chat import Message, Tool, ToolCall
from tests.fuzz import SEARCH
from tests.text import generated, templates
from tests.text.generated import prompt_of

NAMES = "PLAIN GEMMA QWEN LLAMA LLAMA_31 MISTRAL GEMMA_4 GPT_OSS KEYWORD_TAGS FUSSY CODER"
SEEDS = range(40 * (SEARCH or 1))
HI = Message("user", "Hi")
ADDRESS = {"type": "object", "properties": {"street": {"type": "string"}}}


@cache
def tokenizer_named(name):
    return templates.tokenizer_for(getattr(templates, name))


@pytest.fixture(params=NAMES.split())
def tokenizer(request):
    return tokenizer_named(request.param)


def calling(*ids, text="", arguments=None):
    calls = [ToolCall(id, "find", arguments or json.dumps({"what": id})) for id in ids]
    return Message("assistant", text, tool_calls=calls)


def result(id, text=None):
    return Message("tool", text or id.upper(), tool_call_id=id)


def test_generated_schemas_are_valid():
    for seed in SEEDS:
        Draft202012Validator.check_schema(generated.random_tool(random.Random(seed))[0].parameters)


@pytest.mark.parametrize("name", NAMES.split()[:-1])
def test_every_parameter_is_shown(name):
    for seed in SEEDS:
        generated.check_tool(tokenizer_named(name), *generated.random_tool(random.Random(seed)))


def test_every_result_is_in_its_place(tokenizer):
    for seed in SEEDS:
        generated.check_history(tokenizer, *generated.random_history(random.Random(seed)))


def test_no_order_of_messages_is_refused(tokenizer):
    for seed in SEEDS:
        generated.check_disorder(tokenizer, *generated.random_disorder(random.Random(seed)))


@pytest.mark.parametrize("name", ["GEMMA_4", "GPT_OSS", "KEYWORD_TAGS"])
def test_a_schema_that_is_shown_whole_is_left_alone(name):
    tokenizer = tokenizer_named(name)
    properties = {"to": ADDRESS, "how": {"type": "string", "enum": ["air", "sea"]}}
    function = {"name": "send", "description": "Sends", "parameters": {"properties": properties}}
    expected = tokenizer.pretrained.apply_chat_template(
        [{"role": "user", "content": "Hi"}],
        tools=[{"type": "function", "function": function}],
        tokenize=False,
        add_generation_prompt=True,
    )
    assert prompt_of(tokenizer, [HI], [Tool(**function)]) == expected


@pytest.mark.parametrize("name", ["GEMMA_4", "GPT_OSS"])
def test_a_reference_is_shown_in_the_templates_own_syntax(name):
    def prompt(to, **more):
        schema = {"type": "object", "properties": {"to": to}} | more
        return prompt_of(tokenizer_named(name), [HI], [Tool(name="send", parameters=schema)])

    reference, definitions = {"$ref": "#/$defs/Address"}, {"$defs": {"Address": ADDRESS}}
    assert prompt(reference, **definitions) == prompt(ADDRESS)
    assert prompt({"anyOf": [reference, {"type": "null"}]}, **definitions) == prompt(ADDRESS)


def test_gemma_4_shows_a_parameter_called_description():
    schema = {"properties": {"description": {"type": "string", "description": "Why"}}}
    prompt = prompt_of(tokenizer_named("GEMMA_4"), [HI], [Tool(name="run", parameters=schema)])
    assert "description:{WhySTRING}" in prompt


def test_references_that_multiply_are_not_inlined():
    def twice(number):
        return {"properties": {side: {"$ref": f"#/$defs/{number + 1}"} for side in "ab"}}

    schema = twice(-1) | {"$defs": {str(n): twice(n) for n in range(40)} | {"40": ADDRESS}}
    prompt = prompt_of(tokenizer_named("GEMMA_4"), [HI], [Tool(name="f", parameters=schema)])
    assert "street" in prompt and len(prompt) < 2 * len(json.dumps(schema))


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([result("b"), result("a")], "A B"),
        ([result("b"), HI, result("a")], "A B Hi"),
        ([result("b")], "no B"),
        ([result("a")], "A"),
        ([result("b"), result("", "A")], "A B"),
        ([result("a"), result("b"), result("a", "C")], "A C B"),
        ([result("b"), calling("c"), result("c"), result("a")], "A B C"),
    ],
)
def test_results_stand_in_their_calls_order(after, expected):
    prompt = prompt_of(tokenizer_named("QWEN"), [Message("user", "?"), calling("a", "b"), *after])
    assert re.findall(r"\b(?:[ABC]|Hi|no)\b", prompt) == expected.split()


def test_a_call_that_starts_a_conversation_is_not_taken_for_the_users_words():
    prompt = prompt_of(
        tokenizer_named("LLAMA_31"), [calling("a"), result("a")], [Tool(name="find")]
    )
    assert '{"what": "a"}' in prompt


def test_calls_that_share_an_id_are_answered_in_turn():
    messages = [HI, calling("a", "a"), result("a", "A"), result("a", "B")]
    assert "<|tool|>A<|end|>\n<|tool|>B" in prompt_of(tokenizer_named("QWEN"), messages)


def test_gemma_4_keeps_the_turn_open_after_text_a_call_and_its_result():
    loop = [HI, calling("a", text="Looking", arguments='{"most": null}'), result("a")]
    expected = (
        "<|turn>user:Hi<turn|><|turn>assistant:Looking<|tool_call>call:find{most:null}<tool_call|>"
        "<|tool_response>find:A<tool_response|>"
    )
    tokenizer, answer = tokenizer_named("GEMMA_4"), Message("assistant", "Found")
    next_turn = "<turn|><|turn>user:Hi<turn|><|turn>assistant:"
    assert prompt_of(tokenizer, loop) == expected
    assert prompt_of(tokenizer, [*loop, HI]) == expected + next_turn
    assert prompt_of(tokenizer, [*loop, answer, answer, HI]) == (
        f"{expected}Found\n\nFound{next_turn}"
    )


def test_a_past_null_is_not_pythons_none():
    loop = [HI, calling("a", arguments='{"most": null, "word": "None"}'), result("a")]
    prompt = prompt_of(tokenizer_named("CODER"), loop)
    assert "<parameter=most>\nnull\n</parameter><parameter=word>\nNone\n</parameter>" in prompt


def test_marks_that_a_template_refuses_in_an_answer_become_text():
    tokenizer = templates.tokenizer_for(templates.GPT_OSS, special=["<|channel|>"])
    assert "a<|channel|>b" in prompt_of(tokenizer, [HI, Message("assistant", "a<|channel|>b"), HI])
