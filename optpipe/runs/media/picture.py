"""The baseline | optimized | difference picture."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from optpipe.errors import InputError
from optpipe.runs import files
from optpipe.runs.media.inputs import Inputs
from optpipe.runs.media.metrics import Agreement, Distance
from optpipe.runs.record import RANDOM_WEIGHTS, Outputs

FILE_NAME = "diff.png"
MAX_ROWS = 8
MAX_GAIN = 10_000
_MIN_SIDE, _LINE, _GAP = 256, 22, 6
_SOFTWARE = "optpipe diff"


class Pair(NamedTuple):
    """One row, as each side made it."""

    number: int
    caption: str
    distance: Distance
    baseline: Outputs
    candidate: Outputs


def checked_path(out: Path | None, run_folder: Path) -> Path:
    """`--out` names a PNG file or a folder. It may replace only an earlier picture of a diff."""
    if out is None:
        return run_folder / FILE_NAME
    path = out / FILE_NAME if not out.suffix or os.path.isdir(out) else out  # noqa: PTH112
    files.check_creatable(path)
    if path.suffix.lower() != ".png":
        raise InputError(f"--out must be a folder or a .png file, not {out}.")
    if path.exists() and not _is_diff_picture(path):
        raise InputError(f"{path} exists and is not a diff's picture. Choose another --out.")
    return path


def _is_diff_picture(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.info.get("Software") == _SOFTWARE
    except OSError:
        return False


def gain_for(largest_error: float) -> int:
    """The largest of 1, 2, 5, 10, 20... that keeps the difference from clipping."""
    gains = (digit * 10**power for power in range(5) for digit in (1, 2, 5))
    fitting = [gain for gain in gains if gain <= MAX_GAIN and 0 < gain * largest_error <= 1]
    return max(fitting, default=1)


def draw(baseline: Outputs, candidate: Outputs, agreement: Agreement, inputs: Inputs) -> bytes:
    """A PNG of the worst rows, in their own order."""
    worst_first = np.argsort(
        np.nan_to_num([row.psnr for row in agreement.rows], nan=-1), kind="stable"
    )
    shown = sorted(worst_first[:MAX_ROWS].tolist())
    strips = [
        Pair(row, inputs.caption(row), agreement.rows[row], baseline.only(row), candidate.only(row))
        for row in shown
    ]
    return draw_rows(strips, inputs.batch, inputs.model.random_weights)


def _layout(height: int, width: int) -> tuple[int, int, int]:
    """For images of this size: their zoom, and the pitch of the columns and of the rows."""
    zoom = math.ceil(_MIN_SIDE / max(height, width))
    return zoom, width * zoom + _GAP, height * zoom + _LINE


def draw_rows(shown: list[Pair], count: int, random_weights: bool) -> bytes:
    gain = gain_for(float(np.max([pair.distance.max_error for pair in shown])))
    height, width = shown[0].baseline.images.shape[2:]
    zoom, column, band = _layout(height, width)
    width, height = width * zoom, height * zoom

    warning = RANDOM_WEIGHTS if random_weights else ""
    omitted = f"The worst {len(shown)} of {count} rows." if count > len(shown) else ""
    footer = f"{warning} {omitted}".strip()
    size = (3 * column + _GAP, _LINE + len(shown) * band + (_LINE if footer else _GAP))
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)

    def write(x: int, y: int, text: str) -> None:
        legible = "".join(letter if letter.isprintable() else " " for letter in text)
        pen.text((_GAP + x, y + 3), legible, fill="black", font=font)

    titles = ("baseline", "optimized", f"difference x {gain}")
    for index, title in enumerate(titles):
        write(index * column, 0, title)
    for place, (number, caption, distance, baseline, candidate) in enumerate(shown):
        top, decibels = _LINE + place * band, distance.psnr
        verdict = "identical" if decibels == math.inf else f"{decibels:.1f} dB"
        write(0, top, f"{number}: {caption[:60]} ({verdict})")
        first, second = baseline.images[0], candidate.images[0]
        with np.errstate(all="ignore"):
            difference = np.nan_to_num(np.abs(first - second) * gain, nan=1)
        for index, image in enumerate((first, second, difference)):
            tile = files.to_picture(image).resize((width, height), Image.Resampling.NEAREST)
            sheet.paste(tile, (_GAP + index * column, top + _LINE))
    write(0, _LINE + len(shown) * band, footer)
    title, numbers = " | ".join(titles), " ".join(str(pair.number) for pair in shown)
    return files.png_bytes(sheet, Software=_SOFTWARE, Title=title, Rows=numbers, Warning=warning)


class Strip(NamedTuple):
    baseline: Image.Image
    optimized: Image.Image
    difference: Image.Image
    gain: str


def read_strips(path: Path, height: int, width: int) -> dict[int, Strip]:
    """What `draw_rows` drew, by row number."""
    zoom, column, band = _layout(height, width)
    try:
        with Image.open(path, formats=["PNG"]) as stored:
            if stored.width != 3 * column + _GAP:
                return {}
            numbers = [int(word) for word in stored.info.get("Rows", "").split()]
            gain, sheet = stored.info.get("Title", "").rpartition(" ")[2], stored.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):  # All mean damage.
        return {}
    strips, tops = {}, range(2 * _LINE, sheet.height - height * zoom + 1, band)
    for number, top in zip(numbers, tops, strict=False):
        lefts = range(_GAP, sheet.width, column)
        tiles = (sheet.crop((x, top, x + width * zoom, top + height * zoom)) for x in lefts)
        baseline, optimized, difference = (tile.reduce(zoom) for tile in tiles)
        strips[number] = Strip(baseline, optimized, difference, gain)
    return strips
