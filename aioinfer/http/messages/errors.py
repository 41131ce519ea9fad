"""The same errors and statuses as on other routes, in Anthropic's shape."""

from msgspec import Struct

from aioinfer.errors import ContextLengthError
from aioinfer.http import errors

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",  # inside a stream, only this tells a client to try again
}


class MessagesErrorDetail(Struct):
    type: str
    message: str


class MessagesError(Struct, tag="error"):
    error: MessagesErrorDetail
    request_id: str


def describe(error: Exception, request_id: str) -> tuple[int, MessagesError]:
    status, body = errors.describe(error)
    message = body.error.message
    if isinstance(error, ContextLengthError):  # with no code to go by, clients look for these words
        message = f"prompt is too long: {message}"
    detail = MessagesErrorDetail(_KINDS.get(status, "invalid_request_error"), message)
    return status, MessagesError(detail, request_id)
