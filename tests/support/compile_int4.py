"""Compiles the int4 programs without a GPU, and prints what their speed depends on."""

import json
import re

import torch

from optpipe.kernels.quant import int4_linear, int4_weights
from optpipe.transforms.quantize.int4 import Int4Linear
from tests.support.compile_matmul import compile_for

binaries = {}


def compile_instead(program, grid, *args, **options):
    args = (getattr(argument, "value", argument) for argument in args)  # Sizes, as on a GPU.
    binary = program.warmup(*args, grid=grid, **options)
    ptx = binary.asm["ptx"]
    binaries[binary.hash] = {
        "program": program.__name__,
        "converts_integers": bool(re.search(r"cvt\.rn\.b?f\d+\.[su]\d+", ptx)),
        "flushes_subnormals": ".ftz" in ptx,
        "loads_16_bytes": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
        "waits_for_loads": "ld.global" in ptx,
    }


if __name__ == "__main__":
    int4_weights.launch = int4_linear.launch = compile_instead
    for capability, dtype in (80, torch.bfloat16), (90, torch.float16):
        compile_for(capability)
        for width, depth in (64, 4096), (48, 11008):
            weight_q, scales = Int4Linear.encode(torch.zeros(width, depth))
            for rows in (1, 2, 8, 16, 17, 200):
                x = torch.empty(rows, depth, dtype=dtype)
                for candidate in int4_linear.autotuner(x, weight_q).candidates.values():
                    candidate(weight_q, x, scales, None)
    print(json.dumps(list(binaries.values())))
