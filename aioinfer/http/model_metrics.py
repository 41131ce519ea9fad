"""The metrics of a server with several models: each one's state, and how often that changed."""

from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client.core import Metric

from aioinfer.app.catalog import ServedModel
from aioinfer.replicas.health import ModelStatus

_COUNTERS = {
    "loads": "Times that the model was loaded from its files.",
    "wakes": "Times that the model was woken.",
    "sleeps": "Times that the model was put to sleep.",
    "failures": "Times that the model failed, or could not be loaded.",
}


def model_metrics(models: Sequence[ServedModel]) -> Iterator[Metric]:
    reports = [(each.config.model_names[0], report) for each in models if (report := each.report())]
    if not reports:
        return
    status = Metric("aioinfer:model_status", "1 for the model's present status.", "gauge")
    held = Metric("aioinfer:model_requests_held", "Requests that wait for the model.", "gauge")
    for name, report in reports:
        for word in get_args(ModelStatus):
            labels = {"model_name": name, "status": word}
            status.add_sample(status.name, labels, word == report.status)
        held.add_sample(held.name, {"model_name": name}, report.held_requests)
    yield from (status, held)
    for field, help_text in _COUNTERS.items():
        counter = Metric(f"aioinfer:model_{field}", help_text, "counter")
        for name, report in reports:
            counter.add_sample(
                f"{counter.name}_total", {"model_name": name}, getattr(report, field)
            )
        yield counter
