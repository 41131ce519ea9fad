"""Fits a tool's schema to a template that writes schemas in a syntax of its own.

Such a template leaves out what it does not understand, or fails on it. So each tool is first
rendered alone, with a unique tag in place of every name and every string of an `enum`. The first of
these forms whose tags all appear is the one that goes into the prompt:

1. The schema as it was sent.
2. The flattened schema. A parameter that is still not shown whole has its JSON in its description.
3. Only the parameters' names, with the whole schema's JSON in the tool's description.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import json

from aioinfer.text.flat_schemas import COMBINERS, DEFINITIONS, flatten, map_subschemas, with_note
from aioinfer.text.json_schema import Schema
from aioinfer.text.syntax import JSON

Function = dict[str, Any]
"""A tool's `name`, `description` and `parameters`, as a template gets them."""

MAX_CACHED_TOOLS = 512
MAX_CACHED_BYTES = 1 << 15
"""A tool whose JSON is larger than this is not cached."""
KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum", "default")
"""Gemma 4's template skips a property whose name is one of several of these keywords."""

_TAG = re.compile(r"probe\d+tag")


class ToolFitter:
    def __init__(self, render: Callable[[Function], str]) -> None:
        """`render` renders a prompt with one tool, and returns "" if the template refuses it."""
        self._render = render
        self._fit_json = lru_cache(MAX_CACHED_TOOLS)(lambda data: self._fit(json.decode(data)))
        named = {key: {"type": "string", "description": f"probe-{key}"} for key in KEYWORDS}
        prompt = self._prompt({"type": "object", "properties": named})
        self._hidden_names = {key for key in KEYWORDS if f"probe-{key}" not in prompt}

    def fit(self, function: Function, shield: str) -> Function:
        """Return the tool in a form that the template shows whole.

        Results are cached, since an agent sends the same tools with every request.
        """
        data = json.encode(function)
        fitted = self._fit_json(data) if len(data) <= MAX_CACHED_BYTES else self._fit(function)
        if not self._hidden_names:
            return fitted
        return fitted | {"parameters": self._with_shielded_names(fitted["parameters"], shield)}

    def _fit(self, function: Function) -> Function:
        return next(
            (candidate for candidate in self._candidates(function) if self._render(candidate)),
            function,
        )

    def _candidates(self, function: Function) -> Iterator[Function]:
        """Yield the forms that the module's docstring lists, best first."""
        schema = function["parameters"]
        if self._incomplete(schema) == set():
            yield function
        flat = schema
        # The schema is the client's, and any keyword may have a value of the wrong type.
        with suppress(ValueError, LookupError, RecursionError, TypeError, AttributeError):
            flat = flatten(schema)
            if (incomplete := self._incomplete(flat)) is not None:
                properties = {
                    name: _with_json_in_description(each) if name in incomplete else each
                    for name, each in flat.get("properties", {}).items()
                }
                yield function | {"parameters": flat | {"properties": properties}}
        described = with_note(function, f"The parameters' JSON Schema: {JSON.spell(schema)}")
        yield described | {"parameters": _outline(flat)}
        yield described | {"parameters": _outline({})}

    def _incomplete(self, schema: Schema) -> set[str] | None:
        """Return the parameters that the template shows only in part.

        Returns None if it leaves out something that no parameter's description can make up for.
        """
        tagger = _Tagger()
        properties = schema.get("properties", {})
        if not isinstance(properties, dict):
            return None
        tagged = tagger.tagged({key: x for key, x in schema.items() if key != "properties"}, "")
        needed = tagger.take()
        tags_by_name: dict[str, set[str]] = {}
        tagged["properties"] = {}
        for name, each in properties.items():
            own = tagger.tagged(each if isinstance(each, dict) else {}, "")
            tags_by_name[name] = tagger.take()
            tagged["properties"][tagger.tag()] = own | {"description": tagger.tag()}
            needed |= tagger.take()
        shown = set(_TAG.findall(self._prompt(tagged)))
        if not needed <= shown:
            return None
        return {name for name, tags in tags_by_name.items() if not tags <= shown}

    def _prompt(self, schema: Schema) -> str:
        return self._render({"name": "probe_tool", "description": "A", "parameters": schema})

    def _with_shielded_names(self, schema: Any, shield: str) -> Any:
        """Append the shield to names that the template would skip. The model never sees it."""
        if not isinstance(schema, dict):
            return schema

        def shielded(name: object) -> object:
            return name + shield if isinstance(name, str) and name in self._hidden_names else name

        schema = map_subschemas(schema, lambda each, _: self._with_shielded_names(each, shield))
        if isinstance(schema.get("properties"), dict):
            schema["properties"] = {shielded(name): x for name, x in schema["properties"].items()}
        if isinstance(schema.get("required"), list):
            schema["required"] = [*map(shielded, schema["required"])]
        return schema


class _Tagger:
    """Replaces a schema's names and strings by unique tags, which can be looked for in a prompt."""

    def __init__(self) -> None:
        self._count = 0
        self._recent: set[str] = set()

    def tag(self) -> str:
        self._count += 1
        self._recent.add(tag := f"probe{self._count}tag")
        return tag

    def take(self) -> set[str]:
        """Return the tags that were made since the last call."""
        recent = self._recent
        self._recent = set()
        return recent

    def tagged(self, schema: Any, keyword: str) -> Any:
        """Return a tagged copy of `schema`, which stands under `keyword` in its parent."""
        if not isinstance(schema, dict):
            return schema
        schema = map_subschemas(schema, self.tagged)
        schema.pop("required", None)
        if isinstance(schema.get("properties"), dict):
            schema["properties"] = {self.tag(): each for each in schema["properties"].values()}
        if isinstance(schema.get("enum"), list):
            schema["enum"] = [self.tag() if isinstance(x, str) else x for x in schema["enum"]]
        if isinstance(schema.get("const"), str):
            schema["const"] = self.tag()
        if isinstance(schema.get("$ref"), str):
            schema["$ref"] = self.tag()
        if keyword in COMBINERS or keyword in DEFINITIONS:  # a branch may have nothing but a type
            schema["description"] = self.tag()
        return schema


def _with_json_in_description(schema: Schema) -> Schema:
    rest = {key: value for key, value in schema.items() if key != "description"}
    return with_note(schema, f"JSON Schema: {JSON.spell(rest)}")


def _outline(schema: Schema) -> Schema:
    """Return a schema with only the parameters' names and types."""
    found = schema.get("properties")
    properties = {
        name: {"type": each["type"]} if isinstance(each, dict) and "type" in each else {}
        for name, each in (found if isinstance(found, dict) else {}).items()
    }
    required = schema.get("required")
    names = [name for name in properties if isinstance(required, list) and name in required]
    return {"type": "object", "properties": properties, "required": names}
