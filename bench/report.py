"""What every benchmark reports, as a table and as JSON."""

from collections.abc import Sequence
from pathlib import Path

import msgspec


class Row(msgspec.Struct, frozen=True):
    name: str
    figures: dict[str, float] = {}
    """Each key ends with its unit, if it has one."""
    problem: str | None = None
    """Why the row counts as failed."""
    note: str | None = None
    """What a reader must know though nothing failed, such as that something did not run."""
    detail: str | None = None
    """For the JSON alone, such as a traceback."""


def table(rows: Sequence[Row]) -> str:
    """A line for each row that has figures, and then every note and problem in full."""
    measured = [row for row in rows if row.figures]
    columns = list(dict.fromkeys(key for row in measured for key in row.figures))
    lines = [["", *columns]] if measured else []
    lines += [[row.name, *(_number(row.figures.get(key)) for key in columns)] for row in measured]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    text = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in lines
    ]
    text += [row.note for row in rows if row.note]
    return "\n".join(text + [f"FAILED {row.name}: {row.problem}" for row in rows if row.problem])


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def write_json(path: Path, report: object) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
