"""Compiles Llama's programs without a GPU, and prints what their speed depends on."""

import json
import re

import torch

from optpipe.kernels import rotary
from optpipe.kernels.attention import decode_attention
from optpipe.kernels.attention.prefill_attention import AttentionOptions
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


def compile_options(dtype):
    """Gemma 3's, gpt-oss's and GLM's, with a soft cap too."""
    query, key, value = torch.empty(1, 1, 16, 128, dtype=dtype).split([8, 4, 4], dim=2)
    weight, places = query[0, 0, 0], torch.empty(1, 3, dtype=torch.long)
    options = AttentionOptions(1024, 50.0, weight[:8])
    for layout, angles in ("halves", 128), ("halves", 32), ("pairs", 32):
        table = torch.empty(1, 1, angles, dtype=dtype)
        turning = rotary.RotaryOptions(layout, "rms", 1e-6, weight, weight, weight_offset=1.0)
        rotary.rotary.launcher(query, key, table, table, *turning)
        heads = query, key, value, table, table
        decode_attention._launch(*heads, None, places, 1.0, options, turning)


if __name__ == "__main__":
    decode_attention.launch = rotary.launch = gemv.launch = compile_instead
    for capability, dtype in (80, torch.bfloat16), (90, torch.float16):
        compile_for(capability)
        weight = torch.empty(64, 4096, dtype=dtype)
        gemv.in_triton(weight, weight[0], None)
        for batch, tokens in (1, 1), (1, 16), (3, 17):
            compile_all(dtype, batch, tokens)
    plain = list(binaries.values())
    compile_options(torch.bfloat16)
    print(json.dumps({"plain": plain, "with options": list(binaries.values())[len(plain) :]}))
