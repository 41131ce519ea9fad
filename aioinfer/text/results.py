"""Puts each tool result after its call, since many templates match the two only by position."""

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
    """The results in their order of arrival, each with the index of the call that it answers."""

    def results_in_call_order(self) -> Iterator[Message]:
        """Yield exactly one result for each call, up to the last call that has any."""
        by_call: dict[int, list[Message]] = {}
        for number, result in self.results:
            by_call.setdefault(number, []).append(result)
        for number, call in enumerate(self.message.tool_calls[: max(by_call, default=-1) + 1]):
            results = by_call.get(number) or [Message("tool", _NO_RESULT, tool_call_id=call.id)]
            yield replace(results[0], content="\n".join(result.content for result in results))


def with_results_in_place(messages: Sequence[Message], shows_ids: bool) -> Iterator[Message]:
    """Yield the messages with an id for every call, and each result after the turn that called.

    With `shows_ids`, the prompt tells results apart, so those of one turn keep their order.
    """
    rounds: list[_Round] = []
    # Maps an id to its turn and its calls' indices. Some clients give all calls the same id.
    calls: dict[str, tuple[_Round, deque[int]]] = {}
    latest: _Round | None = None  # the last assistant's message, if it has calls
    # Each result whose id matches no call, with the latest turn of calls before it.
    unmatched: list[tuple[_Round, _Round]] = []
    for index, message in enumerate(messages):
        id = message.tool_call_id or ""
        if message.role == "tool" and latest and id in calls:
            owner, numbers = calls[id]
            owner.results.append((numbers.popleft() if len(numbers) > 1 else numbers[0], message))
            continue
        rounds.append(current := _Round(_with_call_ids(message, index)))
        if message.role == "tool" and latest:
            unmatched.append((current, latest))
        if message.role == "assistant":
            latest = current if message.tool_calls else None
        for number, call in enumerate(current.message.tool_calls):
            if call.id not in calls or calls[call.id][0] is not current:
                calls[call.id] = current, deque()
            calls[call.id][1].append(number)
    moved = _assign_unmatched(unmatched)
    for each in rounds:
        if each not in moved:
            yield each.message
            yield from (
                (result for _, result in each.results)
                if shows_ids
                else each.results_in_call_order()
            )


def _with_call_ids(message: Message, index: int) -> Message:
    calls = [
        replace(call, id=call.id or f"call_{index}_{number}")
        for number, call in enumerate(message.tool_calls)
    ]
    return replace(message, tool_calls=calls) if calls else message


def _assign_unmatched(unmatched: list[tuple[_Round, _Round]]) -> set[_Round]:
    """Give each unmatched result to the first call without one. Return the results that moved."""
    moved: set[_Round] = set()
    unanswered: dict[_Round, deque[int]] = {}
    for result, owner in unmatched:
        calls = owner.message.tool_calls
        if owner not in unanswered:
            answered = {number for number, _ in owner.results}
            unanswered[owner] = deque(n for n in range(len(calls)) if n not in answered)
        if unanswered[owner]:
            number = unanswered[owner].popleft()
            owner.results.append((number, replace(result.message, tool_call_id=calls[number].id)))
            moved.add(result)
    return moved
