import asyncio
import json
import re
import subprocess
import sys
import threading
import time

import jsonschema
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioinfer.errors import RequestError
from aioinfer.text.chat import Tool
from aioinfer.text.formats import HERMES, LLAMA, MISTRAL, THINK, Formats
from aioinfer.text.grammar import (
    Choice,
    Constraint,
    ContextFree,
    Grammars,
    JsonObject,
    JsonSchema,
    Regex,
    compiler,
    fill_masks,
)
from aioinfer.text.tokenizer import Tokenizer
from tests.fuzz import fuzz
from tests.text.schemas import BOOLEAN, DIGIT, SCHEMAS, UNENFORCEABLE, backwards, chain, record
from tests.tiny import EOS, PAD, byte_tokenizer

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"]
OK = JsonSchema(SCHEMAS["one boolean"])
TOOLS = [
    Tool(name="set", parameters=record(n=DIGIT), strict=True),
    Tool(name="set_pet", parameters=SCHEMAS["pydantic union"], strict=True),
    Tool(name="ping"),
]


class Model:
    """A vocabulary with rows to spare and two EOS tokens."""

    def __init__(self, pretrained, eos, tools=HERMES):
        self.tokenizer = Tokenizer(pretrained)
        self.size = len(pretrained) + 37
        self.eos = eos
        self.grammars = Grammars(self.tokenizer, Formats(tools, THINK), self.size, eos)
        spellings = map(self.tokenizer.token_bytes, range(self.size))
        self.closers = np.array(
            [text in (b'"', b"}", b"]", b",", b"@", b".") for text in spellings]
        )
        self.closers[eos] = True

    async def compile(self, output=None, **fields):
        return await self.grammars.compile(Constraint(output=output, **fields))

    def step(self, matcher, tokens):
        mask, problems = fill_masks([(matcher, tokens)], self.size)
        return np.flatnonzero(np.unpackbits(np.frombuffer(mask, "u1"), bitorder="little")), problems

    def walk(self, grammar, seed, favourite=None):
        """A random reply, with a leaning to what ends things."""
        random, matcher, tokens = np.random.default_rng(seed), grammar.start(), []
        for _ in range(3000):
            allowed, problems = self.step(matcher, tokens[-1:])
            assert not problems, self.tokenizer.decode(tokens)
            if (closers := allowed[self.closers[allowed]]).size and random.random() < 0.4:
                allowed = closers
            token = favourite if favourite in allowed else int(random.choice(allowed))
            if token in self.eos:
                return b"".join(map(self.tokenizer.token_bytes, tokens)).decode()
            tokens.append(token)
        pytest.fail(f"No end to {self.tokenizer.decode(tokens)!r}")

    def admits(self, grammar, text):
        matcher, fed = grammar.start(), []
        for token in [*self.tokenizer.encode(text, False), self.eos[0]]:
            allowed, problems = self.step(matcher, fed)
            assert not problems
            if token not in allowed:
                return False
            fed = [token]
        return True


def bytes_with(kind, tools=HERMES):
    pretrained = byte_tokenizer()
    if kind != "text":
        pretrained.add_tokens(MARKERS, special_tokens=kind == "special")
    return Model(pretrained, [EOS, PAD], tools)


@pytest.fixture(scope="module")
def real(real_tokenizer):
    model = Model(real_tokenizer, [2, 0])
    yield model
    model.grammars.close()


@pytest.fixture
def small():
    model = bytes_with("text")
    yield model
    model.grammars.close()


@pytest.fixture(params=["text", "added", "special", "real"])
def make(request):
    made = []

    def make(tools):
        if request.param == "real":
            made.append(Model(request.getfixturevalue("real_tokenizer"), [2, 0], tools))
        else:
            made.append(bytes_with(request.param, tools))
        return made[-1]

    yield make
    for model in made:
        model.grammars.close()


def validate(value, schema):
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker(["ipv4", "uuid"]))


@pytest.mark.parametrize("name", SCHEMAS)
async def test_every_walk_fits_its_schema(real, small, name):
    for model in real, small:
        grammar = await model.compile(JsonSchema(SCHEMAS[name]))
        for seed in range(5):
            validate(json.loads(model.walk(grammar, seed)), SCHEMAS[name])


@pytest.mark.parametrize("name", [k for k, v in SCHEMAS.items() if v.get("type") == "object"])
async def test_every_forced_call_fits_its_schema(small, name):
    tool = Tool(name="f", parameters=SCHEMAS[name], strict=True)
    grammar = await small.compile(tools=[tool], tool_choice="required", single_call=True)
    for seed in range(3):
        text = small.walk(grammar, seed)
        call = re.fullmatch(r'<tool_call>\n\{"name": "f", "arguments": (.*)\}\n</tool_call>', text)
        validate(json.loads(call[1]), SCHEMAS[name])


@pytest.mark.parametrize("favourite", [216, 198])
async def test_a_model_that_loves_whitespace_ends(real, favourite):
    loose = OK.schema | {"x-guidance": {"whitespace_pattern": r"\s+"}}
    for schema in OK.schema, loose:
        text = real.walk(await real.compile(JsonSchema(schema)), 0, favourite)
        assert json.loads(text).keys() == {"ok"}
        assert len(text) < 200


@pytest.mark.parametrize(
    ("bounds", "outside", "inside"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0", "0.00001"),
        ({"exclusiveMinimum": 1, "allOf": [{"exclusiveMaximum": 1.5}]}, "1", "1.25"),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, "-1", "-1.5"),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, "-0", "-0.1"),
    ],
)
async def test_an_exclusive_bound_is_excluded_in_a_narrow_range(small, bounds, outside, inside):
    grammar = await small.compile(JsonSchema({"type": "number"} | bounds))
    assert small.admits(grammar, inside) and not small.admits(grammar, outside)


async def test_a_patterns_schema_holds_for_the_property_that_it_matches(small):
    grammar = await small.compile(JsonSchema(SCHEMAS["a pattern that only a property matches"]))
    assert small.admits(grammar, '{"a": 7}') and not small.admits(grammar, '{"a": 4}')
    assert ord(",") not in small.step(grammar.start(), list(b'{"a": 7'))[0]


async def test_json_may_be_compact_or_indented(real):
    grammar = await real.compile(JsonObject())
    value = {"a": [1, {"b": "é\n"}], "c": None}
    for style in {}, {"indent": 4}, {"separators": (",", ":")}:
        assert real.admits(grammar, json.dumps(value, ensure_ascii=False, **style))
    assert not real.admits(grammar, "[1]")
    assert not real.admits(grammar, '{"a": "<|im_start|>"}')


@pytest.mark.parametrize(
    ("output", "pattern"),
    [
        (Regex(r"\d{2}/[a-c]+\n"), r"[0-9]{2}/[a-c]+\n"),
        (Regex("^(yes|no)$"), "yes|no"),
        (Regex(""), ""),
        (Choice(["a", "ab", 'é"\\\n\x7f', ""]), 'a|ab|é"\\\\\n\x7f|'),
        (ContextFree('?start: "(" start ")" | N\nN: /[0-9]/'), r"\(*\d\)*"),
        (ContextFree('root ::= item ("," item)?\nitem ::= [a-c] | "x"'), "[a-cx](,[a-cx])?"),
    ],
)
async def test_other_outputs(real, output, pattern):
    grammar = await real.compile(output)
    for seed in range(8):
        assert re.fullmatch(pattern, real.walk(grammar, seed))


async def test_constraints_begin_after_a_thought(make):
    model = make(HERMES)
    for output, good in (OK, '{"ok": true}'), (Choice(["yes"]), "yes"):
        replies = {
            good: {"may", "never"},
            f"<think>\nHm {{ </ <tool_call>\n</think>\n\n{good}": {"may", "inside"},
            f"so.</think>{good}": {"inside"},
            f"<think>a</think>b</think>{good}": set(),
            "<think>unfinished": set(),
            "<think>a</think>": set(),
        }
        for thinking in "may", "inside", "never":
            grammar = await model.compile(output, thinking=thinking)
            for text, states in replies.items():
                assert model.admits(grammar, text) == (thinking in states), (thinking, text)


def written(form, *calls):
    texts = [json.dumps({"name": name, form.object_keys[1]: value}) for name, value in calls]
    if form is HERMES:
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)
    return "; ".join(texts) if form is LLAMA else f"[TOOL_CALLS][{', '.join(texts)}]"


@pytest.mark.parametrize("form", [HERMES, LLAMA, MISTRAL], ids=["hermes", "llama", "mistral"])
async def test_calls(make, form):
    model = make(form)
    one = written(form, ("set", {"n": 1}))
    two = written(form, ("set_pet", {"pet": {"kind": "cat"}}), ("ping", {}))
    wrong = written(form, ("set", {"n": 10}))
    opener = "<|python_tag|>" if form.bare else ""
    modes = {
        "required": {"tool_choice": "required"},
        "single": {"tool_choice": "required", "single_call": True},
        "auto": {},
        "auto single": {"single_call": True},
        "output": {"output": OK},
    }
    replies = {
        one: {"required", "single", "auto", "auto single", "output"},
        f"<think>{opener}{wrong}</think>\n\n{one}": {"required", "single", "output"},
        f"<think>So {opener}{one}</think>\n\n{one}": {*modes},
        f"<think>So {opener}{one}\n": {"auto", "auto single"},
        two: {"required", "auto", "output"},
        f"Let me see. {opener}{one}": {"auto", "auto single"},
        "Hello <b>": {"auto", "auto single"},
        "<think>a</think>Hello": {"auto", "auto single"},
        '{"ok": true}': {"output"} if form.bare else {"output", "auto", "auto single"},
        wrong: set(),
        f"Let me see. {opener}{wrong}": set(),
        f"<think>a</think>\n{wrong}": set(),
        written(form, ("set", {"n": 1}), ("other", {})): set(),
        one[:-1]: set(),
    }
    for mode, fields in modes.items():
        grammar = await model.compile(tools=TOOLS, thinking="may", **fields)
        for text, admitting in replies.items():
            assert model.admits(grammar, text) == (mode in admitting), (mode, text)


async def test_a_forced_marker_is_its_token():
    model = bytes_with("special")
    grammar = await model.compile(tools=TOOLS, tool_choice="required")
    assert list(model.step(grammar.start(), [])[0]) == model.tokenizer.encode("<tool_call>", False)
    assert model.walk(grammar, 0).endswith("}\n</tool_call>")
    model.grammars.close()


@pytest.mark.parametrize(("keyword", "part"), UNENFORCEABLE)
async def test_what_cannot_be_enforced_is_named_unless_the_tool_is_lax_or_optional(
    small, keyword, part
):
    schema = record(n=DIGIT, part=part) | {
        "x-guidance": {"lenient": True, "coerce_one_of": True},
        "$schema": "http://json-schema.org/draft-07/schema#",
    }
    with pytest.raises(RequestError, match=f"`guided_json`.*`{re.escape(keyword)}`") as caught:
        await small.compile(JsonSchema(schema), field="guided_json")
    assert caught.value.param == "guided_json"
    strict = Tool(name="f", parameters=schema, strict=True)
    with pytest.raises(RequestError, match=f"`tools`.*'f'.*`{re.escape(keyword)}`"):
        await small.compile(tools=[strict], tool_choice="required")
    optional = await small.compile(tools=[strict])
    assert not small.admits(optional, written(HERMES, ("f", {"n": 10, "part": 1})))
    assert small.admits(optional, "No call.")
    lax = await small.compile(
        tools=[Tool(name="f", parameters=schema)], tool_choice="required", single_call=True
    )
    arguments = json.loads(small.walk(lax, 0).split("\n")[1])["arguments"]
    validate(arguments, record(n=DIGIT, part=True))


@pytest.mark.parametrize(
    "schema",
    [{"type": "strin"}, {"type": "string"}, {"$ref": "#"}, record(a={"$ref": "#"}), chain(500)],
)
async def test_a_lax_tool_with_a_useless_schema_takes_any_object(small, schema):
    grammar = await small.compile(tools=[Tool(name="f", parameters=schema)], tool_choice="required")
    assert small.admits(grammar, written(HERMES, ("f", {"x": 1})))


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (JsonSchema(False), "Unsatisfiable"),
        (JsonSchema({"type": "strin"}), "strin"),
        (JsonSchema(record(a={"$ref": "#"})), r"\$ref"),
        (JsonSchema(chain(500)), "levels deep"),
        (JsonSchema({"anyOf": [BOOLEAN] * 10_001}), "subschemas"),
        (JsonSchema({"const": "a" * 600_000}), "bytes in all"),
        (JsonSchema({"title": "a" * 5_000_000}), "larger than"),
        (Regex("(a"), "unclosed group"),
        (Regex("a" * 70_000), "characters"),
        (Regex("\ud800"), "Unicode"),
        (Choice([]), "nothing to choose"),
        (ContextFree("start: missing"), "missing"),
        (ContextFree("root ::= missing"), "GBNF.*missing"),
        (ContextFree("".join(f"A{i}: A{i + 1}\n" for i in range(2001))), "rules"),
        (ContextFree("".join(f"A{i}: (((((A{i + 1})))))\n" for i in range(400))), "brackets"),
        (ContextFree("start: %json {}"), "%json"),
        (JsonSchema(backwards(700)), "too many"),
        (JsonSchema({"required": [str(i) for i in range(2001)]}), "`required`"),
        (JsonSchema({"pattern": "a" * 9000}), "`pattern`"),
    ],
)
async def test_bad_outputs_are_refused(small, output, words):
    with pytest.raises(RequestError, match=f"`response_format`.*{words}"):
        await small.compile(output)


async def test_chains_at_the_limits_fit_the_native_stack(small):
    terminals = "".join(f'A{i}: "a" A{i + 1}?\n' for i in range(1998))
    assert small.admits(await small.compile(ContextFree(f'start: A0\n{terminals}A1998: "b"')), "aa")
    assert small.admits(await small.compile(JsonSchema(backwards(495))), "[[[]]]")
    wide = await small.compile(JsonSchema(record(**{str(i): BOOLEAN for i in range(2000)})))
    assert not small.admits(wide, '{"0": true}')


async def test_masks_of_a_batch(small):
    grammar = await small.compile(Choice(["ab"]))
    feeds = [[], [97], [97, 98], [97, 98, PAD, 5, EOS], [98], [97, EOS], [small.size - 1]]
    matchers = [grammar.start() for _ in feeds]
    masks, problems = fill_masks(list(zip(matchers, feeds, strict=True)), small.size)
    width = -(-small.size // 32) * 4
    rows = [int.from_bytes(masks[i : i + width], "little") for i in range(0, len(masks), width)]
    assert rows == [1 << 97, 1 << 98, *[1 << EOS | 1 << PAD] * 5]
    assert problems.keys() == {4, 5, 6}
    assert all(problems.values())
    allowed, problems = small.step(matchers[3], [7])
    assert (list(allowed), problems) == ([EOS, PAD], {})
    assert fill_masks([], small.size) == (b"", {})


async def test_only_eos_follows_an_early_eos(small):
    grammar = await small.compile(Regex("a+"))
    for eos in small.eos:
        allowed, problems = small.step(grammar.start(), [97, eos, 97])
        assert (list(allowed), problems) == ([EOS, PAD], {})


async def test_a_reply_that_reaches_a_limit_fails_and_the_next_starts_afresh(real, monkeypatch):
    monkeypatch.setattr("aioinfer.text.grammar.masks.OVERRUN_SECONDS", 0.01)
    grammar = await real.compile(ContextFree('start: "go" x\nx: x x | /./'))
    matcher, tokens = grammar.start(), real.tokenizer.encode("go", False)
    for _ in range(500):
        allowed, problems = real.step(matcher, tokens)
        if problems:
            break
        tokens = real.tokenizer.encode("a", False)
    assert "ms for each token" in problems[0]
    assert list(allowed) == [0, 2]
    assert await real.compile(ContextFree('start: "go" x\nx: x x | /./')) is not grammar


async def test_equal_requests_share_a_compile_and_the_cache_is_bounded(small, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_CACHED_GRAMMARS", 2)
    leaver, *stayers = [asyncio.create_task(small.compile(OK)) for _ in range(3)]
    await asyncio.sleep(0)
    leaver.cancel()
    first, second = await asyncio.gather(*stayers)
    assert first is second
    old = await small.compile(Regex("a"))
    assert await small.compile(OK) is first
    await small.compile(Regex("b"))
    assert await small.compile(OK) is first
    assert await small.compile(Regex("a")) is not old


async def test_a_slow_compile_times_out_and_holds_up_no_other(small, monkeypatch):
    release, translate = threading.Event(), compiler.translate

    def held(constraint, *rest):
        if constraint.output != OK:
            release.wait(30)
        return translate(constraint, *rest)

    monkeypatch.setattr(compiler, "translate", held)
    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 0.5)
    slow = asyncio.create_task(small.compile(Regex("a")))
    await asyncio.sleep(0)
    await small.compile(OK)
    with pytest.raises(RequestError, match="not compiled within"):
        await slow
    release.set()
    assert small.admits(await small.compile(Regex("a")), "a")


async def test_time_in_the_queue_is_not_counted(small, monkeypatch):
    translate = compiler.translate
    monkeypatch.setattr(compiler, "translate", lambda *args: time.sleep(1) or translate(*args))
    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 2.5)
    grammars = await asyncio.gather(*(small.compile(Regex("a" * n)) for n in range(1, 14)))
    assert small.admits(grammars[-1], "a" * 13)


async def test_the_cache_is_bounded_in_bytes(small, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_CACHED_BYTES", 3000)
    first, _, last = [await small.compile(Regex(letter * 1000)) for letter in "abc"]
    assert await small.compile(Regex("c" * 1000)) is last
    assert await small.compile(Regex("a" * 1000)) is not first


async def test_a_grammar_that_runs_away_is_refused_and_leaves_nothing_running(small):
    bomb = f"start: A\nA: {'B ' * 40}\nB: {'C ' * 40}\nC: {'D ' * 40}\nD: /a*/"
    children = psutil.Process().children()
    with pytest.raises(RequestError, match="expands too far"):
        await small.compile(ContextFree(bomb))
    assert psutil.Process().children() == children


STRINGS = st.fixed_dictionaries(
    {"type": st.just("string")},
    optional={
        "pattern": st.sampled_from([r"^(\w+\s?){20,40}$", r"^(\d{1,3}\.){3}\d$", "^[a-c]+$", "b"]),
        "minLength": st.integers(0, 9),
        "maxLength": st.integers(0, 60),
    },
)
NUMBERS = st.fixed_dictionaries(
    {"type": st.sampled_from(["integer", "number"])},
    optional=dict.fromkeys(("minimum", "exclusiveMaximum"), st.integers(-20, 20))
    | {"multipleOf": st.sampled_from([3, 0.5])},
)
COMBINED = st.recursive(
    STRINGS | NUMBERS,
    lambda inner: st.one_of(
        st.builds(lambda item: {"type": "array", "items": item, "maxItems": 2}, inner),
        st.builds(record, a=inner, b=inner),
        st.dictionaries(
            st.sampled_from(["anyOf", "allOf"]), st.lists(inner, min_size=1, max_size=2), min_size=1
        ),
    ),
    max_leaves=4,
)


@fuzz(60)
@given(schema=COMBINED)
def test_combined_keywords_are_enforced_to_the_end_or_refused_on_arrival(real, schema):
    try:
        grammar = asyncio.run(real.compile(JsonSchema(schema)))
    except RequestError as error:
        assert "`response_format` cannot be enforced" in str(error)
    else:
        validate(json.loads(real.walk(grammar, seed=0)), schema)


def test_importing_loads_no_torch():
    code = "import sys, aioinfer.text.grammar; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
