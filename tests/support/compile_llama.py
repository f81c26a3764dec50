"""Compiles Llama's programs without a GPU, and prints what their speed depends on."""

import json
import re

import torch

from optpipe.kernels import rotary
from optpipe.kernels.attention import decode_attention
from optpipe.kernels.matmul import gemv
from tests.support.compile_matmul import compile_for

binaries = {}


def compile_instead(program, grid, *args, **options):
    args = (getattr(argument, "value", argument) for argument in args)  # Sizes, as on a GPU.
    binary = program.warmup(*args, grid=grid, **options)
    loads = re.findall(r"ld\.global\S*", binary.asm["ptx"])
    wide = sum(".v4.b32" in load for load in loads)
    binaries[binary.hash] = {"program": program.__name__, "wide_loads": wide}


def compile_all(dtype, batch, tokens):
    query, key, value = torch.empty(batch, tokens, 3 * 32, 128, dtype=dtype).chunk(3, dim=2)
    table = torch.empty(batch, tokens, 128, dtype=dtype)
    rotary.rotary.launcher(query, key, table, table, *rotary.RotaryOptions("halves"))
    newest = (x[:, :1] for x in (query, key, value, table, table))
    places = torch.empty(2, batch, 3, dtype=torch.long)[tokens % 2]
    decode_attention._launch(*newest, None, places, 1.0)


if __name__ == "__main__":
    decode_attention.launch = rotary.launch = gemv.launch = compile_instead
    for capability, dtype in (80, torch.bfloat16), (90, torch.float16):
        compile_for(capability)
        weight = torch.empty(64, 4096, dtype=dtype)
        gemv.in_triton(weight, weight[0], None)
        for batch, tokens in (1, 1), (1, 16), (3, 17):
            compile_all(dtype, batch, tokens)
    print(json.dumps(list(binaries.values())))
