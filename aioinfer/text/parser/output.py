"""Collects a reply's events, without the whitespace that only separates its blocks."""

from aioinfer.text.events import Arguments, CallStart, Event, Text, Thought
from aioinfer.text.parser.reader import SPACES


class DamagedCallError(Exception):
    """A call has started, and its arguments cannot be read whole.

    What was streamed cannot be taken back. So the reply ends there, with JSON that is never closed,
    which no client can run.
    """


class EventWriter:
    """The parser's output and state. A block is a thought, a run of text or a call."""

    def __init__(self, single_call: bool, is_thinking: bool) -> None:
        self.events: list[Event] = []
        self.is_thinking = is_thinking
        self.calls = 0
        self.in_call = False
        self.in_marks = False
        """Whether the parser is in the marks around a call, or in a message's header."""
        self.done = False
        self._single_call = single_call
        self._spaces: list[str] = []
        self._after_block = False

    @property
    def in_text(self) -> bool:
        return not (self.is_thinking or self.in_marks or self._after_block)

    def scratch(self) -> "EventWriter":
        """Return a separate writer, for calls that may still prove to be text."""
        return EventWriter(self._single_call, is_thinking=False)

    def adopt(self, scratch: "EventWriter") -> None:
        """Take over the calls of a `scratch` writer."""
        self.set_thinking(False)
        if not self.done:
            self.events += scratch.events
        self.calls += scratch.calls
        self.done = self.done or scratch.done

    def prose(self, text: str) -> None:
        """Write text or reasoning. Trailing whitespace is held back, and dropped before a block."""
        if self._after_block:
            text = text.lstrip(SPACES)
            self._after_block = not text
        words = text.rstrip(SPACES)
        spaces = text[len(words) :]
        if words and not self.done:
            if self._spaces:
                words = "".join(self._spaces) + words
                self._spaces.clear()
            self.events.append(Thought(words) if self.is_thinking else Text(words))
        if spaces:
            self._spaces.append(spaces)

    def flush(self) -> None:
        """Write the whitespace that was held back, since no block follows."""
        if self._spaces and not self.done and not self.is_thinking:
            self.events.append(Text("".join(self._spaces)))
        self._spaces.clear()

    def set_thinking(self, is_thinking: bool) -> None:
        self.is_thinking = is_thinking
        self._separate()

    def start_call(self, name: str) -> None:
        if not self.done:
            self._separate()
            self.calls += 1
            self.in_call = True
            self.events.append(CallStart(name))

    def arguments(self, text: str) -> None:
        if not text or self.done:
            return
        # Merge pieces, so that a token makes one event. The limit keeps the total cost linear.
        if self.events and isinstance(last := self.events[-1], Arguments) and len(last.text) < 256:
            self.events[-1] = Arguments(last.text + text)
        else:
            self.events.append(Arguments(text))

    def end_call(self) -> None:
        """Close the arguments' object. Nothing else does, so a damaged call is never valid JSON."""
        self.arguments("}")
        self.in_call = False
        self.done = self._single_call

    def _separate(self) -> None:
        self._spaces.clear()
        self._after_block = True
