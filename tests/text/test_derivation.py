"""A format that nobody has described is derived from its template, read, and enforced."""

import codecs
import json
import logging
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioinfer.config.server import Config
from aioinfer.errors import ConfigError, RequestError
from aioinfer.text import detection, formats
from aioinfer.text.chat import Conversation, Message, Tool, ToolCall
from aioinfer.text.events import Arguments, by_kind
from aioinfer.text.grammar import JsonSchema, fill_masks
from aioinfer.text.rendering import render
from aioinfer.text.syntax import Elements, Literals, split_fields
from tests.fuzz import fuzz
from tests.text import novel, templates
from tests.text.novel import VALUE, arguments, chat_ml, exchange, tokenizer_of
from tests.text.replies import STRING
from tests.text.schemas import BOOLEAN, DIGIT, SCHEMAS, record
from tests.text.templates import PLAIN, tokenizer_for
from tests.text.test_marks_in_grammars import OK, Chat
from tests.tiny import EOS, byte_tokenizer

POINT = record(label=STRING, x=DIGIT)
PARAMETERS = record(exact=BOOLEAN, most=DIGIT, near={"type": "array", "items": POINT}, words=STRING)
TOOLS = [Tool(name="find", parameters=PARAMETERS, strict=True), Tool(name="ping")]
WORDS = ' a "b" \\n <c>\n\t&lt; {d}, 12\n'
FIND = ("find", {"exact": True, "most": 5, "near": [{"label": "7", "x": 1}] * 2, "words": WORDS})
CALLS = [FIND, ("ping", {}), ("find", FIND[1] | {"near": [], "words": ""})]
THINKERS = [name for name, text in novel.TEMPLATES.items() if "reasoning_content" in text]
BLOCKS = ["nested tokens", "messages", "messages without header", "recipients", "numbered objects"]
# A schema with references has to be the root, and so an object.
TITLES = [k for k, x in SCHEMAS.items() if "$ref" not in json.dumps(x) or x.get("type") == "object"]
every_template = pytest.mark.parametrize("name", novel.TEMPLATES)


async def asked(tokenizer, prompt, **spec):
    return await Chat(tokenizer).ask(prompt, **spec)


def read(chat, pieces):
    """The thought, the text and the calls that a client could run."""
    if chat.request.grammar:
        return chat.read(pieces)
    parser = chat.request.parser(None)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
    text, thought, calls = by_kind(events, 0)
    whole = calls[:-1] if parser.in_call else calls
    return thought, text, [(call.name, json.loads(call.arguments)) for call in whole]


def template_in(form):
    """A template that has a written format spell its calls, and shares no code with deriving."""
    pretrained = byte_tokenizer()
    pretrained.chat_template = "{{ tools }}"

    def apply(turns, tools=None, add_generation_prompt=False, **_):
        text = json.dumps(tools)
        for turn in turns:
            calls = [
                (x["function"]["name"], x["function"]["arguments"])
                for x in turn.get("tool_calls", ())
            ]
            text += f"<|{turn['role']}|>{turn['content']}{form.spell(calls) if calls else ''}</s>"
            for number, call in enumerate(turn.get("tool_calls", ())):
                text = text.replace(f"call{number:05}", call["id"])
        return text + "<|assistant|>" * add_generation_prompt

    pretrained.apply_chat_template = apply
    return pretrained


@pytest.fixture
def nothing_written(monkeypatch):
    monkeypatch.setattr(detection, "TOOL_FORMATS", ())
    monkeypatch.setattr(detection, "REASONING_FORMATS", ())


@pytest.mark.parametrize(
    "form", [x for x in formats.TOOL_FORMATS if x is not formats.HARMONY], ids=lambda x: x.name
)
def test_a_written_format_is_derived_once_its_description_is_gone(form, nothing_written):
    derived = detection.detect(template_in(form), Config())[0].tools
    assert derived.name == formats.OWN_FORMAT
    if isinstance(form.arguments, Literals):  # `spell` neither sorts keys nor uses apostrophes
        form = replace(form, arguments=replace(form.arguments, sorts_keys=False))
    calls = [FIND, FIND]
    assert derived.spell(calls) == form.spell(calls)
    assert split_fields(derived.call)[1::2] == split_fields(form.call)[1::2]
    assert (derived.arguments, derived.opener, derived.bare) == (
        form.arguments,
        form.opener,
        form.bare,
    )


@pytest.mark.parametrize(
    ("name", "form"),
    [("MISTRAL", formats.MISTRAL_CALL_ID), ("GEMMA_4", formats.GEMMA_4), ("LLAMA", formats.LLAMA)],
)
def test_a_familys_template_gives_its_written_pattern(name, form, nothing_written):
    template = getattr(templates, name)
    if name == "GEMMA_4":  # this copy prints what is nested as Python does
        template = template.replace("if x is string else x", "if x is string else x | tojson")
    derived = tokenizer_for(template).formats.tools
    assert (derived.call, derived.section, derived.arguments, derived.object_keys) == (
        form.call,
        form.section,
        form.arguments,
        form.object_keys,
    )


@pytest.mark.parametrize("marks", formats.REASONING_FORMATS, ids=lambda x: x.opener)
@pytest.mark.parametrize("is_opened", [False, True])
def test_a_written_thought_is_derived_too(marks, is_opened, nothing_written):
    thought = f"{marks.opener}\n{{{{ m.reasoning_content }}}}\n{marks.closer}\n"
    is_opened = is_opened and marks is not formats.GRANITE_THOUGHT  # no mark shows where it starts
    template = chat_ml("", thought, f"{marks.opener}\n" * is_opened)
    assert tokenizer_for(template).formats.reasoning == marks


@every_template
@pytest.mark.parametrize("has_tokens", [False, True])
async def test_what_the_template_writes_is_read_back_and_admitted(name, has_tokens):
    tokenizer = tokenizer_of(name, has_tokens)
    assert tokenizer.formats.tools.name == formats.OWN_FORMAT
    lax = [Tool(name=tool.name, parameters=tool.parameters) for tool in TOOLS]
    prompt, _ = exchange(tokenizer, TOOLS, text="?")
    free = await asked(tokenizer, prompt, tools=lax)
    strict = await asked(tokenizer, prompt, tools=TOOLS)
    forced = await asked(tokenizer, prompt, tools=TOOLS, tool_choice="required")
    for thought in ["", "Hm, so."] if name in THINKERS else [""]:
        for text, calls in ("Four.", []), ("Looking.", CALLS), ("", CALLS):
            _, pieces = exchange(tokenizer, TOOLS, thought, text, calls)
            right = (thought, text, calls)
            assert read(free, pieces) == right
            if not has_tokens:
                assert read(free, ["".join(pieces)]) == right
            # A grammar wants the name first, and tells headers apart only if they have a token.
            if name == "arguments first" or (name == "recipients" and not has_tokens):
                continue
            assert read(strict, pieces) == right
            if not text and name != "fenced":  # whose calls follow a line break
                assert read(forced, pieces) == right
            elif text:
                assert not forced.admits(pieces)


@pytest.mark.parametrize("name", [name for name in novel.TEMPLATES if name != "arguments first"])
async def test_a_value_is_streamed_before_its_call_ends(name):
    tokenizer = tokenizer_of(name)
    prompt, pieces = exchange(tokenizer, TOOLS, calls=[("find", {"words": "abc!def"})])
    parser = (await asked(tokenizer, prompt, tools=TOOLS)).request.parser(None)
    events = [event for piece in pieces[: pieces.index("!")] for event in parser.feed(piece)]
    assert "".join(x.text for x in events if isinstance(x, Arguments)).endswith('"abc')


def random_reply(chat, seed):
    """A reply that the grammar allows, with a leaning to marks and to what ends things."""
    tokenizer, random = chat.tokenizer, np.random.default_rng(seed)
    favourites = np.zeros(chat.size, bool)
    favourites[[*b'"}],</>', *range(256, chat.size)]] = True
    matcher, tokens = chat.request.new_matcher(), []
    while len(tokens) < 4000:
        mask, problems = fill_masks([(matcher, tokens[-1:])], chat.size)
        assert not problems
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, "u1"), bitorder="little"))
        if (favoured := allowed[favourites[allowed]]).size and random.random() < 0.5:
            allowed = favoured
        if (token := int(random.choice(allowed))) == EOS:
            return list(codecs.iterdecode(map(tokenizer.token_bytes, tokens), "utf-8"))
        tokens.append(token)
    pytest.fail(f"No end to {tokenizer.decode(tokens)!r}")


@every_template
async def test_any_reply_to_a_named_tool_is_one_valid_call(name):
    tokenizer = tokenizer_of(name)
    short = {"type": "string", "maxLength": 3}
    points = {"type": "array", "items": record(label=short, x=DIGIT), "maxItems": 2}
    schema = record(a={"anyOf": [short, DIGIT, {"type": "null"}]}, b=points, c={"enum": ["1", 2]})
    tools = [Tool(name="find", parameters=schema, strict=True), TOOLS[1]]
    prompt, _ = exchange(tokenizer, tools, text="?")
    chat = await asked(tokenizer, prompt, tools=tools, only_tool="find", thinking_token_budget=3)
    for seed in range(6):
        _, text, [(called, values)] = chat.read(random_reply(chat, seed))
        assert (text, called) == ("", "find")
        jsonschema.validate(values, schema)


@pytest.mark.parametrize("name", ["elements", "nested tokens"])
@pytest.mark.parametrize("title", TITLES)
async def test_every_kind_of_schema_is_enforced_in_new_syntaxes(name, title):
    tokenizer = tokenizer_of(name)
    inner = SCHEMAS[title]
    schema = inner if "$ref" in json.dumps(inner) else record(value=inner)
    tools = [Tool(name="find", parameters=schema, strict=True)]
    prompt, _ = exchange(tokenizer, tools, text="?", thinking=False)
    chat = await asked(tokenizer, prompt, tools=tools, only_tool="find", enable_thinking=False)
    for seed in range(2):
        [(_, values)] = chat.read(random_reply(chat, seed))[2]
        jsonschema.validate(values, schema)


@pytest.mark.parametrize("name", THINKERS)
async def test_a_structured_output_follows_the_thought_and_may_hold_any_mark(name):
    tokenizer = tokenizer_of(name)
    answer = json.dumps("".join(sorted(tokenizer.formats.tokens)))
    prompt, pieces = exchange(tokenizer, TOOLS, "Hm.", "@")
    at = pieces.index("@")
    chat = await asked(tokenizer, prompt, tools=TOOLS, output=JsonSchema(STRING))
    assert chat.read([*pieces[:at], *answer, *pieces[at + 1 :]]) == ("Hm.", answer, [])
    assert not chat.admits(pieces)
    assert chat.read(exchange(tokenizer, TOOLS, "Hm.", calls=[FIND])[1]) == ("Hm.", "", [FIND])


@pytest.mark.parametrize("name", THINKERS)
async def test_a_budget_closes_a_derived_thought(name):
    tokenizer = tokenizer_of(name)
    prompt, pieces = exchange(tokenizer, [], "0123456789", "Four.")
    closer = tokenizer.encode(tokenizer.formats.reasoning.closer, False)
    chat = await asked(tokenizer, prompt, thinking_token_budget=10)
    end = pieces.index("9") + 1
    assert len(chat.allowed_after(pieces[: end - 1])) > 1
    for done, token in enumerate(closer):
        assert chat.allowed_after(pieces[: end + done]) == {token}
    assert len(chat.allowed_after(pieces[: end + len(closer)])) > 1
    # The model may begin the closer just before the budget runs out.
    chat = await asked(tokenizer, prompt, thinking_token_budget=11)
    assert chat.allowed_after(pieces[: end + len(closer)]) is not None


async def test_the_prompt_may_open_the_text_or_another_kind_of_thought():
    tokenizer = tokenizer_of("nested tokens")
    for text, calls in ("Four.", []), ("", [FIND]):
        prompt, pieces = exchange(tokenizer, TOOLS, "", text, calls, thinking=False)
        chat = await asked(
            tokenizer, prompt, tools=TOOLS, tool_choice="required" if calls else "auto"
        )
        assert chat.read(pieces) == ("", text, calls)
    tokenizer = tokenizer_of("levels")
    fast = Conversation(messages=[Message("user", "Hi")], variables={"reasoning_effort": "low"})
    for spec in {}, {"output": OK}:
        chat = await asked(tokenizer, render(fast, tokenizer), **spec)
        assert read(chat, ["a", "</x|muse_fast>", *'{"ok": true}']) == ("a", '{"ok": true}', [])


@pytest.mark.parametrize("name", BLOCKS)
async def test_a_block_of_text_can_be_continued(name):
    tokenizer = tokenizer_of(name)
    turns = [Message("user", "Hi"), Message("assistant", '{"ok":')]
    begun = Conversation(messages=turns, add_generation_prompt=False, continue_final_message=True)
    pieces = exchange(tokenizer, [], text="@")[1]
    rest = [*" true}", *pieces[pieces.index("@") + 1 :]]
    for spec in {}, {"output": OK}:
        chat = await asked(tokenizer, render(begun, tokenizer), prefill=begun.prefill, **spec)
        assert read(chat, rest) == ("", " true}", [])


async def test_messages_may_come_in_any_order_or_not_at_all():
    tokenizer = tokenizer_of("messages")
    chat = await asked(tokenizer, "<|assistant|>", tools=[TOOLS[1]])
    call = ["<|act|>", '{"name":"ping","args":{}}', "<|over|>"]  # with no name in its header
    thought, text = (["<|assistant|>", x, "a", "<|over|>"] for x in ("<|muse|>", "<|say|>"))
    assert read(chat, [*call, *thought, *text]) == ("a", "a", [("ping", {})])
    assert read(chat, []) == ("", "", [])


@pytest.mark.parametrize("name", [*THINKERS, "names as keys", "arguments first"])
async def test_quoted_marks_stay_text_in_prompts_and_replies(name):
    tokenizer = tokenizer_of(name)
    found = tokenizer.formats
    quoted = found.tools.spell([FIND]) + "".join(sorted(found.tokens))

    def marks_in_prompt(text, key):
        call = ToolCall("a", "find", json.dumps({"words": text, key: {key: 1}}))
        turns = [Message("user", text), Message("assistant", "", tool_calls=[call])]
        turns.append(Message("tool", text, tool_call_id="a"))
        prompt = render(Conversation(messages=turns, tools=TOOLS), tokenizer)
        return [token for token in tokenizer.encode(prompt, False) if token >= 256]

    assert marks_in_prompt(quoted, "muse") == marks_in_prompt("plain", "key")
    thought = "@" * (name in THINKERS)
    prompt, pieces = exchange(tokenizer, TOOLS, thought, "a@", [("find", FIND[1] | {"words": "%"})])
    is_escaped = isinstance(found.tools.arguments, Literals)
    spelled = {"@": quoted, "%": json.dumps(quoted)[1:-1] if is_escaped else quoted}
    pieces = [each for piece in pieces for each in spelled.get(piece, [piece])]
    right = (quoted * len(thought), "a" + quoted, [("find", FIND[1] | {"words": quoted})])
    lax = [Tool(name="find", parameters=PARAMETERS)]
    for tools in [lax] if name == "arguments first" else [lax, TOOLS]:
        assert read(await asked(tokenizer, prompt, tools=tools), pieces) == right


@pytest.mark.parametrize("name", [*BLOCKS, "elements", "levels"])
async def test_a_call_that_is_shown_in_code_is_text(name):
    tokenizer = tokenizer_of(name)
    text = f"So:\n```\n{tokenizer.formats.tools.spell([FIND])}\n```\nOr ```open"
    chat = await asked(tokenizer, exchange(tokenizer, [], text="?")[0], tools=[TOOLS[1]])
    for calls in [], [("ping", {})]:
        assert read(chat, exchange(tokenizer, [], "", text, calls)[1]) == ("", text, calls)


@every_template
async def test_a_call_without_one_of_its_marks_is_right_or_cannot_be_run(name):
    tokenizer = tokenizer_of(name)
    calls = [("find", FIND[1] | {"words": "a"}), ("find", FIND[1] | {"words": "b"})]
    prompt, pieces = exchange(tokenizer, TOOLS, calls=calls)
    chat = await asked(tokenizer, prompt, tools=[Tool(name="find", parameters=PARAMETERS)])
    for at, piece in enumerate(pieces):
        if len(piece) > 1:
            assert all(x in calls for x in read(chat, pieces[:at] + pieces[at + 1 :])[2]), at
            assert all(x in calls for x in read(chat, pieces[:at])[2]), at


async def test_a_tools_name_may_start_as_another_recipient_does():
    tokenizer = tokenizer_of("recipients")
    tools = [Tool(name="search", strict=True)]
    prompt, pieces = exchange(tokenizer, tools, calls=[("search", {})])
    assert (await asked(tokenizer, prompt, tools=tools)).read(pieces) == ("", "", [("search", {})])


async def test_calls_may_stand_inside_the_marks_of_the_answer():
    calls = "<act>{{ f.name }}{{ f.arguments | tojson }}</act>"
    thought = "<muse>{{ m.reasoning_content }}</muse><say>"
    template = chat_ml(calls, thought).replace("{% else %}", "</say>{% else %}")
    tokenizer = tokenizer_for(template)
    prompt, pieces = exchange(tokenizer, TOOLS, "Hm.", "Looking.", CALLS)
    assert read(await asked(tokenizer, prompt, tools=TOOLS), pieces) == ("Hm.", "Looking.", CALLS)


def test_elements_are_recognized_with_and_without_nesting():
    prefixed = {"opener": novel.PREFIX + "<", "closer": novel.PREFIX + "</", "item": "item"}
    plain = {"opener": "<", "closer": "</", "separator": "\n"}
    for name, marks in ("elements", prefixed), ("plain elements", plain):
        assert tokenizer_of(name).formats.tools.arguments == Elements(key_closer=">", **marks)


UNREADABLE = {
    "no keys": "CALL {{ f.name }} WITH " + arguments("{{ v }}", " AND "),
    "no name": "<act>{{ f.arguments | tojson }}</act>",
    "escaped": "<act>{{ f.name }}" + arguments("<k>{{ k }}</k><v>{{ v | e }}</v>") + "</act>",
    "one line each": "<act>{{ f.name }}\n" + arguments(f"{{{{ k }}}}: {VALUE}\n") + "</act>",
}


@pytest.mark.parametrize("calls", UNREADABLE.values(), ids=UNREADABLE)
def test_tools_are_refused_where_calls_cannot_be_read_back(calls, caplog):
    tokenizer = tokenizer_for(chat_ml(calls))
    assert "Requests with tools will be refused" in caplog.text
    hi = [Message("user", "Hi")]
    with pytest.raises(RequestError, match=r"cannot be read back.*probe-value") as caught:
        render(Conversation(messages=hi, tools=TOOLS), tokenizer)
    assert caught.value.param == "tools"
    assert "Hi" in render(Conversation(messages=hi), tokenizer)
    named = tokenizer_for(chat_ml(calls), tool_call_parser="hermes")
    assert "find" in render(Conversation(messages=hi, tools=TOOLS), named)


def test_a_calls_turn_may_have_other_whitespace_before_its_header():
    template = templates.LLAMA.replace("<|start_h", "{{ '\n' if m.tool_calls }}<|start_h")
    assert tokenizer_for(template).formats.tools is formats.LLAMA


PIECES = [
    "",
    "",
    "\n",
    " ",
    ", ",
    ":",
    "=",
    '"',
    "(",
    ")",
    "[",
    "]",
    "{ ",
    "}",
    "<a>",
    "</a>",
    "<b ",
]
PIECES += [
    ">",
    "<|c|>",
    "<|d|>",
    "[E]",
    "word",
    "1",
    "{{ loop.index }}",
    "{{ f.name }}",
    "{{ c.id }}",
]


@fuzz(60)
@given(
    marks=st.lists(
        st.lists(st.sampled_from(PIECES), max_size=2).map("".join), min_size=9, max_size=9
    ),
    value=st.sampled_from([VALUE, "{{ v | tojson }}", None]),
)
async def test_any_template_is_refused_or_gives_a_format_whose_forced_calls_are_read(marks, value):
    first, head, named, opener, middle, closer, tail, last, thought = marks
    each = arguments(f"{opener}{{{{ k }}}}{middle}{value}{closer}")
    call = f"{head}{{{{ f.name }}}}{named}{each if value else '{{ f.arguments | tojson }}'}{tail}"
    call = f"{{% if loop.first %}}{first}{{% endif %}}{call}{{% if loop.last %}}{last}{{% endif %}}"
    thought = thought.partition("{{")[0]
    tokenizer = tokenizer_for(chat_ml(call, f"{thought}{{{{ m.reasoning_content }}}}{thought}"))
    if tokenizer.formats.tools.name == formats.OWN_FORMAT:
        spelled = tokenizer.formats.tools.spell([FIND, ("ping", {})])
        chat = await asked(
            tokenizer, "?", tools=TOOLS, tool_choice="required", enable_thinking=False
        )
        assert chat.read(spelled) == ("", "", [FIND, ("ping", {})])


def test_known_marks_without_their_line_breaks_keep_the_line_breaks_of_a_value():
    form = tokenizer_for(templates.CODER.replace("\n", "")).formats.tools
    assert form.arguments.argument == "<parameter={key}>{value}</parameter>"


@pytest.mark.parametrize(
    ("flag", "name", "unfit"),
    [
        ("tool_call_parser", "kimi_k3", PLAIN),
        ("tool_call_parser", "inkling", chat_ml(UNREADABLE["no name"])),
        ("reasoning_parser", "minimax_m3", PLAIN),
        ("tokenizer_mode", "inkling", chat_ml(UNREADABLE["no name"])),
        ("tokenizer_mode", "kimi_k3", None),
    ],
)
def test_a_name_of_vllms_is_a_notice_only_if_the_templates_format_is_read(
    flag, name, unfit, caplog
):
    spelled = f"--{flag.replace('_', '-')} {name}"
    found = tokenizer_for(novel.MESSAGES, **{flag: name}).formats
    assert found == tokenizer_for(novel.MESSAGES).formats
    [notice] = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert notice.startswith(spelled)
    with pytest.raises(ConfigError, match=spelled):
        tokenizer_for(unfit, **{flag: name})


@pytest.mark.parametrize(
    ("field", "call"),
    [
        ({"open": "<act>", "close": "</act>"}, "<act>{object}</act>"),
        ({"open_pattern": r"<tool_call>\s*", "close": "</tool_call>"}, formats.HERMES.call),
        ({"open_pattern": r"<act>\s*", "close": "</act>"}, None),
    ],
)
def test_a_response_template_describes_calls_that_the_chat_template_does_not(field, call):
    pretrained = byte_tokenizer()
    pretrained.chat_template = PLAIN
    transform = {"type": "function", "function": "{content}"}
    calls = field | {"repeats": True, "content": "json", "transform": transform}
    fields = {"tool_calls": calls, "thinking": {"open": "<a>", "close": "</a>"}, "content": {}}
    pretrained.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    found, _ = detection.detect(pretrained, Config())
    assert found.reasoning.opener == "<a>"
    assert "response_template" in found.refusal if call is None else found.tools.call == call
