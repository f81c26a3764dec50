"""The chart: a panel for each model, and a line for each method."""

from collections.abc import Iterator
from html import escape
from typing import NamedTuple

PANEL, HEIGHT, MARGIN, TOP, LEGEND_ROW = 300, 250, 40, 50, 18
WORK, DECIBELS = (0.25, 0.75), (10, 70)
COLOURS = ["#1f6feb", "#6ea8fe", "#b6d4fe", "#d1242f", "#bf8700"]
COLOURS += ["#1a7f37", "#8250df", "#e16f24", "#7d8794", "#1b7c83"]


class Point(NamedTuple):
    model: str
    method: str
    setting: str
    work: float
    median: float
    worst: float


def chart(points: list[Point]) -> str:
    models = list(dict.fromkeys(point.model for point in points))
    colours = dict(zip(dict.fromkeys(point.method for point in points), COLOURS, strict=False))
    title = "Median PSNR against stock, in dB, by the share of stock's work"
    shapes = [f'<text x="12" y="20" font-weight="bold">{title}</text>']
    for number, model in enumerate(models):
        shapes += _panel(number * PANEL, [p for p in points if p.model == model], colours)
    columns, top = 2 * len(models) - 1, TOP + HEIGHT + 32
    for number, (method, colour) in enumerate(colours.items()):
        x, y = MARGIN + number % columns * 160, top + number // columns * LEGEND_ROW
        shapes.append(f'<rect x="{x}" y="{y}" width="11" height="11" fill="{colour}"/>')
        shapes.append(f'<text x="{x + 16}" y="{y + 10}">{escape(method)}</text>')
    size = f'width="{len(models) * PANEL}" height="{y + LEGEND_ROW + 6}"'
    style = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([start, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])


def _panel(left: int, points: list[Point], colours: dict[str, str]) -> Iterator[str]:
    def x(work: float) -> int:
        return round(left + MARGIN + _share(work, WORK) * (PANEL - 1.5 * MARGIN))

    def y(decibels: float) -> int:
        return round(TOP + (1 - _share(decibels, DECIBELS)) * HEIGHT)

    yield f'<text x="{x(0.5)}" y="{TOP - 8}" text-anchor="middle">{escape(points[0].model)}</text>'
    for level in range(DECIBELS[0], DECIBELS[1] + 1, 10):
        yield f'<path d="M{x(WORK[0])} {y(level)}H{x(WORK[1])}" stroke="#d8dee4"/>'
        yield f'<text x="{x(WORK[0]) - 6}" y="{y(level) + 4}" text-anchor="end">{level}</text>'
    for work in (0.3, 0.4, 0.5, 0.6, 0.7):
        yield f'<text x="{x(work)}" y="{TOP + HEIGHT + 16}" text-anchor="middle">{work}</text>'
    for method, colour in reversed(colours.items()):
        line = sorted((x(p.work), y(p.median)) for p in points if p.method == method)
        corners = " ".join(f"{across},{down}" for across, down in line)
        yield f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{a}" cy="{d}" r="3" fill="{colour}"/>' for a, d in line)


def _share(value: float, ends: tuple[float, float]) -> float:
    return min(max((value - ends[0]) / (ends[1] - ends[0]), 0), 1)
