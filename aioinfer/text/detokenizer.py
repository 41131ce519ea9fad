"""Tokens to text, one token at a time, in whole characters."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from aioinfer.text.tokenizer import Tokenizer

_CONTEXT = 8  # tokens
_MAX_HELD = 32  # the stream decodes all that it holds again for each token
_BROKEN = "\ufffd"


class Detokenizer:
    __slots__ = ("_held", "_skipped", "_stream", "_tokenizer")

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: Sequence[int],
        skip_special_tokens: bool,
        keep_markers: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if keep_markers:
            self._skipped -= tokenizer.marker_ids
        self._held: list[int] = []
        self._stream = self._stream_after(before)

    def feed(self, token: int) -> str:
        if token in self._skipped:
            return ""
        tokenizer = self._tokenizer
        if not self._held and (piece := tokenizer.pieces.get(token)):
            return piece
        try:
            text: str | None = self._stream.step(tokenizer.backend, token)
        except Exception:  # untyped, when invalid bytes change how earlier ones are decoded
            self._held.append(token)
            return self._restart()
        if text is not None:
            if tokenizer.has_fixed_pieces and not self._held and _BROKEN not in text:
                tokenizer.pieces[token] = tokenizer.decode([token])
            self._held.clear()
            return text
        self._held.append(token)
        return self._restart() if len(self._held) == _MAX_HELD else ""

    def flush(self) -> str:
        """What is still held, less a character that never came whole."""
        return self._restart().rstrip(_BROKEN) if self._held else ""

    def _restart(self) -> str:
        text = self._tokenizer.decode(self._held)
        self._stream = self._stream_after(self._held)
        self._held.clear()
        return text

    def _stream_after(self, tokens: Sequence[int]) -> DecodeStream:
        """SentencePiece drops a leading space unless some text precedes it.

        That text has to end in a whole character, or the stream would repeat all of it.
        """
        recent = [token for token in tokens[-_CONTEXT:] if token not in self._skipped]
        for start in reversed(range(len(recent))):
            text = self._tokenizer.decode(recent[start:])
            if text and not text.endswith(_BROKEN):
                return DecodeStream(recent[start:])
        return DecodeStream()
