"""Compiles the epilogue's programs without a GPU, and prints the kinds of store in each."""

import re
from itertools import permutations
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from optpipe.kernels.matmul import epilogue, fused_matmul


def compile_for(capability):
    """Triton specializes on the arguments as it would on that GPU."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)


def print_stores(program, grid, *args, **options):
    ptx = program.warmup(*args, grid=grid, **options).asm["ptx"]
    print(program.__name__, ",".join(set(re.findall(r"st\.global\S*", ptx))))


def print_threads(program, grid, *args, **options):
    """How a warp's threads are spread over the rows and columns that it stores."""
    ir = program.warmup(*args, grid=grid, **options).asm["ttgir"]
    layout = re.search(r"tt\.store .*, (#\w+)>", ir)[1]
    print(re.search(layout + r" = .*threadsPerWarp = (\[.*?\])", ir)[1])


def compile_unaligned():
    a, b = torch.zeros(512, 64).half(), torch.zeros(1025, 64).half().t()
    fused_matmul.launch = print_threads
    fused_matmul.autotuner(a, b, [], "", 0, [0, 1]).candidates[str(fused_matmul.TILINGS[0])](
        b, a, []
    )


def compile_both(order):
    a, b = torch.zeros(8, 24, 64).half(), torch.zeros(64, 24 * 8).half()
    candidates = fused_matmul.autotuner(a, b, [b[0]], "add relu", 8, list(order)).candidates
    for run in list(candidates.values())[:2]:
        run(b, a, [b[0]])


if __name__ == "__main__":
    epilogue.launch = fused_matmul.launch = print_stores
    compile_for(90)
    for order in permutations(range(4)):
        compile_both(order)
    compile_for(80)
    compile_both((0, 2, 1, 3))
    compile_unaligned()
