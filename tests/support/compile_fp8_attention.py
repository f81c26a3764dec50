"""Compiles fp8 attention without a GPU, and prints what would make its loop slow."""

import re
import subprocess
import tempfile
from itertools import product

import torch
import triton

from optpipe.kernels.attention import fp8_attention, fp8_heads, fp8_hopper
from optpipe.kernels.attention.fp8_attention import TILINGS
from optpipe.kernels.rotary import RotaryOptions, rotary_table
from tests.support.compile_matmul import compile_for


def describe(program, grid, *args, **options):
    binary = program.warmup(*args, grid=grid, **options)
    if program not in (fp8_attention._fp8_attention_program, fp8_hopper._fp8_hopper_program):
        return
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    spills = re.search("STACK:([0-9]+)", dump)[1] != "0"
    if program is fp8_hopper._fp8_hopper_program:  # It may spill outside its main loop.
        first_loop = re.search("MMA.*?F2FP.*?MMA.*?BRA", dump, re.DOTALL)[0]
        spills = "LDL" in first_loop or "STL" in first_loop
    ptx = binary.asm["ptx"]
    loops = ptx[ptx.find("mma_async") : ptx.rfind("mma_async")]
    print(
        f"spills={spills}",
        f"matmul={','.join(set(re.findall(r'(wgmma|mma)[.][^ ]*e4m3[.]e4m3', ptx)))}",
        f"exchanges={'shfl.sync.idx' in loops or 'ldmatrix' in loops}",
    )


def compile_all(tilings, head_size, norm, rotates, dtype=torch.bfloat16):
    q, k, v = torch.zeros(1, 300, 3, 12, head_size, dtype=dtype).unbind(2)
    weight = q[0, 0].flatten() if norm == "across" else q[0, 0, 0]
    options = RotaryOptions()
    if norm:
        options = RotaryOptions(eps=1e-6, query_weight=weight, key_weight=weight)
    if norm == "text":
        options = options._replace(query_text_weight=weight, key_text_weight=weight)
    tables = rotary_table(300, head_size, q.device) if rotates else (None, None)
    fp8_heads.launch_quantize(q, k, v, *tables, options)
    for tiling in tilings:
        fp8_attention.in_tiles(tiling, q, k, v, *tables, options)


if __name__ == "__main__":
    fp8_attention.launch = fp8_heads.launch = fp8_hopper.launch = describe
    compile_for(90)
    compile_all(TILINGS, 128, "text", rotates=True)
    # The compiler, unlike the interpreter, can refuse an argument that is None.
    for norm, rotates in product([None, "head", "across", "text"], [False, True]):
        compile_all([], 128, norm, rotates)
    compile_all(TILINGS[-1:], 64, None, rotates=False, dtype=torch.float16)
    compile_for(89)
    compile_all(TILINGS[:1], 128, None, rotates=False)
