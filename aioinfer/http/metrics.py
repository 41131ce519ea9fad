"""GET /metrics, under vLLM's names, and the periodic line in the log."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

from aioinfer.app.assembly import App
from aioinfer.engine.lora import Adapters
from aioinfer.engine.stats import EngineState, Histogram
from aioinfer.replicas.state import ReplicaState

log = logging.getLogger(__name__)

_LAG_INTERVAL = 0.1
_LOG_INTERVAL = 10
_ADAPTER_LABELS = "running_lora_adapters", "waiting_lora_adapters"

# Each row has a field of `Stats`, the help text, vLLM's present name, and vLLM's older names.
_COUNTERS = (
    ("prompt_tokens", "Prompt tokens, cached or not.", "prompt_tokens"),
    ("generated_tokens", "Tokens generated.", "generation_tokens"),
    ("preemptions", "Sequences preempted.", "num_preemptions"),
    ("cache_queries", "Tokens looked up.", "prefix_cache_queries", "gpu_prefix_cache_queries"),
    ("cache_hits", "Tokens found in the cache.", "prefix_cache_hits", "gpu_prefix_cache_hits"),
    ("drafts", "Times that a sequence tried drafts.", "spec_decode_num_drafts"),
    ("drafted_tokens", "Drafted tokens tried.", "spec_decode_num_draft_tokens"),
    ("accepted_tokens", "Drafted tokens accepted.", "spec_decode_num_accepted_tokens"),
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


@dataclass
class _Snapshot:
    """A Prometheus collector of metrics that have been read already."""

    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


class Metrics:
    """Renders the metrics on each scrape, from counters that the engine and the ranks keep."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._lag = Histogram((0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1))
        self._process = ProcessCollector(registry=None)

    async def render(self, shows_adapter_names: bool) -> bytes:
        """Adapters are often named for customers, so showing their names needs the API key."""
        await self._app.refresh()
        hidden = () if shows_adapter_names else _ADAPTER_LABELS
        return generate_latest(_Snapshot([*self._collect(hidden), *self._process.collect()]))

    async def observe(self) -> None:
        """Measure the event loop's lag, and log throughput while there is any."""
        since = time.monotonic()
        totals: dict[int, tuple[int, int]] = {}
        while True:
            due = time.monotonic() + _LAG_INTERVAL
            await asyncio.sleep(_LAG_INTERVAL)
            now = time.monotonic()
            if self._app.model is None:
                since = now
                continue
            self._lag.observe(max(0, now - due))
            if now - since >= _LOG_INTERVAL and not self._app.config.disable_log_stats:
                _log_throughput(self._app.states(), totals, now - since)
                since = now

    def _collect(self, hidden_labels: tuple[str, ...]) -> Iterator[Metric]:
        """Yield each metric family once, with every replica's samples under its `engine` label."""
        families: dict[str, Metric] = {}
        for index, state in enumerate(self._app.states()):
            labels = {"model_name": self._app.config.model_names[0], "engine": str(index)}
            for metric in self._replica_metrics(index, state):
                samples = [each._replace(labels=labels | each.labels) for each in metric.samples]
                for sample, label in product(samples, hidden_labels):
                    sample.labels.pop(label, None)
                metric.samples = []
                families.setdefault(metric.name, metric).samples += samples
        yield from families.values()

    def _replica_metrics(self, index: int, state: ReplicaState) -> Iterator[Metric]:
        if index == 0:
            yield _histogram("aioinfer:event_loop_lag_seconds", "On rank 0.", self._lag)
        steps = Metric("aioinfer:rank_step_seconds", "Time that a rank spent on steps.", "summary")
        for rank, heartbeat in enumerate(state.heartbeats, index * len(state.heartbeats)):
            steps.add_sample(f"{steps.name}_count", {"rank": str(rank)}, heartbeat.steps)
            steps.add_sample(f"{steps.name}_sum", {"rank": str(rank)}, heartbeat.step_seconds)
        yield steps
        fallbacks = Metric("aioinfer:fallback", "1 for what failed its check at start.", "gauge")
        for name in state.fallbacks:
            fallbacks.add_sample(fallbacks.name, {"operation": name}, 1)
        yield fallbacks
        yield _counter(
            "aioinfer:restarts", "Times that failed ranks were replaced.", state.restarts
        )
        if self._app.model is not None and state.engine is not None:
            yield from self._engine_metrics(state.engine, self._app.model.engine.adapters)

    def _engine_metrics(self, engine: EngineState, adapters: Adapters) -> Iterator[Metric]:
        config = self._app.config
        limits = engine.limits
        stats = engine.stats

        def names(reported: list[str]) -> str:
            """Join adapters' names. Under -dp, a replica reports their ids instead."""
            if config.data_parallel_size > 1:
                reported = [adapter.name for adapter in adapters if str(adapter.id) in reported]
            return ",".join(reported)

        yield _gauge("num_requests_running", "Sequences running.", engine.running)
        yield _gauge("num_requests_waiting", "Sequences waiting.", engine.waiting)
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            yield _gauge(name, "Share of the KV cache in use, from 0 to 1.", engine.kv_cache_usage)
        yield _gauge(
            "cache_config_info",
            "The KV cache's settings.",
            1,
            block_size=str(limits.block_size),
            num_gpu_blocks=str(limits.blocks),
            enable_prefix_caching=str(config.enable_prefix_caching),
        )
        if slots := limits.adapter_slots:  # gateways route by the sample with the latest time
            yield _gauge(
                "lora_requests_info",
                "The adapters in use.",
                time.time(),
                max_lora=str(slots),
                running_lora_adapters=names(engine.running_adapters),
                waiting_lora_adapters=names(engine.waiting_adapters),
            )
        yield _counter(
            "aioinfer:non_finite_sequences",
            "Sequences that failed because the model computed NaN or infinity.",
            stats.non_finite_sequences,
        )
        yield _counter(
            "aioinfer:non_finite_drafter_sequences",
            "Sequences that went on without drafts because the drafter computed NaN or infinity.",
            stats.non_finite_drafter_sequences,
        )
        if limits.host_pages:
            yield _counter("aioinfer:kv_blocks_stored", "Blocks offloaded.", stats.stored_blocks)
            yield _counter("aioinfer:kv_blocks_loaded", "Blocks loaded back.", stats.loaded_blocks)
        ends = Metric("vllm:request_success", "Sequences ended.", "counter")
        for reason, count in stats.ends.items():
            ends.add_sample(f"{ends.name}_total", {"finished_reason": reason}, count)
        yield ends
        for field, help_text, *metric_names in _COUNTERS:
            for name in metric_names:
                yield _counter(f"vllm:{name}", help_text, getattr(stats, field))
        for field, help_text, *metric_names in _HISTOGRAMS:
            for name in metric_names:
                yield _histogram(f"vllm:{name}", help_text, getattr(stats, field))


def _counter(name: str, help_text: str, value: float) -> Metric:
    counter = Metric(name, help_text, "counter")
    counter.add_sample(f"{name}_total", {}, value)
    return counter


def _gauge(name: str, help_text: str, value: float, **labels: str) -> Metric:
    gauge = Metric(f"vllm:{name}", help_text, "gauge")
    gauge.add_sample(gauge.name, labels, value)
    return gauge


def _histogram(name: str, help_text: str, histogram: Histogram) -> Metric:
    metric = Metric(name, help_text, "histogram")
    bounds = map(floatToGoString, (*histogram.bounds, float("inf")))
    for bound, count in zip(bounds, accumulate(histogram.counts), strict=True):
        metric.add_sample(f"{name}_bucket", {"le": bound}, count)
    metric.add_sample(f"{name}_count", {}, sum(histogram.counts))
    metric.add_sample(f"{name}_sum", {}, histogram.sum)
    return metric


def _log_throughput(
    states: list[ReplicaState], totals: dict[int, tuple[int, int]], seconds: float
) -> None:
    """Log each active replica's throughput, and update `totals`. A restarted one counts from 0."""
    for index, state in enumerate(states):
        if (engine := state.engine) is None:
            continue
        stats = engine.stats
        before = totals.get(index, (0, 0))
        now = totals[index] = stats.prompt_tokens, stats.generated_tokens
        if now != before or engine.running:
            log.info(
                "%s%.0f prompt and %.0f generated tokens/s, %d running, %d waiting, KV cache "
                "%.0f%% used, %.0f%% of prompt tokens cached",
                f"Replica {index}: " if len(states) > 1 else "",
                max(0, now[0] - before[0]) / seconds,
                max(0, now[1] - before[1]) / seconds,
                engine.running,
                engine.waiting,
                100 * engine.kv_cache_usage,
                100 * stats.cache_hits / max(1, stats.cache_queries),
            )
