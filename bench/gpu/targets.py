"""The targets on one H100, for Llama-3.1-8B in bfloat16 unless named, beside a run's figures."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import Struct

from bench.gpu.isolation import Outcome
from bench.report import Row


class _Target(NamedTuple):
    part: str
    rows: str
    """A pattern of their names."""
    figure: str
    unit: str
    value: float
    at_most: bool = False


_TARGETS = (
    _Target("serve", "one stream", "per_token_p50_ms", "ms a token", 5.9, at_most=True),
    _Target("serve", "200 in, 200 out, 512 streams", "tokens_per_s", "output tokens/s", 15_000),
    _Target("serve", "second start", "ready_s", "s until ready", 15, at_most=True),
    _Target("attention", "decode*", "ceiling_percent", "attention, % of copy bandwidth", 85),
    _Target("attention", "prefill*", "speedup", "attention, speed over SDPA's", 0.9),
    _Target("formats", "FP8", "speedup", "one stream, speed over bfloat16's", 1.5),
    _Target("formats", "4-bit", "speedup", "one stream, speed over bfloat16's", 2),
    _Target("formats", "experts", "per_token_p50_ms", "Qwen3-30B-A3B, ms a token", 5.5, True),
    _Target("matrices", "resident*", "excess_percent", "% over the checkpoint", 5, at_most=True),
)


class Standing(Struct, frozen=True):
    name: str
    target: float
    at_most: bool
    measured: float | None = None
    met: bool | None = None


def standings(outcomes: Sequence[Outcome]) -> list[Standing]:
    """For the parts that ran. The figures of a row that failed do not count."""
    parts = {outcome.name: outcome.rows for outcome in outcomes}
    found = []
    for target in (target for target in _TARGETS if target.part in parts):
        rows = [row for row in parts[target.part] if fnmatchcase(row.name, target.rows)]
        found += [_standing(target, row) for row in rows or [Row(target.rows.rstrip("*"))]]
    return found


def _standing(target: _Target, row: Row) -> Standing:
    name, measured = f"{row.name}: {target.unit}", row.figures.get(target.figure)
    if measured is None or row.problem:
        return Standing(name, target.value, target.at_most)
    met = measured <= target.value if target.at_most else measured >= target.value
    return Standing(name, target.value, target.at_most, measured, met)


def table(standings: Sequence[Standing]) -> str:
    width = max(len(each.name) for each in standings)
    lines = []
    for each in standings:
        measured = "" if each.measured is None else f"{round(each.measured, 3):,g}"
        target = f"{'at most' if each.at_most else 'at least'} {each.target:,g}"
        verdict = {True: "met", False: "missed", None: "not measured"}[each.met]
        lines.append(f"{each.name:{width}}  {measured:>9}  {target:15}  {verdict}")
    return "\n".join(lines)
