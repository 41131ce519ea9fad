"""The OpenAPI document as a page, with the running server's defaults and limits."""

import re
from collections.abc import Iterator, Sequence
from html import escape
from itertools import count

from aioinfer.api.unsupported import REFUSAL
from aioinfer.app.catalog import Catalog, ServedModel
from aioinfer.http.reference.availability import is_available
from aioinfer.http.reference.commands import commands_for
from aioinfer.http.reference.fields import FIELDS, bounds_of, defaults_of, is_refused, key_of
from aioinfer.http.reference.openapi import Schema, path_of
from aioinfer.http.routes import Route
from aioinfer.specs.media import Modality
from aioinfer.version import __version__

_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
body { overflow-wrap: break-word }
tr { display: grid; grid-template-columns: minmax(0, 23rem) minmax(0, 1fr); column-gap: 1rem }
tr { border-top: 1px solid #8884; padding: .3rem 0 }
table, tbody { display: block }
td { padding: 0 }
td:first-child, h3 { font-family: ui-monospace, monospace; font-size: .9rem }
h3 { margin: 2.5rem 0 .5rem }
code { display: inline-block; max-width: 100% }
pre { padding: .6rem .75rem; border-radius: .5rem; background: #8882 }
pre { white-space: pre-wrap; overflow-wrap: normal; overflow-x: auto }
@media (max-width: 48rem) { tr { grid-template-columns: minmax(0, 1fr) } pre { white-space: pre } }
small { display: block; opacity: .75 }
a { color: light-dark(#3558d6, #8ba5ff); text-decoration: none }
a:hover { text-decoration: underline }
:target { background: #8883 }
"""
_BOUNDS = {
    "minimum": "from {}",
    "exclusiveMinimum": "above {}",
    "maximum": "up to {}",
    "maxLength": "up to {} characters",
    "maxItems": "up to {} items",
    "maxProperties": "up to {} entries",
}
_UNBOUNDED = 2**31 - 1  # a bound this large is only that of an integer type, and is not shown
_MEDIA_NOUNS: dict[Modality, str] = {"image": "images", "video": "videos", "audio": "audio clips"}


def page_of(document: Schema, routes: Sequence[Route], catalog: Catalog) -> str:
    return "\n".join(_Page(document, routes, catalog).lines())


class _Page:
    def __init__(self, document: Schema, routes: Sequence[Route], catalog: Catalog) -> None:
        self._paths = document["paths"]
        self._schemas = document["components"]["schemas"]
        # The routes of this page and of the console have no summary.
        self._routes = [each for each in routes if each.summary and is_available(each, catalog)]
        self._catalog = catalog
        self._config = config = catalog.config
        self._defaults = defaults_of(config, catalog.only_model)
        self._bounds = bounds_of(config, catalog.only_model)
        self._linked: list[str] = []

    def lines(self) -> Iterator[str]:
        yield "<!doctype html><html lang=en><meta charset=utf-8><title>aioinfer API</title>"
        yield f"<meta name=viewport content='width=device-width'><style>{_STYLE}</style>"
        yield f"<h1>aioinfer {__version__}</h1><p>Also as <a href=openapi.json>OpenAPI</a>."
        yield "Try the models in the <a href=./>console</a>."
        yield from (f"<p>{_marked(text)}" for text in self._introduction())
        if self._catalog.is_ready:
            yield "<h2>Models</h2><table>"
            yield from map(self._model_row, count(1), self._catalog.models)
            yield "</table>"
        yield "<h2>Routes</h2><table>"
        for route in self._routes:
            link = f"<a href='#{_anchor(route)}'>{_title(route)}</a>"
            yield f"<tr><td>{link}<td>{_marked(route.summary)}"
        yield "</table>"
        for route in self._routes:
            yield f"<h3 id='{_anchor(route)}'>{_title(route)}</h3>"
            yield from self._route(route)
        yield "<h2>Types</h2>"
        for name in self._linked:  # `_describe` appends the types that these refer to
            schema = self._schemas[name]
            yield f"<h3 id='{escape(name)}'>{escape(schema['title'])}</h3><table>"
            for field, kind in _fields(schema).items():
                required = ", required" if field in schema["required"] else ""
                yield f"<tr><td>{escape(field)}<td>{self._describe(kind)}{required}"
            yield "</table>"

    def _introduction(self) -> Iterator[str]:
        config = self._config
        if config.has_keys:
            yield "This server needs a key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        else:
            yield "This server needs no key. Start it with `--api-key` to require one."
        if self._catalog.is_ready:
            yield "Only the routes that this server can serve are listed."
        else:
            yield "The server is starting, so its models' routes and limits are not known yet."
        yield (
            f"A JSON body may have {config.max_body_bytes:,} bytes. An optional field may be null. "
            "A field that is not listed is ignored, unless it would change the result: then it "
            "gets a 400. In the examples, `$URL` is this server"
            + (", and `$MODEL` is a name from `/v1/models`." if config.has_keys else ".")
        )

    def _model_row(self, number: int, model: ServedModel) -> str:
        name = f"Model {number}" if self._config.has_keys else escape(model.config.model_names[0])
        if not model.tasks:
            return f"<tr><td>{name}<td>The model's files could not be read."
        limits = [f"{model.max_length:,} tokens"]
        limits += (
            f"{model.config.max_items(modality)} {noun}"
            for modality, noun in _MEDIA_NOUNS.items()
            if modality in model.modalities
        )
        note = f"<small>A request may have {', '.join(limits)}.</small>"
        return f"<tr><td>{name}<td>Tasks: {', '.join(model.tasks)}.{note}"

    def _route(self, route: Route) -> Iterator[str]:
        operation = self._paths[path_of(route)][route.method.lower()]
        yield f"<p>{_marked(route.summary)}"
        if self._config.has_keys and route.needs == "nothing":
            yield "It needs no key."
        for caption, command in commands_for(route, self._catalog):
            if caption:
                yield f"<p>{caption}"
            yield f"<pre>{escape(command)}</pre>"
        yield "<table>"
        for body in operation.get("requestBody", {}).get("content", {}).values():
            if reference := body["schema"].get("$ref"):
                yield from self._request(self._schemas[reference.rpartition("/")[2]])
        for part in operation["responses"].values():
            for media, content in part["content"].items():
                kind = self._describe(content.get("schema", {"type": "text"}))
                yield f"<tr><td><i>{part['description']}</i><td>{kind}, as {media}"
        yield "</table>"

    def _request(self, schema: Schema) -> Iterator[str]:
        order = list(FIELDS)
        fields = _fields(schema)
        keys = {name: key_of(schema["title"], name) for name in fields}
        for name in sorted(keys, key=lambda x: (x not in schema["required"], order.index(keys[x]))):
            meaning, default = FIELDS[keys[name]]
            facts = [self._describe(fields[name], self._bounds.get(name))]
            if name in schema["required"]:
                facts.append("<b>required</b>")
            if default:
                facts.append(f"default: {_marked(default.format_map(self._defaults))}")
            yield f"<tr><td>{name}<td>{_marked(meaning)}<small>{' · '.join(facts)}</small>"

    def _describe(self, schema: Schema, own_bounds: Schema | None = None) -> str:
        if "$ref" in schema:
            if (name := schema["$ref"].rpartition("/")[2]) not in self._linked:
                self._linked.append(name)
            return f"<a href='#{escape(name)}'>{escape(self._schemas[name]['title'])}</a>"
        if "anyOf" in schema:
            kinds = (each for each in schema["anyOf"] if each.get("type") != "null")
            return " or ".join(self._describe(each, own_bounds) for each in kinds)
        if "enum" in schema:
            return " or ".join(f"<code>{escape(str(value))}</code>" for value in schema["enum"])
        text = str(schema.get("type", "anything"))
        if own_bounds and text == "integer":
            schema = schema | own_bounds
        if inner := schema.get("items") or schema.get("additionalProperties"):
            text += f" of [{self._describe(inner)}]"
        bounds = [
            wording.format(f"{schema[key]:,.0f}")
            for key, wording in _BOUNDS.items()
            if abs(schema.get(key, _UNBOUNDED)) < _UNBOUNDED
        ]
        return f"{text} ({' '.join(bounds)})" if bounds else text


def _anchor(route: Route) -> str:
    return escape(route.method.lower() + path_of(route))


def _title(route: Route) -> str:
    return f"{route.method} {escape(path_of(route))}"


def _fields(schema: Schema) -> Schema:
    """A schema's supported fields, with the required ones first."""
    served = (
        (name, kind)
        for name, kind in schema["properties"].items()
        if kind.get("description") != REFUSAL and not is_refused(schema["title"], name)
    )
    return dict(sorted(served, key=lambda field: field[0] not in schema["required"]))


def _marked(text: str) -> str:
    """Escape text for HTML, and turn its backticks into code tags."""
    return re.sub("`(.*?)`", r"<code>\1</code>", escape(text))
