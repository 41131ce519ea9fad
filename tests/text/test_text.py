import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models
from transformers import PreTrainedTokenizerFast

from aioinfer.text.detokenizer import Detokenizer
from aioinfer.text.stops import StopFinder
from aioinfer.text.tokenizer import Tokenizer
from tests.fuzz import fuzz
from tests.tiny import BOS, EOS, byte_tokenizer

BYTES = Tokenizer(byte_tokenizer())


def detokenize(tokenizer, before, tokens, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, before, skip_special_tokens)
    return [*map(detokenizer.feed, tokens), detokenizer.flush()]


@pytest.fixture(scope="module")
def pieces():
    """Llama 2's kind: spaces belong to words, and unknown characters fall back to bytes."""
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁one", "▁two"]
    backend = Backend(models.BPE({word: id for id, word in enumerate(words)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))


@fuzz()
@given(st.text(min_size=1), st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_any_text_comes_back_whole(prompt, text):
    assert "".join(detokenize(BYTES, list(prompt.encode()), text.encode())) == text


def test_a_character_is_held_until_it_is_whole():
    assert detokenize(BYTES, [BOS], "a😀".encode() + b"\xf0") == ["a", "", "", "", "😀", "", ""]


def test_a_prompt_that_ends_inside_a_character_is_not_repeated():
    assert "".join(detokenize(BYTES, list(b"abc\xf0\x9f"), b"xy")) == "xy"


def test_special_tokens_are_skipped_unless_asked_for():
    assert "".join(detokenize(BYTES, [BOS], [65, EOS, 66])) == "AB"
    assert "".join(detokenize(BYTES, [BOS], [65, EOS, 66], False)) == "A</s>B"


def test_endless_invalid_bytes_are_not_held_for_ever():
    assert "".join(detokenize(BYTES, [BOS], [0xFF] * 100)[:-1]) == "\ufffd" * 96


def test_the_first_word_keeps_its_space(pieces):
    assert detokenize(pieces, [256], [257, 256]) == [" two", " one", ""]
    assert detokenize(pieces, list("日本".encode()), [257]) == [" two", ""]


def test_invalid_fallback_bytes_do_not_end_a_stream(pieces):
    text = "".join(detokenize(pieces, [256], [*"é".encode(), 0xFF, 257, 256]))
    assert text.startswith("é") and text.endswith(" two one")


@fuzz(500)
@given(
    st.lists(st.text("ab", max_size=4)),
    st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
    st.booleans(),
)
def test_stops_do_not_depend_on_how_text_is_cut(parts, stops, include):
    text = expected = "".join(parts)
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include else end - max(map(len, found))]
            break
    finder, output = StopFinder(stops, include), ""
    for part in parts:
        output += finder.feed(part)
        if finder.found:
            break
        assert any(stop.startswith(finder.held) for stop in stops)
    assert output + finder.held == expected


def test_a_long_stop_is_found_after_a_longer_run_of_its_first_character():
    finder = StopFinder(["-" * 1023 + "x", *(f"-{n:01023}" for n in range(63))], include=False)
    assert "".join(finder.feed("---") for _ in range(1000)) == "-" * (3000 - 1023)
    assert (finder.feed("xy"), finder.found) == ("", "-" * 1023 + "x")
