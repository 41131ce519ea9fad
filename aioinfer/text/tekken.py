"""Reads Mistral's tekken.json, which holds a vocabulary and the version of the chat encoder."""

from pathlib import Path
from typing import Annotated, Any, Self

from msgspec import Meta, Struct
from tokenizers import AddedToken, decoders, models, processors
from tokenizers import Tokenizer as Backend

from aioinfer.checkpoint.files import convert, read_json
from aioinfer.text.vocabularies import byte_level_splitter

TEKKEN_FILE = "tekken.json"
ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
"""The special tokens that transformers knows by their role."""
VERSIONS = (3, 7, 11, 13, 15)
"""The versions of the encoder that we have a template for."""

_UNLISTED_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
"""The special tokens of a file that lists none, which is usual up to version 7."""


class _Config(Struct):
    pattern: str
    version: Annotated[str, Meta(pattern=r"^v\d{1,4}$")]
    default_vocab_size: int
    default_num_special_tokens: Annotated[int, Meta(ge=0, le=1 << 20)]


class _Token(Struct, gc=False):
    rank: int
    token_bytes: bytes


class _SpecialToken(Struct):
    rank: int
    token_str: str


class _Effort(Struct):
    values: list[str]
    default: str | None = None


class _ModelSettings(Struct):
    reasoning_effort: _Effort | None = None


class Tekken(Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_SpecialToken] | None = None
    model_settings_builder: _ModelSettings | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        return convert(read_json(path), cls, path)

    @property
    def version(self) -> int:
        return int(self.config.version.removeprefix("v"))

    @property
    def special_texts(self) -> list[str]:
        """The special tokens, which have the first ids."""
        named = dict(enumerate(_UNLISTED_SPECIAL_TOKENS))
        if self.special_tokens is not None:
            named = {token.rank: token.token_str for token in self.special_tokens}
        count = self.config.default_num_special_tokens
        return [named.get(id, f"<SPECIAL_{id}>") for id in range(count)]

    def backend(self) -> Backend:
        """Build the tokenizer. transformers' own adds no BOS, and may need mistral-common."""
        from transformers.convert_slow_tokenizer import TikTokenConverter

        special_ids = {text: id for id, text in enumerate(self.special_texts)}
        first_id = self.config.default_num_special_tokens
        used = self.vocab[: self.config.default_vocab_size - first_id]
        converter: Any = TikTokenConverter()
        converter.load_tiktoken_bpe = lambda _: {x.token_bytes: first_id + x.rank for x in used}
        vocab, merges = converter.extract_vocab_merges_from_model("")
        backend = Backend(models.BPE(vocab | special_ids, merges, ignore_merges=True))
        backend.pre_tokenizer = byte_level_splitter(self.config.pattern)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens([AddedToken(text, normalized=False) for text in special_ids])
        bos = ROLES["bos_token"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A",
            pair=f"{bos} $A {bos}:1 $B:1",
            special_tokens=[(bos, special_ids[bos])],
        )
        return backend
