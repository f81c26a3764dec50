"""How measurements are written."""

import math
import re
from collections.abc import Callable

from optpipe.errors import InputError

_UNITS = {"kib": 2**10, "mib": 2**20, "gib": 2**30, "kb": 10**3, "mb": 10**6, "gb": 10**9}


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if abs(seconds) < 1 else f"{seconds:.2f} s"


def decibels(psnr: float) -> str:
    if math.isnan(psnr):
        return "NaN"
    return "identical" if psnr == math.inf else f"{psnr:.1f} dB"


def error(value: float | None) -> str:
    if value is None:
        return "-"
    return "NaN" if math.isnan(value) else f"{value:.3g}"


def percent(share: float | None, sign: str = "") -> str:
    return "-" if share is None else f"{share:{sign}.2%}".replace("nan%", "NaN")


def memory_size(size: int, rounded: Callable[[float], int] = round) -> str:
    """As `parse_memory_size` reads it."""
    unit = next((unit for unit in ("GiB", "MiB") if size >= _UNITS[unit.lower()]), "KiB")
    return f"{rounded(size * 10 / _UNITS[unit.lower()]) / 10:g}{unit}"


def parse_memory_size(text: str, subject: str) -> int:
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([a-z]+)", text.strip().lower())
    size = int(float(found[1]) * _UNITS.get(found[2], 0)) if found else 0
    if not size:
        raise InputError(
            f"{subject} cannot be {text[:60]!r}. Write a size with its unit, such as 12GiB."
        )
    return size
