"""Turns one sequence's new tokens into text, when its reader asks for it."""

from aioinfer.engine.request import Delta, Request
from aioinfer.engine.sequence import Sequence
from aioinfer.text.detokenizer import Detokenizer
from aioinfer.text.stops import StopFinder
from aioinfer.text.tokenizer import Tokenizer


class Choice:
    """`first` is the first sequence of the same prompt, which scores it for all."""

    def __init__(
        self,
        index: int,
        sequence: Sequence,
        first: Sequence,
        request: Request,
        tokenizer: Tokenizer,
    ) -> None:
        self.sequence = sequence
        self._first = first
        self.delivered = 0
        self._index = index
        self._request = request
        self._detokenizer = Detokenizer(tokenizer, sequence.tokens, request.skip_special_tokens)
        self._stops = StopFinder(request.stop, request.include_stop) if request.stop else None

    def read(self) -> Delta:
        sequence, stops = self.sequence, self._stops
        tokens = sequence.tokens[sequence.prompt_length + self.delivered :].tolist()
        delta = Delta(self._index, "", tokens, self.delivered == 0, sequence.finish_reason)
        spoken = tokens
        if delta.finish_reason == "stop":
            if tokens[-1] in self._request.stop_token_ids:
                delta.stop_reason = tokens[-1]
            if not self._request.include_stop:
                spoken = tokens[:-1]

        if stops is None:
            delta.text = "".join(map(self._detokenizer.feed, spoken))
            if delta.finish_reason:
                delta.text += self._detokenizer.flush()
        else:
            self._read_until_stop(delta, spoken, stops)
        if self._request.sampling.logprobs is not None:
            start = sequence.prompt_length + self.delivered
            delta.scores = [sequence.scores.pop(start + n) for n in range(len(delta.tokens))]
        if delta.is_first and self._request.sampling.prompt_logprobs is not None:
            delta.prompt_scores = [self._first.scores[n] for n in range(1, sequence.prompt_length)]
        self.delivered += len(delta.tokens)
        return delta

    def _read_until_stop(self, delta: Delta, spoken: list[int], stops: StopFinder) -> None:
        """Token by token, so that the result does not depend on how many had piled up."""
        for count, token in enumerate(spoken, 1):
            text = self._detokenizer.feed(token)
            if self.delivered + count <= self._request.sampling.min_tokens:
                delta.text += text
                continue
            delta.text += stops.feed(text)
            if stops.found:
                delta.tokens = delta.tokens[:count]
                break
        else:
            if delta.finish_reason:
                delta.text += stops.feed(self._detokenizer.flush()) + stops.held
        if stops.found:
            delta.finish_reason, delta.stop_reason = "stop", stops.found
