"""Each model's own syntax for calls: detected from a template, read, and enforced."""

# ruff: noqa: RUF001

import json

import jsonschema
import pytest

from aioinfer.text import formats
from aioinfer.text.chat import Conversation, Message, Tool, ToolCall
from aioinfer.text.events import by_kind
from aioinfer.text.formats import TOOL_FORMATS, Formats
from aioinfer.text.parser import Parser, ReplyFormat
from aioinfer.text.rendering import render
from tests.text.schemas import DIGIT, record
from tests.text.templates import PLAIN, tokenizer_for
from tests.text.test_grammar import Model
from tests.tiny import EOS, PAD, byte_tokenizer

SCHEMA = record(city={"type": "string", "maxLength": 6}, days=DIGIT)
TOOLS = [Tool(name="weather", description="Tells it.", parameters=SCHEMA, strict=True)]
ARGUMENTS = {"city": "12", "days": 3}


def each_argument(text, between=""):
    comma = f"{{{{ '{between}' if not loop.last }}}}"
    return f"{{% for k, v in f.arguments | items %}}{text}{comma}{{% endfor %}}"


NAME, JSON, KEY, VALUE = "{{ f.name }}", "{{ f.arguments | tojson }}", "{{ k }}", "{{ v }}"
OBJECT = f'{{"name": "{NAME}", "arguments": {JSON}}}'
DSML = f'<｜DSML｜parameter name="{KEY}" string="{{{{ (v is string) | tojson }}}}">{VALUE}'
GEMMA_VALUE = """{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v }}"""
CALLS = {
    "openai": f" to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}<|call|>",
    "gemma4": f"<|tool_call>call:{NAME}{{{{ '{{' }}}}"
    + each_argument(f"{KEY}:{GEMMA_VALUE}", ",")
    + "}<tool_call|>",
    "glm45": f"<tool_call>{NAME}\n"
    + each_argument(f"<arg_key>{KEY}</arg_key>\n<arg_value>{VALUE}</arg_value>\n")
    + "</tool_call>",
    "glm47": f"<tool_call>{NAME}"
    + each_argument(f"<arg_key>{KEY}</arg_key><arg_value>{VALUE}</arg_value>")
    + "</tool_call>",
    "deepseek_v3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n"
    f"```json\n{JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{JSON}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v4": f'<｜DSML｜tool_calls>\n<｜DSML｜invoke name="{NAME}">\n'
    + each_argument(f"{DSML}</｜DSML｜parameter>\n")
    + "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}"
    f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "minimax_m2": f'<minimax:tool_call>\n<invoke name="{NAME}">\n'
    + each_argument(f'<parameter name="{KEY}">{VALUE}</parameter>\n')
    + "</invoke>\n</minimax:tool_call>",
    "seed_oss": f"<seed:tool_call>\n<function={NAME}>\n"
    + each_argument(f"<parameter={KEY}>{VALUE}</parameter>\n")
    + "</function>\n</seed:tool_call>",
    "minicpm5": f'<function name="{NAME}">'
    + each_argument(f'<param name="{KEY}">{VALUE}</param>')
    + "</function>",
    "functionary": f"<function={NAME}>{JSON}</function>",
    "granite": f"<|tool_call|>[{OBJECT}]",
    "lfm2": f"<|tool_call_start|>[{NAME}("
    + each_argument(f"{KEY}={{{{ v | tojson }}}}", ", ")
    + ")]<|tool_call_end|>",
    "pythonic": f"{{{{ '[' if loop.first else ', ' }}}}{NAME}("
    + each_argument(f"{KEY}={{{{ v | tojson }}}}", ", ")
    + "){{ ']' if loop.last }}",
}


def template_that_writes(call):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}@{{ m.role }}@{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}{% endfor %}"
        "{{ '@assistant@' if add_generation_prompt }}"
    )


def parsed(pieces, found, thinking="may"):
    parser = Parser(ReplyFormat(found, TOOLS, thinking))
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
    text, thought, calls = by_kind(events, 0)
    return thought, text, [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize("name", CALLS)
def test_what_a_template_writes_is_detected_and_read_back(name):
    tokenizer = tokenizer_for(template_that_writes(CALLS[name]))
    assert tokenizer.formats.tools.name == name
    call = ToolCall("call_1", "weather", json.dumps(ARGUMENTS))
    turns = [Message("user", "Hi"), Message("assistant", "", tool_calls=[call])]
    text = render(Conversation(messages=turns, tools=TOOLS, add_generation_prompt=False), tokenizer)
    assert text.startswith('[{"type": "function"')  # and no instructions of ours
    reply = text.partition("@assistant@")[2]
    for pieces in [reply], reply:
        assert parsed(pieces, tokenizer.formats) == ("", "", [("weather", ARGUMENTS)])


@pytest.mark.parametrize(
    ("reasoning", "reply"),
    [
        (formats.SEED_THINK, "<seed:think>Hm.</seed:think>Four."),
        (formats.GEMMA_THOUGHT, "<|channel>thought\nHm.<channel|>Four."),
        (formats.GRANITE_THOUGHT, "Here is my thought process: Hm. Here is my response: Four."),
    ],
)
def test_reasoning_marks(reasoning, reply):
    found = tokenizer_for(f"{PLAIN}{{# {reasoning.opener} #}}").formats
    assert parsed([reply], found) == parsed(reply, found) == ("Hm.", "Four.", [])


def test_harmonys_channels():
    reply = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
        "<|message|>Looking.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        '<|constrain|>json<|message|>{"city": "12", "days": 3}'
    )
    found = Formats(formats.HARMONY, formats.ANALYSIS)
    right = "Hm.", "Looking.", [("weather", ARGUMENTS)]
    assert parsed([reply], found) == parsed(reply, found) == right


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
async def test_a_forced_call_is_in_the_models_own_syntax_and_fits_its_schema(form):
    pretrained = byte_tokenizer()
    pretrained.add_tokens([formats.END])  # or a random walk would never leave Harmony's thought
    model, end = Model(pretrained, [EOS, PAD], form), len(pretrained) - 1
    thinking = "may" if form is formats.HARMONY else "never"  # whose answer has then not begun
    favourite, reasoning = (end, formats.ANALYSIS) if form is formats.HARMONY else (None, None)
    grammar = await model.compile(
        tools=TOOLS, tool_choice="required", single_call=True, thinking=thinking
    )
    for seed in range(8):
        reply = model.walk(grammar, seed, favourite)
        _, text, [(name, arguments)] = parsed([reply], Formats(form, reasoning), thinking)
        assert (text, name) == ("", "weather") and form.opener in reply
        jsonschema.validate(arguments, SCHEMA)
    for days, fits in (3, True), ("x", False):
        call = form.spell([("weather", ARGUMENTS | {"days": days})])
        assert model.admits(grammar, call.removesuffix(formats.CALL)) == fits  # which is an EOS
    model.grammars.close()
