"""Whether today's JSON still holds what the release's did. Each function yields what does not."""

import math

_VARYING = {"created", "created_at", "completed_at", "id", "item_id", "request_id", "version"}
_WORDING = {"message"}
_WAS_REFUSED = "Not supported"
_WIDER = {"integer": "number"}
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")


def lost_values(old, new, where="$", key=None):
    if isinstance(old, dict) and isinstance(new, dict):
        for name, value in old.items():
            if name in new:
                yield from lost_values(value, new[name], f"{where}.{name}", name)
            else:
                yield f"{where}.{name} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from lost_values(*pair, f"{where}[{index}]", key)
    elif not _is_same(old, new, key):
        yield f"{where} was {old!r}, and is {new!r}"


def _is_same(old, new, key):
    if key in _VARYING | _WORDING:
        return type(old) is type(new)
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, abs_tol=1e-4)
    return old == new


class Schemas:
    """Compares by structure, since a struct that moves to another module can change its name."""

    def __init__(self, old, new):
        self._old, self._new = old, new
        self._open = []
        """The old schemas being compared, since one may hold itself."""

    def lost_in_operation(self, old, new, where):
        parts = {"request": (old.get("requestBody", {}), new.get("requestBody", {}))}
        for status, response in old["responses"].items():
            parts[status] = response, new["responses"].get(status, {})
        for part, (before, now) in parts.items():
            for media, content in before.get("content", {}).items():
                if (kept := now.get("content", {}).get(media)) is None:
                    yield f"{where} {part} is no longer {media}"
                elif content:
                    pair = content["schema"], kept["schema"]
                    yield from self._lost(*pair, f"{where} {part}", part == "request")

    def _lost(self, old, new, where, is_request):
        for before in _alternatives(old, self._old):
            if any(before is outer for outer in self._open):
                continue
            self._open.append(before)
            attempts = [
                list(self._lost_in_one(before, now, where, is_request))
                for now in _alternatives(new, self._new)
                if _type(now) in (None, _type(before), _WIDER.get(_type(before)))
            ]
            self._open.pop()
            yield from min(attempts, key=len, default=[f"{where} is no {_type(before)} now"])

    def _lost_in_one(self, old, new, where, is_request):
        if "enum" in new and not {*old.get("enum", [...])} <= {*new["enum"]}:
            yield f"{where} is now one of {new['enum']}"
        if is_request:
            yield from _new_demands(old, new, where)
        for inner in ("items", "additionalProperties"):
            if isinstance(old.get(inner), dict) and isinstance(new.get(inner), dict):
                yield from self._lost(old[inner], new[inner], f"{where}[]", is_request)
        for name, field in old.get("properties", {}).items() if "properties" in new else ():
            if (kept := new["properties"].get(name)) is None:
                yield f"{where}.{name} is gone"
                continue
            if is_request and "default" in field and field["default"] != kept.get("default"):
                yield f"{where}.{name} has the default {kept.get('default')!r} now"
            if not field.get("description", "").startswith(_WAS_REFUSED):  # it may gain a type
                yield from self._lost(field, kept, f"{where}.{name}", is_request)


def _alternatives(schema, components):
    if "$ref" in schema:
        return [components[schema["$ref"].rpartition("/")[2]]]
    if "anyOf" in schema:
        return [each for part in schema["anyOf"] for each in _alternatives(part, components)]
    return [schema]


def _type(schema):
    """None for anything."""
    if "enum" in schema:
        return "string" if isinstance(schema["enum"][0], str) else "integer"
    return schema.get("type")


def _new_demands(old, new, where):
    for name in {*new.get("required", ())} - {*old.get("required", ())}:
        yield f"{where}.{name} is required now"
    for bounds, sign in ((_LOWER_BOUNDS, -1), (_UPPER_BOUNDS, 1)):
        for bound in bounds:
            if bound in new and sign * new[bound] < sign * old.get(bound, sign * math.inf):
                yield f"{where} has a {bound} of {new[bound]} now"
