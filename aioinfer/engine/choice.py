"""The output side of one sequence: detokenization, stop strings and parsing, done when read."""

import logging

from aioinfer.engine.request import Delta, Request
from aioinfer.engine.sequence import Sequence
from aioinfer.text.detokenizer import Detokenizer
from aioinfer.text.events import Text
from aioinfer.text.stops import StopFinder
from aioinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Choice:
    def __init__(
        self, index: int, sequence: Sequence, request: Request, tokenizer: Tokenizer
    ) -> None:
        self.sequence = sequence
        self.num_delivered = 0
        """Output tokens that the reader has been given."""
        self.num_reasoning_tokens = 0
        """How many of the delivered tokens were reasoning."""
        self._index = index
        self._request = request
        self._stops = StopFinder(request.stop, request.include_stop) if request.stop else None
        self._parser = request.parser(self._stops) if request.parser else None
        self._detokenizer = Detokenizer(
            tokenizer,
            sequence.tokens,
            request.skip_special_tokens,
            bool(self._parser or request.grammar),
        )

    def resume(self, reply: list[int]) -> None:
        """Continue an output that another replica began, and whose text has already been sent."""
        self.sequence.tokens.extend(reply)
        self._read_text()
        self.num_delivered = len(reply)

    def read(self) -> Delta:
        sequence = self.sequence
        delta = self._read_text()
        if self._request.sampling.logprobs is not None:
            start = sequence.prompt_length + self.num_delivered
            delta.logprobs = [sequence.logprobs.pop(start + n) for n in range(len(delta.tokens))]
        if delta.is_first and self._request.sampling.prompt_logprobs is not None:
            logprobs = (sequence.parent or sequence).logprobs
            delta.prompt_logprobs = [logprobs[n] for n in range(1, sequence.prompt_length)]
        if delta.finish_reason:
            delta.cached_tokens = sequence.cached_tokens or 0
        self.num_delivered += len(delta.tokens)
        return delta

    def _read_text(self) -> Delta:
        sequence = self.sequence
        tokens = sequence.tokens[sequence.prompt_length + self.num_delivered :].tolist()
        delta = Delta(self._index, "", tokens, self.num_delivered == 0, sequence.finish_reason)
        visible = tokens
        if delta.finish_reason == "stop":
            if tokens[-1] in self._request.stop_token_ids:
                delta.stop_reason = tokens[-1]
            if not self._request.include_stop:
                visible = tokens[:-1]

        if self._stops is None and self._parser is None:
            feed = self._detokenizer.feed
            delta.text = feed(visible[0]) if len(visible) == 1 else "".join(map(feed, visible))
            if delta.finish_reason:
                delta.text += self._detokenizer.flush()
        else:
            self._read_one_by_one(delta, visible)
            delta.thought = self.num_reasoning_tokens
        return delta

    def _read_one_by_one(self, delta: Delta, visible: list[int]) -> None:
        """Feed single tokens, so that the result does not depend on how many were unread."""
        stops = self._stops
        parser = self._parser
        text_tokens: list[int] = []
        if parser:
            delta.events, delta.text_tokens = [], text_tokens
        for index, token in enumerate(visible):
            if stops:
                stops.is_active = self.num_delivered + index >= self._request.sampling.min_tokens
            if self._add_text(delta, self._detokenizer.feed(token)):
                text_tokens.append(index)
            if (stops and stops.found) or (parser and parser.done):
                delta.tokens, delta.finish_reason = delta.tokens[: index + 1], "stop"
                delta.stop_reason = None
                break
        else:
            if not delta.finish_reason:
                return
            self._add_text(delta, self._detokenizer.flush(), is_last=True)
        if parser:
            assert delta.events is not None
            is_cut = delta.finish_reason != "stop" or (stops and stops.found)
            delta.events += parser.break_off() if is_cut else parser.finish()
            if parser.in_call and not is_cut:
                log.warning("The model wrote a damaged tool call, which was left unfinished.")
        if stops and stops.found:
            delta.finish_reason, delta.stop_reason = "stop", stops.found
        if parser:
            delta.called = delta.finish_reason == "stop" and parser.calls > 0 and not parser.in_call

    def _add_text(self, delta: Delta, text: str, is_last: bool = False) -> bool:
        """Add one token's text. Return whether a parser read it as content of the answer."""
        if (parser := self._parser) is None:
            assert self._stops
            delta.text += self._stops.feed(text, is_last)
            return False
        assert delta.events is not None
        was_thinking = parser.is_thinking
        was_in_text = parser.in_text
        events = parser.feed(text)
        delta.events += events
        if not is_last and (was_thinking or parser.is_thinking):
            self.num_reasoning_tokens += 1
        return (was_in_text and parser.in_text) or any(isinstance(x, Text) for x in events)
