"""Compiles the expert programs for Qwen3-30B-A3B without a GPU, and prints what they came to."""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile

import torch
import triton

from optpipe.kernels.experts import expert_matmul, gemv, grouped, routing
from optpipe.transforms.quantize.int4 import Int4Linear
from optpipe.transforms.quantize.int8 import Int8Linear
from tests.support.compile_matmul import compile_for

HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8
binaries = {}


def resources(binary):
    with NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name.lower(): int(n) for name, n in re.findall(r"(REG|STACK):(\d+)", usage)}


def compile_instead(program, grid, *args, **options):
    args = [getattr(argument, "value", argument) for argument in args]  # Sizes, as on a GPU.
    binary = program.warmup(*args, grid=grid, **options)
    ptx = binary.asm["ptx"]
    binaries[binary.hash] = resources(binary) | {
        "program": program.__name__,
        "weights": str(args[1].dtype),
        "shared": binary.metadata.shared,
        "loads_16_bytes": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
        "wgmma_from_registers": bool(re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", ptx)),
    }


def stack(kind, outputs, inputs, dtype):
    """Memory that is never touched."""
    if kind is None:
        return torch.empty(EXPERTS, outputs, inputs, dtype=dtype), None
    layout = kind.layout(outputs, inputs).values()
    return [torch.empty(EXPERTS, *shape, dtype=each) for shape, each in layout]


def compile_layer(kind, tokens, dtype):
    shares, chosen = routing._launch(torch.empty(tokens, EXPERTS, dtype=dtype), TOP_K, True, dtype)
    x = torch.empty(tokens, HIDDEN, dtype=dtype)
    inner = expert_matmul._launch(x, *stack(kind, 2 * WIDTH, HIDDEN, dtype), chosen, None, True)
    expert_matmul._launch(inner, *stack(kind, HIDDEN, WIDTH, dtype), chosen, shares, False)


if __name__ == "__main__":
    gemv.launch = grouped.launch = routing.launch = compile_instead
    capability, dtype, *counts = sys.argv[1:]
    compile_for(int(capability))
    for tokens in counts:
        for kind in None, Int8Linear, Int4Linear:
            compile_layer(kind, int(tokens), getattr(torch, dtype))
    print(json.dumps(list(binaries.values())))
