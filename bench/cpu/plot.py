"""One labelled curve as a self-contained SVG, in colours that show on both white and black."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 640, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 612, 44, 308
_INK, _CURVE = "#767f89", "#2f81f7"


class Point(NamedTuple):
    x: float
    y: float
    label: str


def ticks(most: float) -> list[float]:
    """Round numbers from 0 until `most` is covered."""
    unit = 10.0 ** math.floor(math.log10(most / 6))
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times * 6 >= most)
    return [step * index for index in range(math.ceil(most / step) + 1)]


def curve(points: Sequence[Point], title: str, x_name: str, y_name: str) -> str:
    xs, ys = ticks(max(each.x for each in points)), ticks(max(each.y for each in points))

    def across(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * x / xs[-1], 1)

    def down(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * y / ys[-1], 1)

    grid = "".join(f"M{across(x)} {_TOP}V{_BOTTOM}" for x in xs)
    grid += "".join(f"M{_LEFT} {down(y)}H{_RIGHT}" for y in ys)
    path = " ".join(f"{across(x)},{down(y)}" for x, y, _ in points)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" font-family="sans-serif" font-size="13" '
        f'text-anchor="middle" fill="{_INK}">',
        f"<title>{escape(title)}</title>",
        f'<path d="{grid}" stroke="{_INK}" stroke-opacity="0.3"/>',
        _text(_WIDTH / 2, 18, title, ' font-weight="bold"'),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, x_name),
        _text(-(_TOP + _BOTTOM) / 2, 16, y_name, ' transform="rotate(-90)"'),
        *(_text(across(x), _BOTTOM + 18, f"{x:,g}") for x in xs),
        *(_text(_LEFT - 8, down(y) + 4, f"{y:,g}", ' text-anchor="end"') for y in ys),
        f'<g fill="{_CURVE}" text-anchor="end">',
        f'<polyline points="{path}" fill="none" stroke="{_CURVE}" stroke-width="2"/>',
        *(f'<circle cx="{across(x)}" cy="{down(y)}" r="4"/>' for x, y, _ in points),
        *(_text(across(x) - 6, down(y) - 7, label) for x, y, label in points),
        "</g>",
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{attributes}>{escape(text)}</text>'
