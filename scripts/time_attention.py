"""Checks and times tilings of fp8 attention, beside 16 bits. Needs a GPU with fp8."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from optpipe.kernels.attention import fp8_attention, fp8_heads
from optpipe.kernels.attention.fp8_attention import TILINGS, Tiling
from optpipe.kernels.autotune import time_on_device
from optpipe.kernels.rotary import RotaryOptions, rotary_table

HEAD_SIZE = 128
MAX_ERROR = 0.07  # Of Gaussian inputs: four roundings to e4m3.


class Shape(NamedTuple):
    heads: int
    tokens: int
    norm_width: int


SHAPES = {"flux": Shape(24, 4608, HEAD_SIZE), "wan": Shape(12, 32760, 12 * HEAD_SIZE)}
CANDIDATES = [
    Tiling(128, warps=8, stages=3),
    Tiling(192, warps=12, stages=4, specialized=True),
]


def print_table(shape: Shape, tilings: Sequence[Tiling], device: str, dtype: torch.dtype) -> bool:
    """Returns whether every result was right. Each time includes the norm and rotary."""
    qkv = torch.randn(1, shape.tokens, 3, shape.heads, HEAD_SIZE, device=device, dtype=dtype)
    weight = qkv.new_ones(shape.norm_width)
    options = RotaryOptions(eps=1e-6, query_weight=weight, key_weight=weight)
    inputs: Any = *qkv.unbind(2), *rotary_table(shape.tokens, HEAD_SIZE, qkv.device), options
    runs = {"16-bit": partial(fp8_attention.in_16_bits, *inputs)}
    for tiling in tilings:
        if tiling.fits(qkv.device, HEAD_SIZE):
            name = f"{'* ' * (tiling in TILINGS)}{tiling}"
            runs[name] = partial(fp8_attention.in_tiles, tiling, *inputs)

    exact, all_right = runs["16-bit"]().float(), True
    operations = 4 * shape.heads * shape.tokens**2 * HEAD_SIZE
    print(f"\n{shape!s:78}{'ms':>8}{'TFLOP/s':>9}{'error':>8}")
    for name, run in runs.items():
        error = ((run() - exact).norm() / exact.norm()).item()
        seconds, is_right = time_on_device(run), error < MAX_ERROR
        figures = f"{seconds * 1e3:8.3f}{operations / seconds / 1e12:9.0f}{error:8.3f}"
        print(f"{name:78}{figures}{'' if is_right else '  WRONG'}", flush=True)
        all_right &= is_right
    seconds = time_on_device(partial(fp8_heads.launch_quantize, *inputs))
    print(f"{'of each tiling, the norm, rotary and quantizing':78}{seconds * 1e3:8.3f}")
    return all_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--shipped", action="store_true", help="Leave out the other candidates.")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA device")
    if reason := fp8_attention.why_not_on(torch.device("cuda", 0)):
        parser.error(reason)
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, {options.dtype}, Gaussian inputs; * is shipped")
    dtype, tilings = getattr(torch, options.dtype), [*TILINGS, *CANDIDATES * (not options.shipped)]
    right = [print_table(SHAPES[name], tilings, "cuda", dtype) for name in options.shapes]
    raise SystemExit(0 if all(right) else 1)


if __name__ == "__main__":
    main()
