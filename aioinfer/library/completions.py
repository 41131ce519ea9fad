"""Turns a prompt's finished choices into vLLM's `RequestOutput`."""

from collections.abc import Sequence
from dataclasses import dataclass

from aioinfer.engine.request import Delta, Request
from aioinfer.library.outputs import CompletionOutput, Logprob, RequestOutput
from aioinfer.library.params import LoRARequest
from aioinfer.specs import messages
from aioinfer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class OutputWriter:
    request: Request
    tokenizer: Tokenizer
    lora: LoRARequest | None
    detokenize: bool

    def output(self, request_id: str, text: str | None, choices: list[Delta]) -> RequestOutput:
        """`choices` has one whole delta for each of a prompt's choices, in any order."""
        choices.sort(key=lambda delta: delta.index)
        first = choices[0]
        tokens = self.request.prompts[first.index // self.request.n]
        prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if self.request.sampling.prompt_logprobs is not None:
            scored = self._logprobs(tokens[1:], first.prompt_logprobs, is_top=True)
            prompt_logprobs = [None, *scored]
        return RequestOutput(
            request_id=request_id,
            prompt=text,
            prompt_token_ids=tokens,
            prompt_logprobs=prompt_logprobs,
            outputs=[self._completion(delta) for delta in choices],
            lora_request=self.lora,
            num_cached_tokens=first.cached_tokens,
        )

    def _completion(self, delta: Delta) -> CompletionOutput:
        sampling = self.request.sampling
        total = logprobs = None
        if sampling.logprobs is not None:
            total = sum(entry.logprob for entry in delta.logprobs)
            logprobs = self._logprobs(delta.tokens, delta.logprobs, not sampling.logprob_token_ids)
        return CompletionOutput(
            index=delta.index % self.request.n,
            text=self._text(delta) if self.detokenize else "",
            token_ids=delta.tokens,
            cumulative_logprob=total,
            logprobs=logprobs,
            finish_reason=delta.finish_reason,
            stop_reason=delta.stop_reason,
            lora_request=self.lora,
            weight_versions=delta.weight_versions,
        )

    def _text(self, delta: Delta) -> str:
        """Return the text as it was written, even if a parser has split it into its parts."""
        if delta.events is None:
            return delta.text
        request = self.request
        stop = delta.stop_reason
        has_stop_token = isinstance(stop, int) and not request.include_stop
        tokens = delta.tokens[:-1] if has_stop_token else delta.tokens
        text = self.tokenizer.decode(tokens, request.skip_special_tokens)
        if isinstance(stop, str):
            return text.rpartition(stop)[0] + (stop if request.include_stop else "")
        return text

    def _logprobs(
        self, tokens: Sequence[int], entries: Sequence[messages.Logprob], is_top: bool
    ) -> list[dict[int, Logprob]]:
        """`is_top` says that each entry's alternatives are the likeliest tokens, in order."""
        positions = []
        for token, entry in zip(tokens, entries, strict=True):
            position = {token: Logprob(entry.logprob, entry.rank, self._spelling(token))}
            listed = zip(entry.top_tokens, entry.top_logprobs, strict=True)
            for rank, (other, logprob) in enumerate(listed, 1):
                if other != token:
                    spelling = self._spelling(other)
                    position[other] = Logprob(logprob, rank if is_top else None, spelling)
            positions.append(position)
        return positions

    def _spelling(self, token: int) -> str | None:
        if not self.detokenize:
            return None
        return self.tokenizer.token_bytes(token).decode(errors="replace")
