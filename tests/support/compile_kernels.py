"""Compiles each Triton program without a GPU, for the arguments that a real model would give it.

The interpreter accepts code that the compiler rejects. It needs a process with no interpreter.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from optpipe.kernels import (
    FUSED,
    adaptive_norm,
    bias_residual,
    causal_norm,
    group_norm,
    rotary,
    swiglu,
)
from optpipe.kernels.attention import flash_attention, padded_attention
from optpipe.kernels.matmul import persistent
from optpipe.kernels.quant import quantize_rows, scaled_matmul
from optpipe.kernels.quant.fp8_rows import Fp8Rows, quantize


def compile_instead(program, grid, *args, **options):
    values = dict(zip(program.arg_names, args, strict=False))
    values |= {name: options.pop(name) for name in program.arg_names if name in options}
    declared = {parameter.name for parameter in program.params if parameter.is_constexpr}
    constants = {name: value for name, value in values.items() if name in declared or value is None}
    signature = {
        name: "constexpr" if name in constants else mangle_type(values[name])
        for name in program.arg_names
    }
    has_fp8 = "*fp8e4nv" in signature.values()
    needs_hopper = any("tensordesc" in kind for kind in signature.values())
    for capability in [90] if needs_hopper else [89 if has_fp8 else 80, 90]:
        source = ASTSource(program, signature, constants)
        binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        print(program.__name__, capability, len(binary.asm["cubin"]), "bytes of machine code")


if __name__ == "__main__":
    for module in (
        adaptive_norm,
        bias_residual,
        causal_norm,
        flash_attention,
        group_norm,
        padded_attention,
        persistent,
        quantize_rows,
        rotary,
        scaled_matmul,
        swiglu,
    ):
        module.launch = compile_instead
    x = torch.empty(2, 256, 1152, dtype=torch.float16)
    row, heads, channel = x[:, 0], x.unflatten(-1, (16, 72)), x[0, 0]
    image = x.view(2, 16, 16, 1152).permute(0, 3, 1, 2)
    FUSED.gated_adaptive_norm.launcher(x, x, row, row, row, channel, channel, 1e-6)
    FUSED.add_norm.launcher(x, x, channel, None, 1e-5, True)
    FUSED.add_norm.launcher(x, x, channel, None, 1e-5, True, channel, 1.0, 0.22)
    adaptive_norm.gated_adaptive_norm_fp8.launcher(x, x, row, row, row, channel, None, 1e-6)
    table, picks = row.float(), x.new_zeros(x.shape[:2], dtype=torch.int64)
    by_token = table, table, table, None, None, 1e-6, False, picks, channel
    sandwich = row, None, row, channel, None, 1e-5, True, picks, None, channel
    for kernel in (FUSED.gated_adaptive_norm, adaptive_norm.gated_adaptive_norm_fp8):
        kernel.launcher(x, x, *by_token)
        kernel.launcher(x, x, *sandwich)
    FUSED.adaptive_norm.launcher(x, None, None, table[0], table[0], 1e-6)
    FUSED.gated_add.launcher(x, x, None, None, picks, channel, 1e-5)
    quantize_rows.gelu_fp8.launcher(x)
    quantize_rows.swiglu_fp8.launcher(x[..., :1024], x[..., :1024])
    FUSED.attention.launcher(heads, heads, heads)
    FUSED.group_norm_silu.launcher(image, channel, channel, channel, 32, 1e-6)
    wide = x.new_empty(2, 8, 8, 2560).permute(0, 3, 1, 2)
    FUSED.group_norm.launcher(wide, x.new_empty(2, 2560), *x.new_empty(2, 2560), 32, 1e-6)
    FUSED.geglu.launcher(x, x)
    FUSED.tanh_geglu.launcher(x, x)
    FUSED.bias_residual.launcher(image, channel, image)
    clip = x.new_empty(1, 2, 8, 8, 96)
    FUSED.causal_norm.launcher(clip, channel[:96], clip, channel[:96], 9.8, clip, True)
    across = rotary.RotaryOptions("pairs", "layer", 1e-5, channel, channel[:288], channel)
    FUSED.rotary.launcher(heads, heads[:, :, :4], *rotary.rotary_table(256, 72, x.device), *across)
    FUSED.swiglu.launcher(x, x)
    wide, table = x.unflatten(-1, (9, 128)), rotary.rotary_table(256, 128, x.device)
    weights = wide[0, 0, :2]
    by_head = rotary.RotaryOptions("pairs", "rms", 1e-6, *weights, None, None, 7, *weights)
    FUSED.rotary.launcher(wide, wide, *table, *by_head)
    FUSED.cross_attention.launcher(heads, heads, heads, x[..., 0])
    FUSED.gated_add.launcher(x, x, row, None)
    quantize_rows.gelu_beside_fp8.launcher(x, x)
    quantize_rows.swiglu_beside_fp8.launcher(x, x, x)
    rows, (weight_q, scales) = Fp8Rows(*quantize(x), x.dtype), quantize(x[0])
    padded_attention.attention(*[wide[:, :200]] * 3)
    persistent.launch_scaled_gelu(weight_q, rows, scales, channel)
    persistent.launch_swiglu(x.bfloat16(), x[0].bfloat16())
    for with_gelu in (False, True):
        *_, candidate = scaled_matmul.autotuner(
            with_gelu, weight_q, rows, scales, channel
        ).candidates.values()
        candidate(weight_q, rows, scales, channel)
