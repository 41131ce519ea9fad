"""Rewrites a JSON Schema into one that llguidance enforces in full.

What the result admits, the original admits. Only known keywords are copied, so annotations,
`$schema` (under which llguidance skips keywords of other drafts) and `x-guidance` are left behind.
"""

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from aioinfer.text.grammar import workarounds
from aioinfer.text.grammar.constraints import Schema
from aioinfer.text.grammar.refusals import Judge, SchemaError, problem_with
from aioinfer.text.grammar.scalars import (
    has_inexact_integer,
    is_number,
    number_keywords,
    string_schemas,
)

MAX_DEPTH = 100
"""Schemas inside schemas, references included."""
MAX_REACH = 1000
"""How deep each definition holds a `$ref`, summed. llguidance recurses on the native stack."""
MAX_SUBSCHEMAS = 10_000
MAX_PROPERTIES = 2000
"""Distinct names, since `allOf` may put all in one object, and llguidance recurses over those."""

Tags = tuple[str, ...] | None
"""If not None, the value must be an object that has these properties."""

_LONGEST = 2**31 - 1
_COUNTS = ("maxLength", "maxItems", "maxProperties")
_COPIED = ("type", "required", "minLength", "minItems", "minProperties")
_SINGLE = ("items", "additionalItems", "additionalProperties")
_UNENFORCED = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_VACUOUS: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
}


def enforceable(schema: Any, strict: bool, tags: Tags = None) -> Schema:
    """Unless `strict`, keywords that cannot be enforced are dropped."""
    rewriter = _Rewriter(schema, strict)
    root = rewriter.rewrite(schema, "#", 0, tags)
    rewriter.work_around()
    # llguidance would follow a definition that always holds itself, and never get out.
    finite: set[str] = set()
    known = -1
    while known < len(finite):
        known = len(finite)
        for name, definition in rewriter.definitions.items():
            if name not in finite and _can_end(definition, finite):
                finite.add(name)
    if not _can_end(root, finite):
        raise SchemaError("a `$ref` must always hold itself, so no value ever ends")
    definitions = {name: name in finite and x for name, x in rewriter.definitions.items()}
    return {"allOf": [root], "$defs": definitions}


class _Rewriter:
    def __init__(self, root: Any, strict: bool) -> None:
        self.definitions: Schema = {}
        self._root = root
        self._judge = Judge(strict)
        self._names: dict[tuple[str, Tags], str] = {}
        self._visits = 0
        self._properties: set[str] = set()
        self._inside = ("", 0)  # the definition being rewritten, and the depth of its top
        self._reach: dict[str, int] = {}
        self._results: list[Schema] = []

    def rewrite(self, node: Any, at: str, depth: int, tags: Tags = None) -> Any:
        self._visit(depth)
        if isinstance(node, bool):
            return node if tags is None or not node else {"type": "object"}
        if not isinstance(node, dict):
            self._judge.refuse(f"{at} is not a schema, which is an object or a boolean")
            return True
        if node.get("not") in ({}, True):  # how zod says "never"
            return False
        node = self._with_names_as_properties(node)
        for key in _UNENFORCED:
            if key in node and node[key] not in _VACUOUS.get(key, ()):
                self._judge.refuse(f"`{key}` at {at} is not supported")
        if node is not self._root and "$id" in node and node.keys() & {"$defs", "definitions"}:
            self._judge.refuse(f"`$id` at {at} starts a schema with definitions of its own")
        result = {key: node[key] for key in _COPIED if key in node}
        if not isinstance(result.get("required", []), list):
            self._judge.refuse(f"`required` at {at} is not a list of names")
            del result["required"]
        self._count(result.get("required", ()))
        for key in _COUNTS:
            if key in node:
                result[key] = min(node[key], _LONGEST) if is_number(node[key]) else node[key]
        result |= number_keywords(node, at, self._judge) | self._children(node, at, depth + 1)
        self._check_counts(result, at)
        self._results.append(result)
        parts = self._combined(node, at, depth + 1, tags)
        if tags is not None and not node.keys() & {"$ref", "anyOf", "oneOf"}:
            parts.append({"type": "object", "required": list(tags)})
        parts = [*([result] if result else []), *parts, *string_schemas(node, at, self._judge)]
        return parts[0] if len(parts) == 1 else {"allOf": parts} if parts else True

    def work_around(self) -> None:
        workarounds.exclude_whole_bounds(self._results)
        workarounds.make_multiples_whole(self._results)
        workarounds.name_patterned_keys(
            self._results, self._properties, lambda names: self._visit(0, 1 + names // 20)
        )

    def _visit(self, depth: int, count: int = 1) -> None:
        self._visits += count
        if depth > MAX_DEPTH:
            raise SchemaError(f"it is more than {MAX_DEPTH} levels deep, counting each `$ref`")
        if self._visits > MAX_SUBSCHEMAS:
            raise SchemaError(f"it has more than {MAX_SUBSCHEMAS:,} subschemas")

    def _count(self, names: Iterable[Any]) -> None:
        self._properties.update(map(str, names))
        if len(self._properties) > MAX_PROPERTIES:
            raise SchemaError(f"`properties` and `required` have over {MAX_PROPERTIES:,} names")

    def _children(self, node: Schema, at: str, depth: int) -> Schema:
        result: Schema = {}
        for key in ("properties", "patternProperties"):
            if isinstance(named := node.get(key), dict):
                self._count(named)
                result[key] = {
                    name: self.rewrite(child, f"{at}/{key}/{name}", depth)
                    for name, child in named.items()
                }
            elif key in node:
                self._judge.refuse(f"`{key}` at {at} is not an object")
        for key in (*_SINGLE, "prefixItems"):
            if key == "prefixItems" or (key == "items" and isinstance(node.get(key), list)):
                if children := self._each(node, key, at, depth):
                    result[key] = children
            elif key in node:
                result[key] = self.rewrite(node[key], f"{at}/{key}", depth)
        patterns = dict.fromkeys(result.get("patternProperties", ()), True)
        if patterns and not self._judge.tried("object", {"patternProperties": patterns}, at):
            del result["patternProperties"]
            result.pop("additionalProperties", None)
        return result

    def _each(self, node: Schema, key: str, at: str, depth: int, tags: Tags = None) -> list[Any]:
        if not isinstance(children := node.get(key, []), list):
            self._judge.refuse(f"`{key}` at {at} is not a list of schemas")
            return []
        return [self.rewrite(x, f"{at}/{key}/{i}", depth, tags) for i, x in enumerate(children)]

    def _combined(self, node: Schema, at: str, depth: int, tags: Tags) -> list[Any]:
        parts = self._each(node, "allOf", at, depth)
        if "$ref" in node:
            parts.append(self._reference(node["$ref"], at, depth, tags))
        if "anyOf" in node:
            parts.append({"anyOf": self._each(node, "anyOf", at, depth, tags)})
        if "oneOf" in node:
            # llguidance takes branches that it sees are disjoint, but does not look behind `$ref`.
            if (tag := self._tag(node["oneOf"], depth)) is not None:
                tags = tuple(sorted({*(tags or ()), tag}))
            key = "oneOf" if tag is None and self._judge.strict else "anyOf"
            parts.append({key: self._each(node, "oneOf", at, depth, tags)})
        for key in ("const", "enum"):
            if key in node and has_inexact_integer(node[key]):
                self._judge.refuse(f"`{key}` at {at} has an integer beyond 2^53")
            elif key in node:
                self._count(_keys_in(node[key]))
                parts.append({key: node[key]})
        return parts

    def _reference(self, reference: Any, at: str, depth: int, tags: Tags) -> Any:
        if (target := self._resolve(reference)) is None:
            self._judge.refuse(
                f"`$ref` at {at} does not point into this schema, as '#/$defs/Name' would, "
                "and nothing is fetched"
            )
            return self.rewrite(True, at, depth, tags)
        outer, top = self._inside
        self._reach[outer] = max(self._reach.get(outer, 0), depth - top)
        if sum(self._reach.values()) > MAX_REACH:
            raise SchemaError("too many of its definitions hold a `$ref`")
        if (name := self._names.get((reference, tags))) is None:
            name = self._names[reference, tags] = str(len(self._names))
            self._inside = (name, depth)
            self.definitions[name] = self.rewrite(target, reference, depth, tags)
            self._inside = (outer, top)
        return {"$ref": f"#/$defs/{name}"}

    def _resolve(self, reference: Any) -> Any:
        if not isinstance(reference, str):
            return None
        base, _, pointer = reference.partition("#")
        if base not in ("", self._root.get("$id")) or pointer[:1] not in ("", "/"):
            return None
        node = self._root
        for step in unquote(pointer).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            try:
                node = node[int(step) if isinstance(node, list) else step]
            except (LookupError, TypeError, ValueError):
                return None
        return node

    def _tag(self, branches: Any, depth: int) -> str | None:
        """A property whose constant value tells every branch from every other."""
        if not isinstance(branches, list) or not branches:
            return None
        tables = [self._constants(branch, depth) for branch in branches]
        for name in tables[0]:
            values = [value for table in tables for value in table.get(name, ())]
            if all(name in table for table in tables) and len(values) == len(set(values)):
                return name
        return None

    def _constants(self, node: Any, depth: int) -> dict[str, set[Any]]:
        """The properties of an object that have only a few values, with those values."""
        self._visit(depth)
        if not isinstance(node, dict):
            return {}
        if "$ref" in node:
            return self._constants(self._resolve(node["$ref"]), depth + 1)
        if isinstance(branches := node.get("oneOf") or node.get("anyOf"), list):
            tables = [self._constants(branch, depth + 1) for branch in branches or [None]]
            shared = [name for name in tables[0] if all(name in table for table in tables)]
            return {name: set().union(*(table[name] for table in tables)) for name in shared}
        found = {}
        properties = node.get("properties")
        for name, child in properties.items() if isinstance(properties, dict) else ():
            if isinstance(child := self._followed(child), dict):
                values = [child["const"]] if "const" in child else child.get("enum")
                if isinstance(values, list) and not any(isinstance(x, dict | list) for x in values):
                    found[name] = set(values)
        return found

    def _followed(self, node: Any) -> Any:
        return self._resolve(node["$ref"]) if isinstance(node, dict) and "$ref" in node else node

    def _with_names_as_properties(self, node: Schema) -> Schema:
        """A mapping whose keys are an enum, or match a pattern, needs no `propertyNames`."""
        names = node.get("propertyNames")
        if isinstance(names, dict) and len(names) == 1:
            names = self._followed(names)
        if not isinstance(names, dict) or node.keys() & {"properties", "patternProperties"}:
            return node
        names = {key: names[key] for key in names.keys() - {"title", "description"}}
        if names.pop("type", "string") != "string" or len(names) != 1:
            return node
        values = node.get("additionalProperties", True)
        closed = node | {"propertyNames": True, "additionalProperties": False}
        if isinstance(pattern := names.get("pattern"), str):
            return closed | {"patternProperties": {pattern: values}}
        if isinstance(keys := names.get("enum"), list):
            return closed | {"properties": {key: values for key in keys if isinstance(key, str)}}
        return node

    def _check_counts(self, result: Schema, at: str) -> None:
        if not (counts := [key for key in ("minProperties", "maxProperties") if key in result]):
            return
        required = [name for name in result.get("required", ()) if isinstance(name, str)]
        least = result.get("minProperties", 0)
        # A grammar counts a key that is written twice as two.
        if is_number(least) and least > len(required) + 1:
            self._judge.refuse(f"`minProperties` at {at} needs more than one key beyond `required`")
        shape = {"properties": dict.fromkeys(result.get("properties", ()), True)}
        if problem := problem_with(shape | {"required": required} | {k: result[k] for k in counts}):
            self._judge.refuse(f"`{counts[0]}` at {at}: {problem}")
            for key in counts:
                del result[key]


def _can_end(node: Any, finite: set[str]) -> bool:
    """Whether a rewritten schema has a value that needs only the `finite` definitions."""
    if not isinstance(node, dict):
        return True
    if "$ref" in node:
        return node["$ref"].rpartition("/")[2] in finite
    if branches := node.get("anyOf") or node.get("oneOf"):
        return any(_can_end(branch, finite) for branch in branches)
    needed = node.get("allOf", [])
    if node.get("type") == "object":
        properties = node.get("properties", {})
        needed = [properties.get(str(name)) for name in node.get("required", ())]
    elif node.get("type") == "array" and node.get("minItems"):
        needed = node.get("prefixItems", [node.get("items")])[:1]
    return all(_can_end(child, finite) for child in needed)


def _keys_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [*value, *_keys_in(list(value.values()))]
    return [key for item in value for key in _keys_in(item)] if isinstance(value, list) else []
