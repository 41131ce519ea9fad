"""Grammars and the parser agree on which marks are real, and on where each value ends."""

import json
from array import array
from types import SimpleNamespace

import numpy as np
import pytest

from aioinfer.engine.choice import Choice
from aioinfer.engine.request import OutputSpec, Request
from aioinfer.engine.structured_outputs import StructuredOutputs
from aioinfer.text import formats
from aioinfer.text.chat import Tool
from aioinfer.text.events import by_kind
from aioinfer.text.formats import HARMONY, HERMES, QWEN_XML, TOOL_FORMATS
from aioinfer.text.grammar import Grammars, JsonSchema, fill_masks
from aioinfer.text.syntax import Tags, ToolFormat
from aioinfer.text.tokenizer import Tokenizer
from tests.text.replies import STRING, formats_of, tokens_of, written
from tests.text.schemas import DIGIT, record
from tests.text.templates import PLAIN, QWEN, tokenizer_for
from tests.text.test_marks import marks_of
from tests.tiny import EOS, byte_tokenizer

every_format = pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
FIND = Tool(name="find", parameters=record(most=DIGIT, words=STRING), strict=True)
OK = JsonSchema(record(ok={"const": True}))


class Chat:
    """A request's grammar, budget and parser, as the server makes them."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.size = len(tokenizer.pretrained)

    @classmethod
    def of(cls, form, has_tokens=True):
        found, pretrained = formats_of(form, has_tokens), byte_tokenizer()
        pretrained.add_tokens(sorted(found.tokens), special_tokens=True)
        return cls(Tokenizer(pretrained, formats=found))

    async def ask(self, prompt="?", **spec):
        tokenizer = self.tokenizer
        grammars = Grammars(tokenizer, tokenizer.formats, self.size, tokenizer.eos_ids)
        request = Request(prompts=[tokenizer.encode(prompt, False)])
        self.request = await StructuredOutputs(tokenizer, grammars).for_chat(
            request, OutputSpec(**spec)
        )
        grammars.close()
        return self

    def allowed_after(self, pieces):
        """None if the grammar refuses one of the pieces."""
        matcher, fed = self.request.new_matcher(), []
        for token in [*(x for piece in pieces for x in self.tokenizer.encode(piece, False)), None]:
            mask, problems = fill_masks([(matcher, fed)], self.size)
            assert not problems
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, "u1"), bitorder="little"))
            if token is not None and token not in allowed:
                return None
            fed = [token]
        return {*allowed[allowed < self.size]}

    def admits(self, pieces):
        return EOS in (self.allowed_after(pieces) or ())

    def read(self, pieces):
        assert self.admits(pieces), "".join(pieces)
        parser = self.request.parser(None)
        events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
        text, thought, calls = by_kind(events, 0)
        assert not parser.in_call
        return thought, text, [(call.name, json.loads(call.arguments)) for call in calls]


@every_format
@pytest.mark.parametrize("has_tokens", [False, True])
async def test_an_enforced_value_may_quote_each_mark(form, has_tokens):
    chat = await Chat.of(form, has_tokens).ask(tools=[FIND], tool_choice="required")
    quote = getattr(form.arguments, "raw_quote", None)
    marks = [x.strip() for x in marks_of(form) if has_tokens or x != quote]
    value = "".join(
        f'TAG = "{mark}"\n  {mark}\n  and so on\n' for mark in marks if "><" not in mark
    )
    call = "find", {"most": 5, "words": value}
    tokens = written(form, [("find", {"most": 5, "words": "@"})], value)
    assert chat.read(tokens) == ("", "", [call])
    assert not chat.admits(written(form, [("find", {"most": 5})]))


@every_format
async def test_a_string_of_an_enum_is_enforced(form):
    tool = Tool(name="find", parameters=record(words={"enum": ["air", "sea"]}), strict=True)
    chat = await Chat.of(form).ask(tools=[tool], tool_choice="required")
    call = "find", {"words": "sea"}
    assert chat.read(written(form, [call])) == ("", "", [call])
    assert not chat.admits(written(form, [("find", {"words": "land"})]))


async def test_lines_of_keys_and_values_are_enforced():
    lines = Tags("{key}: {value}\n")
    form = ToolFormat("its own", "<call>{name}\n{arguments}</call>", arguments=lines)
    chat = await Chat.of(form).ask(tools=[FIND], tool_choice="required")
    call = "find", {"most": 5, "words": "a: b"}
    assert chat.read(form.spell([call])) == ("", "", [call])


async def test_a_model_that_skips_a_required_argument_is_led_back_to_it():
    tool = Tool(name="find", parameters=record(words=STRING, most=DIGIT), strict=True)
    chat = await Chat.of(QWEN_XML).ask(tools=[tool])
    start = "<tool_call>\n<function=find>\n<parameter=words>\na\n</parameter>\n<"
    assert chat.allowed_after(tokens_of(start)) == {ord("p")}


@pytest.mark.parametrize("spec", [{"output": OK}, {"tools": [FIND]}], ids=["output", "strict"])
@pytest.mark.parametrize("prompt", ["?", "<think>"])
async def test_only_the_real_token_ends_an_enforced_thought(spec, prompt):
    chat = await Chat.of(HERMES).ask(prompt, **spec)
    start = [] if prompt == "<think>" else ["<think>"]
    thought = [*"a </think> b <tool_call> c `", "</think>", *"` d"]
    assert not chat.admits([*start, *thought, *'</think>{"ok": true}'])
    reply = chat.read([*start, *thought, "</think>", *'{"ok": true}'])
    assert reply == ("".join(thought), '{"ok": true}', [])


async def test_harmonys_enforced_thought_and_answer_may_spell_its_marks():
    chat = await Chat.of(HARMONY).ask(tools=[FIND])
    quoted = "a<|end|><|start|>assistant<|channel|>final<|message|>b"
    analysis, final = (tokens_of(f"<|channel|>{x}<|message|>") for x in ("analysis", "final"))
    tokens = [*analysis, *quoted, *tokens_of("<|end|><|start|>assistant"), *final, *quoted]
    assert chat.read(tokens) == (quoted, quoted, [])


@pytest.mark.parametrize("parallel_calls", [False, True])
@pytest.mark.parametrize("form", [QWEN_XML, formats.KIMI, formats.GEMMA_4, formats.DEEPSEEK_V4])
async def test_a_strict_tools_call_may_be_shown_and_then_made(form, parallel_calls):
    chat = await Chat.of(form).ask(tools=[FIND], parallel_calls=parallel_calls)
    call = "find", {"most": 5, "words": "a"}
    good, bad = form.spell([call]), form.spell([("find", {"most": 50})])
    shown = [*tokens_of(f"The `{form.opener}` mark:\n```\n{good}\n```\nNot "), *bad, "."]
    assert chat.read(shown) == ("", "".join(shown), [])
    assert chat.read(shown + tokens_of(good)) == ("", "".join(shown), [call])
    assert not chat.admits(shown + tokens_of(bad))


async def test_a_replica_that_replays_the_tokens_reads_the_same_marks():
    chat = await Chat.of(HERMES).ask()
    pieces = ["<think>", *"a</think>b", "</think>", "c"]
    tokens = [token for piece in pieces for token in chat.tokenizer.encode(piece, False)]
    for sent in range(len(tokens)):
        sequence = SimpleNamespace(tokens=array("i", [0]), prompt_length=1, finish_reason=None)
        choice = Choice(0, sequence, chat.request, chat.tokenizer)
        choice.resume(tokens[:sent])
        sequence.tokens.extend(tokens[sent:])
        text, thought, _ = by_kind(choice.read().events, 0)
        assert (thought, text) == ("a</think>b"[max(0, sent - 1) :], "c")


async def test_a_budget_counts_on_past_a_closer_that_is_only_quoted():
    chat = await Chat.of(HERMES).ask(thinking_token_budget=12)
    closer = chat.tokenizer.backend.token_to_id("</think>")
    assert chat.allowed_after(["<think>", *"a </think> b"]) == {closer}
    assert chat.allowed_after(["<think>", *"a `", "</think>", *"` and so"]) == {closer}
    assert len(chat.allowed_after(["<think>", *"0123456789 `"])) == chat.size
    assert len(chat.allowed_after("<think>0123456789ab")) == chat.size


@pytest.mark.parametrize(
    ("template", "enable_thinking", "may_think"),
    [
        (PLAIN, False, False),
        (PLAIN, None, False),
        (PLAIN, True, True),
        (QWEN, None, True),
        (QWEN, False, False),
    ],
)
async def test_json_starts_at_once_unless_the_model_thinks(template, enable_thinking, may_think):
    chat = Chat(tokenizer_for(template, reasoning_parser="qwen3"))
    await chat.ask(output=OK, enable_thinking=enable_thinking)
    assert chat.allowed_after([]) == ({*b"{<"} if may_think else {*b"{"})
