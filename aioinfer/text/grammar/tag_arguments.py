"""Writes a tool's schema as rules for arguments between tags."""

from typing import Any

from aioinfer.text.grammar.arguments import ALL_TYPES, Case, case_types
from aioinfer.text.grammar.bare_text import BareTextWriter
from aioinfer.text.grammar.lark import Lark, one_of, quoted
from aioinfer.text.grammar.refusals import Strictness
from aioinfer.text.json_schema import Schema
from aioinfer.text.parser.parameters import types_of
from aioinfer.text.syntax import Tags, ToolFormat, split_fields


class TagWriter(BareTextWriter):
    """Strings are written as bare text, and other values as JSON."""

    def __init__(
        self,
        lark: Lark,
        definitions: Schema,
        strictness: Strictness,
        form: ToolFormat,
        original: Any,
    ) -> None:
        super().__init__(lark, definitions, strictness)
        assert isinstance(form.arguments, Tags)
        self._tags = form.arguments
        self._followers = [x.split()[0] for x in (self._tags.opener, *form.closers[:1]) if x]
        self._original = original
        self._has_cdata = self._tags.cdata

    def _constant_arguments(self, arguments: dict[str, Any]) -> str:
        return self._lark.literal(self._tags.spell(arguments)) or '""'

    def _object(self, case: Case, outermost: bool) -> str | None:
        properties, required, others = self._members(case)
        rules = []
        for name, nodes in properties.items():
            marks = ("\n", self._tags.key_closer, self._tags.opener, self._tags.bare_closer)
            is_parsable = name and not any(mark and mark in name for mark in marks)
            key = quoted(name)
            if is_parsable and (rule := self._argument(key, nodes, types_of(name, self._original))):
                rules.append(rule if name in required else f"{rule}?")
            elif name in required:
                return None
        if others is not None:
            key = self._other_keys(list(properties))
            if rule := self._argument(key, others, types_of(None, self._original)):
                rules.append(f"{rule}*")
        return " ".join(rules) or '""'

    def _argument(self, key: str, nodes: list[Any], read_as: set[str]) -> str | None:
        """Return the rule for one argument. The parser will try the types `read_as` on its text."""
        lark = self._lark
        tags = self._tags
        cases = self._cases(nodes)
        opener, _, rest = tags.argument.partition("{key}")
        before = rest.partition("{value}")[0]
        after = split_fields(rest)[-1]
        if tags.quotes_strings:
            value = self._json(nodes)
            parts = (lark.literal(opener), key, lark.literal(before), value, lark.literal(after))
            return value and lark.rule(" ".join(filter(None, parts)))
        read_as = set(ALL_TYPES if tags.is_labelled or not read_as else read_as)
        if "number" in read_as:
            read_as.add("integer")
        rules = []
        text_types = {"string"} if tags.is_labelled else read_as
        if texts := self._text_terminals(cases, text_types, tags.bare_closer):
            lead = lark.literal(tags.labelled(before, "string"))
            rules.append(f"{lead} {self._with_closer(texts)}")
        if tags.is_labelled:
            kinds = {kind for case in cases for kind in case_types(case)} - {"string"}
        else:
            kinds = self._kinds_beside_text(cases, read_as)
        kinds_by_lead: dict[str, list[str]] = {}
        for kind in sorted(kinds):
            kinds_by_lead.setdefault(tags.labelled(before, kind), []).append(kind)
        for lead, types in kinds_by_lead.items():
            if value := self._json([*nodes, {"type": types}]):
                rules.append(f"{lark.literal(lead)} {value} {lark.literal(after)}")
        return lark.rule(f"{lark.literal(opener)} {key} ({' | '.join(rules)})") if rules else None

    def _with_closer(self, texts: list[str]) -> str:
        """Return a rule for one of the texts and its closing tag.

        Only an unconstrained string may quote the closing tag.
        """
        lark = self._lark
        tags = self._tags
        if "ANY" not in texts or lark.has_token(tags.closer) or len(self._followers) < 2:
            text = "ANY" if "ANY" in texts else " | ".join(texts)
            return f"{lark.up_to(text, tags.closer)} {lark.literal(tags.separator)}"
        # The value goes on after a closing tag unless another tag follows. The "<" alone decides
        # that, or a model that skips a required argument could not be led back to it.
        closer = tags.bare_closer + tags.separator
        followers = one_of(self._followers)
        first = f"ANY & ~(ANY {quoted(tags.bare_closer)} SPACE {followers} ANY)"
        starts = one_of({follower[0]: None for follower in self._followers})
        later = f"{first} & ~(SPACE {followers} ANY)"
        rest = lark.lazy(f"(({later}) {quoted(closer)}) & ~({starts} ANY)")
        return f"{lark.up_to(first, closer)} {rest}*"
