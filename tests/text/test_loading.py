"""Tokenizers and chat templates, from files as people save them."""

import json
import sys
from base64 import b64encode
from pathlib import Path

import pytest

from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.text.loading import load_tokenizer
from tests.tiny import BOS, VOCAB_SIZE, byte_tokenizer

TEMPLATE = "{% for m in messages %}\n\u00ab{{ m.content }}\n{% break %}\n{% endfor %}\n"


@pytest.fixture
def folder(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    return tmp_path


def load(folder, vocab_size=VOCAB_SIZE, **settings):
    return load_tokenizer(Config(model=str(folder), **settings), folder, vocab_size)


def chat(tokenizer):
    messages = [{"role": "user", "content": "Hi"}]
    return tokenizer.pretrained.apply_chat_template(messages, tokenize=False)


def test_the_real_tokenizer_is_that_of_transformers(real_model, real_tokenizer):
    loaded = load(real_model, 49152)
    assert type(loaded.pretrained) is type(real_tokenizer)
    assert loaded.backend.to_str() == real_tokenizer.backend_tokenizer.to_str()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(folder, encoding):
    (folder / "config.json").write_text('{"model_type": "llama"}')
    for path in folder.iterdir():
        path.write_text(path.read_text(), encoding, newline="\r\n")
    tokenizer = load(folder)
    assert tokenizer.backend.encode("Hi").ids == [BOS, *b"Hi"]
    assert chat(tokenizer) == "<s>[user]Hi\n"


@pytest.mark.parametrize("name", ["tokenizer_config.json", "tokenizer.json"])
def test_a_real_tokenizer_with_one_file_from_windows(real_model, real_tokenizer, tmp_path, name):
    for path in Path(real_model).glob("*.json"):
        encoding = "utf-8-sig" if path.name == name else "utf-8"
        (tmp_path / path.name).write_text(path.read_text(), encoding)
    loaded = load(tmp_path, 49152)
    messages = [{"role": "user", "content": " Caf\u00e9 12345\n\n<|endoftext|> a"}]
    expected = real_tokenizer.apply_chat_template(messages).input_ids
    assert loaded.pretrained.apply_chat_template(messages).input_ids == expected
    assert loaded.eos_ids == {real_tokenizer.eos_token_id}


def test_files_from_windows_keep_added_tokens_and_named_templates(folder):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {VOCAB_SIZE: {"content": "<new>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), "utf-16")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/rag.jinja").write_text("{{ 1 }}", "utf-8-sig")
    tokenizer = load(folder, VOCAB_SIZE + 1)
    assert tokenizer.encode("<new>", add_special_tokens=False) == [VOCAB_SIZE]
    assert tokenizer.pretrained.chat_template["rag"] == "{{ 1 }}"


def test_files_from_windows_that_leave_the_special_tokens_to_the_class(folder):
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    (folder / "tokenizer_config.json").write_text("{}")
    expected = load(folder).pretrained.special_tokens_map
    (folder / "tokenizer_config.json").write_text("{}", "utf-8-sig")
    assert load(folder).pretrained.special_tokens_map == expected != {}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b'{"model": ', "tokenizer.json is not valid JSON"),
        ("added_tokens.json", b"{", "added_tokens.json is not valid JSON"),
        ("tokenizer.json", b"version https://git-lfs", "tokenizer.json is a Git LFS pointer"),
        ("chat_template.jinja", b"\n\xe9", "chat_template.jinja, line 2: this is not UTF-8"),
        ("chat_template.jinja", b"a\n{% if %}", "default chat template in .*, line 2: "),
    ],
)
def test_a_broken_file_is_named(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_template_file_replaces_a_broken_one(folder, encoding):
    (folder / "chat_template.jinja").write_text("{% if %}")
    (folder / "mine").write_text(TEMPLATE, encoding, newline="\r\n")
    assert chat(load(folder, chat_template=str(folder / "mine"))) == "\u00abHi\n"


def test_a_literal_template_and_one_in_json(folder):
    (folder / "mine.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    for given in (TEMPLATE, "{#" + "long" * 2000 + "#}" + TEMPLATE, str(folder / "mine.json")):
        assert chat(load(folder, chat_template=given)) == "\u00abHi\n"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("absent.jinja", "--chat-template .*absent.jinja cannot be read: No such file"),
        (".", "Is a directory"),
        ("empty", "empty is not a template"),
        ("broken", "broken, line 3: No filter named 'nope'"),
        ("\n{{ a ", "given as --chat-template, line 2: unexpected end"),
    ],
)
def test_a_template_that_cannot_work(folder, monkeypatch, given, message):
    monkeypatch.chdir(folder)
    (folder / "empty").touch()
    (folder / "broken").write_bytes(b"a\r\nb\r\n{{ c | nope }}")
    with pytest.raises(ConfigError, match=message):
        load(folder, chat_template=given)


def test_ids_past_the_vocabulary(folder, caplog):
    load(folder, VOCAB_SIZE)
    assert "past the model" not in caplog.text
    load(folder, VOCAB_SIZE - 1)
    assert "1 added token(s) past the model's 258, starting with '<pad>'" in caplog.text
    with pytest.raises(ConfigError, match="has 256 tokens and the model only 100"):
        load(folder, 100)


def test_only_dummy_weights_do_without_a_tokenizer(tmp_path):
    assert chat(load(tmp_path, load_format="dummy", chat_template=TEMPLATE)) == "\u00abHi\n"
    for settings in ({}, {"load_format": "dummy", "tokenizer": str(tmp_path)}):
        with pytest.raises(ConfigError, match="has no tokenizer"):
            load(tmp_path, **settings)


@pytest.fixture
def sentencepiece_only(tmp_path):
    import sentencepiece

    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the sea is the sea", "these seas see the east"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=20,
            minloglevel=2,
        )
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))


def test_a_tokenizer_that_is_only_sentencepieces(sentencepiece_only, tmp_path):
    ours = load(tmp_path).backend.encode("the east sea", add_special_tokens=False)
    assert ours.ids == sentencepiece_only.encode("the east sea")


@pytest.mark.usefixtures("sentencepiece_only")
def test_the_package_that_it_needs_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    monkeypatch.setitem(sys.modules, "google.protobuf", None)
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e")  # as unreadable as it then is
    with pytest.raises(ConfigError, match="`pip install sentencepiece protobuf`"):
        load(tmp_path)


def test_a_tokenizer_that_is_only_tekkens(tmp_path):
    words = [bytes([byte]) for byte in range(256)] + [b"Hi"]
    marks = ["<unk>", "<s>", "</s>", "<pad>"]
    tekken = {
        "config": {"pattern": r"\w+|\W", "version": "v7"}
        | {"default_vocab_size": 261, "default_num_special_tokens": 4},
        "vocab": [{"rank": n, "token_bytes": b64encode(x).decode()} for n, x in enumerate(words)],
        "special_tokens": [
            {"rank": n, "token_str": mark, "is_control": True} for n, mark in enumerate(marks)
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    backend = load(tmp_path, 261).backend
    assert backend.encode("Hi!", add_special_tokens=False).ids == [4 + 256, 4 + ord("!")]


def test_a_processors_template(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert chat(load(folder)) == "\u00abHi\n"
