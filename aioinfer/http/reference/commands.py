"""The curl commands of /docs, each of which works on the running server as it is shown."""

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

from aioinfer.app.catalog import Catalog, ServedModel
from aioinfer.http.reference.availability import can_chat, models_for
from aioinfer.http.reference.examples import EXAMPLES, INVOCATIONS, MEDIA_EXAMPLES
from aioinfer.http.reference.openapi import is_form
from aioinfer.http.routes import Route


def commands_for(route: Route, catalog: Catalog) -> Iterator[tuple[str, str]]:
    """Yield each example's caption and command. The first example needs no caption."""
    models = models_for(route, catalog)
    model = next(iter(models), None)
    body = EXAMPLES.get(route.path) if route.body else None
    if route.path == "/invocations" and model and not can_chat(model):
        body = EXAMPLES[next(INVOCATIONS[task] for task in model.tasks if task in INVOCATIONS)]
    yield "", _command(route, catalog, model, body)
    if route.path == "/v1/chat/completions":
        for modality, (caption, body) in MEDIA_EXAMPLES.items():
            if model := next((each for each in models if modality in each.modalities), None):
                yield caption, _command(route, catalog, model, body)


def _command(
    route: Route, catalog: Catalog, model: ServedModel | None, body: dict[str, Any] | None
) -> str:
    has_keys = catalog.config.has_keys
    path = re.sub("{id.*}", "$ID", route.path)
    words = ["curl", f'"$URL{path}"']
    if route.method != ("POST" if body else "GET"):
        words += ["-X", route.method]
    if has_keys and route.needs != "nothing":
        words += ["-H", '"Authorization: Bearer $KEY"']
    if body is None:
        return " ".join(words)

    name = None
    takes_name = route.path == "/invocations" or hasattr(route.body, "model")
    if model and takes_name and len(catalog.models) > 1:
        name = model.config.model_names[0]
    # /docs is public, so a server with keys leaves its models' names to a variable.
    if is_form(route):
        words += (f"-F {field}={value}" for field, value in body.items())
        if name:
            words += [
                "--form-string",
                '"model=$MODEL"' if has_keys else shlex.quote(f"model={name}"),
            ]
        return " ".join(words)
    text = json.dumps(body)
    if "$(" not in text and not (name and has_keys):
        named = json.dumps({"model": name} | body) if name else text
        return " ".join([*words, "-d", shlex.quote(named)])
    if name:
        value = '"$MODEL"' if has_keys else re.sub(r"[$`\\]", r"\\\g<0>", json.dumps(name))
        text = f'{{"model": {value}, {text[1:]}'
    return " ".join([*words, f"-d @- <<EOF\n{text}\nEOF"])  # a file is too long for an argument
