"""`echo` and `text_offset`, with each kind of tokenizer."""

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from aioinfer.http.completions.offsets import DecodedOffsets, encoded_offsets
from aioinfer.text.tokenizer import Tokenizer
from tests.tiny import BOS

TEXT = "one two  one<s>two é one"


def trained(kind):
    backend = Backend(models.BPE())
    bos = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    if kind == "sentencepiece":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        backend.post_processor = bos
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), bos])
    backend.normalizer = normalizers.NFC()
    backend.train_from_iterator(
        [TEXT], trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False)
    )
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))


def cut(text, offsets):
    return [text[start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=True)]


@pytest.mark.parametrize("kind", ["sentencepiece", "trimmed bytes"])
@pytest.mark.parametrize("accent", ["é", "e\u0301"], ids=["composed", "decomposed"])
def test_offsets_cut_the_sent_text_into_its_tokens(kind, accent):
    text = TEXT.replace("é", accent)
    offsets = list(encoded_offsets(trained(kind), text, add_special_tokens=True))
    assert cut(text, offsets) == [
        "",
        "one",
        " two",
        " ",
        " one",
        "<s>",
        "two",
        f" {accent}",
        " one",
    ]


@pytest.mark.parametrize("kind", ["sentencepiece", "trimmed bytes"])
def test_offsets_cut_decoded_text_into_its_tokens(kind):
    tokenizer = trained(kind)
    tokens = tokenizer.encode("one two é", add_special_tokens=False)
    offsets = list(map(DecodedOffsets(tokenizer, (), False, 0).feed, tokens))
    assert cut(tokenizer.decode(tokens), offsets) == ["one", " two", " é"]


def test_an_echo_is_the_prompt_as_it_was_sent(real, real_tokenizer):
    text = "<|im_start|>user\nHi"
    for prompt in text, real_tokenizer(text).input_ids:
        [choice] = real.complete(prompt, echo=True, logprobs=0, max_tokens=1)["choices"]
        assert choice["text"].startswith(text)
        assert choice["logprobs"]["text_offset"] == [0, 12, 16, 17, 19]


def test_a_token_after_a_broken_character_is_still_pointed_at(server):
    [choice] = server.complete(
        [BOS, 0xE2, 97, 0x80, 0xFF, 98, 0xC3, 0xA9], echo=True, logprobs=0, max_tokens=0
    )["choices"]
    assert choice["text"] == "<s>\ufffda\ufffd\ufffdbé"
    assert choice["logprobs"]["text_offset"] == [0, 3, 4, 5, 6, 7, 8, 8]
