"""The base of the writers that turn a tool's schema into rules, for arguments that are not JSON.

The writers take schemas from `enforceable`, and admit no value that those do not. Values that look
the same as in JSON, such as numbers, are left to llguidance's own JSON Schema compiler.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import orjson

from aioinfer.text.grammar.lark import Lark, one_of
from aioinfer.text.grammar.refusals import SchemaError, Strictness, schema_problem
from aioinfer.text.json_schema import JSON_TYPES, Schema, items_of
from aioinfer.text.syntax import JSON

Case = list[Schema]
"""One choice of branch for each of a schema's unions: plain schemas that must all hold."""

OPTIONAL_SPACES = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
"""llguidance's options for JSON with at most one space after a comma or a colon."""

ALL_TYPES = frozenset(JSON_TYPES.values())
JSON_ONLY_KEYWORDS = ("patternProperties", "minProperties", "maxProperties")
"""Keywords of objects that only llguidance's own JSON compiler can enforce."""
MAX_CONTAINERS = 200
"""Past this many arrays and objects in one tool, the rest are enforced as JSON.

llguidance follows rules on the native stack, which too many would overflow.
"""
_KEY = r"/[A-Za-z_][-A-Za-z0-9_.]*/"


class ArgumentWriter(ABC):
    def __init__(self, lark: Lark, definitions: Schema, strictness: Strictness) -> None:
        self._lark = lark
        self._definitions = definitions
        self._strictness = strictness
        self._num_containers = 0

    def write(self, schema: Schema) -> str:
        """Write the rule for a tool's arguments, and return its name."""
        cases = [case for case in self._cases(schema["allOf"]) if "object" in case_types(case)]
        if not (rules := [rule for case in cases for rule in self._arguments(case)]):
            raise SchemaError("no arguments fit it that the model's format can hold")
        return self._lark.rule(*rules)

    def _arguments(self, case: Case) -> Iterator[str]:
        """Yield the alternatives for the arguments of one case."""
        if values := case_constants(case):
            yield from (
                self._constant_arguments(x) for x in self._admitted(case, values, {"object"})
            )
            return
        for keyword in JSON_ONLY_KEYWORDS:
            if any(keyword in node for node in case):
                self._strictness.refuse(f"`{keyword}` at # is not supported in this model's format")
        if (rule := self._object(case, outermost=True)) is not None:
            yield rule

    def _cases(self, nodes: Sequence[Any]) -> list[Case]:
        """Expand the references and unions of schemas that must all hold."""
        cases: list[Case] = [[]]
        for node in nodes:
            if isinstance(node, bool):
                options: list[Case] = [[]] if node else []
            elif "$ref" in node:
                options = self._cases([self._definitions[node["$ref"].rpartition("/")[2]]])
            elif "allOf" in node:
                options = self._cases(node["allOf"])
            # `oneOf` is the same as `anyOf` here, since its branches are known to be disjoint.
            elif node.keys() & {"anyOf", "oneOf"}:
                branches = node.get("anyOf", node.get("oneOf"))
                options = [case for branch in branches for case in self._cases([branch])]
            else:
                options = [[node]]
            self._lark.spend(1 + len(cases) * len(options))
            cases = [case + option for case in cases for option in options]
        return cases

    @abstractmethod
    def _constant_arguments(self, arguments: dict[str, Any]) -> str:
        """Return the rule for exactly these arguments."""

    @abstractmethod
    def _object(self, case: Case, outermost: bool) -> str | None:
        """Return the rule for an object, or None if no object fits the case."""

    def _json(self, nodes: Sequence[Any]) -> str | None:
        """Return a rule for JSON that fits all of `nodes`, or None if no value does."""
        schema = self._standalone(nodes)
        if problem := schema_problem(schema):
            if "unsatisfiable" in problem.lower():
                return None
            raise SchemaError(problem)
        return self._lark.part("json_schema", schema | {"x-guidance": OPTIONAL_SPACES})

    def _standalone(self, nodes: Sequence[Any]) -> Schema:
        """Combine `nodes` into a schema that carries the definitions which it refers to."""
        schema: Schema = {"allOf": [True, *nodes]}
        if b'"$ref"' in (text := orjson.dumps(schema)):
            text = orjson.dumps(schema := schema | {"$defs": self._definitions})
        self._lark.spend(1 + len(text) // 32)
        return schema

    def _admitted(self, case: Case, values: list[Any], types: set[str]) -> list[Any]:
        """Return the `values` that have one of `types` and fit the case's other keywords."""
        types = types & case_types(case)
        values = [value for value in values if json_type(value) in types]
        others = [node for node in case if node.keys() - {"type", "const", "enum"}]
        return [
            value
            for value in values
            if not (others and schema_problem(self._standalone([*others, {"const": value}])))
        ]

    def _members(self, case: Case) -> tuple[dict[str, list[Any]], set[str], list[Any] | None]:
        """Return the schemas of each named property, the required names, and the others' schemas.

        The last is None if the grammar should offer no other properties.
        """
        required = {name for node in case for name in node.get("required", ())}
        named = [name for node in case for name in node.get("properties", ())]
        properties = {
            name: [x.get("properties", {}).get(name, _additional_schema(x)) for x in case]
            for name in dict.fromkeys([*named, *sorted(required)])
        }
        others = [_additional_schema(node) for node in case]
        is_open = not properties or any("additionalProperties" in node for node in case)
        return properties, required, others if is_open else None

    def _needs_json(self, case: Case, kind: str) -> bool:
        """Count an array or an object, and tell whether it can only be enforced as JSON."""
        self._num_containers += 1
        return self._num_containers > MAX_CONTAINERS or (
            kind == "object" and any(node.keys() & JSON_ONLY_KEYWORDS for node in case)
        )

    def _items(
        self, case: Case, rule_for: Callable[[list[Any]], str | None], comma: str
    ) -> str | None:
        """Return the rule for an array's items, or None if no array fits the case."""
        min_items = max((int(node.get("minItems", 0)) for node in case), default=0)
        max_items = min(
            (int(node["maxItems"]) for node in case if "maxItems" in node), default=None
        )
        shapes = [items_of(node) for node in case]
        leading = max((len(first) for first, _ in shapes), default=0)
        items: list[str] = []
        for at in range(leading + 1):
            item = rule_for([first[at] if at < len(first) else rest for first, rest in shapes])
            if item is None:
                max_items = at if max_items is None else min(max_items, at)
                break
            items.append(item)
        if max_items is not None and min_items > max_items:
            return None
        if max_items == 0:
            return ""
        items = items[:max_items]
        # The last of `items` stands for itself and all that follow it.
        more = "" if max_items is None else max_items - len(items)
        rule = items[-1]
        if more != 0:
            rule += f" ({comma} {items[-1]}){{{max(0, min_items - len(items))},{more}}}"
        for at in reversed(range(len(items) - 1)):
            tail = group(f"{comma} {self._lark.rule(rule)}", optional=min_items <= at + 1)
            rule = f"{items[at]} {tail}"
        return group(rule, optional=min_items == 0)

    def _other_keys(self, properties: Sequence[str]) -> str:
        """Return a terminal for any bare key that is not one of `properties`."""
        return self._lark.terminal(f"{_KEY} & ~{one_of(properties)}" if properties else _KEY)


def group(rule: str, optional: bool) -> str:
    return f"({rule})?" if optional else f"({rule})"


def case_types(case: Case) -> set[str]:
    """Return the JSON types that a case admits. "number" always comes with "integer"."""
    types = set(ALL_TYPES)
    for node in case:
        if "type" in node:
            own = {node["type"]} if isinstance(node["type"], str) else set(node["type"])
            types &= own | {"integer"} if "number" in own else own
    return types


def json_type(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else JSON_TYPES[type(value)]


def case_constants(case: Case) -> list[Any] | None:
    """Return the only values that a case can have, or None without `const` or `enum`."""
    lists = [
        [x["const"]] if "const" in x else x["enum"] for x in case if x.keys() & {"const", "enum"}
    ]
    if not lists:
        return None
    spellings = [set(map(JSON.spell, values)) for values in lists[1:]]
    return [value for value in lists[0] if all(JSON.spell(value) in each for each in spellings)]


def _additional_schema(node: Schema) -> Any:
    """Return the schema for a property that an object's schema does not name."""
    return True if "patternProperties" in node else node.get("additionalProperties", True)
