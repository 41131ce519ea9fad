"""Metrics of HTTP requests: by route and status under vLLM's names, and by API key and model."""

from collections.abc import Iterator

from aiohttp import hdrs
from prometheus_client import Counter, Histogram, Summary
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from aioinfer.base.fairness import Client
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.core.keys import Keyring

_COARSE_SECONDS = 0.1, 0.5, 1
_FINE_SECONDS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5),
    *(7.5, 10, 30, 60),
)
_POLLED_PATHS = "/load", "/version"
_FAILED_STREAM = "stream"
_ALERTED_CODES = "401", "429", "500", "503", _FAILED_STREAM
"""These series start at 0, since `increase` cannot see the first count of a new series."""
_KEY_COUNTERS = {
    "requests": "Requests that the engine took.",
    "prompt_tokens": "Prompt tokens, cached or not.",
    "cached_tokens": "Prompt tokens that the prefix cache held.",
    "generation_tokens": "Tokens generated.",
}
_LIMITS = "max-concurrent-requests", "tokens-per-minute", "queue"


class RequestMetrics:
    def __init__(self) -> None:
        self._requests = Counter(
            "http_requests", "Requests answered.", ("method", "status", "handler"), registry=None
        )
        self._errors = Counter(
            "aioinfer:http_errors", "Requests that failed, by status.", ("code",), registry=None
        )
        self._request_bytes = Summary(
            "http_request_size_bytes", "Requests' Content-Length.", ("handler",), registry=None
        )
        self._response_bytes = Summary(
            "http_response_size_bytes", "Replies' Content-Length.", ("handler",), registry=None
        )
        self._seconds = Histogram(
            "http_request_duration_seconds",
            "From the headers to the reply's end.",
            ("method", "handler"),
            registry=None,
            buckets=_COARSE_SECONDS,
        )
        self._fine_seconds = Histogram(
            "http_request_duration_highr_seconds",
            "From the headers to the reply's end, in finer buckets.",
            registry=None,
            buckets=_FINE_SECONDS,
        )
        for code in _ALERTED_CODES:
            self._errors.labels(code)

    def record(self, exchange: Exchange, status: int) -> None:
        """Count a request that has ended. No label holds text that a client can choose."""
        http = exchange.http
        resource = http.match_info.route.resource
        handler = resource.canonical if resource else "none"
        if handler.endswith(_POLLED_PATHS):
            return
        method = http.method if http.method in hdrs.METH_ALL else "other"
        seconds = exchange.seconds
        self._requests.labels(method, f"{status // 100}xx", handler).inc()
        self._request_bytes.labels(handler).observe(http.content_length or 0)
        self._response_bytes.labels(handler).observe(exchange.response_bytes)
        self._seconds.labels(method, handler).observe(seconds)
        self._fine_seconds.observe(seconds)
        if status >= 400:
            self._errors.labels(str(status)).inc()
        elif exchange.error_type:
            self._errors.labels(_FAILED_STREAM).inc()
        if status == 429 and (key := exchange.meter.key):
            key.refusals[exchange.meter.exceeded_limit or "queue"] += 1

    def collect(self) -> Iterator[Metric]:
        for each in (
            self._requests,
            self._errors,
            self._request_bytes,
            self._response_bytes,
            self._seconds,
            self._fine_seconds,
        ):
            for metric in each.collect():
                metric.samples = [x for x in metric.samples if not x.name.endswith("_created")]
                yield metric


def key_metrics(keyring: Keyring, reader: Client) -> Iterator[Metric]:
    """Yield every key's usage for an administrator, and for another key only its own."""
    keys = [key for key in keyring if reader.is_admin or key.id == reader.key]
    if not keys:
        return
    for field, help_text in _KEY_COUNTERS.items():
        used = CounterMetricFamily(f"aioinfer:key_{field}", help_text, labels=("key", "model_name"))
        for key in keys:
            for model_name, usage in key.usage.items():
                used.add_metric((key.entry.name, model_name), getattr(usage, field))
        yield used
    active = GaugeMetricFamily(
        "aioinfer:key_concurrent_requests", "Requests under way.", labels=("key",)
    )
    refused = CounterMetricFamily(
        "aioinfer:key_refusals", "Requests that got a 429.", labels=("key", "limit")
    )
    for key in keys:
        active.add_metric((key.entry.name,), key.num_requests)
        for limit in _LIMITS:
            refused.add_metric((key.entry.name, limit), key.refusals[limit])
    yield active
    yield refused
