"""Activations of float32 values, for Triton programs."""

from __future__ import annotations

from optpipe.kernels.dispatch import is_compiled, jit, tl


@jit
def _sigmoid_of_twice(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    """A `ROUGH` one is a single tanh instruction, which is good to 11 bits."""
    if ROUGH and is_compiled():
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
        )
        share = 0.5 + 0.5 * tanh
    else:
        share = tl.sigmoid(2 * x)
    return share


@jit
def tanh_gelu(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    return x * _sigmoid_of_twice(x * (0.7978845608028654 + 0.035677408136300125 * x * x), ROUGH)


@jit
def silu(x: tl.tensor, ROUGH: tl.constexpr = False) -> tl.tensor:
    return x * _sigmoid_of_twice(0.5 * x, ROUGH)
