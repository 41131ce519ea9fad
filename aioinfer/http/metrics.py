"""GET /metrics, under vLLM's names."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric, Sample
from prometheus_client.utils import floatToGoString

from aioinfer.app.assembly import App, Model
from aioinfer.app.catalog import Catalog
from aioinfer.base.fairness import CLIENT
from aioinfer.config.server import Config
from aioinfer.engine.stats import EngineState, Histogram
from aioinfer.http.core.keys import Keyring
from aioinfer.http.model_metrics import model_metrics
from aioinfer.http.request_metrics import RequestMetrics, key_metrics
from aioinfer.http.throughput import ThroughputLog
from aioinfer.replicas.state import ReplicaState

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
    """Renders the metrics on each scrape, from counters that the engines and the ranks keep."""

    def __init__(self, catalog: Catalog, keyring: Keyring) -> None:
        self.requests = RequestMetrics()
        self._catalog = catalog
        self._keyring = keyring
        self._lag = Histogram((0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1))
        self._process = ProcessCollector(registry=None)

    async def render(self, shows_adapter_names: bool) -> bytes:
        """Adapters are often named for customers, so only a key that may use all sees the names."""
        await asyncio.gather(*(app.refresh() for app in self._catalog.apps))
        reader = CLIENT.get()
        sees_all = shows_adapter_names and (reader.is_admin or reader.models is None)
        metrics = [
            *self._all_replicas_metrics(() if sees_all else _ADAPTER_LABELS),
            *self._server_metrics(),
            *model_metrics(self._catalog.models),
            *self.requests.collect(),
            *key_metrics(self._keyring, reader),
            *self._process.collect(),
        ]
        return generate_latest(_Snapshot(metrics))

    async def observe(self) -> None:
        """Measure the event loop's lag, and log throughput while there is any."""
        throughput = ThroughputLog(self._catalog)
        since = time.monotonic()
        while True:
            due = time.monotonic() + _LAG_INTERVAL
            await asyncio.sleep(_LAG_INTERVAL)
            now = time.monotonic()
            if not self._catalog.is_ready:
                since = now
                continue
            self._lag.observe(max(0, now - due))
            if now - since >= _LOG_INTERVAL and not self._catalog.config.disable_log_stats:
                throughput.write(now - since)
                since = now

    def _server_metrics(self) -> Iterator[Metric]:
        lag = _histogram("aioinfer:event_loop_lag_seconds", "On rank 0.", self._lag)
        if len(models := self._catalog.models) == 1:
            lag.samples = _labelled(lag, models[0].config, 0)
        yield lag
        if self._catalog.config.keys_file is not None:
            yield GaugeMetricFamily(
                "aioinfer:keys_file_stale",
                "1 while the keys file cannot be used, and its last good version is in force.",
                int(self._keyring.is_stale),
            )

    def _all_replicas_metrics(self, hidden_labels: tuple[str, ...]) -> Iterator[Metric]:
        """Yield each metric family once, with the samples of every model's every replica."""
        families: dict[str, Metric] = {}
        for app in self._catalog.apps:
            for index, state in enumerate(app.states()):
                for metric in self._replica_metrics(app, index, state):
                    samples = _labelled(metric, app.config, index)
                    for sample, label in product(samples, hidden_labels):
                        sample.labels.pop(label, None)
                    metric.samples = []
                    families.setdefault(metric.name, metric).samples += samples
        yield from families.values()

    def _replica_metrics(self, app: App, index: int, state: ReplicaState) -> Iterator[Metric]:
        steps = Metric("aioinfer:rank_step_seconds", "Time that a rank spent on steps.", "summary")
        for rank, heartbeat in enumerate(state.heartbeats, index * len(state.heartbeats)):
            steps.add_sample(f"{steps.name}_count", {"rank": str(rank)}, heartbeat.steps)
            steps.add_sample(f"{steps.name}_sum", {"rank": str(rank)}, heartbeat.step_seconds)
        yield steps
        busy = Metric("aioinfer:rank_busy", "1 while a rank has unfinished work.", "gauge")
        for rank, heartbeat in enumerate(state.heartbeats, index * len(state.heartbeats)):
            device = app.config.devices[rank] if app.config.devices else rank
            busy.add_sample(busy.name, {"rank": str(rank), "device": str(device)}, heartbeat.busy)
        yield busy
        fallbacks = Metric("aioinfer:fallback", "1 for what failed its check at start.", "gauge")
        for name in state.fallbacks:
            fallbacks.add_sample(fallbacks.name, {"operation": name}, 1)
        yield fallbacks
        yield _counter(
            "aioinfer:restarts", "Times that failed ranks were replaced.", state.restarts
        )
        if app.model is not None and state.engine is not None:
            yield from self._engine_metrics(state.engine, app.model)

    def _engine_metrics(self, engine: EngineState, model: Model) -> Iterator[Metric]:
        config = model.config
        adapters = model.engine.adapters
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
        yield _counter("aioinfer:prefill_tokens", "Prompt tokens computed.", stats.prefill_tokens)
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
        if limits.has_disk:
            yield _counter(
                "aioinfer:kv_disk_blocks_written", "Blocks saved.", stats.disk_written_blocks
            )
            yield _counter(
                "aioinfer:kv_disk_blocks_read", "Blocks read back.", stats.disk_read_blocks
            )
            yield _counter(
                "aioinfer:kv_disk_errors", "Disk calls failed or late.", stats.disk_errors
            )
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


def _labelled(metric: Metric, config: Config, replica: int) -> list[Sample]:
    labels = {"model_name": config.model_names[0], "engine": str(replica)}
    return [sample._replace(labels=labels | sample.labels) for sample in metric.samples]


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
