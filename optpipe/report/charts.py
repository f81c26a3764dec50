"""The page's bars, and its plot of speed against quality."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from optpipe.report.markup import Markup, tag
from optpipe.tune.candidates import title
from optpipe.tune.records import Search

WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 820, 360, 56, 14, 16, 46
_EXACT_COLUMN = 70


class Bar(NamedTuple):
    name: str
    start: float
    end: float
    style: str
    caption: str


def bars(rows: Sequence[Bar]) -> Markup:
    longest = max(max(bar.start, bar.end) for bar in rows) or 1
    cells = []
    for bar in rows:
        left, width = min(bar.start, bar.end) / longest, abs(bar.end - bar.start) / longest
        fill = tag("i", class_=bar.style, style=f"margin-left:{left:.2%};width:{width:.2%}")
        cells += [tag("span", bar.name), tag("div", fill), tag("span", bar.caption)]
    return tag("div", *cells, class_="bars")


def _axis(
    values: Sequence[float], start: float, end: float, least_step: float = 0
) -> tuple[Callable[[float], float], list[float]]:
    """Where a value goes, and round values to mark."""
    rough = (max(values) - min(values) or 1) / 6
    power = 10 ** math.floor(math.log10(rough))
    step = max(least_step, next(n * power for n in (1, 2, 5, 10) if n * power >= rough))
    first, last = math.ceil(min(values) / step) - 1, math.floor(max(values) / step) + 1
    ticks = [number * step for number in range(first, last + 1)]
    return lambda v: round(
        start + (v - ticks[0]) / (ticks[-1] - ticks[0]) * (end - start), 1
    ), ticks


def speed_against_quality(search: Search) -> Markup:
    """Better is up and to the right. Outputs that are identical get a column of their own."""
    is_text = search.setup.kind == "text"

    def quality(error: float) -> float:
        return -(1 if is_text else 20) * math.log10(error)

    points = [
        (number, trial, trial.speedup, trial.quality.error)
        for number, trial in enumerate(search.trials, 1)
        if trial.speedup and trial.quality and trial.quality.error is not None
    ]
    kl, limit = search.bound.max_kl, search.bound.min_psnr
    limit = quality(kl) if kl else limit
    known = [quality(error) for *_, error in points if error > 0] + [limit] * (limit is not None)
    floor, edge = HEIGHT - BOTTOM, WIDTH - RIGHT
    x, x_ticks = _axis([v or 0 for v in known] or [0], LEFT, edge - _EXACT_COLUMN, least_step=1)
    y, y_ticks = _axis([1, *(speedup for _, _, speedup, _ in points)], floor, TOP)
    exact = edge - _EXACT_COLUMN / 3

    def label(text: str, at_x: float, at_y: float, anchor: str = "middle") -> Markup:
        return tag("text", text, x=at_x, y=at_y, text_anchor=anchor)

    parts = []
    for tick in y_ticks:
        parts.append(tag("line", x1=LEFT, x2=edge, y1=y(tick), y2=y(tick), class_="grid"))
        parts.append(label(f"{tick:g}x", LEFT - 8, y(tick) + 4, "end"))
    parts += [label(f"1e{-t:zg}" if is_text else f"{t:g}", x(t), floor + 18) for t in x_ticks]
    measure = "KL divergence from stock" if is_text else "PSNR against stock, in dB"
    parts += [label("identical", exact, floor + 18), label(measure, WIDTH / 2, HEIGHT - 6)]
    parts.append(tag("line", x1=LEFT, x2=edge, y1=y(1), y2=y(1), class_="limit"))
    parts.append(label("stock", LEFT + 4, y(1) - 5, "start"))
    if limit is not None:
        parts.append(tag("line", x1=x(limit), x2=x(limit), y1=TOP, y2=floor, class_="limit"))
        parts.append(label("limit", x(limit) + 5, floor - 6, "start"))
    rejected = {finalist.key for finalist in search.finalists if finalist.rejection}
    for number, trial, speedup, error in sorted(
        points, key=lambda p: p[1].candidate == search.winner
    ):
        style = "out" if search.objection(trial) or trial.key in rejected else "in"
        style = "winner" if trial.candidate == search.winner else style
        place = x(quality(error)) if error > 0 else exact
        hint = f"{number}. {title(trial, search.trials)}: {speedup:.2f}x, {trial.quality}"
        radius = 7 if style == "winner" else 5
        dot = tag("circle", tag("title", hint), cx=place, cy=y(speedup), r=radius, class_=style)
        parts.append(dot)
    plot = tag("svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=measure)
    names = {"winner": "winner", "in": "within the limits", "out": "rejected"}
    legend = (tag("span", tag("i", class_=style), name) for style, name in names.items())
    return tag("figure", plot, tag("figcaption", *legend, class_="legend"))
