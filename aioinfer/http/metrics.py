"""GET /metrics, under vLLM's names, and the periodic line in the log."""

import asyncio
import logging
import time
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

from aioinfer.app import App
from aioinfer.engine.engine import Engine
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.stats import Histogram

log = logging.getLogger(__name__)

_LAG_INTERVAL = 0.1
_LOG_INTERVAL = 10

# The field of `Stats`, what it holds, and its names: vLLM's present one, then older ones.
_COUNTERS = (
    ("prompt_tokens", "Prompt tokens, cached or not.", "prompt_tokens"),
    ("generated_tokens", "Tokens generated.", "generation_tokens"),
    ("preemptions", "Sequences preempted.", "num_preemptions"),
    ("cache_queries", "Tokens looked up.", "prefix_cache_queries", "gpu_prefix_cache_queries"),
    ("cache_hits", "Tokens found.", "prefix_cache_hits", "gpu_prefix_cache_hits"),
    ("drafts", "Times that a sequence tried drafts.", "spec_decode_num_drafts"),
    ("drafted_tokens", "Drafted tokens tried.", "spec_decode_num_draft_tokens"),
    ("accepted_tokens", "Those that were right.", "spec_decode_num_accepted_tokens"),
)
_HISTOGRAMS = (
    ("first_token_seconds", "From arrival to the first token.", "time_to_first_token_seconds"),
    (
        "token_gap_seconds",
        "Between a sequence's tokens.",
        "inter_token_latency_seconds",
        "time_per_output_token_seconds",
    ),
    ("mean_token_seconds", "A sequence's mean gap.", "request_time_per_output_token_seconds"),
    ("total_seconds", "From arrival to the last token.", "e2e_request_latency_seconds"),
    ("queue_seconds", "From arrival to admission.", "request_queue_time_seconds"),
    ("inference_seconds", "From admission to the last token.", "request_inference_time_seconds"),
    ("prefill_seconds", "From admission to the first token.", "request_prefill_time_seconds"),
    ("decode_seconds", "From the first token to the last.", "request_decode_time_seconds"),
    ("prompt_sizes", "Tokens in a prompt.", "request_prompt_tokens"),
    ("reply_sizes", "Tokens in a choice.", "request_generation_tokens"),
    ("longest_replies", "Tokens in the longest choice.", "request_max_num_generation_tokens"),
    ("reply_limits", "A request's max_tokens.", "request_params_max_tokens"),
    ("choices", "A request's n.", "request_params_n"),
    ("step_sizes", "Tokens in a step.", "iteration_tokens_total"),
)


class Metrics:
    """A collector: everything is counted elsewhere, and read when somebody asks."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._labels = {"model_name": app.config.model_names[0], "engine": "0"}
        self._lag = Histogram((0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1))
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    async def observe(self) -> None:
        """Measure the event loop's lag, and log throughput while there is any."""
        since, totals = time.monotonic(), (0, 0)
        while True:
            due = time.monotonic() + _LAG_INTERVAL
            await asyncio.sleep(_LAG_INTERVAL)
            now = time.monotonic()
            if (model := self._app.model) is None:
                since = now
                continue
            self._lag.observe(max(0, now - due))
            if now - since >= _LOG_INTERVAL and not self._app.config.disable_log_stats:
                totals, since = _log_throughput(model.engine, totals, now - since), now

    def collect(self) -> Iterator[Metric]:
        yield self._histogram("aioinfer:event_loop_lag_seconds", "On rank 0.", self._lag)
        steps = Metric("aioinfer:rank_step_seconds", "Time that a rank spent on steps.", "summary")
        for rank, heartbeat in enumerate(self._app.leader.heartbeats):
            labels = self._labels | {"rank": str(rank)}
            steps.add_sample(f"{steps.name}_count", labels, heartbeat.steps)
            steps.add_sample(f"{steps.name}_sum", labels, heartbeat.step_seconds)
        yield steps
        fallbacks = Metric("aioinfer:fallback", "1 for what failed its check at start.", "gauge")
        for name in self._app.leader.fallbacks:
            fallbacks.add_sample(fallbacks.name, self._labels | {"operation": name}, 1)
        yield fallbacks
        restarts = Metric("aioinfer:restarts", "Times that failed ranks were replaced.", "counter")
        restarts.add_sample(f"{restarts.name}_total", self._labels, self._app.leader.restarts.total)
        yield restarts
        if self._app.model is not None:
            yield from self._of_engine(self._app.model.engine)

    def _of_engine(self, engine: Engine) -> Iterator[Metric]:
        scheduler, stats = engine.scheduler, engine.stats
        yield self._gauge("num_requests_running", "Sequences running.", len(scheduler.running))
        yield self._gauge("num_requests_waiting", "Sequences waiting.", len(scheduler.waiting))
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            yield self._gauge(name, "Share of the KV cache in use, from 0 to 1.", engine.pool.usage)
        yield self._gauge(
            "cache_config_info",
            "The KV cache's settings.",
            1,
            block_size=str(engine.limits.block_size),
            num_gpu_blocks=str(engine.limits.blocks),
            enable_prefix_caching=str(self._app.config.enable_prefix_caching),
        )
        if slots := engine.limits.adapter_slots:  # gateways route by it, and take the newest value
            yield self._gauge(
                "lora_requests_info",
                "The adapters in use.",
                time.time(),
                max_lora=str(slots),
                running_lora_adapters=_adapter_names(engine, scheduler.running),
                waiting_lora_adapters=_adapter_names(engine, scheduler.waiting),
            )
        ends = Metric("vllm:request_success", "Sequences ended.", "counter")
        for reason, count in stats.ends.items():
            ends.add_sample(f"{ends.name}_total", self._labels | {"finished_reason": reason}, count)
        yield ends
        for field, meaning, *names in _COUNTERS:
            for name in names:
                counter = Metric(f"vllm:{name}", meaning, "counter")
                counter.add_sample(f"vllm:{name}_total", self._labels, getattr(stats, field))
                yield counter
        for field, meaning, *names in _HISTOGRAMS:
            for name in names:
                yield self._histogram(f"vllm:{name}", meaning, getattr(stats, field))

    def _gauge(self, name: str, meaning: str, value: float, **labels: str) -> Metric:
        gauge = Metric(f"vllm:{name}", meaning, "gauge")
        gauge.add_sample(gauge.name, self._labels | labels, value)
        return gauge

    def _histogram(self, name: str, meaning: str, histogram: Histogram) -> Metric:
        metric = Metric(name, meaning, "histogram")
        bounds = map(floatToGoString, (*histogram.bounds, float("inf")))
        for bound, count in zip(bounds, accumulate(histogram.counts), strict=True):
            metric.add_sample(f"{name}_bucket", self._labels | {"le": bound}, count)
        metric.add_sample(f"{name}_count", self._labels, sum(histogram.counts))
        metric.add_sample(f"{name}_sum", self._labels, histogram.sum)
        return metric


def _adapter_names(engine: Engine, sequences: list[Sequence]) -> str:
    ids = {sequence.adapter for sequence in sequences}
    return ",".join(adapter.name for adapter in engine.adapters if adapter.id in ids)


def _log_throughput(engine: Engine, before: tuple[int, int], seconds: float) -> tuple[int, int]:
    stats, scheduler = engine.stats, engine.scheduler
    totals = stats.prompt_tokens, stats.generated_tokens
    if totals != before or scheduler.running:
        log.info(
            "%.0f prompt and %.0f generated tokens/s, %d running, %d waiting, KV cache %.0f%% "
            "used, %.0f%% of prompt tokens cached",
            (totals[0] - before[0]) / seconds,
            (totals[1] - before[1]) / seconds,
            len(scheduler.running),
            len(scheduler.waiting),
            100 * engine.pool.usage,
            100 * stats.cache_hits / max(1, stats.cache_queries),
        )
    return totals
