"""The periodic line in the log: each busy replica's throughput, queue and cache."""

import logging
from weakref import WeakKeyDictionary

from aioinfer.app.assembly import App
from aioinfer.app.catalog import Catalog

log = logging.getLogger(__name__)


class ThroughputLog:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._totals: WeakKeyDictionary[App, dict[int, tuple[int, int]]] = WeakKeyDictionary()
        """Each replica's computed prompt tokens and generated tokens, as of the last line."""

    def write(self, seconds: float) -> None:
        """Log what has happened in the last `seconds`. A restarted replica counts from 0."""
        for app in self._catalog.apps:
            totals = self._totals.setdefault(app, {})
            states = app.states()
            model = f"{app.config.model_names[0]}: " if len(self._catalog.models) > 1 else ""
            for index, state in enumerate(states):
                if (engine := state.engine) is None:
                    continue
                stats = engine.stats
                before = totals.get(index, (0, 0))
                now = totals[index] = stats.prefill_tokens, stats.generated_tokens
                if now == before and not (engine.running or engine.waiting):
                    continue
                log.info(
                    "%s%s%.0f prompt and %.0f generated tokens/s, %d running, %d waiting, KV cache "
                    "%.0f%% used, %.0f%% of prompt tokens cached",
                    model,
                    f"Replica {index}: " if len(states) > 1 else "",
                    max(0, now[0] - before[0]) / seconds,
                    max(0, now[1] - before[1]) / seconds,
                    engine.running,
                    engine.waiting,
                    100 * engine.kv_cache_usage,
                    100 * stats.cache_hits / max(1, stats.cache_queries),
                )
