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

from aioinfer.text.flat_schemas import (
    COMBINERS,
    DEFINITIONS,
    Schema,
    flatten,
    map_subschemas,
    with_note,
)
from aioinfer.text.formats import JSON

Function = dict[str, Any]
"""A tool's `name`, `description` and `parameters`."""

MAX_CACHED_TOOLS = 512
MAX_CACHED_BYTES = 1 << 15
KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum", "default")
"""Gemma 4's template skips a property that has the name of some of these."""

_TAG = re.compile(r"probe\d+tag")


class ToolFitter:
    def __init__(self, render: Callable[[Function], str]) -> None:
        """`render` gives a prompt with one tool, which is empty if the template refuses it."""
        self._render = render
        self._fit_json = lru_cache(MAX_CACHED_TOOLS)(lambda data: self._fit(json.decode(data)))
        named = {key: {"type": "string", "description": f"probe-{key}"} for key in KEYWORDS}
        prompt = self._prompt({"type": "object", "properties": named})
        self._hidden_names = {key for key in KEYWORDS if f"probe-{key}" not in prompt}

    def fit(self, function: Function, shield: str) -> Function:
        """An agent sends the same tools with every request, so the results are kept."""
        data = json.encode(function)
        fitted = self._fit_json(data) if len(data) <= MAX_CACHED_BYTES else self._fit(function)
        if not self._hidden_names:
            return fitted
        return fitted | {"parameters": self._disguised(fitted["parameters"], shield)}

    def _fit(self, function: Function) -> Function:
        return next((form for form in self._forms(function) if self._render(form)), function)

    def _forms(self, function: Function) -> Iterator[Function]:
        schema = function["parameters"]
        if self._incomplete(schema) == set():
            yield function
        flat = schema
        # The schema is the client's, and any keyword may have a value of the wrong type.
        with suppress(ValueError, LookupError, RecursionError, TypeError, AttributeError):
            flat = flatten(schema)
            if (incomplete := self._incomplete(flat)) is not None:
                properties = {
                    name: _with_own_json(each) if name in incomplete else each
                    for name, each in flat.get("properties", {}).items()
                }
                yield function | {"parameters": flat | {"properties": properties}}
        described = with_note(function, f"The parameters' JSON Schema: {JSON.spell(schema)}")
        yield described | {"parameters": _outline(flat)}
        yield described | {"parameters": _outline({})}

    def _incomplete(self, schema: Schema) -> set[str] | None:
        """The parameters that are shown only in part. None if a description cannot mend that."""
        tagger, properties = _Tagger(), schema.get("properties", {})
        if not isinstance(properties, dict):
            return None
        tagged = tagger.tagged({key: x for key, x in schema.items() if key != "properties"}, "")
        needed = tagger.take()
        inside: dict[str, set[str]] = {}
        tagged["properties"] = {}
        for name, each in properties.items():
            own = tagger.tagged(each if isinstance(each, dict) else {}, "")
            inside[name] = tagger.take()
            tagged["properties"][tagger.tag()] = own | {"description": tagger.tag()}
            needed |= tagger.take()
        shown = set(_TAG.findall(self._prompt(tagged)))
        if not needed <= shown:
            return None
        return {name for name, tags in inside.items() if not tags <= shown}

    def _prompt(self, schema: Schema) -> str:
        return self._render({"name": "probe_tool", "description": "A", "parameters": schema})

    def _disguised(self, schema: Any, shield: str) -> Any:
        """With a shield after a name, the template does not know it, and the model sees it."""
        if not isinstance(schema, dict):
            return schema

        def disguise(name: object) -> object:
            return name + shield if isinstance(name, str) and name in self._hidden_names else name

        schema = map_subschemas(schema, lambda each, _: self._disguised(each, shield))
        if isinstance(schema.get("properties"), dict):
            schema["properties"] = {disguise(name): x for name, x in schema["properties"].items()}
        if isinstance(schema.get("required"), list):
            schema["required"] = [*map(disguise, schema["required"])]
        return schema


class _Tagger:
    def __init__(self) -> None:
        self._count = 0
        self._recent: set[str] = set()

    def tag(self) -> str:
        self._count += 1
        self._recent.add(tag := f"probe{self._count}tag")
        return tag

    def take(self) -> set[str]:
        """The tags that were made since the last call."""
        recent = self._recent
        self._recent = set()
        return recent

    def tagged(self, schema: Any, keyword: str) -> Any:
        """`keyword` is the one that the schema stands under."""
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


def _with_own_json(schema: Schema) -> Schema:
    rest = {key: value for key, value in schema.items() if key != "description"}
    return with_note(schema, f"JSON Schema: {JSON.spell(rest)}")


def _outline(schema: Schema) -> Schema:
    """The parameters' names and types."""
    found = schema.get("properties")
    properties = {
        name: {"type": each["type"]} if isinstance(each, dict) and "type" in each else {}
        for name, each in (found if isinstance(found, dict) else {}).items()
    }
    required = schema.get("required")
    names = [name for name in properties if isinstance(required, list) and name in required]
    return {"type": "object", "properties": properties, "required": names}
