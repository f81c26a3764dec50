"""Checks and times tilings of the int8 kernel on Llama's layers, beside cuBLAS. Needs a GPU."""

import argparse
from collections.abc import Sequence
from functools import cache, partial
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.autotune import Candidate, time_on_device
from optpipe.kernels.dispatch import shared_memory
from optpipe.kernels.quant import int8_linear
from optpipe.kernels.quant.int8_linear import FEW_ROWS, Tiling

LLAMA_7B = {(12288, 4096): 32, (4096, 4096): 32, (22016, 4096): 32, (4096, 11008): 32}
LLAMA_7B |= {(32000, 4096): 1}
"""Each layer's shape, and how many there are."""
SHAPES = [*LLAMA_7B, (10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)]
COLD_BYTES = 2**28  # Several times an L2 cache.
BOUNDS = {torch.float16: 6e-4, torch.bfloat16: 5e-3}
CANDIDATES = [
    Tiling(1, 2, 2048, warps=4),
    Tiling(1, 2, 4096, warps=8),
    Tiling(1, 4, 512, warps=1),
    Tiling(1, 4, 1024, warps=2),
    Tiling(1, 4, 4096, warps=8),
    Tiling(1, 8, 1024, warps=2),
    Tiling(FEW_ROWS, 16, 512, warps=4, stages=4, splits=4),
    Tiling(FEW_ROWS, 32, 256, warps=4, stages=5, splits=4),
    Tiling(FEW_ROWS, 32, 1024, warps=8, stages=3, splits=8),
    Tiling(FEW_ROWS, 64, 512, warps=4, stages=3, splits=4),
    Tiling(FEW_ROWS, 64, 256, warps=4, stages=4, splits=4),
    Tiling(32, 64, 256, warps=4, stages=3, splits=4),
]


@cache
def layer(shape: tuple[int, int]) -> tuple[list[Tensor], Tensor]:
    """Copies of the weights, so that each call reads main memory, and the scales."""
    weight_q = torch.randint(-127, 128, shape, dtype=torch.int8, device="cuda")
    copies = [weight_q, *(weight_q.clone() for _ in range(COLD_BYTES // weight_q.nbytes))]
    return copies, (1 + torch.rand(len(weight_q), device="cuda")) / 4096


def form(rows: int) -> int:
    return (rows > 1) + (rows > FEW_ROWS)


def seconds(candidate: Candidate, weights: list[Tensor], *rest: Tensor | None) -> float:
    turns = cycle(weights)
    return time_on_device(lambda: candidate(next(turns), *rest))


def measure(
    x: Tensor, shape: tuple[int, int], more: Sequence[Tiling]
) -> dict[str, tuple[float, int, float]]:
    """For each candidate: its seconds, the bytes of its weights, and its error."""
    copies, scales = layer(shape)
    exact = functional.linear(x.double(), copies[0].double()) * scales

    def result(
        candidate: Candidate, weights: list[Tensor], *rest: Tensor | None
    ) -> tuple[float, int, float]:
        error = (candidate(weights[0], x, *rest) - exact).norm() / exact.norm()
        return seconds(candidate, weights, x, *rest), weights[0].nbytes, error.item()

    unquantized = [(weight_q * scales[:, None]).to(x.dtype) for weight_q in copies]
    results = {
        "cublas on 16-bit weights": result(lambda w, x: functional.linear(x, w), unquantized)
    }
    candidates = {
        f"* {name}": candidate
        for name, candidate in int8_linear.autotuner(x, copies[0]).candidates.items()
    }
    candidates |= {str(tiling): partial(int8_linear.in_tiles, tiling) for tiling in more}
    return results | {
        name: result(candidate, copies, scales, None) for name, candidate in candidates.items()
    }


def print_table(dtype: torch.dtype, rows: int, candidates: Sequence[Tiling]) -> bool:
    """Returns whether every result was right."""
    inputs = [torch.randn(rows, depth, device="cuda").to(dtype) for _, depth in SHAPES]
    room = shared_memory(inputs[0].device)
    more = [t for t in candidates if form(t.rows) == form(rows) and t.shared_bytes <= room]
    columns = [measure(x, shape, more) for x, shape in zip(inputs, SHAPES, strict=True)]
    heads = "".join(f"{f'{width}x{depth}':>11}" for width, depth in SHAPES)
    print(f"\n{f'{dtype}, {rows} rows':50}{'7B, ms':>7}{heads}")
    all_right = True
    for name in columns[0]:
        times, sizes, errors = zip(*(column[name] for column in columns), strict=True)
        model = sum(time * count for time, count in zip(times, LLAMA_7B.values(), strict=False))
        cells = (
            f"{t * 1e6:.1f}/{size / t / 1e12:.2f}" for t, size in zip(times, sizes, strict=True)
        )
        right = all(error < BOUNDS[dtype] for error in errors)
        verdict = "" if right else f"  WRONG by {max(errors):.1e}"
        print(
            f"{name:50}{model * 1e3:7.2f}{''.join(f'{c:>11}' for c in cells)}{verdict}", flush=True
        )
        all_right &= right
    return all_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 16, 32, 512])
    parser.add_argument("--shipped", action="store_true", help="Leave out the other candidates.")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA device")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}: microseconds / TB of weights a second; * is shipped")
    dtype, candidates = getattr(torch, options.dtype), [] if options.shipped else CANDIDATES
    right = [print_table(dtype, rows, candidates) for rows in options.rows]
    raise SystemExit(0 if all(right) else 1)


if __name__ == "__main__":
    main()
