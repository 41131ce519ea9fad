"""Turns exceptions into OpenAI's errors, whose status tells a client whether to retry."""

import logging

from aiohttp import web
from msgspec import Struct

from aioinfer.errors import (
    AioinferError,
    NonFiniteError,
    NotFoundError,
    OverloadedError,
    RequestError,
)
from aioinfer.http.core.exchange import json_response

log = logging.getLogger(__name__)

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class ErrorBody(Struct):
    error: ErrorDetail


def describe(error: Exception) -> tuple[int, ErrorBody]:
    """Return an exception's HTTP status and error body."""
    message = str(error)
    param = code = None
    match error:
        case NonFiniteError():
            status = 500
            code = error.code
        case RequestError():
            status = 404 if isinstance(error, NotFoundError) else 400
            param = error.param
            code = error.code
        case OverloadedError():
            status = 429
            code = "rate_limit_exceeded"
        case AioinferError():
            status = 503
        case web.HTTPException():
            status = error.status
            message = error.text or error.reason
            code = "invalid_api_key" if status == 401 else None
        case _:
            log.error("Unforeseen error in a request", exc_info=error)
            status = 500
            message = "The server failed on this request. Its log has the cause."
    kind = "server_error" if status >= 500 else _KINDS.get(status, "invalid_request_error")
    return status, ErrorBody(ErrorDetail(message, kind, param, code))


def error_response(error: Exception, status: int, body: Struct) -> web.Response:
    """Build an error's response. `body` is in the format of the API that was called."""
    response = json_response(body, status)
    if status in (429, 503):
        response.headers["Retry-After"] = "1"
    if isinstance(error, web.HTTPException):
        for name in ("Allow", "WWW-Authenticate"):
            if name in error.headers:
                response.headers[name] = error.headers[name]
    return response
