"""A checkpoint's tokenizer. Every method blocks, and `encode` does so without the GIL."""

from functools import cached_property
from typing import TYPE_CHECKING

from tokenizers import Tokenizer as Backend

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class Tokenizer:
    def __init__(self, pretrained: "PreTrainedTokenizerFast") -> None:
        self.pretrained = pretrained
        self.backend: Backend = pretrained.backend_tokenizer
        # tokenizer.json may still hold the settings that it was trained with.
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        eos = pretrained.eos_token_id
        self.eos_ids = frozenset(() if eos is None else (eos,))

    @cached_property
    def longest_token(self) -> int:
        """In characters, which bounds the text that a number of tokens can hold."""
        return max(map(len, self.backend.get_vocab()))

    def encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=skip_special_tokens))
