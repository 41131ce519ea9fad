"""A checkpoint's tokenizer. Every method blocks, and `encode` does so without the GIL."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

from tokenizers import Tokenizer as Backend
from tokenizers import decoders

from aioinfer.text.capabilities import TemplateCapabilities
from aioinfer.text.formats import CALL, HERMES, RETURN, Formats
from aioinfer.text.quoting import Quoting

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# A byte-level vocabulary writes printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256)
}


class Tokenizer:
    def __init__(
        self,
        pretrained: "PreTrainedTokenizerFast",
        adds_eos: bool = False,
        formats: Formats | None = None,
        capabilities: TemplateCapabilities | None = None,
    ) -> None:
        self.pretrained = pretrained
        self.formats = formats or Formats(HERMES, None)
        self.capabilities = capabilities or TemplateCapabilities()
        self.adds_eos = adds_eos
        """tokenizer_config.json's `add_eos_token`, which embedders need and transformers drops."""
        self.backend: Backend = pretrained.backend_tokenizer
        # tokenizer.json may still hold the settings that it was trained with.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.quoting = Quoting(self.backend, str(pretrained.chat_template))
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        has_mark = self.formats.has_mark
        self.marker_ids = frozenset(id for id in self.special_ids if has_mark(added[id].content))
        """The special tokens that a reply's parser has to see."""
        self._spellings = {id: token.content.encode() for id, token in added.items()}
        self._is_byte_level = "ByteLevel" in repr(self.backend.decoder)
        self.has_fixed_pieces = isinstance(self.backend.decoder, decoders.ByteLevel)
        """Whether a token of whole characters decodes to the same text in every context."""
        self.pieces: dict[int, str] = {}
        """The detokenizers' shared cache of each token's text, if `has_fixed_pieces`."""
        # The first generation configs of gpt-oss did not end a reply after a call.
        ends = (CALL, RETURN) if self.formats.has_channels else ()
        eos_ids = (pretrained.eos_token_id, *map(self.backend.token_to_id, ends))
        self.eos_ids = frozenset(id for id in eos_ids if id is not None)

    @cached_property
    def longest_token(self) -> int:
        """The longest token's length in characters, which bounds the text in N tokens."""
        return max(map(len, self.backend.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.encode_all([text], add_special_tokens)[0]

    def encode_all(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """A mark that `quoting` has shielded is tokenized as text."""
        has_shield = any(self.quoting.shield in text for text in texts)
        backend = self.quoting.backend if has_shield else self.backend
        encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def token_bytes(self, token: int) -> bytes:
        """The bytes that the token adds to a text, which may be only part of a character."""
        if (spelling := self._spellings.get(token)) is None:
            spelling = self._spellings[token] = self._spell(self.backend.id_to_token(token) or "")
        return spelling

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=skip_special_tokens))

    def _spell(self, piece: str) -> bytes:
        if self._is_byte_level and _BYTE_OF.keys() >= set(piece):
            return bytes(map(_BYTE_OF.__getitem__, piece))
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()
