"""One request and its answer: its id, and its line in the log."""

import logging
import re
import secrets
import time

from aiohttp import web
from msgspec import ValidationError, convert
from msgspec.json import encode
from msgspec.structs import asdict

from aioinfer.engine.generation import Generation, Summary
from aioinfer.engine.request import Usage
from aioinfer.errors import AioinferError, RequestError
from aioinfer.http.core.scheduling import Int64, Scheduling

log = logging.getLogger(__name__)

_PRIORITY_HEADER = "X-Vllm-Priority"
_PLAIN_ID = re.compile(r"[!-~]{1,128}")
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]+")  # which grants access to a stored response
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*(?:\1|$)""", re.DOTALL)


class Exchange:
    def __init__(self, http: web.Request | None = None) -> None:
        """Without `http` it is made in process, and cannot be streamed."""
        self._http = http
        offered = "" if http is None else http.headers.get("X-Request-Id", "")
        self._is_named = bool(_PLAIN_ID.fullmatch(offered))
        self.id = offered if self._is_named else secrets.token_hex(16)
        self.is_authorized = True
        """False on an open route, if the server has keys and the request has none of them."""
        self.usage: Usage | None = None
        self.summary: Summary | None = None
        self.error_type: str | None = None
        self.trace_id: str | None = None
        self.body: str | None = None
        """Only if prompts are to be logged."""
        self._refusal: dict[str, str] = {}
        self.start = time.monotonic()

    @property
    def http(self) -> web.Request:
        if self._http is None:
            raise RequestError("`stream` must be false, since there is no connection.", "stream")
        return self._http

    def adopt(self, body: object) -> None:
        """Settle what both a header and the body can say. As in vLLM, the header wins."""
        if not isinstance(body, Scheduling):
            return
        if body.request_id and not self._is_named and _PLAIN_ID.fullmatch(body.request_id):
            self.id = body.request_id
        if (priority := self.http.headers.get(_PRIORITY_HEADER)) is not None:
            try:
                body.priority = convert(priority, Int64, strict=False)
            except (ValidationError, UnicodeError):
                message = f"`{_PRIORITY_HEADER}` must be a 64-bit integer."
                raise RequestError(message, _PRIORITY_HEADER) from None

    def served(self, generation: Generation) -> None:
        """Keep its figures, for the log and the trace, and not its tokens."""
        self.usage, self.summary = generation.usage, generation.summary

    def refused(self, error: Exception) -> None:
        """Keep the reason for the log, without the user's text.

        A `RequestError` shows such text only in quotes or after a colon, so those parts go.
        """
        self.error_type = type(error).__name__
        if isinstance(error, RequestError):
            reason = _QUOTED.sub("'...'", str(error)).partition(": ")[0]
            self._refusal = {"param": error.param} if error.param else {}
        elif isinstance(error, web.HTTPException):
            reason = error.text or error.reason
        else:
            reason = str(error) if isinstance(error, AioinferError) else self.error_type
        self._refusal["reason"] = reason[:300]

    def log(self, level: int, status: int) -> None:
        """Without the query, which may hold a secret."""
        if not log.isEnabledFor(level):
            return
        http, seconds = self.http, time.monotonic() - self.start
        path = _RESPONSE_ID.sub("resp_...", http.rel_url.raw_path[:200])
        line = f"{http.method} {path} {status} in {seconds:.3f} s"
        fields = {"method": http.method, "path": path, "status": status, "seconds": seconds}
        details: dict[str, object] = {"client": http.remote or "local", "request_id": self.id}
        if self.trace_id is not None:
            details["trace_id"] = self.trace_id
        if self.usage is not None:
            details |= asdict(self.usage)
        details |= self._refusal
        if self.body is not None:
            details["body"] = self.body
        line += "".join(f" {name}={value}" for name, value in details.items())
        log.log(level, "%s", line, extra={"fields": fields | details})


EXCHANGE = web.RequestKey("exchange", Exchange)


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")
