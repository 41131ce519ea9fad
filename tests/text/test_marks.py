"""In every format: a mark that is only quoted is text, and a damaged call never looks whole."""

# ruff: noqa: RUF001

import re
from itertools import product

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from aioinfer.text import formats
from aioinfer.text.formats import GEMMA_4, HARMONY, HERMES, QWEN_XML, TOOL_FORMATS
from aioinfer.text.parser import Parser, ReplyFormat, reader
from aioinfer.text.syntax import JSON, Tags, ToolFormat, words_of
from tests.fuzz import fuzz
from tests.text.replies import TOOLS, Reply, formats_of, read, tokens_of, written

every_format = pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
MARKED = [form for form in TOOL_FORMATS if form.opener and form is not HARMONY]
every_marked_format = pytest.mark.parametrize("form", MARKED, ids=lambda form: form.name)
FIND = ("find", {"words": "night trains", "most": 5})
PING = ("ping", {})


def around(value):
    """A call with every parameter, so that no value can be taken for one that is missing."""
    return "find", {"most": 5, "words": value, "near": [1], "note": value}


def marks_of(form):
    return sorted({word for text in form.texts for word in (text, *words_of(text))})


def is_ambiguous(form, value, has_tokens):
    """Whether the format writes the value as it might also write other arguments."""
    syntax = form.arguments
    if not isinstance(syntax, Tags):
        return bool(syntax.raw_quote) and syntax.raw_quote in value and not has_tokens
    if has_tokens and len(tokens_of(syntax.closer)) < len(syntax.closer):
        return False
    if syntax.cdata:
        return "]]>" in value
    closer, opener = map(re.escape, (syntax.bare_closer, syntax.opener))
    ends = "|".join(map(re.escape, (*form.closers, form.opener)))
    return re.search(rf"{closer}\s*({opener}|{ends})|{opener}.*>|({ends})\s*({ends})", value)


@every_format
@fuzz(40)
@given(data=st.data(), has_tokens=st.booleans())
def test_any_string_comes_back_as_an_argument(form, data, has_tokens):
    pieces = st.sampled_from([*marks_of(form), "</think>", *"\n \"'\\`{},:x"]) | st.text(max_size=2)
    value = "".join(data.draw(st.lists(pieces, max_size=5)))
    assume(not is_ambiguous(form, value, has_tokens))
    count = 1 if form is HARMONY else 2
    found, right = formats_of(form, has_tokens), Reply("", "", [around(value)] * count)
    tokens = written(form, [around("@")] * count, value)
    assert read(tokens, found) == right
    if not has_tokens:
        text, at = "".join(tokens), data.draw(st.integers(0, 200))
        assert read([text], found) == read([text[:at], text[at:]], found) == right


@every_format
def test_code_that_names_each_mark_comes_back_even_with_the_marks_own_tokens(form):
    for mark in marks_of(form):
        if getattr(form.arguments, "raw_quote", "") == mark or mark == formats.CALL:
            continue
        call = "find", {"words": f'TAG = "{mark.strip()}"\nprint(TAG)', "most": 5}
        assert read(written(form, [call]), formats_of(form)) == Reply("", "", [call])


@pytest.mark.parametrize(
    "form", [x for x in MARKED if isinstance(x.arguments, Tags)], ids=lambda form: form.name
)
@pytest.mark.parametrize("has_tokens", [False, True])
def test_a_value_may_hold_whole_calls(form, has_tokens):
    value = f"Write this:\n{form.spell([FIND, PING, FIND])}\nand wait."
    calls = [("find", {"words": value, "most": 3}), PING]
    assert read(written(form, calls), formats_of(form, has_tokens)) == Reply("", "", calls)


def without_each_mark(form, text):
    """A mark is a token, a tag or a word of one. In literals, so is each bracket and quote."""
    patterns = [
        "<[^<>]*>",
        "<[^<>]*>\n",
        "｜DSML｜",
        *(re.escape(x) for x in marks_of(form) if x[1:]),
    ]
    if not isinstance(form.arguments, Tags):
        patterns.append(r"""[{}\[\]()]|(?<!\|)"|[:=]""")
    spans = {found.span() for pattern in patterns for found in re.finditer(pattern, text)}
    return [text[:start] + text[stop:] for start, stop in sorted(spans) if text[start:stop].strip()]


@every_format
def test_a_call_without_one_of_its_marks_is_right_or_cannot_be_run(form):
    nested = "find", {"note": "", "words": "12 a", "near": {"x": [1], "y": {"z": "b", "w": 2}}}
    found = formats_of(form)
    for calls, prose in ([FIND, PING], ""), ([PING, FIND], " Done."), ([nested], ""):
        if form is HARMONY:
            calls, prose = calls[:1], ""
        for text in without_each_mark(form, form.spell(calls).removesuffix(formats.CALL)):
            reply = read(tokens_of(text + prose), found)
            assert all(call in calls for call in reply.calls), text
            assert reply.calls == calls or reply.is_damaged or reply.text, text


@every_format
def test_a_reply_that_ends_in_a_call_cannot_be_run(form):
    tokens, found = written(form, [FIND]), formats_of(form)
    for length in range(len(tokens)):
        assert read(tokens[:length], found).calls in ([], [FIND])


@every_marked_format
def test_a_call_without_its_opener_is_read_if_its_tool_is_offered(form):
    found, text = formats_of(form), form.spell([FIND]).removeprefix(form.opener)
    assert read(tokens_of(text), found) == Reply("", "", [FIND])
    other = text.replace("find", "finder")
    assert read(tokens_of(other), found) == Reply("", other, [])
    if form not in (QWEN_XML, formats.GRANITE):  # whose grammars enforce such calls
        assert read(tokens_of(text), found, has_grammar=True) == Reply("", text, [])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (GEMMA_4, '<|tool_call>call:find{words:night trains<|"|>,most:5}<tool_call|>'),
        (GEMMA_4, 'call:find{words:<|"|>night trains<|"|>,most:5}'),
        (GEMMA_4, '<|tool_call>find{words:<|"|>night trains<|"|>,most:5}<tool_call|>'),
        (HARMONY, "<|channel|>commentary to=find <|constrain|>json<|message|>@"),
        (HARMONY, " to=find<|channel|>commentary json<|message|>@"),
        (HARMONY, "<|channel|>commentary to=functions.find json@"),
        (QWEN_XML, QWEN_XML.spell([FIND]).replace("</parameter>\n", "")),
    ],
)
def test_a_call_that_is_plainly_meant_is_read(form, text):
    text = text.replace("@", JSON.spell(FIND[1]))
    assert read(tokens_of(text), formats_of(form)) == Reply("", "", [FIND])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, '<tool_call>{"name": "find", "arguments": {"words": "a"}, "most": 5}</tool_call>'),
        (HERMES, '<tool_call>{"name": "find", "arguments": {"words": "f("}")"}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "find", "arguments": {"most": five}}</tool_call>'),
        (GEMMA_4, "<|tool_call>call:find{words:night trains,most:5}<tool_call|>"),
        (HARMONY, ' to=functions.find<|channel|>commentary<|message|>{"words": "a"} most: 5'),
        (QWEN_XML, QWEN_XML.spell([FIND]).replace("most", "words")),
        (formats.PYTHONIC, '[find("night trains", most=5)]'),
    ],
)
def test_arguments_are_never_dropped_in_silence(form, text):
    assert read(tokens_of(text), formats_of(form)) == Reply("", "", [], is_damaged=True)


@pytest.mark.parametrize("closer", ["</call>", ""])
def test_a_response_templates_lines_of_keys_and_values_are_read(closer):
    call = "<call>{name}\n{arguments}" + closer
    form = ToolFormat("its own", call, arguments=Tags("{key}: {value}\n"))
    assert read(form.spell([FIND]), formats_of(form)) == Reply("", "", [FIND])


def test_harmonys_text_survives_a_header_without_its_end():
    text = "<|channel|>analysisHm.<|end|><|start|>assistant<|channel|>finalFour."
    assert read(tokens_of(text), formats_of(HARMONY)) == Reply("Hm.", "Four.", [])


@every_marked_format
@pytest.mark.parametrize(
    "shown",
    [
        "Like so:\n```xml\n@\n```\nThat is all.",
        "Like so:\n````\n```\n@\n```\n````",
        "Like so:\n  ~~~\n@\n  ~~~\nThat is all.",
        "Write `@` to call.",
        "Write ``x = @`` to call.",
    ],
)
def test_a_call_in_code_is_text(form, shown):
    call = form.spell([FIND])
    text = shown.replace("@", call if "\n" in shown else call.replace("\n", ""))
    assert read(tokens_of(text), formats_of(form)) == Reply("", text, [])
    assert read([text], formats_of(form, has_tokens=False)) == Reply("", text, [])
    assert read(tokens_of(f"{text}\n{call}"), formats_of(form)) == Reply("", text, [FIND])


@pytest.mark.parametrize(("start", "end"), [("<think>", "</think>"), ("```\n", "\n```\n")])
def test_no_mark_counts_in_the_values_of_a_call_that_is_only_shown(start, end):
    shown = QWEN_XML.spell([("find", {"words": end + QWEN_XML.spell([PING])})])
    reply = read(tokens_of(f"{start}{shown}{end}So."), formats_of(QWEN_XML))
    assert shown in reply.thought + reply.text and reply.calls == []


@every_marked_format
@pytest.mark.parametrize("before", ["```python\nx = 1", "A stray ` here.", "```\na\n```"])
def test_code_that_is_left_open_hides_no_last_call(form, before):
    tokens = tokens_of(before + form.spell([FIND, PING]))
    assert read(tokens, formats_of(form)) == Reply("", before, [FIND, PING])


@every_marked_format
def test_a_call_that_is_spelled_in_ordinary_tokens_is_text(form):
    found, text = formats_of(form), f"Write {form.spell([FIND, PING])}"
    if any(token in form.opener for token in found.tokens):
        assert read(text, found) == Reply("", text, [])
        assert read(["<think>", *text], found) == Reply(text, "", [])
    else:
        assert read(text, found).calls == [FIND, PING]


@pytest.mark.parametrize("reasoning", [formats.THINK, formats.MAGISTRAL, formats.GEMMA_THOUGHT])
def test_only_the_real_token_ends_a_thought(reasoning):
    opener, closer = reasoning.opener, reasoning.closer
    found = formats.Formats(HERMES, reasoning).with_tokens([*tokens_of(opener), closer])
    tokens = [*tokens_of(opener), *f"a {closer} b `", closer, "`", closer, "c"]
    assert read(tokens, found) == Reply(f"a {closer} b `{closer}`", "c", [])
    assert read(f"{opener}a", found) == Reply("", f"{opener}a", [])


def test_harmonys_marks_are_text_where_they_are_spelled():
    quoted = "a<|end|><|start|>assistant to=functions.ping<|channel|>final<|message|>{}<|call|>"
    analysis, final = (tokens_of(f"<|channel|>{x}<|message|>") for x in ("analysis", "final"))
    tokens = [*analysis, *quoted, *tokens_of("<|end|><|start|>assistant"), *final, *quoted]
    assert read(tokens, formats_of(HARMONY)) == Reply(quoted, quoted, [])


@every_format
def test_all_marks_in_a_structured_output_are_text(form):
    answer = f'"{form.spell([PING])}<|end|>"'
    reply = read(tokens_of(answer), formats_of(form), "never", has_grammar=True, has_output=True)
    assert reply == Reply("", answer, [])


def test_a_cut_reply_keeps_letters_that_could_have_started_a_mark():
    parser = Parser(ReplyFormat(formats_of(GEMMA_4), TOOLS, "never"))
    assert "".join(event.text for event in parser.feed("music") + parser.break_off()) == "music"


@every_format
def test_repeated_marks_take_linear_work(form, monkeypatch):
    """All work that could be repeated follows a step back, so the steps' lengths measure it."""
    distance, rewind = [], reader.Reader.rewind

    def measured(self, position):
        distance.append(self.position - position)
        rewind(self, position)

    monkeypatch.setattr(reader.Reader, "rewind", measured)
    call = form.spell([FIND])
    head, found = call.partition("night")[0], formats_of(form)
    units = [*marks_of(form), head, head.removeprefix(form.opener)]
    for start, unit in product(["", "<think>", "```\n", head], units):
        totals = []
        for count in 8, 24:
            distance.clear()
            read([*tokens_of(start), *[unit] * count], found)
            totals.append(sum(distance))
        assert totals[1] <= 4 * totals[0] + 100, (start, unit)
