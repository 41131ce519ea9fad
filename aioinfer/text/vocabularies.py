"""Repairs the tokenizers that transformers loads with other tokens than their publisher's."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, decoders, pre_tokenizers
from tokenizers import Tokenizer as Backend

from aioinfer.checkpoint.files import read_start
from aioinfer.errors import ConfigError

TIKTOKEN_FILE = "tiktoken.model"
KIMI_CLASS = "TikTokenTokenizer"
"""The `tokenizer_class` of Kimi's checkpoints, which names the Python code that they ship."""

_KIMI_RESERVED_TOKENS = 256
_MISTRAL_TYPES = ("mistral", "ministral", "pixtral", "voxtral")

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(restriction: str = "", ending: str = "") -> str:
    upper = f"[{_UPPER}{restriction}]"
    lower = f"[{_LOWER}{restriction}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_TEKKEN_PATTERN = "|".join([_words(), r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])
_KIMI_PATTERN = "|".join(
    [
        r"\p{Han}+",
        _words(r"&&[^\p{Han}]", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        _SPACES,
    ]
)


def convert_kimi(path: Path, added: dict[str, Any]) -> Backend:
    """Build Kimi's tokenizer from its tiktoken.model.

    `added` is the `added_tokens_decoder` of tokenizer_config.json. Reserved tokens fill the gaps
    between its ids.
    """
    from transformers.convert_slow_tokenizer import TikTokenConverter

    try:
        lines = filter(None, map(bytes.split, read_start(path).splitlines()))
        ranks = {b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError:
        message = f"{path} is not a list of tokens in base64 and their ranks. Fix or replace it."
        raise ConfigError(message) from None
    converter: Any = TikTokenConverter(pattern=_KIMI_PATTERN)
    # The original loader needs the tiktoken package.
    converter.load_tiktoken_bpe = lambda _: ranks
    backend: Backend = converter.converted()
    end = max([len(ranks) + _KIMI_RESERVED_TOKENS, *(int(id) + 1 for id in added)])
    tokens = []
    for id in range(len(ranks), end):
        entry = added.get(str(id), {})
        content = entry.get("content", f"<|reserved_token_{id}|>")
        tokens.append(AddedToken(content, special=entry.get("special", True), normalized=False))
    backend.add_tokens(tokens)
    return backend


def restore_pattern(backend: Backend, model_type: str) -> None:
    """Give a Mistral or Kimi tokenizer its publisher's split pattern.

    Many tokenizer.json files were converted from tiktoken's format with GPT-4's pattern. They are
    recognized by their vocabulary, and not by the version in config.json, since a copy that is
    saved again keeps the wrong pattern.
    """
    if not isinstance(backend.decoder, decoders.ByteLevel):
        return
    if model_type.startswith(_MISTRAL_TYPES) and backend.token_to_id("[INST]") == 3:
        pattern = _TEKKEN_PATTERN
    elif model_type.startswith("kimi") and backend.token_to_id("<|im_middle|>") is not None:
        pattern = _KIMI_PATTERN
    else:
        return
    backend.pre_tokenizer = byte_level_splitter(pattern)


def byte_level_splitter(pattern: str) -> pre_tokenizers.PreTokenizer:
    """Return the pre-tokenizer of a vocabulary in tiktoken's format, with its split pattern."""
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def is_taken_for_sentencepiece(pretrained: Any) -> bool:
    """Whether a byte-level vocabulary was loaded as Llama 2's SentencePiece, which loses spaces.

    R1-Distill-Llama's tokenizer_config.json names that class.
    """
    if type(pretrained).__name__ != "LlamaTokenizer":
        return False
    find = pretrained.backend_tokenizer.token_to_id
    # SentencePiece writes a space as U+2581, and a byte-level vocabulary as U+0120.
    return find("\u2581") is None and find("\u0120") is not None
