"""Vocabularies that transformers alone reads wrongly, against tiktoken and `tokenizers`."""

import json
import sys
from base64 import b64encode

import pytest
import tiktoken
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, LlamaTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from aioinfer.config.server import Config
from aioinfer.errors import ConfigError
from aioinfer.text.loading import load_tokenizer

TEXT = "I don't know, WE'LL see: camelCase HTTPServer 12345 a/b.\n/c 你好world  'The' é\n\n  x"
UPPER, LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
NO_HAN, ENDING = r"&&[^\p{Han}]", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI = (
    rf"[\p{{Han}}]+|{LEAD}[{UPPER}{NO_HAN}]*[{LOWER}{NO_HAN}]+{ENDING}"
    rf"|{LEAD}[{UPPER}{NO_HAN}]+[{LOWER}{NO_HAN}]*{ENDING}"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
)
TEKKEN = (
    rf"{LEAD}[{UPPER}]*[{LOWER}]+|{LEAD}[{UPPER}]+[{LOWER}]*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)


def ranks_from(first):
    """Every short run of the text is a token, so that the ids show where the pattern splits."""
    data = TEXT.encode()
    runs = [data[at : at + size] for size in range(2, 12) for at in range(len(data))]
    words = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *runs])
    return {word: rank for rank, word in enumerate(words, first)}


def by_tiktoken(pattern, ranks):
    encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return encoding.encode(TEXT)


def converted(ranks):
    """As transformers converts tiktoken's format when it is told no pattern."""
    converter = TikTokenConverter()
    converter.load_tiktoken_bpe = lambda _: ranks
    return converter.converted()


def load(folder, model_type, settings, **flags):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(Config(**flags), folder, 2048)


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("model_type", ["kimi_k2", "kimi_k25", "deepseek_v3"])
def test_kimis_tiktoken_model_needs_no_code(tmp_path, monkeypatch, model_type, trust):
    ranks = ranks_from(0)
    expected, first = by_tiktoken(KIMI, ranks), len(ranks)
    lines = [f"{b64encode(word).decode()} {rank}\r\n" for word, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    added = {0: ("[BOS]", True), 1: ("[EOS]", True), 11: ("<|call|>", False), 255: ("[PAD]", True)}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "added_tokens_decoder": {
            first + n: {"content": text, "special": special} for n, (text, special) in added.items()
        },
    }
    monkeypatch.setitem(sys.modules, "tiktoken.load", None)
    tokenizer = load(tmp_path, model_type, settings, trust_remote_code=trust)
    assert tokenizer.encode(TEXT, True) == expected != converted(ranks).encode(TEXT).ids
    assert tokenizer.decode(expected) == TEXT
    assert tokenizer.encode("<|call|>[PAD]", True) == [first + 11, first + 255]
    assert tokenizer.eos_ids == {first + 1} and first + 11 not in tokenizer.special_ids
    assert tokenizer.pretrained.chat_template


def test_a_broken_tiktoken_model_is_named(tmp_path):
    (tmp_path / "tiktoken.model").write_text("IQ== 0\nIg=")
    with pytest.raises(ConfigError, match=r"tiktoken\.model is not a list of tokens"):
        load(tmp_path, "kimi_k2", {"tokenizer_class": "TikTokenTokenizer"})


@pytest.mark.parametrize(
    ("model_type", "pattern"), [("mistral3", TEKKEN), ("kimi_k25", KIMI), ("llama", None)]
)
def test_a_tokenizer_json_with_gpt_4s_pattern_gets_its_own(tmp_path, model_type, pattern):
    marks = ["<unk>", "<s>", "<|im_middle|>", "[INST]"]
    ranks = ranks_from(len(marks))
    backend = converted({mark.encode(): id for id, mark in enumerate(marks)} | ranks)
    backend.add_special_tokens(marks)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load(tmp_path, model_type, {"tokenizer_class": "PreTrainedTokenizerFast"})
    stored = backend.encode(TEXT).ids
    assert tokenizer.encode(TEXT, False) == (by_tiktoken(pattern, ranks) if pattern else stored)
    assert (tokenizer.encode(TEXT, False) == stored) == (pattern is None)


@pytest.mark.parametrize("as_in_5_17", [False, True])
def test_a_byte_level_vocabulary_under_llama_2s_class(tmp_path, monkeypatch, as_in_5_17):
    converted(ranks_from(0)).save(str(tmp_path / "tokenizer.json"))
    if as_in_5_17:  # which believes the class's name
        by_name = LlamaTokenizer.from_pretrained
        monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda path, **_: by_name(path))
    tokenizer = load(tmp_path, "llama", {"tokenizer_class": "LlamaTokenizerFast"})
    ids = tokenizer.encode(TEXT, False)
    assert ids == Backend.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    assert tokenizer.decode(ids) == TEXT
