"""The parts of JSON Schema that the prompts, the grammars and the parser all need."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

JSON_TYPES: dict[type, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


def resolve(root: Any, reference: object) -> Any:
    """Return the target of a `$ref`, or None unless the reference points into `root`."""
    if not (isinstance(reference, str) and isinstance(root, dict)):
        return None
    base, _, pointer = reference.partition("#")
    if base not in ("", root.get("$id")) or pointer[:1] not in ("", "/"):
        return None
    node: Any = root
    for step in unquote(pointer).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return node


def items_of(node: Schema) -> tuple[list[Any], Any]:
    """Return the schemas of an array's first items, and the schema of the remaining ones."""
    if isinstance(node.get("items"), list):
        return node["items"], node.get("additionalItems", True)
    return node.get("prefixItems", []), node.get("items", True)
