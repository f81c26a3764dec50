"""Compiles the int8 programs without a GPU, and prints what their speed depends on."""

import json
import re

import torch

from optpipe.kernels.quant import int8_linear, int8_weights
from tests.support.compile_matmul import compile_for

binaries = {}


def compile_instead(program, grid, *args, **options):
    args = (getattr(argument, "value", argument) for argument in args)  # Sizes, as on a GPU.
    binary = program.warmup(*args, grid=grid, **options | {"ON_GPU": True})
    ptx = binary.asm["ptx"]
    binaries[binary.hash] = {
        "program": program.__name__,
        "converts_integers": bool(re.search(r"cvt\.rn\.b?f\d+\.[su]\d+", ptx)),
        "loads_16_bytes": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
    }


def compile_every_candidate(dtype, shape, row_counts):
    weight_q, scales = torch.empty(shape, dtype=torch.int8), torch.empty(shape[0])
    for rows in row_counts:
        x = torch.empty(rows, shape[1], dtype=dtype)
        for candidate in int8_linear.autotuner(x, weight_q).candidates.values():
            candidate(weight_q, x, scales, None)


if __name__ == "__main__":
    int8_weights.launch = int8_linear.launch = compile_instead
    for capability, dtype in (80, torch.bfloat16), (90, torch.float16):
        compile_for(capability)
        for shape in (64, 4096), (48, 11008):
            compile_every_candidate(dtype, shape, [1, 2, 16, 17, 32])
    print(json.dumps(list(binaries.values())))
