"""The OpenAPI document, from the table of routes and their structs."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from aioinfer.http.core.errors import ErrorBody
from aioinfer.http.messages import output as messages
from aioinfer.http.reference.examples import EXAMPLES
from aioinfer.http.routes import Route
from aioinfer.version import __version__

Schema = dict[str, Any]


def is_form(route: Route) -> bool:
    return hasattr(route.body, "from_upload")


def path_of(route: Route) -> str:
    """The route's path without the patterns of its variables."""
    return re.sub(r":[^}]*", "", route.path)


def document_of(routes: Sequence[Route], root_path: str) -> Schema:
    named = (kind for r in routes for kind in (r.body, r.reply, r.chunk, _error(r)))
    kinds = [kind for kind in dict.fromkeys(named) if kind and not isinstance(kind, str)]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    paths: Schema = {}
    for route in routes:
        operations = paths.setdefault(path_of(route), {})
        operations[route.method.lower()] = _operation(
            route, dict(zip(kinds, references, strict=True))
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "aioinfer", "version": __version__},
        "servers": [{"url": root_path or "/"}],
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
        media = "multipart/form-data" if is_form(route) else "application/json"
        operation["requestBody"] = {"required": True, "content": content(route.body, media)}
        operation["requestBody"]["content"][media]["example"] = EXAMPLES[route.path]
    if route.needs != "nothing":
        operation["security"] = [{"key": []}, {"x-api-key": []}, {}]
        error = content(_error(route))
        operation["responses"]["default"] = {"description": "Error", "content": error}
    return operation


def _error(route: Route) -> type[msgspec.Struct]:
    return messages.MessagesError if route.path.startswith(messages.PATH) else ErrorBody
