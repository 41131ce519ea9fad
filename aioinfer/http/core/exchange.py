"""The context of one HTTP request: its id, and what the access log and the trace record."""

import logging
import re
import secrets
import time
from collections.abc import Iterator
from typing import Literal

from aiohttp import web
from msgspec import UNSET, UnsetType, ValidationError, convert
from msgspec.json import encode
from msgspec.structs import asdict, replace

from aioinfer.api.scheduling import Int64, Scheduling
from aioinfer.base.fairness import CLIENT
from aioinfer.engine.generation import Generation, Summary
from aioinfer.engine.request import Usage
from aioinfer.errors import AioinferError, RequestError
from aioinfer.http.core.metering import RequestMeter
from aioinfer.http.core.timings import PerRequestMetrics, per_request_metrics

log = logging.getLogger(__name__)

_PRIORITY_HEADER = "X-Vllm-Priority"
_PLAIN_ID = re.compile(r"[!-~]{1,128}")
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]+")  # kept out of logs, since the id grants access
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*(?:\1|$)""", re.DOTALL)


class Exchange:
    def __init__(self, http: web.Request | None = None) -> None:
        """`http` is None for a call from the library or a batch, which cannot be streamed."""
        self._http = http
        offered = "" if http is None else http.headers.get("X-Request-Id", "")
        self._has_id_header = bool(_PLAIN_ID.fullmatch(offered))
        self.id = offered if self._has_id_header else secrets.token_hex(16)
        self.is_authorized = True
        """False if the server has API keys and the request has none, which public routes allow."""
        self.meter = RequestMeter()
        self.service_tier: Literal["default", "flex"] | UnsetType = UNSET
        """The tier that serves the request, for its reply. It is unset unless one was asked for."""
        self.response_bytes = 0
        self.usage: Usage | None = None
        self.summary: Summary | None = None
        self.error_type: str | None = None
        self.trace_id: str | None = None
        self.body: str | None = None
        """The start of the body, under --enable-log-requests."""
        self._error_fields: dict[str, str] = {}
        self.start = time.monotonic()

    @property
    def http(self) -> web.Request:
        if self._http is None:
            raise RequestError("`stream` must be false, since there is no connection.", "stream")
        return self._http

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    @property
    def is_still_authorized(self) -> bool:
        """As `is_authorized`, for a long request whose key may have been revoked since."""
        return self.is_authorized and not (self.meter.key and self.meter.key.is_revoked)

    def merge_scheduling(self, body: object) -> None:
        """Apply the body's scheduling fields. The headers win over them, as in vLLM."""
        if not isinstance(body, Scheduling):
            return
        if body.service_tier == "flex":
            self.service_tier = "flex"
            # Flex requests are a client of their own, so they cannot fill their key's queue.
            client = CLIENT.get()
            CLIENT.set(replace(client, name=f"{client.name} flex", is_flex=True))
        elif body.service_tier is not None:
            self.service_tier = "default"
        if body.request_id and not self._has_id_header and _PLAIN_ID.fullmatch(body.request_id):
            self.id = body.request_id
        if (priority := self.http.headers.get(_PRIORITY_HEADER)) is not None:
            try:
                body.priority = convert(priority, Int64, strict=False)
            except (ValidationError, UnicodeError):
                message = f"`{_PRIORITY_HEADER}` must be a 64-bit integer."
                raise RequestError(message, _PRIORITY_HEADER) from None

    def record_generation(self, generation: Generation) -> None:
        """Keep a generation's usage and timings for the log and the trace, but not its tokens."""
        self.usage, self.summary = generation.usage, generation.summary
        self.meter.on_cached(self.usage.cached_tokens)

    def reply_metrics(
        self, generation: Generation, is_enabled: bool
    ) -> PerRequestMetrics | UnsetType | None:
        """The `metrics` field of a finished generation's reply."""
        return per_request_metrics(generation, self.meter.first_content_at) if is_enabled else UNSET

    def mark(self, response: web.StreamResponse) -> None:
        """Add the request's own headers to its response."""
        response.headers["X-Request-Id"] = self.id
        response.headers.update(self.meter.headers())
        self.response_bytes = response.content_length or 0

    def record_error(self, error: Exception) -> None:
        """Keep an error's reason for the log, without the user's text.

        A `RequestError` holds user text only in quotes or after a colon, so those parts are cut.
        """
        self.error_type = type(error).__name__
        if isinstance(error, RequestError):
            reason = _QUOTED.sub("'...'", str(error)).partition(": ")[0]
            self._error_fields = {"param": error.param} if error.param else {}
        elif isinstance(error, web.HTTPException):
            reason = error.text or error.reason
        else:
            reason = str(error) if isinstance(error, AioinferError) else self.error_type
        self._error_fields["reason"] = reason[:300]

    def log(self, level: int, status: int) -> None:
        """Write the access log's line. The query string is left out, since it may hold a secret."""
        if not log.isEnabledFor(level):
            return
        http = self.http
        seconds = self.seconds
        path = _RESPONSE_ID.sub("resp_...", http.rel_url.raw_path[:200])
        line = f"{http.method} {path} {status} in {seconds:.3f} s"
        fields = {"method": http.method, "path": path, "status": status, "seconds": seconds}
        details: dict[str, object] = {"client": http.remote or "local", "request_id": self.id}
        if self.trace_id is not None:
            details["trace_id"] = self.trace_id
        details.update(self._work_fields())
        details |= self._error_fields
        if self.body is not None:
            details["body"] = self.body
        line += "".join(f" {name}={value}" for name, value in details.items())
        log.log(level, "%s", line, extra={"fields": fields | details})

    def _work_fields(self) -> Iterator[tuple[str, object]]:
        """The log's fields about who asked which model, and how the engine served the request."""
        if self.usage is not None:
            yield from asdict(self.usage).items()
        meter = self.meter
        if meter.key is not None:
            yield "key", meter.key.entry.name
        if meter.model_name is not None:
            yield "model", meter.model_name
        if self.service_tier == "flex":
            yield "service_tier", "flex"
        if (summary := self.summary) is None:
            return
        admitted_at = summary.admitted_at or time.monotonic()  # or it left while it was waiting
        yield "queue_seconds", round(admitted_at - summary.arrived_at, 3)
        if summary.first_token_at:
            yield "first_token_seconds", round(summary.first_token_at - self.start, 3)
        reasons = sorted(meter.finish_reasons)
        if meter.finish_reasons.total() < summary.n:
            reasons.append("abort")
        yield "finish_reason", ",".join(reasons)


EXCHANGE = web.RequestKey("exchange", Exchange)


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")
