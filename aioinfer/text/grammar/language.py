"""Translates a constraint into an llguidance grammar: a thought, then text, an output or calls."""

import re
from collections.abc import Mapping

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from aioinfer.text.formats import CHANNEL, END, HARMONY, MESSAGE, START, Formats
from aioinfer.text.grammar.calls import ANY_OBJECT, FIXED_SPACES, CallWriter, checked_schema
from aioinfer.text.grammar.constraints import (
    Choice,
    Constraint,
    ContextFree,
    JsonObject,
    JsonSchema,
    Output,
    Regex,
)
from aioinfer.text.grammar.lark import MAX_SCHEMA_BYTES, Lark, one_of, quoted
from aioinfer.text.grammar.refusals import SchemaError, short_error
from aioinfer.text.grammar.scalars import MAX_PATTERN_CHARACTERS
from aioinfer.text.syntax import MENTION, Blocks, ToolFormat

MAX_GRAMMAR_CHARACTERS = 64 * 1024
MAX_RULES_AND_GROUPS = 2000
"""llguidance follows a chain of terminals on the native stack, and an overflow is fatal."""

# Allow one space, or one line break and its indent, so that a model cannot pad for ever.
_BOUNDED_WHITESPACE = {"whitespace_pattern": r"[ ]|\n[ \t]{0,32}"}
_NO_MENTION = f"~(ANY /{MENTION}/)"
_HAS_CODE = "(ANY /`|~~~/ ANY)"


def translate(constraint: Constraint, formats: Formats, marker_ids: Mapping[str, int]) -> str:
    """Return the grammar's text. `marker_ids` has the ids of the marks that are tokens. Blocks."""
    try:
        return _Writer(constraint, formats, marker_ids).write()
    except SchemaError as error:
        raise constraint.refusal(str(error)) from None


class _Writer:
    def __init__(self, constraint: Constraint, formats: Formats, ids: Mapping[str, int]) -> None:
        self._constraint = constraint
        self._formats = formats
        reasoning = constraint.reasoning or formats.reasoning
        self._reasoning = None if constraint.thinking == "never" else reasoning
        self._lark = Lark(ids, formats.tokens)
        self._is_forced = bool(constraint.tools) and constraint.tool_choice == "required"
        # Two grammars can both start with "{" only if they skip the same whitespace.
        may_share_brace = (
            formats.tools.bare and constraint.output is not None and not self._is_forced
        )
        self._calls = CallWriter(
            self._lark, constraint, _BOUNDED_WHITESPACE if may_share_brace else FIXED_SPACES
        )

    def write(self) -> str:
        constraint = self._constraint
        if self._formats.has_channels and not constraint.is_continuation:
            return self._lark.write(self._messages())
        if self._formats.blocks and not constraint.is_continuation:
            replies = self._block_replies(self._formats.blocks)
        elif constraint.output is None and not self._is_forced:
            return self._lark.write(self._free_reply())
        else:
            replies = [] if self._is_forced else [self._answer()]
            if constraint.tools:
                replies.append(self._calls.whole(self._formats.tools))
        return self._lark.write(f"{self._thought()} ({' | '.join(replies)})")

    def _thought(self) -> str:
        """Return the rule for the thought before an output, forced calls or blocks."""
        if self._reasoning is None:
            return ""
        thought = rf"{self._thought_opener('')} {self._rest_of_thought()} /\n{{1,2}}/?"
        if self._constraint.thinking == "inside":
            return thought
        if self._reasoning.closes_unopened:
            thought += f" | {self._lark.literal(self._reasoning.closer)}"
        return f"({thought})?"

    def _block_replies(self, blocks: Blocks) -> list[str]:
        """Return the alternatives for what follows the thought: a block of text, calls, or both."""
        lark = self._lark
        constraint = self._constraint
        opener = lark.literal(blocks.opener)
        closer = lark.literal(blocks.closer)
        ending = _optional(lark.literal(blocks.ending))
        calls = self._calls.whole(self._formats.tools) if constraint.tools else ""
        replies = [f"{calls} {ending}"] if calls else []
        if constraint.output is None and not self._is_forced:
            replies.append(f"{opener} ANY")
            if closer:
                text = lark.up_to(f"ANY & {_NO_MENTION}", blocks.closer)
                replies.append(f"{opener} {text} {_optional(calls)} {ending}")
            return replies
        if calls and closer:  # a model may write an empty block, and the prompt may have opened it
            replies.append(f"{opener} {closer} {calls} {ending}")
        if constraint.output is not None and not self._is_forced:
            closed = _optional(closer and f"{closer} {ending}")
            replies.append(f"{opener} {self._output(constraint.output)} {closed}")
        return replies

    def _thought_opener(self, indent: str) -> str:
        """Return the rule for the thought's opener, or "" if the prompt already has it."""
        assert self._reasoning
        needs_opener = self._constraint.thinking == "may"
        return self._lark.up_to(indent, self._reasoning.opener) if needs_opener else ""

    def _rest_of_thought(self) -> str:
        assert self._reasoning
        return self._lark.up_to(f"ANY & {_NO_MENTION}", self._reasoning.closer)

    def _answer(self) -> str:
        """Return the rule for the output, with or without the marks around an answer."""
        assert self._constraint.output
        output = self._output(self._constraint.output)
        if (marks := self._formats.answer) is None or self._constraint.is_continuation:
            return output
        return f"{output} | {self._lark.literal(marks[0])} {output} {self._lark.literal(marks[1])}"

    def _free_reply(self) -> str:
        """Return the rule for any text, in which whatever the parser takes for a call is valid."""
        lark = self._lark
        constraint = self._constraint
        reasoning = self._reasoning
        forms = self._formats.tools.forms if constraint.tools else ()
        bare = [form for form in forms if form.bare]
        starts = [form.head[:1] or "{" for form in bare]
        if reasoning and constraint.thinking == "may" and not lark.has_token(reasoning.opener):
            starts.append(reasoning.opener)
        text = lark.terminal(f"ANY & ~(SPACE {one_of(starts)} ANY)" if starts else "ANY")
        # If forms share an opener, keep the first, which is the model's main form.
        forms_by_opener = {form.opener: form for form in reversed(forms) if form.opener}
        replies = [text, *(f"BLANK? {self._calls.whole(form)}" for form in bare)]
        more_calls = (
            f"({' | '.join(self._calls_after('ANY', form) for form in forms_by_opener.values())})*"
        )
        for form in forms_by_opener.values():
            if not form.closers and "{object}" in form.call:  # any object after it would be a call
                replies.append(self._calls_after(text, form))
            elif constraint.single_call or form.has_section:
                # The calls end the reply, unless they may have been only shown in code.
                replies.append(self._calls_after(f"{text} & ~{_HAS_CODE}", form))
                replies.append(
                    f"{self._calls_after(f'{text} & {_HAS_CODE}', form)} {more_calls} ANY"
                )
            else:
                replies.append(f"{self._calls_after(text, form)} {more_calls} ANY")
        reply = lark.rule(*replies)
        if not reasoning:
            return reply

        closed = f"{self._rest_of_thought()} {reply}"
        thoughts = [closed]
        for form in forms_by_opener.values() if constraint.calls_in_thought else ():
            thoughts.append(f"{self._calls_after('ANY', form)} {more_calls} ({closed} | BLANK?)")
        thought = f"{self._thought_opener('SPACE')} ({' | '.join(thoughts)})"
        return f"{thought} | {reply}" if constraint.thinking == "may" else thought

    def _calls_after(self, text: str, form: ToolFormat) -> str:
        """Return the rule for the terminal `text`, and then calls that the text does not quote."""
        text = f"{text} & {_NO_MENTION}"
        if form.origin:
            text += rf" & ~(ANY {quoted(form.origin.opener)} /[ \n]{{0,8}}/)"
        return f"{self._lark.up_to(text, form.opener)} {self._calls.after_opener(form)}"

    def _messages(self) -> str:
        """Return the rule for a Harmony reply: an optional thought, and then an answer or a call.

        A commentary message to the user may come before either.
        """
        lark = self._lark
        constraint = self._constraint
        ended = lark.up_to(f"ANY & {_NO_MENTION}", END)
        body = f"{ended} {lark.literal(START)}"
        thought, commentary, answer = (
            lark.literal(CHANNEL + channel + MESSAGE)
            for channel in ("analysis", "commentary", "final")
        )
        calls = [self._calls.message(form) for form in HARMONY.forms if constraint.tools]
        # No message may follow the answer, since it could be a call that nothing constrains.
        text = lark.rule("ANY", ended)
        if constraint.output is not None:
            text = self._output(constraint.output)
        if constraint.thinking == "never":  # the prompt has begun the answer
            return f"{lark.literal(END + START)} {lark.rule(*calls)}" if self._is_forced else text
        replies = calls if self._is_forced else [f"{answer} {text}", *calls]
        if calls and not self._is_forced:
            replies.append(f"{commentary} {body} {lark.rule(*replies)}")
        start = body if constraint.thinking == "inside" else f"({thought} {body})?"
        return f"{start} {lark.rule(*replies)}"

    def _output(self, output: Output) -> str:
        match output:
            case JsonObject():
                return self._lark.part(
                    "json_schema", ANY_OBJECT | {"x-guidance": _BOUNDED_WHITESPACE}
                )
            case JsonSchema(schema):
                rewritten = checked_schema(self._lark, schema, strict=True)
                return self._lark.part(
                    "json_schema", rewritten | {"x-guidance": _BOUNDED_WHITESPACE}
                )
            case Regex(pattern):
                pattern = regex_to_lark(_bounded(pattern, MAX_PATTERN_CHARACTERS), "d") or "(?:)"
                return self._lark.part("lark_grammar", f"start: /{pattern}/")
            case Choice(options):
                if not options:
                    raise SchemaError("there is nothing to choose from")
                text = _bounded(" | ".join(map(quoted, options)), MAX_SCHEMA_BYTES)
                return self._lark.part("lark_grammar", f"start: CHOICE\nCHOICE: {text}")
            case ContextFree(text):
                return self._lark.part(
                    "lark_grammar", _as_lark(_bounded(text, MAX_GRAMMAR_CHARACTERS))
                )


def _optional(rule: str) -> str:
    return rule and f"({rule})?"


def _bounded(text: str, limit: int) -> str:
    if len(text) > limit:
        raise SchemaError(f"it has {len(text):,} characters, and the limit is {limit:,}")
    return text


def _as_lark(text: str) -> str:
    """Convert a client's grammar to Lark if it is GBNF, and check its size."""
    if re.search(r"(?m)^[ \t]*+[\w-]++[ \t]*+::=", text):
        _check_size(text.replace("::=", ":"))
        try:
            text = gbnf_to_lark(text)
        except Exception as error:  # the converter raises `Exception` itself
            raise SchemaError(f"it is not valid GBNF: {short_error(str(error))}") from None
    if "%json" in text:  # a schema in `%json` would escape every check and limit on schemas
        raise SchemaError("`%json` is not supported inside a grammar (send a JSON Schema instead)")
    _check_size(text)
    return text


def _check_size(text: str) -> None:
    if sum(map(text.count, ":([")) > MAX_RULES_AND_GROUPS:
        raise SchemaError(f"it has more than {MAX_RULES_AND_GROUPS:,} rules and brackets")
