"""Puts each tool result behind its call, since many templates tell results apart only by place."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from aioinfer.text.chat import Message

_NO_RESULT = "[This call has no result.]"


@dataclass(eq=False)
class _Round:
    """A message, and the results that answer its calls."""

    message: Message
    results: list[tuple[int, Message]] = field(default_factory=list)
    """In the order of arrival, each with its call's number."""

    def by_place(self) -> Iterator[Message]:
        """One result for each call, up to the last call that has any."""
        by_call: dict[int, list[Message]] = {}
        for number, result in self.results:
            by_call.setdefault(number, []).append(result)
        for number, call in enumerate(self.message.tool_calls[: max(by_call, default=-1) + 1]):
            own = by_call.get(number) or [Message("tool", _NO_RESULT, tool_call_id=call.id)]
            yield replace(own[0], content="\n".join(result.content for result in own))


def with_results_in_place(messages: Sequence[Message], shows_ids: bool) -> Iterator[Message]:
    """Every call gets an id. With `shows_ids`, the results of one message keep their order."""
    rounds: list[_Round] = []
    calls: dict[str, tuple[_Round, deque[int]]] = {}  # some clients give all calls the same id
    latest: _Round | None = None  # the last assistant's message, if it has calls
    unnamed: list[tuple[_Round, _Round]] = []  # a result that names no call, and `latest`
    for index, message in enumerate(messages):
        id = message.tool_call_id or ""
        if message.role == "tool" and latest and id in calls:
            owner, numbers = calls[id]
            owner.results.append((numbers.popleft() if len(numbers) > 1 else numbers[0], message))
            continue
        rounds.append(own := _Round(_with_call_ids(message, index)))
        if message.role == "tool" and latest:
            unnamed.append((own, latest))
        if message.role == "assistant":
            latest = own if message.tool_calls else None
        for number, call in enumerate(own.message.tool_calls):
            if call.id not in calls or calls[call.id][0] is not own:
                calls[call.id] = own, deque()
            calls[call.id][1].append(number)
    moved = _answer_the_rest(unnamed)
    for each in rounds:
        if each not in moved:
            yield each.message
            yield from (result for _, result in each.results) if shows_ids else each.by_place()


def _with_call_ids(message: Message, index: int) -> Message:
    calls = [
        replace(call, id=call.id or f"call_{index}_{number}")
        for number, call in enumerate(message.tool_calls)
    ]
    return replace(message, tool_calls=calls) if calls else message


def _answer_the_rest(unnamed: list[tuple[_Round, _Round]]) -> set[_Round]:
    """A result with no id, or an unknown one, answers the first call that nothing else answers."""
    moved: set[_Round] = set()
    waiting: dict[_Round, deque[int]] = {}
    for result, owner in unnamed:
        calls = owner.message.tool_calls
        if owner not in waiting:
            answered = {number for number, _ in owner.results}
            waiting[owner] = deque(n for n in range(len(calls)) if n not in answered)
        if waiting[owner]:
            number = waiting[owner].popleft()
            owner.results.append((number, replace(result.message, tool_call_id=calls[number].id)))
            moved.add(result)
    return moved
