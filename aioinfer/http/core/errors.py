"""Every error in OpenAI's shape, with the status that tells a client whether to try again."""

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
    param = code = None
    match error:
        case NonFiniteError():
            status, message, code = 500, str(error), error.code
        case RequestError():
            status = 404 if isinstance(error, NotFoundError) else 400
            message, param, code = str(error), error.param, error.code
        case OverloadedError():
            status, message, code = 429, str(error), "rate_limit_exceeded"
        case AioinferError():
            status, message = 503, str(error)
        case web.HTTPException():
            status, message = error.status, error.text or error.reason
            code = "invalid_api_key" if status == 401 else None
        case _:
            log.error("Unforeseen error in a request", exc_info=error)
            status, message = 500, "The server failed on this request. Its log has the cause."
    kind = "server_error" if status >= 500 else _KINDS.get(status, "invalid_request_error")
    return status, ErrorBody(ErrorDetail(message, kind, param, code))


def error_response(error: Exception, status: int, body: Struct) -> web.Response:
    """`status` and `body` describe the error, in the shape of the API that was called."""
    response = json_response(body, status)
    if status in (429, 503):
        response.headers["Retry-After"] = "1"
    if isinstance(error, web.HTTPException):
        for name in ("Allow", "WWW-Authenticate"):
            if name in error.headers:
                response.headers[name] = error.headers[name]
    return response
