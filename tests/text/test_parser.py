"""Replies to events: by example, and for any output split in any way."""

import json
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioinfer.text.chat import Tool
from aioinfer.text.events import Arguments, CallStart, Text, Thought
from aioinfer.text.formats import HERMES, LLAMA, MAGISTRAL, MISTRAL, QWEN_XML, THINK, Formats
from aioinfer.text.parser import Parser, ReplyFormat
from tests.fuzz import fuzz

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "ref": {"$ref": "#/$defs/list"},
    "loop": {"$ref": "#/properties/loop"},
    "indexed": {"$ref": "#/properties/maybe/anyOf/0"},
    "escaped": {"$ref": "#/$defs/a~1b%20c"},
}
SCHEMA = {
    "properties": PROPERTIES,
    "$defs": {"list": {"type": "array"}, "a/b c": {"type": "string"}},
}
TOOLS = [Tool(name="f", parameters=SCHEMA), Tool(name="g")]
FORMS = st.sampled_from([HERMES, LLAMA, MISTRAL, QWEN_XML])
F, G, EMPTY, ONE = CallStart("f"), CallStart("g"), Arguments("{}"), Arguments('{"n": 1}')
CALL = '{"name": "f", "arguments": {"n": 1}}'


def merged(events):
    result = []
    for event in events:
        if result and type(event) is type(result[-1]) is not CallStart:
            event = type(event)(result.pop().text + event.text)
        result.append(event)
    return result


def run(pieces, form, tools=TOOLS, thinking="may", single_call=False, reasoning=THINK):
    parser = Parser(ReplyFormat(Formats(form, reasoning), tools, thinking, single_call))
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
    return merged(events), (parser.calls, parser.in_call, parser.done, parser.is_thinking)


def parsed(text, form, **options):
    whole = run([text], form, **options)
    assert run(text, form, **options) == whole
    for at in range(len(text)):
        assert run([text[:at], text[at:]], form, **options) == whole
    return whole[0]


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(**values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return hermes(f"<function=f>\n{body}</function>")


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (HERMES, f"Hm.\n{hermes(CALL)}\n{hermes(CALL)}\n", [Text("Hm."), F, ONE, F, ONE]),
        (HERMES, f"<think>\na\n</think>\n\n{hermes(CALL)} b", [Thought("a"), F, ONE, Text("b")]),
        (HERMES, f"<tool_call>{CALL}", [F, ONE]),
        (HERMES, hermes('{"name": "g"}'), [G, EMPTY]),
        (HERMES, hermes('{"name": "g", "arguments": null}'), [G, EMPTY]),
        (HERMES, hermes('{"name": "g", "arguments": ""}'), [G, EMPTY]),
        (HERMES, hermes('{"parameters": {"n": 1}, "name": "f"}'), [F, ONE]),
        (HERMES, hermes(r'{"name": "f", "arguments": "{\"n\": 1}"}'), [F, ONE]),
        (HERMES, hermes('{"name": "f", "arguments": {"n": 1,}}}'), [F, ONE]),
        (HERMES, hermes('{"name": "f", "arguments": {"n": 1'), [F, ONE]),
        (HERMES, hermes('{"name": "other"}'), [CallStart("other"), EMPTY]),
        (HERMES, hermes("{oops") + hermes(CALL), [Text(hermes("{oops")), F, ONE]),
        (
            HERMES,
            hermes('{"name": "f", "arguments": {"s": "</tool_call>}\n\\d", "b": True}}'),
            [F, Arguments(r'{"s": "</tool_call>}\n\\d", "b": true}')],
        ),
        (LLAMA, f' {CALL}; {{"type": "function", "name": "g"}}', [F, ONE, G, EMPTY]),
        (LLAMA, f"Sure<|python_tag|>{CALL};{CALL}", [Text("Sure"), F, ONE, F, ONE]),
        (MISTRAL, f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a"}}, {CALL}]', [F, ONE, F, ONE]),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[ARGS]{}', [F, ONE, G, EMPTY]),
        (MISTRAL, '[TOOL_CALLS]g[ARGS][TOOL_CALLS]f[CALL_ID]a1[ARGS]{"n": 1}', [G, EMPTY, F, ONE]),
        (QWEN_XML, f"{xml(n=1)}\n{xml()}", [F, ONE, F, EMPTY]),
        (QWEN_XML, xml(n=1).replace("</parameter>\n", ""), [F, ONE]),
        (QWEN_XML, xml(n=1).removeprefix("<tool_call>"), [F, ONE]),
    ],
)
def test_calls(form, text, expected):
    assert parsed(text, form) == expected


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "  a < b <tool_c \n"),
        (HERMES, "Use <think> or <tool_call> tags"),
        (HERMES, hermes('{"arguments": {"n": 1}}')),
        (HERMES, hermes('{"name": 1}')),
        (HERMES, hermes('{"name": "g", "arguments": [1]}')),
        (HERMES, hermes('{"name": "f", "n": 1}')),
        (HERMES, hermes('{"name": "f", "args": {"n": 1}}')),
        (HERMES, hermes(r'{"name": "f", "arguments": "{\"n\": 1} {\"b\": true}"}')),
        (HERMES, '<tool_call>{"name": "f'),
        (HERMES, CALL),
        (LLAMA, '\n{"name": "Ann", "parameters": {}}'),
        (LLAMA, '{"name": "f", "age": 3}'),
        (LLAMA, f"Like {CALL}"),
        (MISTRAL, "[TOOL_CALLS] none at all"),
        (QWEN_XML, "<function=other>"),
    ],
)
def test_what_is_no_call_is_text(form, text):
    assert parsed(text, form) == [Text(text)]


def test_without_tools_markers_are_text():
    assert parsed(f" {hermes(CALL)}\n", HERMES, tools=[]) == [Text(f" {hermes(CALL)}\n")]


@pytest.mark.parametrize(
    ("key", "written", "expected"),
    [
        ("s", ' 1\n"<b>"\n', ' 1\n"<b>"\n'),
        ("s", "null", "null"),
        ("s", "", ""),
        ("n", "12", 12),
        ("n", "many", "many"),
        ("b", "True", True),
        ("maybe", "None", None),
        ("maybe", "None left", "None left"),
        ("ref", '[1, {"a": 2}]', [1, {"a": 2}]),
        ("loop", "1.5", 1.5),
        ("indexed", "12", "12"),
        ("escaped", "true", "true"),
        ("unknown", "1", "1"),
    ],
)
def test_xml_values_take_the_schema_s_type(key, written, expected):
    _, arguments = parsed(xml(**{key: written}), QWEN_XML)
    assert arguments.text == json.dumps({key: expected})


@pytest.mark.parametrize(
    ("form", "start"),
    [
        (HERMES, '<tool_call>{"name": "f", "arguments": {"s": "ab'),
        (LLAMA, '{"name": "f", "parameters": {"s": "ab'),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "ab'),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=s>\nab"),
    ],
)
def test_arguments_stream_and_a_cut_shows(form, start):
    parser = Parser(ReplyFormat(Formats(form, None), TOOLS, "never"))
    assert parser.feed(start) == [F, Arguments('{"s": "ab')]
    assert parser.feed("c") == [Arguments("c")]
    assert parser.finish() == []
    assert parser.in_call


def test_a_single_call_ends_the_reply():
    events, state = run([f"{hermes(CALL)} and {hermes(CALL)}"], HERMES, single_call=True)
    assert (events, state) == ([F, ONE], (1, False, True, False))


def test_thinking_starts_where_the_prompt_left_it():
    assert parsed("\na</think>\nb", HERMES, thinking="inside") == [Thought("a"), Text("b")]
    assert parsed(" a </thi", HERMES, thinking="inside") == [Thought(" a </thi")]
    assert parsed("<think>a", HERMES, thinking="never") == [Text("<think>a")]
    assert parsed("[THINK]a[/THINK]b", MISTRAL, reasoning=MAGISTRAL) == [Thought("a"), Text("b")]


def test_is_thinking_follows_the_tokens():
    parser = Parser(ReplyFormat(Formats(HERMES, THINK), [], "may"))
    tokens = {"<think>": True, "\n": True, "a": True, "</think>": False, "b": False}
    for token, expected in tokens.items():
        parser.feed(token)
        assert parser.is_thinking == expected


def test_deep_nesting_needs_no_stack():
    arguments = '{"a":' + "[" * 5000 + "]" * 5000 + "}"
    events, _ = run(['<tool_call>{"name": "f", "arguments": ' + arguments + "}"], HERMES)
    assert events == [F, Arguments(arguments)]


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"),
    *("[ARGS]", "[CALL_ID]", "<function=f>", "</function>", "</parameter>", "<parameter="),
    *(f"<parameter={key}>" for key in PROPERTIES),
    *('{"name": "f"', '"name":', '"arguments":', ', "arguments": {', '"id":', '"s":', '"f"', CALL),
    *("null", "None", "1e", "\\u12", "\\ud800", *'{}[]",;:\\ \n\t<f1-'),
]
PIECES = st.sampled_from(FRAGMENTS) | st.text(max_size=2)
CUTS = st.lists(st.integers(0, 300), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | PIECES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(PIECES, inner, max_size=3),
    max_leaves=6,
)
OBJECTS = st.dictionaries(PIECES, VALUES, max_size=3)


def is_json_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def cut(text, cuts):
    return [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]


def as_forced(form, objects, indent=None):
    calls = [json.dumps({"name": "f", form.object_keys[1]: x}, indent=indent) for x in objects]
    if form is MISTRAL:
        return f"[TOOL_CALLS][{','.join(calls)}]"
    return ";".join(calls) if form is LLAMA else "".join(map(hermes, calls))


@st.composite
def outputs(draw):
    """A form, and a well-formed output of it in which stretches are replaced by anything."""
    form = draw(FORMS)
    text = draw(st.sampled_from(["", xml(s="a", n=1), as_forced(form, [draw(OBJECTS)])]))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(text)))
        stop = start + draw(st.sampled_from([0, 1, 5, 1000]))
        text = text[:start] + "".join(draw(st.lists(PIECES, max_size=8))) + text[stop:]
    return form, text


@fuzz(500)
@given(outputs(), CUTS, st.sampled_from(["may", "inside", "never"]), st.booleans(), st.booleans())
def test_any_split_of_any_output_parses_the_same(output, cuts, thinking, single_call, has_tools):
    form, text = output
    options = (form, TOOLS * has_tools, thinking, single_call)
    events, state = whole = run([text], *options)
    assert run(cut(text, cuts), *options) == whole == run(text, *options)
    starts = [at for at, event in enumerate(events) if isinstance(event, CallStart)]
    assert len(starts) == state[0] == sum(isinstance(event, Arguments) for event in events)
    for at in starts:
        is_unfinished = state[1] and at == starts[-1]
        assert is_json_object(events[at + 1].text) != is_unfinished
    if not starts and thinking == "never":
        assert "".join(event.text for event in events) == text


@fuzz()
@given(FORMS, st.lists(OBJECTS, min_size=1, max_size=3), st.sampled_from([None, 1]), CUTS)
def test_forced_calls_come_back_whole(form, objects, indent, cuts):
    events, state = run(cut(as_forced(form, objects, indent), cuts), form)
    assert events[::2] == [F] * len(objects)
    assert [json.loads(event.text) for event in events[1::2]] == objects
    assert not state[1]


@fuzz(200)
@given(outputs(), st.integers(0, 120), st.booleans())
def test_a_reply_that_is_broken_off_shows_no_cut_call_as_whole(output, length, single_call):
    form, text = output
    parser = Parser(ReplyFormat(Formats(form, THINK), TOOLS, "may", single_call))
    opener = form.opener or form.variants[0].opener
    events, last = parser.feed(text[:length]), parser.break_off()
    assert not any(isinstance(event, Text) and opener in event.text for event in last)
    if parser.in_call:
        arguments = merged(events + last)[-1].text
        assert arguments and not is_json_object(arguments)
    assert sum(isinstance(event, CallStart) for event in events + last) == parser.calls
    for event in events + last:
        msgspec.json.encode(event)  # as a response must: half of a surrogate pair would raise


WORDS = st.sampled_from(
    [
        *("type", "const", "enum", "anyOf", "oneOf", "allOf", "$ref", "properties", "s"),
        *("string", "null", "integer", "object", "#", "#/properties/s", "#/properties/s/anyOf/0"),
    ]
)
SCHEMAS = st.recursive(
    WORDS | st.sampled_from([None, True, 1, 0.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
BARE = (VALUES.map(json.dumps) | st.lists(PIECES, max_size=3).map("".join)).filter(
    lambda text: "parameter" not in text and "function" not in text
)


@fuzz(200)
@given(SCHEMAS, BARE, CUTS)
def test_an_xml_value_survives_any_schema(schema, written, cuts):
    """It comes back as the text that was written, or as what that text means."""
    tools = [Tool(name="f", parameters={"properties": {"s": schema}})]
    (start, arguments), _ = run(cut(xml(s=written), cuts), QWEN_XML, tools)
    [value] = json.loads(arguments.text).values()
    assert start == F
    assert value == written or value == json.loads("null" if written.strip() == "None" else written)


@fuzz()
@given(st.lists(OBJECTS, min_size=1, max_size=3), st.sampled_from(["", "[CALL_ID]a1"]), CUTS)
def test_named_calls_come_back_whole(objects, id, cuts):
    text = "".join(f"[TOOL_CALLS]f{id}[ARGS]{json.dumps(each)}" for each in objects)
    events, _ = run(cut(text, cuts), MISTRAL)
    assert events[::2] == [F] * len(objects)
    assert [json.loads(event.text) for event in events[1::2]] == objects
