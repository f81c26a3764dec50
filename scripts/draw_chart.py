"""Draw the README's table of times: python scripts/draw_chart.py > docs/speed.svg"""

import re
from collections.abc import Iterator
from html import escape
from pathlib import Path

README = Path(__file__).parent.parent / "README.md"
TITLE = "Time on an H200, as a share of stock's (†: attention in 8 bits too)"
COLOURS = "#c4c9d1", "#7d8794", "#1f6feb", "#8fb8f7"
WIDTH, LEFT, LONGEST, BAR, GAP, TOP = 765, 235, 450, 13, 12, 62


def table() -> tuple[list[str], dict[str, list[str]]]:
    """The sides' names, and each model's cells."""
    section = README.read_text("utf-8").partition("## Speed")[2].partition("\n## ")[0]
    lines = re.findall(r"(?m)^\|(.*)\|$", section.replace("*", ""))
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    return header[1:], {row[0]: row[1:] for row in rows}


def shapes(sides: list[str], models: dict[str, list[str]]) -> Iterator[str]:
    yield f'<text x="16" y="22" font-weight="bold">{TITLE}</text>'
    for n, side in enumerate(sides):
        yield f'<rect x="{16 + 150 * n}" y="34" width="11" height="11" fill="{COLOURS[n]}"/>'
        yield f'<text x="{32 + 150 * n}" y="44">{escape(side)}</text>'
    for row, (model, cells) in enumerate(models.items()):
        top = TOP + row * (len(sides) * BAR + GAP)
        yield f'<text x="16" y="{top + 2 * BAR + 4}">{escape(model)}</text>'
        times = [float(cell.split()[0].replace(",", "")) for cell in cells if cell]
        for n, (cell, time) in enumerate(zip(cells, times, strict=False)):
            y, length = top + n * BAR, round(LONGEST * time / times[0])
            size = f'width="{length}" height="{BAR - 2}"'
            yield f'<rect x="{LEFT}" y="{y}" {size} fill="{COLOURS[n]}"/>'
            yield f'<text x="{LEFT + length + 5}" y="{y + 9}" font-size="10">{cell}</text>'


def chart() -> str:
    sides, models = table()
    size = f'width="{WIDTH}" height="{TOP + len(models) * (len(sides) * BAR + GAP)}"'
    style = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([start, f'<rect {size} fill="#fff"/>', *shapes(sides, models), "</svg>"])


if __name__ == "__main__":
    print(chart())
