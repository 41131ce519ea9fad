"""Lists a stored response's input items by the page, with all the fields that OpenAI lists."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, ValidationError, convert
from msgspec.json import decode

from aioinfer.api.fields import invalid_field
from aioinfer.errors import NotFoundError

Json = dict[str, Any]


class ResponseItemList(Struct):
    data: list[Json]
    first_id: str
    last_id: str
    has_more: bool
    object: Literal["list"] = "list"


class _Query(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _Identified(Struct):
    id: str | None = None


def page_of(
    items: Sequence[bytes], response_id: str, parameters: Mapping[str, str]
) -> ResponseItemList:
    try:
        query = convert(dict(parameters), _Query, strict=False)
    except ValidationError as error:
        raise invalid_field(str(error)) from None
    by_id: dict[str, bytes] = {}
    for index, item in enumerate(items):
        id = decode(item, type=_Identified).id
        if not id or id in by_id:  # `after` names an item by its id, so each needs a unique one
            id = f"item_{response_id.removeprefix('resp_')}_in{index}"
        by_id[id] = item
    ids = [*by_id] if query.order == "asc" else [*reversed(by_id)]
    if query.after is not None:
        if query.after not in by_id:
            message = f"The response has no input item {query.after[:200]!r}."
            raise NotFoundError(message, "after", "item_not_found")
        ids = ids[ids.index(query.after) + 1 :]
    page = ids[: query.limit]
    first, last = (page[0], page[-1]) if page else ("", "")
    data = [_in_full(decode(by_id[id]), id) for id in page]
    return ResponseItemList(data, first, last, has_more=len(ids) > len(page))


def _in_full(item: Json, id: str) -> Json:
    """Add the fields that a request may leave out."""
    item |= {"id": id, "status": "completed"}
    if item["type"] == "reasoning":
        item.setdefault("summary", [])
    elif item["type"].startswith("tool_search"):
        item.setdefault("execution", "client")
    elif item["type"] == "message":
        text_type = "output_text" if item["role"] == "assistant" else "input_text"
        parts = [item["content"]] if isinstance(item["content"], str) else item["content"]
        item["content"] = [_part_in_full(part, text_type) for part in parts]
    elif isinstance(item.get("output"), list):
        item["output"] = [_part_in_full(part, "input_text") for part in item["output"]]
    return item


def _part_in_full(part: str | Json, text_type: str) -> Json:
    part = {"text": part} if isinstance(part, str) else part
    if "image_url" in part:
        return part | {"detail": "auto"}
    if "text" not in part:
        return part
    return part | {"type": text_type} | ({"annotations": []} if text_type == "output_text" else {})
