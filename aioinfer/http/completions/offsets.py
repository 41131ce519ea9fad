"""Where each token starts in a completion's text, in characters."""

from collections.abc import Iterator, Sequence

from aioinfer.text.detokenizer import Detokenizer
from aioinfer.text.framing import Frame
from aioinfer.text.tokenizer import Tokenizer


class DecodedOffsets:
    """Finds each token's offset in the text that is decoded from the tokens.

    `before` holds the tokens that precede them, and `start` is the first token's offset.
    """

    def __init__(
        self, tokenizer: Tokenizer, before: Sequence[int], skip_special_tokens: bool, start: int
    ) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, before, skip_special_tokens)
        self._end = start
        self._held = b""
        """The bytes of tokens that have no text yet, because they end inside a character."""

    def feed(self, token: int) -> int:
        token_bytes = self._tokenizer.token_bytes(token)
        start = self._end
        # The token's first byte either continues the held bytes' last character or starts the next.
        if self._held:
            start += len((self._held + token_bytes[:1]).decode(errors="replace")) - 1
        if text := self._detokenizer.feed(token):
            self._end, self._held = self._end + len(text), b""
            if text.endswith(whole := token_bytes.decode(errors="replace")):
                return self._end - len(whole)
        elif token not in self._tokenizer.special_ids:
            self._held += token_bytes
        return start


def echo_offsets(tokenizer: Tokenizer, prompt: list[int], is_framed: bool) -> Iterator[int]:
    """Token offsets in the text of `Prompter.to_echoes`, where an added BOS takes no room."""
    frame, text = (Frame.of(tokenizer, 1) if is_framed else Frame(([], []))).found_in(prompt)
    before, after = frame.parts
    yield from [0] * len(before)
    yield from map(DecodedOffsets(tokenizer, (), False, 0).feed, text)
    if after:
        yield from [len(tokenizer.decode(text))] * len(after)


def encoded_offsets(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Iterator[int]:
    """Token offsets in the text as sent, which a normalizer or a BOS makes differ from theirs."""
    [encoding] = tokenizer.backend.encode_batch([text], add_special_tokens=add_special_tokens)
    covered = 0
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if end == 0:  # the tokenizer added this token, which stands for no text
            yield covered
            continue
        # Some tokenizers report a token's span without its leading spaces.
        token_bytes = tokenizer.token_bytes(token)
        spaces = " " * (len(token_bytes) - len(token_bytes.lstrip(b" ")))
        yield start - len(spaces) if text.endswith(spaces, covered, start) else start
        covered = end
