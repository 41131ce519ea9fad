"""Incremental detokenization: turns each new token into text, in whole characters."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from aioinfer.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 8
MAX_HELD_TOKENS = 32
"""DecodeStream decodes all held tokens again for each new one, so their number is bounded."""
_REPLACEMENT_CHARACTER = "\ufffd"


class Detokenizer:
    __slots__ = ("_held", "_skipped", "_stream", "_tokenizer")

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: Sequence[int],
        skip_special_tokens: bool,
        keep_markers: bool = False,
    ) -> None:
        """`before` is the prompt. `keep_markers` keeps the special tokens that a parser needs."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if keep_markers:
            self._skipped -= tokenizer.marker_ids
        self._held: list[int] = []
        self._stream = self._stream_after(before)

    def feed(self, token: int) -> str:
        """Return the token's text, or "" while the token ends inside a character."""
        if token in self._skipped:
            return ""
        tokenizer = self._tokenizer
        if not self._held and (piece := tokenizer.pieces.get(token)):
            return piece
        try:
            text: str | None = self._stream.step(tokenizer.backend, token)
        except Exception:  # tokenizers raises this if invalid bytes change the earlier text
            self._held.append(token)
            return self._restart()
        if text is not None:
            if tokenizer.has_fixed_pieces and not self._held and _REPLACEMENT_CHARACTER not in text:
                tokenizer.pieces[token] = tokenizer.decode([token])
            self._held.clear()
            return text
        self._held.append(token)
        return self._restart() if len(self._held) == MAX_HELD_TOKENS else ""

    def flush(self) -> str:
        """Return the text of the held tokens, without a last character that is incomplete."""
        return self._restart().rstrip(_REPLACEMENT_CHARACTER) if self._held else ""

    def _restart(self) -> str:
        text = self._tokenizer.decode(self._held)
        self._stream = self._stream_after(self._held)
        self._held.clear()
        return text

    def _stream_after(self, tokens: Sequence[int]) -> DecodeStream:
        """Start a stream with the last of `tokens` as its context.

        SentencePiece drops a leading space unless some text precedes it. The context has to end in
        a whole character, or the stream would emit all of it again.
        """
        recent = [token for token in tokens[-_CONTEXT_TOKENS:] if token not in self._skipped]
        for start in reversed(range(len(recent))):
            text = self._tokenizer.decode(recent[start:])
            if text and not text.endswith(_REPLACEMENT_CHARACTER):
                return DecodeStream(recent[start:])
        return DecodeStream()
