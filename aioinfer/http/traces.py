"""An OpenTelemetry span for each request, under vLLM's names. A span holds no prompt text.

Only a server with `--otlp-traces-endpoint` imports this module. A span is created after its request
has been answered, and the SDK's thread exports it from a bounded queue, so no request waits for
either.
"""

import asyncio
import logging
import os
import threading
import time
from importlib import import_module

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from aioinfer.config.server import Config
from aioinfer.config.traces import read_collector
from aioinfer.engine.generation import Summary
from aioinfer.http.core.exchange import Exchange
from aioinfer.version import __version__

_FLUSH_SECONDS = 2  # how long an absent collector may delay the exit

Attributes = dict[str, str | int | float]


class Tracer:
    def __init__(self, config: Config) -> None:
        assert config.otlp_traces_endpoint
        collector = read_collector(config.otlp_traces_endpoint, os.environ)
        exporter = import_module(collector.exporter).OTLPSpanExporter(collector.endpoint)
        resource = Resource.create({SERVICE_VERSION: __version__})
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "aioinfer"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("aioinfer", __version__)
        self._propagator = TraceContextTextMapPropagator()
        # This logger would warn of every client's malformed `tracestate`, and quote it.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)

    def record(self, exchange: Exchange, status: int) -> str:
        """Record a finished request's span, and return its trace's id."""
        http = exchange.http
        end = time.time_ns()
        seconds = exchange.seconds
        name = http.method
        attributes: Attributes = {
            "http.request.method": http.method,
            "http.response.status_code": status,
            "gen_ai.request.id": exchange.id,
        }
        if resource := http.match_info.route.resource:  # not the path, which may hold a secret id
            name += f" {resource.canonical}"
            attributes["http.route"] = resource.canonical
        if usage := exchange.usage:
            name = "llm_request"
            attributes |= {
                "gen_ai.latency.e2e": seconds,
                "gen_ai.usage.prompt_tokens": usage.prompt_tokens,
                "gen_ai.usage.completion_tokens": usage.completion_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            }
        if model_name := exchange.meter.model_name:
            attributes["gen_ai.response.model"] = model_name
        if exchange.summary:
            attributes |= self._generation_attributes(exchange.summary, exchange.start)
        if exchange.error_type:
            attributes["error.type"] = exchange.error_type
        span = self._tracer.start_span(
            name,
            self._propagator.extract(http.headers),
            SpanKind.SERVER,
            attributes,
            start_time=end - int(seconds * 1e9),
        )
        # OpenTelemetry does not count a 4xx as a server's error. A failed stream has status 200.
        if exchange.error_type and not 400 <= status < 500:
            span.set_status(StatusCode.ERROR)
        span.end(end)
        return format_trace_id(span.get_span_context().trace_id)

    async def close(self) -> None:
        """Export what is queued. The SDK would wait 30 s for a collector that does not answer."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _FLUSH_SECONDS)

    def _generation_attributes(self, summary: Summary, start: float) -> Attributes:
        admitted = summary.admitted_at
        first, last = summary.first_token_at, summary.last_token_at
        attributes: Attributes = {
            "gen_ai.request.n": summary.n,
            "gen_ai.request.max_tokens": summary.max_tokens,
            "gen_ai.request.temperature": float(summary.temperature),
            "gen_ai.request.top_p": float(summary.top_p),
        }
        if admitted:
            attributes["gen_ai.latency.time_in_queue"] = admitted - summary.arrived_at
        if first:
            attributes |= {
                "gen_ai.latency.time_to_first_token": first - start,
                "gen_ai.latency.time_in_model_prefill": first - admitted,
                "gen_ai.latency.time_in_model_decode": last - first,
                "gen_ai.latency.time_in_model_inference": last - admitted,
            }
        return attributes
