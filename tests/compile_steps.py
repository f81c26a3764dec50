"""`compile_kernels`, for the programs of FLUX, SD3 and PixArt."""

import torch

from optpipe.kernels import FUSED, adaptive_norm, head_norm, long_attention, quantize_rows, rotary
from tests.compile_kernels import compile_instead

if __name__ == "__main__":
    for module in (adaptive_norm, head_norm, long_attention, quantize_rows):
        module.launch = compile_instead
    x = torch.empty(2, 300, 1152, dtype=torch.bfloat16)
    narrow, wide = x.unflatten(-1, (16, 72)), x.unflatten(-1, (9, 128))
    table, weights = rotary.rotary_table(300, 128, x.device), wide[0, 0, :4]
    FUSED.head_norm.launcher(wide, wide, *table, *weights, 7, 1e-6)
    FUSED.long_attention.launcher(narrow, narrow, narrow, x[..., 0])
    FUSED.gated_add.launcher(x, x, x[:, 0], None)
    quantize_rows.gelu_beside_fp8.launcher(x, x)
