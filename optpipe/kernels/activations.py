"""Activations of float32 values, for Triton programs."""

from __future__ import annotations

from optpipe.kernels.dispatch import is_compiled, jit, tl


@jit
def tanh_gelu(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    """A `ROUGH` tanh is one instruction, and good to 11 bits."""
    inner = x * (0.7978845608028654 + 0.035677408136300125 * x * x)
    if ROUGH and is_compiled():
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=r,r", [inner], tl.float32, is_pure=True, pack=1
        )
        share = 0.5 + 0.5 * tanh
    else:
        share = tl.sigmoid(2 * inner)
    return x * share
