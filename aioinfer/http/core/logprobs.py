"""Logprobs in three formats: chat completions', text completions' and vLLM's `prompt_logprobs`."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from aioinfer.api.options import Options, or_default
from aioinfer.app.assembly import Model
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
        self._lists_sampled_token = bool(options.logprob_token_ids)
        self._as_ids = or_default(
            options.return_tokens_as_token_ids, model.config.return_tokens_as_token_ids
        )

    def chat(self, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> ChatLogprobs:
        token_bytes = self._tokenizer.token_bytes
        return ChatLogprobs(
            [
                TokenLogprob(
                    self._name(token),
                    entry.logprob,
                    list(token_bytes(token)),
                    [
                        Alternative(self._name(other), logprob, list(token_bytes(other)))
                        for other, logprob in self._chat_alternatives(token, entry)
                    ],
                )
                for token, entry in zip(tokens, logprobs, strict=True)
            ]
        )

    def extend_text(
        self,
        into: TextLogprobs,
        tokens: Sequence[int],
        logprobs: Sequence[Logprob | None],
        offsets: Iterable[int],
        count: int,
    ) -> None:
        """Append tokens to `into`, each with its `count` likeliest alternatives and itself."""
        into.text_offset += offsets
        for token, entry in zip(tokens, logprobs, strict=True):
            top: dict[str, float] | None = None
            if entry is not None:
                top = {}
                for other, logprob in (*_alternatives(entry, count), (token, entry.logprob)):
                    top.setdefault(self._name(other), logprob)
            into.tokens.append(self._name(token))
            into.token_logprobs.append(None if entry is None else entry.logprob)
            into.top_logprobs.append(top)

    def prompt(
        self, tokens: Sequence[int], logprobs: Sequence[Logprob], count: int
    ) -> PromptLogprobs:
        entries: PromptLogprobs = [None]  # nothing predicts the first token
        for token, entry in zip(tokens[1:], logprobs, strict=True):
            ranked = {token: RankedLogprob(entry.logprob, entry.rank, self._name(token))}
            for rank, (other, logprob) in enumerate(_alternatives(entry, count), 1):
                ranked.setdefault(other, RankedLogprob(logprob, rank, self._name(other)))
            entries.append(ranked)
        return entries

    def _chat_alternatives(self, token: int, entry: Logprob) -> Iterable[tuple[int, float]]:
        """As in vLLM, the sampled token comes before the tokens of `logprob_token_ids`."""
        if self._lists_sampled_token:
            return ({token: entry.logprob} | dict(_alternatives(entry))).items()
        return _alternatives(entry)

    def _name(self, token: int) -> str:
        """A token's text.

        As in OpenAI's API, a part of a character is written as escaped bytes, so that two such
        tokens do not get the same name.
        """
        if self._as_ids:
            return f"token_id:{token}"
        token_bytes = self._tokenizer.token_bytes(token)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def _alternatives(entry: Logprob, count: int = -1) -> Iterable[tuple[int, float]]:
    """The first `count` alternatives with their logprobs, or all of them for -1."""
    tokens = entry.top_tokens if count == -1 else entry.top_tokens[:count]
    return zip(tokens, entry.top_logprobs, strict=False)
