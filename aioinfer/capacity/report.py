"""A search's results as a table, a sentence, JSON and a plot."""

from pathlib import Path

import msgspec
from msgspec import Struct

from aioinfer.capacity.levels import Level, Limits, Percentiles, capacity
from aioinfer.capacity.workload import Workload

_BUSY_CLIENT_PERCENT = 80
_MAX_SHOWN_FAILURES = 3
_ROW = "{:>6} {:>9} {:>7} {:>15} {:>15} {:>9} {:>7} {:>14}  {}"
HEADER = "\n".join(
    _ROW.format(*words).rstrip()
    for words in (
        ("", "", "", "TTFT ms", "TPOT ms", "output", "", "within", ""),
        (
            "users",
            "requests",
            "failed",
            "p50 / p95",
            "p50 / p95",
            "tokens/s",
            "cached",
            "limits",
            "",
        ),
    )
)


class Report(Struct, frozen=True, kw_only=True):
    url: str
    model: str
    workload: Workload
    limits: Limits
    levels: list[Level]
    """The levels in the order that they were run."""
    finished: bool = False
    """False while the search is under way, and if it was interrupted."""


def row(level: Level) -> str:
    line = _ROW.format(
        level.users,
        level.requests,
        sum(level.failures.values()),
        _two_percentiles(level.ttft_ms),
        _two_percentiles(level.tpot_ms),
        f"{level.output_tokens_per_s:,.0f}",
        "-" if level.cached_percent is None else f"{level.cached_percent:.0f}%",
        f"{level.attainment:.1f}%",
        "ok" if level.passed else "too slow" if not level.failures else "failed",
    )
    notes = [f"{count} x {reason}" for reason, count in level.failures.items()]
    del notes[_MAX_SHOWN_FAILURES:]
    if level.client_cpu_percent > _BUSY_CLIENT_PERCENT:
        notes.append(
            f"This client used {level.client_cpu_percent:.0f}% of a core, so the server may be "
            "faster than it looks."
        )
    return "\n       ".join([line, *notes])


def _two_percentiles(values: Percentiles | None) -> str:
    return "-" if values is None else f"{values.p50:,.0f} / {values.p95:,.0f}"


def verdict(report: Report) -> str:
    users = capacity(report.levels)
    if not users:
        return "This server does not meet the limits for even one user."
    at_least = "at least " if all(level.passed for level in report.levels) else ""
    return f"This server carries {at_least}{users} {'user' if users == 1 else 'users'}."


def write_json(report: Report, path: Path) -> None:
    fields = {"users": capacity(report.levels), **msgspec.structs.asdict(report)}
    path.write_bytes(msgspec.json.format(msgspec.json.encode(fields)) + b"\n")


def write_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    levels = sorted(report.levels, key=lambda level: level.users)
    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(f"{report.model}: {verdict(report)}", parse_math=False)
    first_token, per_token, throughput = figure.subplots(1, 3, sharex=True)
    for axes, field, title in (
        (first_token, "ttft_ms", "Time to first token (ms)"),
        (per_token, "tpot_ms", "Time between tokens (ms)"),
    ):
        measured = [level for level in levels if getattr(level, field)]
        for percentile in ("p50", "p95"):
            values = [getattr(getattr(level, field), percentile) for level in measured]
            axes.plot([level.users for level in measured], values, "o-", label=percentile)
        axes.axhline(getattr(report.limits, field), color="tab:red", linestyle="--", label="limit")
        axes.set_title(title)
        axes.legend()
    rates = [level.output_tokens_per_s for level in levels]
    throughput.plot([level.users for level in levels], rates, "o-")
    throughput.set_title("Output tokens a second")
    for axes in figure.axes:
        axes.axvspan(0, capacity(levels), color="tab:green", alpha=0.1)
        axes.set(xlabel="Users", xlim=(0, None), ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path)
