"""Derives the format of tool calls, from a reply with one call and a reply with two."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import orjson

from aioinfer.text.chat import Tool
from aioinfer.text.derivation.arguments import derive_arguments
from aioinfer.text.derivation.marks import (
    first_mark,
    from_last_mark,
    shared_end,
    shared_start,
    without_shared_start,
)
from aioinfer.text.derivation.replies import (
    AWKWARD_ARGUMENTS,
    CALL_STYLES,
    NAME,
    OTHER_NAME,
    PARAMETERS,
    PLAIN_ARGUMENTS,
    Call,
    CallStyle,
    Replies,
)
from aioinfer.text.derivation.thoughts import without_empty_thought
from aioinfer.text.events import by_kind
from aioinfer.text.formats import OWN_FORMAT, Formats
from aioinfer.text.parser import Parser, ReplyFormat
from aioinfer.text.syntax import Blocks, Literals, ReasoningFormat, ToolFormat, split_fields

_PLAIN_CALL = (NAME, PLAIN_ARGUMENTS)
_TOOLS = [Tool(name=name, parameters=parameters) for name, parameters in PARAMETERS.items()]
_NAME_MEMBER = r'"(?P<name>\w+)":\s*"\{name\}"'
_ARGUMENTS_MEMBER = r'"(?P<arguments>\w+)":\s*\{arguments\}'
_ID_MEMBER = r'(?:,\s*"id":\s*"\{id\}")?'
_OBJECTS = [
    re.compile(rf"\{{\s*{first},\s*{second}{_ID_MEMBER}\s*\}}")
    for first, second in ((_NAME_MEMBER, _ARGUMENTS_MEMBER), (_ARGUMENTS_MEMBER, _NAME_MEMBER))
]


@dataclass(frozen=True)
class DerivedCalls:
    """A guess at a template's format of calls, and the template's text to check guesses with."""

    form: ToolFormat
    arguments_as_text: bool
    blocks: Blocks | None
    """The reply's blocks, or None if calls stand inside the marks of its text."""
    awkward_replies: Sequence[tuple[str, list[Call]]]

    def is_written_as(self, form: ToolFormat, exactly: bool) -> bool:
        """Whether `form` writes a call as the guess does: `exactly`, or but for whitespace."""
        ours, theirs = (each.spell([_PLAIN_CALL]) for each in (self.form, form))
        return ours == theirs if exactly else "".join(ours.split()) == "".join(theirs.split())

    def is_read_by(self, form: ToolFormat) -> bool:
        """Whether the parser gets every awkward value back, and no stray text, with `form`."""
        formats = Formats(replace(form, variants=()), None, blocks=self.blocks)
        for reply, calls in self.awkward_replies:
            parser = Parser(ReplyFormat(formats, _TOOLS, "never"))
            text, _, pieces = by_kind(parser.feed(reply) + parser.finish(), 0)
            if text.strip() or parser.in_call:
                return False
            found = [(piece.name, orjson.loads(piece.arguments)) for piece in pieces]
            if found not in (calls, list(map(_trimmed, calls))):
                return False
        return True


def _trimmed(call: Call) -> Call:
    """Return a call as a template that trims strings shows it, which is no fault of the format."""
    name, arguments = call
    return name, {key: x.strip() if isinstance(x, str) else x for key, x in arguments.items()}


def derive_calls(
    replies: Replies, reasoning: ReasoningFormat | None, blocks: Blocks | None
) -> Iterator[DerivedCalls]:
    """Yield a guess for each way to give calls that the template takes. None is checked yet."""
    for style in CALL_STYLES:
        if derived := _CallDeriver(replies, style, reasoning, blocks).derive():
            yield derived


class _CallDeriver:
    def __init__(
        self,
        replies: Replies,
        style: CallStyle,
        reasoning: ReasoningFormat | None,
        blocks: Blocks | None,
    ) -> None:
        self._replies = replies
        self._style = style
        self._reasoning = reasoning
        self._blocks = blocks
        self._are_inside_text = False

    def derive(self) -> DerivedCalls | None:
        one = self._write([_PLAIN_CALL])
        found = derive_arguments(one, lambda arguments: self._write([(NAME, arguments)]))
        if not found:
            return None
        arguments = one.removeprefix(found.before).removesuffix(found.after)
        two = self._write([_PLAIN_CALL, _PLAIN_CALL])
        has_two = two.count(arguments) == 2
        single = self._with_fields(one, arguments)
        pattern = _with_indices(self._with_fields(two, arguments), single) if has_two else single
        form = ToolFormat(OWN_FORMAT, pattern, arguments=found.syntax)
        form = _with_objects(form)
        fields = split_fields(form.call)[1::2]
        if not ("object" in fields or "name" in fields) or fields[-1] not in (
            "object",
            "arguments",
        ):
            return None
        form, end = _split(form, has_two, self._end_of_turn())
        calls: list[Call] = [(NAME, AWKWARD_ARGUMENTS), (OTHER_NAME, {})]
        groups = [calls] if has_two else [[call] for call in calls]
        awkward = [(self._write(group).removesuffix(end), group) for group in groups]
        blocks = None if self._are_inside_text else self._blocks
        return DerivedCalls(form, self._style.arguments_as_text, blocks, awkward)

    def _write(self, calls: Sequence[Call]) -> str:
        """Render a reply from its first call on, without an empty thought or text before that."""
        blocks = self._blocks
        start = self._replies.around_text_with_tools[0]
        if blocks:
            start = start.rstrip().removesuffix(blocks.opener)
        text = self._replies.write(calls=calls, style=self._style)
        text = without_empty_thought(without_shared_start(text, start), self._reasoning)
        if blocks and text.startswith(blocks.opener):
            text = text.removeprefix(blocks.opener).lstrip()
            self._are_inside_text = not (blocks.closer and text.startswith(blocks.closer))
            text = text.removeprefix(blocks.closer).lstrip()
        return text

    def _end_of_turn(self) -> str:
        after = self._replies.around_text_with_tools[1]
        if self._blocks and not self._are_inside_text:
            return after.lstrip().removeprefix(self._blocks.closer)
        return after

    def _with_fields(self, text: str, arguments: str) -> str:
        text = text.replace(arguments, "{arguments}").replace(NAME, "{name}")
        for index in range(2):
            text = text.replace(self._style.id(NAME, index), "{id}")
        return text


def _with_indices(two: str, one: str) -> str:
    """Make a field of each number that is one higher in the second call than in the first."""
    for before, number in re.findall(r"(\D)([12])(?!\d)", two):
        previous = int(number) - 1
        if before + number not in one and f"{before}{previous}" in one:
            two = re.sub(rf"(?<={re.escape(before)})[{previous}{number}](?!\d)", "{index}", two)
    return two


def _with_objects(form: ToolFormat) -> ToolFormat:
    """Make a field of each JSON object that holds only a call's name, arguments and id."""
    if isinstance(form.arguments, Literals) and form.arguments.is_json:
        for pattern in _OBJECTS:
            if found := pattern.search(form.call):
                keys = (found["name"], found["arguments"])
                return replace(form, call=pattern.sub("{object}", form.call), object_keys=keys)
    return form


def _split(form: ToolFormat, has_two: bool, end_of_turn: str) -> tuple[ToolFormat, str]:
    """Split the pattern of a whole reply into a call, a separator and a section.

    Also return the reply's end, which belongs to none of them. What stands before both calls starts
    a call, and what stands after both ends one.
    """
    pieces = split_fields(form.call)
    before = pieces[0]
    end = shared_end(pieces[-1], end_of_turn)
    after = pieces[-1].removesuffix(end)
    middle = len(pieces) // 2 if has_two else len(pieces) - 1
    core = "".join(f"{{{x}}}" if at % 2 else x for at, x in enumerate(pieces[1:middle], 1))
    ends_otherwise = bool(end_of_turn.strip()) and not end.strip()  # as Llama's <|eom_id|> does
    if has_two:
        head = shared_end(before, pieces[middle]).lstrip()
        between = pieces[middle].removesuffix(head)
        tail = shared_start(between, after)
        separator = between.removeprefix(tail)
    else:
        head = before
        tail = after.removesuffix(from_last_mark(after)) if ends_otherwise else after
        separator = "\n"
    section_head = before.removesuffix(head)
    section_tail = after.removeprefix(tail)
    if ends_otherwise:
        end = from_last_mark(section_tail) + end
        section_tail = section_tail.removesuffix(from_last_mark(section_tail))
    if not (section_head + section_tail).strip():
        section_tail = ""
        separator = tail.removeprefix(tail.rstrip()) + separator
        tail = tail.rstrip()
    is_marked = bool(first_mark(before)) or before.startswith("<")
    return replace(
        form,
        call=head + core + tail,
        section=f"{section_head}{{calls}}{section_tail.rstrip()}",
        separator=separator,
        bare=not is_marked and before[:1] in "[{(",
        known_names=not is_marked,
    ), end
