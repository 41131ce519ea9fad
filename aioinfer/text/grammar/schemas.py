"""Rewrites a JSON Schema into one that llguidance enforces in full.

Every value that the result admits fits the original. Only known keywords are copied, which drops
annotations, `x-guidance`, and `$schema`, under which llguidance skips the keywords of other drafts.
"""

from collections.abc import Iterable
from typing import Any

from aioinfer.text.grammar import workarounds
from aioinfer.text.grammar.refusals import SchemaError, Strictness, schema_problem
from aioinfer.text.grammar.scalars import (
    has_inexact_integer,
    is_number,
    number_keywords,
    string_schemas,
)
from aioinfer.text.json_schema import Schema, resolve

MAX_DEPTH = 100
"""The limit on the nesting of schemas, counting references."""
MAX_TOTAL_REF_DEPTH = 1000
"""The limit on the depth of each definition's deepest `$ref`, summed over the definitions.

llguidance follows references on the native stack.
"""
MAX_SUBSCHEMAS = 10_000
MAX_PROPERTIES = 2000
"""The limit on distinct property names.

`allOf` may put them all in one object, and llguidance recurses over an object's properties.
"""

Discriminators = tuple[str, ...] | None
"""Unless None, the value must be an object with these properties, which tell unions apart."""

MAX_COUNT = 2**31 - 1
_MAX_KEYWORDS = ("maxLength", "maxItems", "maxProperties")
_COPIED_KEYWORDS = ("type", "required", "minLength", "minItems", "minProperties")
_SUBSCHEMA_KEYWORDS = ("items", "additionalItems", "additionalProperties")
_UNSUPPORTED_KEYWORDS = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
}


def enforceable(schema: Any, strict: bool, discriminators: Discriminators = None) -> Schema:
    """Rewrite a schema. A keyword that cannot be enforced is an error if `strict`, else dropped."""
    rewriter = _Rewriter(schema, strict)
    root = rewriter.rewrite(schema, "#", 0, discriminators)
    rewriter.work_around()
    # llguidance would never leave a definition that always contains itself, so find the others.
    finite: set[str] = set()
    num_finite = -1
    while num_finite < len(finite):
        num_finite = len(finite)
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
        self._strictness = Strictness(strict)
        self._names: dict[tuple[str, Discriminators], str] = {}
        self._num_visits = 0
        self._properties: set[str] = set()
        self._current_definition = (
            "",
            0,
        )  # the definition being rewritten, and the depth of its top
        self._ref_depths: dict[str, int] = {}
        self._results: list[Schema] = []

    def rewrite(
        self, node: Any, path: str, depth: int, discriminators: Discriminators = None
    ) -> Any:
        """Rewrite one subschema. `path` is its place in the client's schema, for errors."""
        self._visit(depth)
        if isinstance(node, bool):
            return node if discriminators is None or not node else {"type": "object"}
        if not isinstance(node, dict):
            self._strictness.refuse(f"{path} is not a schema, which is an object or a boolean")
            return True
        if node.get("not") in ({}, True):  # how zod says "never"
            return False
        node = self._with_names_as_properties(node)
        for key in _UNSUPPORTED_KEYWORDS:
            if key in node and node[key] not in _NO_OP_VALUES.get(key, ()):
                self._strictness.refuse(f"`{key}` at {path} is not supported")
        if node is not self._root and "$id" in node and node.keys() & {"$defs", "definitions"}:
            self._strictness.refuse(f"`$id` at {path} starts a schema with definitions of its own")
        result = {key: node[key] for key in _COPIED_KEYWORDS if key in node}
        if not isinstance(result.get("required", []), list):
            self._strictness.refuse(f"`required` at {path} is not a list of names")
            del result["required"]
        self._count_names(result.get("required", ()))
        for key in _MAX_KEYWORDS:
            if key in node:
                result[key] = min(node[key], MAX_COUNT) if is_number(node[key]) else node[key]
        result |= number_keywords(node, path, self._strictness) | self._children(
            node, path, depth + 1
        )
        self._check_counts(result, path)
        self._results.append(result)
        parts = self._combined(node, path, depth + 1, discriminators)
        if discriminators is not None and not node.keys() & {"$ref", "anyOf", "oneOf"}:
            parts.append({"type": "object", "required": list(discriminators)})
        parts = [
            *([result] if result else []),
            *parts,
            *string_schemas(node, path, self._strictness),
        ]
        if len(parts) > 1:
            return {"allOf": parts}
        return parts[0] if parts else True

    def work_around(self) -> None:
        workarounds.exclude_whole_bounds(self._results)
        workarounds.make_multiples_whole(self._results)
        workarounds.name_patterned_keys(
            self._results, self._properties, lambda names: self._visit(0, 1 + names // 20)
        )

    def _visit(self, depth: int, count: int = 1) -> None:
        self._num_visits += count
        if depth > MAX_DEPTH:
            raise SchemaError(f"it is more than {MAX_DEPTH} levels deep, counting each `$ref`")
        if self._num_visits > MAX_SUBSCHEMAS:
            raise SchemaError(f"it has more than {MAX_SUBSCHEMAS:,} subschemas")

    def _count_names(self, names: Iterable[Any]) -> None:
        self._properties.update(map(str, names))
        if len(self._properties) > MAX_PROPERTIES:
            raise SchemaError(f"`properties` and `required` have over {MAX_PROPERTIES:,} names")

    def _children(self, node: Schema, path: str, depth: int) -> Schema:
        """Rewrite the keywords that hold the schemas of properties and items."""
        result: Schema = {}
        for key in ("properties", "patternProperties"):
            if isinstance(named := node.get(key), dict):
                self._count_names(named)
                result[key] = {
                    name: self.rewrite(child, f"{path}/{key}/{name}", depth)
                    for name, child in named.items()
                }
            elif key in node:
                self._strictness.refuse(f"`{key}` at {path} is not an object")
        for key in (*_SUBSCHEMA_KEYWORDS, "prefixItems"):
            if key == "prefixItems" or (key == "items" and isinstance(node.get(key), list)):
                if children := self._rewrite_list(node, key, path, depth):
                    result[key] = children
            elif key in node:
                result[key] = self.rewrite(node[key], f"{path}/{key}", depth)
        patterns = dict.fromkeys(result.get("patternProperties", ()), True)
        if patterns and not self._strictness.checked(
            "object", {"patternProperties": patterns}, path
        ):
            del result["patternProperties"]
            result.pop("additionalProperties", None)
        return result

    def _rewrite_list(
        self, node: Schema, key: str, path: str, depth: int, discriminators: Discriminators = None
    ) -> list[Any]:
        if not isinstance(children := node.get(key, []), list):
            self._strictness.refuse(f"`{key}` at {path} is not a list of schemas")
            return []
        return [
            self.rewrite(x, f"{path}/{key}/{i}", depth, discriminators)
            for i, x in enumerate(children)
        ]

    def _combined(
        self, node: Schema, path: str, depth: int, discriminators: Discriminators
    ) -> list[Any]:
        """Return a schema for each of `allOf`, `$ref`, `anyOf`, `oneOf`, `const` and `enum`."""
        parts = self._rewrite_list(node, "allOf", path, depth)
        if "$ref" in node:
            parts.append(self._reference(node["$ref"], path, depth, discriminators))
        if "anyOf" in node:
            parts.append({"anyOf": self._rewrite_list(node, "anyOf", path, depth, discriminators)})
        if "oneOf" in node:
            # llguidance accepts `oneOf` if it sees that the branches are disjoint, but does not
            # look behind `$ref`. With a discriminator they are, and `anyOf` means the same.
            if (discriminator := self._discriminator(node["oneOf"], depth)) is not None:
                discriminators = tuple(sorted({*(discriminators or ()), discriminator}))
            key = "oneOf" if discriminator is None and self._strictness.strict else "anyOf"
            parts.append({key: self._rewrite_list(node, "oneOf", path, depth, discriminators)})
        for key in ("const", "enum"):
            if key in node and has_inexact_integer(node[key]):
                self._strictness.refuse(f"`{key}` at {path} has an integer beyond 2^53")
            elif key in node:
                self._count_names(_keys_in(node[key]))
                parts.append({key: node[key]})
        return parts

    def _reference(
        self, reference: Any, path: str, depth: int, discriminators: Discriminators
    ) -> Any:
        """Rewrite a reference's target into a definition, once, and return a reference to that."""
        if (target := resolve(self._root, reference)) is None:
            self._strictness.refuse(
                f"`$ref` at {path} does not point into this schema, as '#/$defs/Name' would, "
                "and nothing is fetched"
            )
            return self.rewrite(True, path, depth, discriminators)
        outer, top = self._current_definition
        self._ref_depths[outer] = max(self._ref_depths.get(outer, 0), depth - top)
        if sum(self._ref_depths.values()) > MAX_TOTAL_REF_DEPTH:
            raise SchemaError("too many of its definitions hold a `$ref`")
        if (name := self._names.get((reference, discriminators))) is None:
            name = self._names[reference, discriminators] = str(len(self._names))
            self._current_definition = (name, depth)
            self.definitions[name] = self.rewrite(target, reference, depth, discriminators)
            self._current_definition = (outer, top)
        return {"$ref": f"#/$defs/{name}"}

    def _discriminator(self, branches: Any, depth: int) -> str | None:
        """Find a property whose constant values tell every branch from every other."""
        if not isinstance(branches, list) or not branches:
            return None
        tables = [self._constants(branch, depth) for branch in branches]
        for name in tables[0]:
            values = [value for table in tables for value in table.get(name, ())]
            if all(name in table for table in tables) and len(values) == len(set(values)):
                return name
        return None

    def _constants(self, node: Any, depth: int) -> dict[str, set[Any]]:
        """Return an object's properties that have a `const` or an `enum`, with their values."""
        self._visit(depth)
        if not isinstance(node, dict):
            return {}
        if "$ref" in node:
            return self._constants(resolve(self._root, node["$ref"]), depth + 1)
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
        return (
            resolve(self._root, node["$ref"]) if isinstance(node, dict) and "$ref" in node else node
        )

    def _with_names_as_properties(self, node: Schema) -> Schema:
        """Rewrite `propertyNames` with an enum or a pattern into keywords that can be enforced."""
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

    def _check_counts(self, result: Schema, path: str) -> None:
        """Refuse `minProperties` and `maxProperties` where a grammar cannot enforce them."""
        if not (counts := [key for key in ("minProperties", "maxProperties") if key in result]):
            return
        required = [name for name in result.get("required", ()) if isinstance(name, str)]
        min_properties = result.get("minProperties", 0)
        # A grammar counts a key that is written twice as two.
        if is_number(min_properties) and min_properties > len(required) + 1:
            self._strictness.refuse(
                f"`minProperties` at {path} needs more than one key beyond `required`"
            )
        shape = {"properties": dict.fromkeys(result.get("properties", ()), True)}
        if problem := schema_problem(
            shape | {"required": required} | {k: result[k] for k in counts}
        ):
            self._strictness.refuse(f"`{counts[0]}` at {path}: {problem}")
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
    """Return the keys of all objects in a JSON value."""
    if isinstance(value, dict):
        return [*value, *_keys_in(list(value.values()))]
    return [key for item in value for key in _keys_in(item)] if isinstance(value, list) else []
