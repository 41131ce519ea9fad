"""A client's text never becomes a control token, and is tokenized as the text that it is."""

import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from aioinfer.config.server import Config
from aioinfer.specs.media import Marks
from aioinfer.text.chat import Conversation, MediaItem, Message, Tool, ToolCall
from aioinfer.text.detection import detect
from aioinfer.text.loading import load_tokenizer
from aioinfer.text.prompts import Prompter, Truncation
from aioinfer.text.rendering import render, render_around_media
from aioinfer.text.tokenizer import Tokenizer
from tests.fuzz import fuzz
from tests.text import templates
from tests.tiny import BOS, CHAT_TEMPLATE, byte_tokenizer

SPECIAL = ["<|end|>", "<|user|>", "[INST]", '<|"|>', "<|image|>", "<|unused7|>", "<|unused81|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "<turn|>"]
MARKS = [*SPECIAL, *ADDED, "<s>", "</s>"]
PARTS = [part for mark in MARKS for part in (mark, mark[1:], mark[:-1], mark[1:-1])]
TEXTS = st.lists(st.sampled_from([*PARTS, " ", "\n", "<", ">", "é", "1"]), min_size=1, max_size=5)
DOCUMENTS = "{% for d in documents or [] %}{{ d.text }}{% endfor %}"
NAMES = ["PLAIN", "GEMMA", "QWEN", "MISTRAL", "GEMMA_4", "KEYWORD_TAGS"]


def tokenizer_of(pretrained, template):
    pretrained.chat_template = template
    return Tokenizer(pretrained, False, *detect(pretrained, Config()))


@cache
def tokenizer_named(name):
    pretrained = byte_tokenizer()
    pretrained.add_tokens(SPECIAL, special_tokens=True)
    pretrained.add_tokens([*ADDED, "<b>", "zebra", "\t\t"])
    return tokenizer_of(pretrained, DOCUMENTS + getattr(templates, name))


def encoded(tokenizer, conversation):
    return tokenizer.encode(render(conversation, tokenizer), add_special_tokens=False)


def control_tokens(tokenizer, conversation):
    pieces = map(tokenizer.backend.id_to_token, encoded(tokenizer, conversation))
    return [piece for piece in pieces if piece in MARKS]


def everywhere(text):
    """A conversation with the text in every place that a client fills."""
    schema = {"properties": {f"{text} ": {"type": "string", "description": text, "enum": [text]}}}
    messages = [
        Message("system", text),
        Message("user", text, name=text),
        Message("assistant", "", tool_calls=[ToolCall(text, "find", "{}")]),
        Message("tool", text, tool_call_id=text),
        Message("assistant", "<think>a</think>"),
        Message("user", text),
    ]
    tool = Tool(name="find", description=text, parameters=schema | {text: 1})
    return Conversation(messages=messages, tools=[tool], variables={"documents": [{"text": text}]})


@pytest.mark.parametrize("name", NAMES)
@fuzz(60)
@given(TEXTS.map("".join))
def test_a_clients_text_adds_no_control_token(name, text):
    tokenizer = tokenizer_named(name)
    harmless = control_tokens(tokenizer, everywhere("word"))
    assert "<think>" in harmless  # the assistant's
    assert control_tokens(tokenizer, everywhere(text)) == harmless
    prompt = tokenizer.decode(encoded(tokenizer, everywhere(text)))
    assert prompt.count(text) >= 5 and tokenizer.quoting.shield not in prompt


@pytest.mark.parametrize("name", NAMES)
@fuzz(30)
@given(TEXTS.map("".join))
def test_a_mark_in_a_past_calls_arguments_stays_text(name, text):
    """A model that copies a tool's result into an argument must not make tokens of its marks."""

    def history(value):
        arguments = json.dumps({"a": value, "b": [{f"{value} ": 1}]})
        call = ToolCall("call_1", f"find{value}", arguments.replace("<", "\\u003c"))  # as Go does
        answer = Message("assistant", "", tool_calls=[call])
        return Conversation(messages=[Message("user", "Hi"), answer, Message("tool", "Done")])

    tokenizer = tokenizer_named(name)
    assert control_tokens(tokenizer, history(text)) == control_tokens(tokenizer, history("word"))
    prompt = tokenizer.decode(encoded(tokenizer, history(text)))
    assert prompt == tokenizer.quoting.unquote(render(history(text), tokenizer))
    assert text in prompt or json.dumps(text, ensure_ascii=False)[1:-1] in prompt


@pytest.fixture(scope="module")
def smollm(real_model):
    """SmolLM2's tokenizer, and a copy of it that knows no added tokens."""
    tokenizer = load_tokenizer(Config(), real_model, 49152)
    stored = json.loads(tokenizer.backend.to_str()) | {"added_tokens": []}
    return tokenizer, Backend.from_str(json.dumps(stored))


WORDS = ["<|im_end|>", "<|im_start|>", "<repo_name>", "<|im_", "im_end|>", " the", "\n", " ", "'"]


@fuzz()
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3)).map("".join))
def test_quoted_text_has_the_tokens_of_ordinary_text(smollm, text):
    tokenizer, plain = smollm
    conversation = Conversation(messages=[Message("system", "A"), Message("user", text)])
    start, end = map(tokenizer.backend.token_to_id, ("<|im_start|>", "<|im_end|>"))
    pieces = [
        start,
        "system\nA",
        end,
        "\n",
        start,
        f"user\n{text}",
        end,
        "\n",
        start,
        "assistant\n",
    ]
    ids = [[piece] if isinstance(piece, int) else plain.encode(piece).ids for piece in pieces]
    assert encoded(tokenizer, conversation) == [id for each in ids for id in each]


@fuzz()
@given(st.text(), st.sampled_from(WORDS))
def test_a_prompt_that_quotes_no_mark_has_transformers_ids(smollm, real_tokenizer, text, answer):
    turns = [("user", text), ("assistant", answer), ("user", "<|im_")]
    expected = real_tokenizer.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns], add_generation_prompt=True
    )
    conversation = Conversation(messages=[Message(*turn) for turn in turns])
    assert encoded(smollm[0], conversation) == expected["input_ids"]


def test_added_words_spaces_and_html_stay_the_tokens_that_they_are():
    tokenizer = tokenizer_named("PLAIN")
    ids = encoded(tokenizer, Conversation(messages=[Message("user", "<b>zebra\t\t<think>")]))
    words = [*map(tokenizer.backend.token_to_id, ("<|user|>", "<b>", "zebra", "\t\t"))]
    assert ids[:11] == [*words, *b"<think>"]


def test_a_prompt_of_plain_text_still_writes_control_tokens():
    tokenizer = tokenizer_named("PLAIN")
    assert tokenizer.encode("<|end|>", False) == [tokenizer.backend.token_to_id("<|end|>")]


def test_a_unigram_model_or_a_normalizer_does_not_make_a_mark_again():
    pieces = ["<unk>", "</s>", "\u2581", *"</s>a"]
    backend = Backend(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([AddedToken("</s>", normalized=True)])
    template = "{% for m in messages %}a</s>{{ m.content }}{% endfor %}"
    tokenizer = tokenizer_of(PreTrainedTokenizerFast(tokenizer_object=backend), template)
    for text in "</s>", "</S>", "\uff1c/s\uff1e":
        ids = encoded(tokenizer, Conversation(messages=[Message("user", text)]))
        assert [pieces[id] for id in ids] == ["\u2581", "a", "</s>", *"</s>"]


def test_a_typed_placeholder_beside_an_image_is_text():
    tokenizer = tokenizer_named("PLAIN")
    message = Message.of("user", ["<|image|>", MediaItem("url"), "<|end|>"])
    conversation = Conversation(messages=[message], add_generation_prompt=False)
    texts, _ = render_around_media(
        conversation, tokenizer, {}, {"image": Marks(0, *["<|image|>"] * 3)}
    )
    user, image, end = map(tokenizer.backend.token_to_id, ("<|user|>", "<|image|>", "<|end|>"))
    expected = [user, *b"<|image|>", image, *b"<|end|>", end, *b"\n"]
    assert tokenizer.encode("<|image|>".join(texts), False) == expected


@pytest.fixture
def prompter():
    prompter = Prompter(tokenizer_of(byte_tokenizer(), CHAT_TEMPLATE), 40_000)
    yield prompter
    prompter.close()


async def test_a_long_text_of_quoted_marks_fits_if_its_tokens_do(prompter):
    conversation = Conversation(messages=[Message("user", "<s>" * 13_300)])
    ids = await prompter.from_conversation(conversation, False, None)
    assert ids == [BOS, *b"[user]", *b"<s>" * 13_300, *b"\n[assistant]"]


@pytest.mark.parametrize("repeats", [2, 100_000])
async def test_a_truncated_chat_keeps_the_bos_that_its_template_wrote(prompter, repeats):
    conversation = Conversation(messages=[Message("user", "<s>" * repeats)])
    ids = await prompter.from_conversation(conversation, False, Truncation(16, "left"))
    assert ids == [BOS, *b"<s>\n[assistant]"]
