"""GET /openapi.json, generated from the wire structs, and /docs, which is that as a page."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from html import escape
from typing import Any

import msgspec
from aiohttp import web

from aioinfer import __version__
from aioinfer.http.core.errors import ErrorBody
from aioinfer.http.core.exchange import Exchange, json_response
from aioinfer.http.core.unsupported import REFUSAL
from aioinfer.http.messages import output as messages
from aioinfer.http.routes import Route

Schema = dict[str, Any]

_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
td { border-top: 1px solid #8884; padding: .25rem 1rem .25rem 0; vertical-align: top }
td:first-child, h3 { font-family: ui-monospace, monospace }
td:first-child { width: 40% }
td, h3 { overflow-wrap: anywhere }
h3 { margin: 2rem 0 .5rem; font-size: 1rem }
a { color: light-dark(#3558d6, #8ba5ff); text-decoration: none }
a:hover { text-decoration: underline }
:target { background: #8883 }
"""
_BOUNDS = {
    "minimum": "from",
    "exclusiveMinimum": "above",
    "maximum": "up to",
    "maxLength": "length up to",
    "maxItems": "items up to",
    "maxProperties": "entries up to",
}


class Reference:
    def __init__(self, routes: Sequence[Route], root_path: str) -> None:
        self._described = routes
        self._root_path = root_path
        self.routes = [
            Route("GET", "/openapi.json", "", self._json, "nothing", "application/json"),
            Route("GET", "/docs", "", self._page, "nothing", "text/html"),
        ]

    async def _json(self, _: Exchange) -> web.Response:
        return json_response(self._document)

    async def _page(self, _: Exchange) -> web.Response:
        headers = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
        page = "\n".join(_html(self._document))
        return web.Response(text=page, content_type="text/html", headers=headers)

    @cached_property
    def _document(self) -> Schema:
        named = (kind for r in self._described for kind in (r.body, r.reply, r.chunk, _error(r)))
        kinds = [kind for kind in dict.fromkeys(named) if kind and not isinstance(kind, str)]
        references, schemas = msgspec.json.schema_components(
            kinds, ref_template="#/components/schemas/{name}"
        )
        paths: Schema = {}
        for route in self._described:
            operations = paths.setdefault(re.sub(r":[^}]*", "", route.path), {})
            operations[route.method.lower()] = _operation(
                route, dict(zip(kinds, references, strict=True))
            )
        return {
            "openapi": "3.1.0",
            "info": {"title": "aioinfer", "version": __version__},
            "servers": [{"url": self._root_path or "/"}],
            "paths": paths,
            "components": {
                "schemas": schemas,
                "securitySchemes": {
                    "key": {"type": "http", "scheme": "bearer"},
                    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
                },
            },
        }


def _operation(route: Route, references: dict[Any, Schema]) -> Schema:
    def content(kind: Any, media: str = "application/json") -> Schema:
        return {kind: {}} if isinstance(kind, str) else {media: {"schema": references[kind]}}

    streamed = content(route.chunk, "text/event-stream") if route.chunk else {}
    operation: Schema = {
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)", route.path)
        ],
        "responses": {"200": {"description": "Reply", "content": content(route.reply) | streamed}},
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": content(route.body)}
    if route.needs != "nothing":
        operation["security"] = [{"key": []}, {"x-api-key": []}, {}]
        error = content(_error(route))
        operation["responses"]["default"] = {"description": "Error", "content": error}
    return operation


def _error(route: Route) -> type[msgspec.Struct]:
    return messages.MessagesError if route.path.startswith(messages.PATH) else ErrorBody


def _html(document: Schema) -> Iterator[str]:
    schemas = document["components"]["schemas"]
    yield "<!doctype html><html lang=en><meta charset=utf-8><title>aioinfer API</title>"
    yield f"<meta name=viewport content='width=device-width'><style>{_STYLE}</style>"
    yield f"<h1>aioinfer {__version__}</h1><p>Also as <a href=openapi.json>OpenAPI</a>."
    yield "Try the model in the <a href=./>console</a>.<table>"
    routes = [
        (escape(method + path), escape(f"{method.upper()} {path}"), operation)
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    ]
    for anchor, title, operation in routes:
        yield f"<tr><td><a href='#{anchor}'>{title}</a><td>{escape(operation['summary'])}"
    yield "</table><h2>Routes</h2>"
    for anchor, title, operation in routes:
        yield f"<h3 id='{anchor}'>{title}</h3><p>{escape(operation['summary'])}<table>"
        body = {"description": "Body", "content": {}} | operation.get("requestBody", {})
        for part in (body, *operation["responses"].values()):
            for media, content in part["content"].items():
                kind = _describe(content.get("schema", {"type": "text"}), schemas)
                yield f"<tr><td>{part['description']}<td>{kind}, as {media}"
        yield "</table>"
    yield "<h2>Types</h2>"
    for name, schema in sorted(schemas.items(), key=lambda item: item[1]["title"]):
        yield f"<h3 id='{escape(name)}'>{escape(schema['title'])}</h3><table>"
        for field, kind in schema["properties"].items():
            required = ", required" if field in schema["required"] else ""
            yield f"<tr><td>{escape(field)}<td>{_describe(kind, schemas)}{required}"
        yield "</table>"


def _describe(schema: Schema, schemas: Schema) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"<a href='#{escape(name)}'>{escape(schemas[name]['title'])}</a>"
    if schema.get("description") == REFUSAL:
        return "not supported"
    if "anyOf" in schema:
        return " or ".join(_describe(each, schemas) for each in schema["anyOf"])
    if "enum" in schema:
        return " or ".join(f"<code>{escape(str(value))}</code>" for value in schema["enum"])
    text = str(schema.get("type", "anything"))
    if inner := schema.get("items") or schema.get("additionalProperties"):
        text += f" of [{_describe(inner, schemas)}]"
    bounds = [f"{words} {schema[key]:g}" for key, words in _BOUNDS.items() if key in schema]
    return f"{text} ({', '.join(bounds)})" if bounds else text
