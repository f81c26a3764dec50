"""Times the epilogue's two kernels with and without what they tell the compiler. Needs a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import cycle
from typing import Any
from unittest.mock import patch

import torch
import triton

from optpipe.kernels.autotune import time_on_device
from optpipe.kernels.matmul import epilogue, fused_matmul

B, M, N, K = 16, 512, 1536, 512
SHAPES = (B, M, K), (B, K, N), (B, M, N), (B, M, 1), (B, 1, N), (M, 1), (1, N)
ORDERS = [0, 2, 1, 3], [0, 2, 3, 1], [1, 2, 3, 0]
CANDIDATES = "cublas and a kernel", str(fused_matmul.TILINGS[0])


@contextmanager
def without(*hints: str) -> Iterator[None]:
    ignore: Any = triton.language.core.builtin(lambda value, *_, _semantic=None: value)
    with patch.multiple(triton.language, **dict.fromkeys(hints, ignore)):
        yield


def microseconds(
    inputs: list[list[torch.Tensor]], order: list[int], candidate: str
) -> float | None:
    a, b, *terms = inputs[0]
    call = fused_matmul.autotuner(
        a, b, terms, "add " * len(terms) + "relu", 64, order
    ).candidates.get(candidate)
    if call is None:
        return None
    turns = cycle(inputs)

    def run() -> None:
        a, b, *terms = next(turns)
        call(b, a, terms)

    run()
    return time_on_device(run) * 1e6


def main() -> None:
    inputs = [[torch.randn(shape, device="cuda").half() for shape in SHAPES] for _ in range(4)]
    print(torch.cuda.get_device_name())
    triton.knobs.compilation.always_compile = True  # Its cache cannot tell the variants apart.
    for hints in ((), ("assume",), ("multiple_of", "max_constancy")):
        fused_matmul._matmul_program.device_caches.clear()
        epilogue._epilogue_program.device_caches.clear()
        with without(*hints) if hints else nullcontext():
            for order in ORDERS:
                times = {
                    candidate: microseconds(inputs, order, candidate) for candidate in CANDIDATES
                }
                shown = ", ".join(
                    f"{candidate}: {time:.1f} us" for candidate, time in times.items() if time
                )
                print(f"without {' and '.join(hints) or 'nothing'}, order {order}: {shown}")


if __name__ == "__main__":
    main()
