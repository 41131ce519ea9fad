"""A request's JSON body as a struct, or an error that names the field at fault."""

import codecs
import re
from typing import TypeVar

import msgspec
from aiohttp import web

from aioinfer.errors import RequestError

T = TypeVar("T")


async def read_body(request: web.Request, kind: type[T]) -> T:
    return decode(await request.read(), kind)


def decode(body: bytes, kind: type[T]) -> T:
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise _invalid(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None


def _invalid(complaint: str) -> RequestError:
    reason, _, path = complaint.partition(" - at ")
    missing = re.fullmatch(r"Object missing required field `(\w+)`", reason)
    parts = [path.strip("`$").removeprefix("."), missing[1] if missing else ""]
    field = ".".join(filter(None, parts))
    if not field:
        return RequestError(f"The body must be a JSON object. {reason[:200]}.")
    problem = "is required" if missing else f"is invalid: {reason[:200]}"
    return RequestError(f"`{field}` {problem}.", re.split(r"[.\[]", field)[0])
