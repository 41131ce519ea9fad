"""The OpenAPI document as a page, with the running server's defaults and limits."""

import json
import re
from collections.abc import Iterator
from html import escape

from aioinfer.api.unsupported import REFUSAL
from aioinfer.app.assembly import Model
from aioinfer.config.server import Config
from aioinfer.http.reference.fields import FIELDS, defaults_of, is_refused, key_of, maxima_of
from aioinfer.http.reference.openapi import FORM, Schema
from aioinfer.version import __version__

_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
td { border-top: 1px solid #8884; padding: .25rem 1rem .25rem 0; vertical-align: top }
td:first-child, h3 { font-family: ui-monospace, monospace }
td:first-child { width: 32% }
body { overflow-wrap: anywhere }
h3 { margin: 2.5rem 0 .5rem; font-size: 1.05rem }
pre { padding: .6rem .75rem; border-radius: .5rem; background: #8882; white-space: pre-wrap }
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


def page_of(document: Schema, config: Config, model: Model | None) -> str:
    return "\n".join(_Page(document, config, model).lines())


class _Page:
    def __init__(self, document: Schema, config: Config, model: Model | None) -> None:
        self._paths = document["paths"]
        self._schemas = document["components"]["schemas"]
        self._config = config
        self._model = model
        self._defaults = defaults_of(config, model)
        self._maxima = maxima_of(config, model)
        if config.has_keys:  # the model's name needs a key in /v1/models, and this page is public
            self._defaults["model"] = "the first served name"
        self._linked: list[str] = []

    def lines(self) -> Iterator[str]:
        yield "<!doctype html><html lang=en><meta charset=utf-8><title>aioinfer API</title>"
        yield f"<meta name=viewport content='width=device-width'><style>{_STYLE}</style>"
        yield f"<h1>aioinfer {__version__}</h1><p>Also as <a href=openapi.json>OpenAPI</a>."
        yield "Try the model in the <a href=./>console</a>."
        yield from (f"<p>{_marked(text)}" for text in self._introduction())
        routes = [
            (escape(method + path), method.upper(), path, operation)
            for path, operations in self._paths.items()
            for method, operation in operations.items()
            if operation["summary"]  # the routes of this page and the console have no summary
        ]
        yield "<table>"
        for anchor, method, path, operation in routes:
            link = f"<a href='#{anchor}'>{method} {escape(path)}</a>"
            yield f"<tr><td>{link}<td>{escape(operation['summary'])}"
        yield "</table><h2>Routes</h2>"
        for anchor, method, path, operation in routes:
            yield f"<h3 id='{anchor}'>{method} {escape(path)}</h3>"
            yield from self._route(method, path, operation)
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
        model = self._model
        if config.has_keys:
            yield "This server needs a key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        else:
            yield "This server needs no key. Start it with `--api-key` to require one."
        limits = [f"A body may have {config.max_body_bytes:,} bytes."]
        if model is None:
            limits.append("The model's own limits are shown once it has loaded.")
        else:
            limits.append(
                f"A prompt and its reply may have {model.engine.limits.max_length:,} tokens."
            )
            if model.chats.has_vision:
                limits.append(f"A request may have {config.max_images} images.")
        yield " ".join(limits)
        yield (
            "An optional field may be null. A field that is not listed is ignored, unless it would "
            "change the result: then it gets a 400. In the examples, `$URL` is this server."
        )

    def _route(self, method: str, path: str, operation: Schema) -> Iterator[str]:
        needs_key = bool(self._config.has_keys and "security" in operation)
        yield f"<p>{escape(operation['summary'])}"
        if self._config.has_keys and not needs_key:
            yield "It needs no key."
        bodies = operation.get("requestBody", {}).get("content", {})
        body = bodies.get("application/json") or bodies.get(FORM)
        command = ["curl", f'"$URL{path.replace("{id}", "$ID")}"']
        if method != "GET" and not body:
            command += ["-X", method]
        if needs_key:
            command += ["-H", '"Authorization: Bearer $KEY"']
        if FORM in bodies:
            command += (f"-F {name}={value}" for name, value in body["example"].items())
        elif body:
            command += ["-d", f"'{json.dumps(body['example'])}'"]
        yield f"<pre>{escape(' '.join(command))}</pre><table>"
        if body and "$ref" in body["schema"]:
            yield from self._request(self._schemas[body["schema"]["$ref"].rpartition("/")[2]])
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
            facts = [self._describe(fields[name], self._maxima.get(name))]
            if name in schema["required"]:
                facts.append("<b>required</b>")
            if default:
                facts.append(f"default: {_marked(default.format_map(self._defaults))}")
            yield f"<tr><td>{name}<td>{_marked(meaning)}<small>{' · '.join(facts)}</small>"

    def _describe(self, schema: Schema, maximum: int | None = None) -> str:
        if "$ref" in schema:
            if (name := schema["$ref"].rpartition("/")[2]) not in self._linked:
                self._linked.append(name)
            return f"<a href='#{escape(name)}'>{escape(self._schemas[name]['title'])}</a>"
        if "anyOf" in schema:
            kinds = (each for each in schema["anyOf"] if each.get("type") != "null")
            return " or ".join(self._describe(each, maximum) for each in kinds)
        if "enum" in schema:
            return " or ".join(f"<code>{escape(str(value))}</code>" for value in schema["enum"])
        text = str(schema.get("type", "anything"))
        if maximum is not None and text == "integer":
            schema = schema | {"maximum": maximum}
        if inner := schema.get("items") or schema.get("additionalProperties"):
            text += f" of [{self._describe(inner)}]"
        bounds = [
            wording.format(f"{schema[key]:,.0f}")
            for key, wording in _BOUNDS.items()
            if abs(schema.get(key, _UNBOUNDED)) < _UNBOUNDED
        ]
        return f"{text} ({' '.join(bounds)})" if bounds else text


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
