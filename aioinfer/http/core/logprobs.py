"""Log-probabilities in the three shapes that clients know: chat's, text completion's and vLLM's."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from aioinfer.app.assembly import Model
from aioinfer.http.core.options import Options, given
from aioinfer.specs.messages import Logprob


class Alternative(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative, gc=False):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class TextLogprobs(Struct):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []
    text_offset: list[int] = []


class RankedLogprob(Struct, gc=False):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


class LogprobWriter:
    def __init__(self, model: Model, options: Options) -> None:
        self._tokenizer = model.tokenizer
        self._as_ids = given(
            options.return_tokens_as_token_ids, model.config.return_tokens_as_token_ids
        )

    def chat(self, tokens: Sequence[int], scores: Sequence[Logprob]) -> ChatLogprobs:
        spell = self._tokenizer.token_bytes
        return ChatLogprobs(
            [
                TokenLogprob(
                    self._name(token),
                    score.logprob,
                    list(spell(token)),
                    [
                        Alternative(self._name(other), logprob, list(spell(other)))
                        for other, logprob in zip(score.top_tokens, score.top_logprobs, strict=True)
                    ],
                )
                for token, score in zip(tokens, scores, strict=True)
            ]
        )

    def extend_text(
        self,
        into: TextLogprobs,
        tokens: Sequence[int],
        scores: Sequence[Logprob | None],
        offsets: Iterable[int],
        count: int,
    ) -> None:
        """List `count` alternatives, and the token itself."""
        into.text_offset += offsets
        for token, score in zip(tokens, scores, strict=True):
            top: dict[str, float] | None = None
            if score is not None:
                top = {}
                listed = zip(score.top_tokens[:count], score.top_logprobs, strict=False)
                for other, logprob in (*listed, (token, score.logprob)):
                    top.setdefault(self._name(other), logprob)
            into.tokens.append(self._name(token))
            into.token_logprobs.append(None if score is None else score.logprob)
            into.top_logprobs.append(top)

    def prompt(
        self, tokens: Sequence[int], scores: Sequence[Logprob], count: int
    ) -> PromptLogprobs:
        entries: PromptLogprobs = [None]  # nothing predicts the first token
        for token, score in zip(tokens[1:], scores, strict=True):
            entry = {token: RankedLogprob(score.logprob, score.rank, self._name(token))}
            listed = zip(score.top_tokens[:count], score.top_logprobs, strict=False)
            for rank, (other, logprob) in enumerate(listed, 1):
                entry.setdefault(other, RankedLogprob(logprob, rank, self._name(other)))
            entries.append(entry)
        return entries

    def _name(self, token: int) -> str:
        """Parts of characters are spelt as OpenAI spells them, which keeps them apart."""
        if self._as_ids:
            return f"token_id:{token}"
        spelling = self._tokenizer.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
