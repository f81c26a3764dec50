"""How measurements are written."""

import math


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
