"""What is detected from a chat template, and what it is given to render."""

import re
import typing

import pytest

from aioinfer.cli.flags import parse
from aioinfer.config.server import Config
from aioinfer.text import formats
from aioinfer.text.chat import Conversation, Message, Tool, ToolCall
from aioinfer.text.loading import load_tokenizer
from aioinfer.text.parser import thinking_at
from aioinfer.text.parser_flags import REASONING_PARSERS, TOOL_PARSERS
from aioinfer.text.rendering import render
from tests.text.templates import CODER, GEMMA, LLAMA, MAGISTRAL, MISTRAL, PLAIN, QWEN, tokenizer_for

FAMILIES = {
    "plain": (PLAIN, formats.HERMES, None),
    "gemma": (GEMMA, formats.HERMES, None),
    "qwen": (QWEN, formats.HERMES, formats.THINK),
    "coder": (CODER, formats.QWEN_XML, None),
    "llama": (LLAMA, formats.LLAMA, None),
    "mistral": (MISTRAL, formats.MISTRAL_CALL_ID, None),
    "magistral": (MAGISTRAL, formats.MISTRAL_CALL_ID, formats.MAGISTRAL),
    "named": ({"default": PLAIN, "tool_use": CODER}, formats.QWEN_XML, None),
}
TOOLS = [Tool(name="weather", description="Tells the weather"), Tool(name="clock")]
CALLS = [ToolCall("toolu_01A", "weather", '{"city": "Oslo"}'), ToolCall("call_2", "clock", "null")]
LOOP = [
    Message("system", "Be brief"),
    Message("user", "Hi"),
    Message("assistant", "Looking", tool_calls=CALLS),
    Message("tool", "noon", tool_call_id="call_2"),
    Message("tool", "rain", tool_call_id="toolu_01A"),
]


def rendered(template, messages, tools=(), **options):
    conversation = Conversation(messages=messages, tools=tools, **options)
    return render(conversation, tokenizer_for(template))


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


def test_formats_are_detected(family):
    found = tokenizer_for(family[0]).formats
    assert (found.tools, found.reasoning) == family[1:]


def test_flags_override_them():
    config = parse(
        [
            *("--enable-auto-tool-choice", "--tool-call-parser", "mistral", "--enable-reasoning"),
            *("--structured-outputs-config", '{"backend": "auto", "reasoning_parser": "qwen3"}'),
        ]
    ).config
    names = ("tool_call_parser", "structured_outputs_config")
    found = tokenizer_for(PLAIN, **{name: getattr(config, name) for name in names}).formats
    assert (found.tools, found.reasoning) == (formats.MISTRAL, formats.THINK)
    assert tokenizer_for(QWEN, reasoning_parser="mistral").formats.reasoning == formats.MAGISTRAL
    assert tokenizer_for(QWEN, enable_reasoning=False).formats.reasoning is None


def test_every_name_of_a_parser_has_its_format():
    hints = typing.get_type_hints(Config)
    assert set(typing.get_args(hints["tool_call_parser"])) == set(TOOL_PARSERS)
    assert set(typing.get_args(hints["reasoning_parser"])) == set(REASONING_PARSERS)


def test_marker_ids():
    marks = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
    tokenizer = tokenizer_for(MAGISTRAL, special=[*marks, "[INST]"])
    assert tokenizer.marker_ids == set(map(tokenizer.backend.token_to_id, marks))


def test_every_template_shows_a_tool_loop(family):
    conversation = Conversation(messages=LOOP, tools=TOOLS)
    text = render(conversation, tokenizer_for(family[0]))
    for part in ("Be brief", "Tells the weather", "Oslo", "noon", "rain"):
        assert text.count(part) == 1
    assert not re.search(r"None|null|\\", text)
    assert len(text) <= conversation.size < 5 * len(text)


@pytest.mark.parametrize("arguments", ["", "null", '{"a": ', "[1]", '"{}"'])
def test_arguments_that_are_no_object(arguments):
    messages = [LOOP[1], Message("assistant", "", tool_calls=[ToolCall("a", "clock", arguments)])]
    assert '{"name": "clock", "arguments": {}}' in rendered(QWEN, messages)


def test_mistral_gets_short_ids_that_still_pair():
    text = rendered(MISTRAL, LOOP, TOOLS)
    ids = dict(re.findall(r"(\w+)\[CALL_ID\]([A-Za-z0-9]{9})\[ARGS\]", text))
    assert ids["clock"] != ids["weather"]
    assert text.endswith(f"[RESULT {ids['clock']} clock]noon[RESULT {ids['weather']} weather]rain")
    assert rendered(MISTRAL, [*LOOP, Message("assistant", "Wet")], TOOLS) == text + "Wet"


def test_results_without_ids_pair_in_order():
    text = rendered(MISTRAL, [*LOOP[:3], Message("tool", "rain"), Message("tool", "noon")])
    assert re.search(r"weather\]rain.*clock\]noon", text)


def test_llama_gets_one_call_at_a_time():
    assert re.findall("weather|clock|rain|noon", rendered(LLAMA, LOOP)) == [
        *("weather", "rain", "clock", "noon")
    ]


def test_a_template_without_tools_gets_them_as_text():
    text = rendered(PLAIN, [*LOOP, Message("user", "So?")], TOOLS)
    assert text.startswith("<|system|>Be brief\n\nYou can call")
    assert text.endswith(
        '<|assistant|>Looking\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'
        '</tool_call>\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call><|end|>\n'
        "<|user|><tool_response>\nrain\n</tool_response>\n<tool_response>\nnoon\n</tool_response>\n"
        "So?<|end|>\n<|assistant|>"
    )


def test_the_real_model_is_given_tools(real_model, real_tokenizer):
    tokenizer = load_tokenizer(Config(), real_model, 49152)
    assert tokenizer.formats == formats.Formats(formats.HERMES, None, "<|im_end|>")
    assert "Tells the weather" in render(Conversation(messages=LOOP, tools=TOOLS), tokenizer)
    turns = [{"role": each.role, "content": each.content} for each in LOOP[:2] * 2]
    assert render(Conversation(messages=LOOP[:2] * 2), tokenizer) == (
        real_tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    )


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("ssu", "[SYS]0\n\n1[/SYS][INST]2[/INST]"),
        ("suasu", "[SYS]0[/SYS][INST]1[/INST]2[INST]3\n\n4[/INST]"),
        ("usau", "[INST]0\n\n1[/INST]2[INST]3[/INST]"),
        ("usu", "[INST]0\n\n1\n\n2[/INST]"),
        ("uas", "[INST]0[/INST]1[INST]2[/INST]"),
    ],
)
def test_system_turns_are_folded_where_they_stand(roles, expected):
    names = {"s": "system", "u": "user", "a": "assistant"}
    messages = [Message(names[role], str(index)) for index, role in enumerate(roles)]
    assert rendered(MISTRAL, messages) == expected
    assert re.findall(r"\d", rendered(GEMMA, messages)) == [each.content for each in messages]
    assert rendered(PLAIN, messages).count("<|system|>") == roles.count("s")


def test_reasoning_goes_where_the_template_looks():
    messages = [LOOP[1], Message("assistant", "Hello", reasoning="Greet"), LOOP[1]]
    assert "<think>Greet</think>Hello" in rendered(QWEN, messages)
    assert "[THINK]Greet[/THINK]Hello" in rendered(MAGISTRAL, messages)
    assert "Greet" not in rendered(PLAIN, messages)


def test_size_counts_what_a_result_repeats():
    call = Message("assistant", "", tool_calls=[ToolCall("a", "f" * 1000, "")])
    messages = [LOOP[1], call, *[Message("tool", "", tool_call_id="a")] * 50]
    assert Conversation(messages=messages).size >= len(rendered(MISTRAL, messages)) > 50_000


@pytest.mark.parametrize(
    ("typed", "begun", "enabled", "expected"),
    [
        ("Hi", None, None, "may"),
        ("Hi", None, True, "inside"),
        ("Hi", None, False, "never"),
        ("What is <think>", None, None, "may"),
        ("What is </think>", None, None, "may"),
        ("What is </think>", None, True, "inside"),
        ("Hi", "<think>Let me", None, "inside"),
        ("Hi", "<think>Done</think>", None, "never"),
    ],
)
def test_where_a_prompt_leaves_the_thinking(typed, begun, enabled, expected):
    text = rendered(
        QWEN,
        [Message("user", typed), *([Message("assistant", begun)] if begun else [])],
        add_generation_prompt=not begun,
        continue_final_message=bool(begun),
        variables={"enable_thinking": enabled},
    )
    assert thinking_at(text, tokenizer_for(QWEN).formats) == expected
    assert thinking_at(text, tokenizer_for(PLAIN).formats) == "never"


OLD_MISTRAL = (
    "{% set system = messages[0].content if messages[0].role == 'system' %}"
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}"
    "{% endif %}{% endfor %}{{ tools | tojson if tools }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST]{{ system ~ '\n\n' if system and loop.last }}{{ m.content }}"
    "{% elif m.tool_calls %}[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list"
    " | tojson }}{% elif m.role != 'system' %}{{ m.content }}{% endif %}{% endfor %}"
)


def test_a_system_prompt_outlasts_a_tool_result():
    assert "[INST]Be brief\n\nHi" in rendered(OLD_MISTRAL, LOOP, TOOLS)


def test_a_user_may_follow_a_tool_result_in_a_strict_template():
    text = rendered(OLD_MISTRAL, [*LOOP, Message("user", "Thanks")], TOOLS)
    assert text.endswith("[INST]Be brief\n\nThanks") and "rain" in text


def test_a_template_that_needs_a_list_of_tools():
    template = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}" + PLAIN
    assert "Tells the weather" in rendered(template, LOOP[:2], TOOLS)
    assert "Hi" in rendered(template, LOOP[:2])


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"wei": 123456789012345678901234567890}', '{"wei": 123456789012345678901234567890}'),
        ('{"text": "half \\ud83d", "n": 1}', '{"text": "half ?", "n": 1}'),
        ('{"text": "two\nlines"}', '{"text": "two\\nlines"}'),
    ],
)
def test_a_past_calls_arguments_are_shown_as_the_model_wrote_them(arguments, shown):
    answer = Message("assistant", "", tool_calls=[ToolCall("a", "f", arguments)])
    conversation = Conversation(messages=[Message("user", "Hi"), answer])
    assert shown in render(conversation, tokenizer_for(QWEN))


def test_a_template_that_demands_reasoning_in_every_answer_still_shows_its_calls():
    demand = (
        "{% for m in messages if m.role == 'assistant' and m.reasoning_content is undefined %}"
        "{{ raise_exception('no reasoning') }}{% endfor %}"
    )
    tokenizer = tokenizer_for(demand + QWEN)
    assert tokenizer.capabilities.writes_calls
    messages = [Message("user", "Hi"), Message("assistant", "Hello"), Message("user", "Bye")]
    assert "Hello" in render(Conversation(messages=messages), tokenizer)
