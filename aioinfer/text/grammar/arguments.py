"""Writes a tool's schema as rules, for formats whose arguments are not JSON.

It takes the schemas of `enforceable`, and likewise admits nothing that they do not. What is spelled
as in JSON, such as a number, is left to llguidance's own compiler of schemas.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from aioinfer.text.formats import CDATA, JSON, Literals, Tags, ToolFormat, fill, split_fields
from aioinfer.text.grammar.constraints import Schema
from aioinfer.text.grammar.lark import Lark, one_of, quoted
from aioinfer.text.grammar.raw_strings import string_terminals
from aioinfer.text.grammar.refusals import Judge, SchemaError, problem_with
from aioinfer.text.parser.literals import WORDS
from aioinfer.text.parser.parameters import JSON_TYPES, as_json, types_of

Case = list[Schema]
"""One way through a schema's unions: plain schemas, which all hold."""

COMPACT_OR_NOT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_MAX_CONTAINERS = 200
"""For one tool, beyond which they are JSON. llguidance follows rules on the native stack."""
_ALL_TYPES = frozenset(JSON_TYPES.values())
_OBJECT_ONLY_IN_JSON = ("patternProperties", "minProperties", "maxProperties")
_NUMBER_KEYWORDS = {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"}
_STARTS = {"array": '"["', "object": '"{"', "integer": "/[-0-9]/", "number": "/[-0-9]/"}
_ANY_NUMBER = {"integer": "/-?(0|[1-9][0-9]{0,15})/", "number": r"/-?(0|[1-9][0-9]*)\.[0-9]+/"}
_KEY = r"/[A-Za-z_][-A-Za-z0-9_.]*/"


class _Member(NamedTuple):
    rule: str
    is_required: bool


def write_arguments(lark: Lark, form: ToolFormat, schema: Schema, given: Any, strict: bool) -> str:
    """`schema` is `given`, made enforceable."""
    judge = Judge(strict)
    writer: _Writer
    if isinstance(form.arguments, Tags):
        writer = _TagWriter(lark, schema["$defs"], judge, form, given)
    else:
        writer = _LiteralWriter(lark, schema["$defs"], judge, form.arguments)
    cases = [case for case in writer.cases(schema["allOf"]) if "object" in _types(case)]
    if not (rules := [rule for case in cases for rule in writer.arguments(case)]):
        raise SchemaError("no arguments fit it that the model's format can hold")
    return lark.rule(*rules)


class _Writer:
    def __init__(self, lark: Lark, definitions: Schema, judge: Judge) -> None:
        self._lark = lark
        self._definitions = definitions
        self._judge = judge

    def arguments(self, case: Case) -> Iterator[str]:
        if values := _constants(case):
            yield from (self._spelled(x) for x in self._fitting(case, values, {"object"}))
            return
        for keyword in _OBJECT_ONLY_IN_JSON:
            if any(keyword in node for node in case):
                self._judge.refuse(f"`{keyword}` at # is not supported in this model's format")
        if (rule := self._object(case, outermost=True)) is not None:
            yield rule

    def cases(self, nodes: Sequence[Any]) -> list[Case]:
        cases: list[Case] = [[]]
        for node in nodes:
            if isinstance(node, bool):
                options: list[Case] = [[]] if node else []
            elif "$ref" in node:
                options = self.cases([self._definitions[node["$ref"].rpartition("/")[2]]])
            elif "allOf" in node:
                options = self.cases(node["allOf"])
            elif node.keys() & {"anyOf", "oneOf"}:  # llguidance has found the latter's disjoint
                branches = node.get("anyOf", node.get("oneOf"))
                options = [case for branch in branches for case in self.cases([branch])]
            else:
                options = [[node]]
            self._lark.spend(1 + len(cases) * len(options))
            cases = [case + option for case in cases for option in options]
        return cases

    def _spelled(self, arguments: dict[str, Any]) -> str:
        raise NotImplementedError

    def _object(self, case: Case, outermost: bool) -> str | None:
        raise NotImplementedError

    def _json(self, nodes: Sequence[Any]) -> str | None:
        """None if no value fits."""
        schema = self._standalone(nodes)
        if problem := problem_with(schema):
            if "unsatisfiable" in problem.lower():
                return None
            raise SchemaError(problem)
        return self._lark.part("json_schema", schema | {"x-guidance": COMPACT_OR_NOT})

    def _standalone(self, nodes: Sequence[Any]) -> Schema:
        schema: Schema = {"allOf": [True, *nodes]}
        if b'"$ref"' in (text := orjson.dumps(schema)):
            text = orjson.dumps(schema := schema | {"$defs": self._definitions})
        self._lark.spend(1 + len(text) // 32)
        return schema

    def _fitting(self, case: Case, values: list[Any], types: set[str]) -> list[Any]:
        """Those of a case's constants that the rest of it admits."""
        types = types & _types(case)
        values = [value for value in values if _type_of(value) in types]
        others = [node for node in case if node.keys() - {"type", "const", "enum"}]
        return [
            value
            for value in values
            if not (others and problem_with(self._standalone([*others, {"const": value}])))
        ]

    def _members(self, case: Case) -> tuple[dict[str, list[Any]], set[str], list[Any] | None]:
        """The schemas of each named property, the required ones, and the schemas of any other."""
        required = {name for node in case for name in node.get("required", ())}
        named = [name for node in case for name in node.get("properties", ())]
        properties = {
            name: [x.get("properties", {}).get(name, _of_others(x)) for x in case]
            for name in dict.fromkeys([*named, *sorted(required)])
        }
        others = [_of_others(node) for node in case]
        is_open = not properties or any("additionalProperties" in node for node in case)
        return properties, required, others if is_open else None

    def _other_keys(self, properties: Sequence[str]) -> str:
        return self._lark.terminal(f"{_KEY} & ~{one_of(properties)}" if properties else _KEY)


class _LiteralWriter(_Writer):
    """Gemma's and Python's literals."""

    def __init__(self, lark: Lark, definitions: Schema, judge: Judge, syntax: Literals) -> None:
        super().__init__(lark, definitions, judge)
        self._syntax = syntax
        self._comma = lark.literal(syntax.comma)
        self._values: dict[frozenset[int], str | None] = {}
        self._containers = 0

    def _spelled(self, arguments: dict[str, Any]) -> str:
        return self._lark.literal(self._syntax.spell(arguments))

    def _value(self, nodes: Sequence[Any]) -> str | None:
        """None if no value fits. A schema that holds itself finds its own rule's name here."""
        key = frozenset(id(node) for node in nodes if node is not True)
        if key not in self._values:
            name = self._values[key] = self._lark.new_name()
            rules = [x for case in self.cases(nodes) for x in self._rules(case) if x is not None]
            self._values[key] = self._lark.define(name, " | ".join(rules)) if rules else None
        return self._values[key]

    def _rules(self, case: Case) -> Iterator[str | None]:
        syntax, types = self._syntax, _types(case)
        if (values := _constants(case)) is not None:
            values = self._fitting(case, values, types)
            yield self._constant_strings([value for value in values if isinstance(value, str)])
            if numbers := [x for x in values if _type_of(x) in ("integer", "number")]:
                yield self._json([{"enum": numbers}])
            others = (x for x in values if _type_of(x) not in ("string", "integer", "number"))
            yield from (self._lark.literal(syntax.spell(x, outermost=False)) for x in others)
            return
        if "null" in types:
            yield quoted(syntax.spell(None))
        if "boolean" in types:
            yield one_of(syntax.constants[:2])
        if "integer" in types:
            yield self._json([*case, {"type": "number" if "number" in types else "integer"}])
        if "string" in types:
            yield self._string(case)
        for kind in sorted(types & {"array", "object"}):
            self._containers += 1
            if self._containers > _MAX_CONTAINERS or (
                kind == "object" and any(node.keys() & _OBJECT_ONLY_IN_JSON for node in case)
            ):
                yield self._json([*case, {"type": kind}])  # which the parser understands too
            else:
                yield self._array(case) if kind == "array" else self._object(case, False)

    def _constant_strings(self, strings: list[str]) -> str | None:
        if not (quote := self._syntax.raw_quote):
            return self._lark.terminal(one_of(map(JSON.spell, strings))) if strings else None
        strings = [text for text in strings if quote not in text]
        return self._raw_string(one_of(strings)) if strings else None

    def _raw_string(self, text: str) -> str:
        quote = self._syntax.raw_quote
        return f"{self._lark.literal(quote)} {self._lark.up_to(text, quote)}"

    def _string(self, case: Case) -> str | None:
        in_json = self._json([*case, {"type": "string"}])
        if not (quote := self._syntax.raw_quote) or in_json is None:
            return in_json
        try:
            terminals = string_terminals(case, Judge(strict=True))
        except SchemaError:
            return in_json
        unquoted = f"~(ANY {quoted(quote)} ANY)"
        return self._raw_string(" & ".join([*terminals, unquoted]) if terminals else "ANY")

    def _array(self, case: Case) -> str | None:
        least = max((int(node.get("minItems", 0)) for node in case), default=0)
        most = min((int(node["maxItems"]) for node in case if "maxItems" in node), default=None)
        shapes = [_items(node) for node in case]
        leading = max((len(first) for first, _ in shapes), default=0)
        items: list[str] = []
        for at in range(leading + 1):
            item = self._value([first[at] if at < len(first) else rest for first, rest in shapes])
            if item is None:
                most = at if most is None else min(most, at)
                break
            items.append(item)
        if most is not None and least > most:
            return None
        if most == 0:
            return '"[" "]"'
        items = items[:most]
        # The last of `items` stands for itself and all that follow it.
        more = "" if most is None else most - len(items)
        rule = items[-1]
        if more != 0:
            rule += f" ({self._comma} {items[-1]}){{{max(0, least - len(items))},{more}}}"
        for at in reversed(range(len(items) - 1)):
            rule = f"{items[at]} ({self._comma} {self._lark.rule(rule)}){'?' * (least <= at + 1)}"
        return f'"[" ({rule}){"?" * (least == 0)} "]"'

    def _object(self, case: Case, outermost: bool) -> str | None:
        lark, syntax = self._lark, self._syntax
        properties, required, others = self._members(case)
        members = []
        for name in sorted(properties, key=str.lower) if syntax.sorts_keys else properties:
            if (value := self._value(properties[name])) is not None:
                key = lark.literal(syntax.key(name, outermost))
                members.append(_Member(f"{key} {value}", name in required))
            elif name in required:
                return None
        if others is not None and (value := self._value(others)) is not None:
            other = lark.rule(f"{self._other_key(list(properties), outermost)} {value}")
            members.append(_Member(f"{other} ({self._comma} {other})*", False))
        opener, closer = map(quoted, syntax.brackets if outermost else "{}")
        inside = f"({self._some_of(members)}){'?' * (not required)}" if members else ""
        return f"{opener} {inside} {closer}"

    def _other_key(self, named: list[str], outermost: bool) -> str:
        joint = self._syntax.assign if outermost else self._syntax.colon
        key = self._other_keys(named)
        if not self._syntax.has_bare_keys(outermost):
            key = r'/"[^"\\\x00-\x1f]*"/' + (
                f" & ~{one_of(map(JSON.spell, named))}" if named else ""
            )
        # With its joint, as named keys are, since the lexer would not go back from one of those.
        whole = self._lark.terminal(f"({key}) {quoted(joint.rstrip())}")
        return f"{whole} {self._lark.literal(joint[len(joint.rstrip()) :])}"

    def _some_of(self, members: list[_Member]) -> str:
        """One or more in order, with all the required. Halving keeps the rules few and shallow."""
        if len(members) == 1:
            return members[0].rule
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        first, second = (self._lark.rule(self._some_of(half)) for half in halves)
        needs_first, needs_second = (any(x.is_required for x in half) for half in halves)
        rule = f"{first} ({self._comma} {second}){'?' * (not needs_second)}"
        return rule if needs_first else f"{rule} | {second}"


class _TagWriter(_Writer):
    """Strings are bare, and other values JSON."""

    def __init__(
        self, lark: Lark, definitions: Schema, judge: Judge, form: ToolFormat, given: Any
    ) -> None:
        super().__init__(lark, definitions, judge)
        assert isinstance(form.arguments, Tags)
        self._tags = form.arguments
        self._followers = [x.split()[0] for x in (self._tags.opener, *form.closers[:1]) if x]
        self._given = given

    def _spelled(self, arguments: dict[str, Any]) -> str:
        return self._lark.literal(self._tags.spell(arguments)) or '""'

    def _object(self, case: Case, outermost: bool) -> str | None:
        properties, required, others = self._members(case)
        rules = []
        for name, nodes in properties.items():
            marks = ("\n", self._tags.key_closer, self._tags.opener, self._tags.bare_closer)
            is_legible = name and not any(mark and mark in name for mark in marks)
            key = quoted(name)
            if is_legible and (rule := self._argument(key, nodes, types_of(name, self._given))):
                rules.append(rule if name in required else f"{rule}?")
            elif name in required:
                return None
        if others is not None:
            key = self._other_keys(list(properties))
            if rule := self._argument(key, others, types_of(None, self._given)):
                rules.append(f"{rule}*")
        return " ".join(rules) or '""'

    def _argument(self, key: str, nodes: list[Any], read_as: set[str]) -> str | None:
        """`read_as` are the types that the parser will try on the value's text."""
        lark, tags = self._lark, self._tags
        cases = self.cases(nodes)
        opener, _, rest = tags.argument.partition("{key}")
        before, after = rest.partition("{value}")[0], split_fields(rest)[-1]
        if is_labelled := "{is_string}" in before:
            read_as = set()
        read_as = set(read_as or _ALL_TYPES)
        if "number" in read_as:
            read_as.add("integer")
        rules = []
        texts = self._texts(cases, {"string"} if is_labelled else read_as)
        if texts:
            rules.append(f"{lark.literal(fill(before, is_string='true'))} {self._closed(texts)}")
        kinds = {kind for case in cases for kind in _types(case)} & read_as - {"string"}
        if not is_labelled:  # these are among the texts
            kinds -= {"null", "boolean"} | (
                _unbounded_numbers(cases) if _has_strings(cases) else set()
            )
        if kinds and (value := self._json([*nodes, {"type": sorted(kinds)}])):
            lead = lark.literal(fill(before, is_string="false"))
            rules.append(f"{lead} {value} {lark.literal(after)}")
        return lark.rule(f"{lark.literal(opener)} {key} ({' | '.join(rules)})") if rules else None

    def _closed(self, texts: list[str]) -> str:
        """One of the texts, and its closing tag. Only a text without limits may quote that tag."""
        lark, tags = self._lark, self._tags
        if "ANY" not in texts or lark.has_token(tags.closer) or len(self._followers) < 2:
            text = "ANY" if "ANY" in texts else " | ".join(texts)
            return f"{lark.up_to(text, tags.closer)} {lark.literal(tags.separator)}"
        # The value goes on after a closing tag unless another tag follows. Only "<" tells so, or
        # a model that skips a required argument could not be led back to it.
        closer, followers = tags.bare_closer + tags.separator, one_of(self._followers)
        first = f"ANY & ~(ANY {quoted(tags.bare_closer)} SPACE {followers} ANY)"
        starts = one_of({follower[0]: None for follower in self._followers})
        later = f"{first} & ~(SPACE {followers} ANY)"
        rest = lark.lazy(f"(({later}) {quoted(closer)}) & ~({starts} ANY)")
        return f"{lark.up_to(first, closer)} {rest}*"

    def _texts(self, cases: list[Case], read_as: set[str]) -> list[str]:
        """One terminal has strings and all that looks like one, or the lexer would never leave it.

        A string that the parser would take for another value is left out, unless that fits too.
        """
        words = {word: orjson.loads(json) for word, json in WORDS.items()}
        words = {word: value for word, value in words.items() if _type_of(value) in read_as}
        allowed = [word for word in words if any(self._admits(x, words[word]) for x in cases)]
        texts = [one_of(allowed)] if allowed else []
        if "string" not in read_as or not _has_strings(cases):
            return texts
        free = _unbounded_numbers(cases) & read_as
        texts += [_ANY_NUMBER[kind] for kind in sorted(free)]
        misread = [f"ANY {quoted(self._tags.bare_closer)} ANY"]
        if wrong := [word for word in words if word not in allowed]:
            misread.append(f"SPACE {one_of(wrong)} SPACE")
        starts = {_STARTS[kind] for kind in (read_as & _STARTS.keys()) - free}
        if not any(case for case in cases):  # anything fits
            starts = set()
        misread += [f"SPACE {start} ANY" for start in sorted(starts)]
        if self._tags.cdata:
            misread.append(f"{quoted(CDATA[0])} ANY")
        for case in cases:
            if (values := _constants(case)) is not None:
                if strings := [
                    text
                    for text in self._fitting(case, values, {"string"})
                    if as_json(text, read_as)[0] == '"' and self._tags.bare_closer not in text
                ]:
                    texts.append(one_of(strings))
            elif "string" in _types(case) and self._json([*case, {"type": "string"}]):
                fits = " & ".join(string_terminals(case, self._judge) or ["ANY"])
                is_free = fits == "ANY" and len(misread) == 1
                texts.append("ANY" if is_free else f"({fits} & ~({' | '.join(misread)}))")
                if self._tags.cdata:
                    opener, closer = map(quoted, CDATA)
                    texts.append(f"({opener} ({fits} & ~(ANY {closer} ANY)) {closer})")
        return texts

    def _admits(self, case: Case, word: bool | None) -> bool:
        values = _constants(case)
        return _type_of(word) in _types(case) and (values is None or any(x is word for x in values))


def _types(case: Case) -> set[str]:
    """With "integer" wherever there is "number"."""
    types = set(_ALL_TYPES)
    for node in case:
        if "type" in node:
            own = {node["type"]} if isinstance(node["type"], str) else set(node["type"])
            types &= own | {"integer"} if "number" in own else own
    return types


def _type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else JSON_TYPES[type(value)]


def _constants(case: Case) -> list[Any] | None:
    """The only values that a case can have, if it lists them."""
    lists = [
        [x["const"]] if "const" in x else x["enum"] for x in case if x.keys() & {"const", "enum"}
    ]
    if not lists:
        return None
    spellings = [set(map(JSON.spell, values)) for values in lists[1:]]
    return [value for value in lists[0] if all(JSON.spell(value) in each for each in spellings)]


def _has_strings(cases: list[Case]) -> bool:
    return any("string" in _types(case) and _constants(case) is None for case in cases)


def _unbounded_numbers(cases: list[Case]) -> set[str]:
    keywords = {"const", "enum", *_NUMBER_KEYWORDS}
    free = (case for case in cases if not any(node.keys() & keywords for node in case))
    return {kind for case in free for kind in _types(case) & {"integer", "number"}}


def _of_others(node: Schema) -> Any:
    """What an object's schema says of a property that it does not name."""
    return True if "patternProperties" in node else node.get("additionalProperties", True)


def _items(node: Schema) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest."""
    if isinstance(node.get("items"), list):
        return node["items"], node.get("additionalItems", True)
    return node.get("prefixItems", []), node.get("items", True)
