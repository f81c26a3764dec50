"""A linear layer in fp8: (x · weightᵀ) · x_scale · weight_scale + bias.

`x_fp8` is [..., in] and `x_scale` [...]; `weight_fp8` is [out, in] and `weight_scale` [out]. The
product of fp8 values easily passes float16's range, so it is scaled before it is narrowed.
"""

from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor

from optpipe.kernels.quant.fp8_rows import Fp8Rows, empty_rows, has_fp8

WIDTH_MULTIPLE = 16
"""GPUs multiply fp8 only if both of the weight's sizes are multiples of this."""

_zero_biases: dict[tuple[int, torch.device], Tensor] = {}
_refused: set[Hashable] = set()


def reference(
    x_fp8: Tensor,
    x_scale: Tensor,
    weight_fp8: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    with torch.autocast(x_fp8.device.type, enabled=False):
        out = (x_fp8.float() @ weight_fp8.float().t()) * x_scale[..., None] * weight_scale
    return (out if bias is None else out + bias).to(out_dtype)


def scaled_linear(
    x_fp8: Tensor,
    x_scale: Tensor,
    weight_fp8: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    tensors = x_fp8, x_scale, weight_fp8, weight_scale, bias
    if torch.compiler.is_compiling():
        return _operator(*tensors, str(out_dtype).removeprefix("torch."))
    return _dispatch(*tensors, out_dtype)


def scaled_linear_into(
    out: Tensor, x: Fp8Rows, weight_fp8: Tensor, weight_scale: Tensor, bias: Tensor | None = None
) -> None:
    """`out` is [batch, tokens, width], with gaps between its batches."""
    for values, scales, place in zip(x.values, x.scales, out, strict=True):
        result = _dispatch(values, scales, weight_fp8, weight_scale, bias, out.dtype, place)
        if result.data_ptr() != place.data_ptr():
            place.copy_(result)


def _aligned(scales: Tensor) -> Tensor:
    """cuBLAS refuses scales that start off a 16-byte boundary, as a slice of them may."""
    return scales.clone() if scales.data_ptr() % 16 else scales


def _dispatch(
    x_fp8: Tensor,
    x_scale: Tensor,
    weight_fp8: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    place: Tensor | None = None,
) -> Tensor:
    """The result is written to `place`, if the matmul can do that."""
    arguments = x_fp8, x_scale, weight_fp8, weight_scale, bias, out_dtype
    aligned = all(size % WIDTH_MULTIPLE == 0 for size in weight_fp8.shape)
    matmul = matmul_for(x_fp8.device) if aligned else reference
    while True:
        kind = matmul, x_fp8.shape, weight_fp8.shape, out_dtype
        if kind not in _refused:
            try:
                return matmul(*arguments, place) if matmul is rowwise_matmul else matmul(*arguments)
            except RuntimeError as error:  # cuBLAS has no kernel for some shapes of few rows.
                if matmul is reference or "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                    raise
                _refused.add(kind)
        matmul = tensorwise_matmul if matmul is rowwise_matmul else reference


@cache
def matmul_for(device: torch.device) -> Callable[..., Tensor]:
    """The fastest that runs. That depends on the build too: Windows' has no row-wise kernel."""
    for matmul in (rowwise_matmul, tensorwise_matmul) if has_fp8(device) else ():
        rows = empty_rows((WIDTH_MULTIPLE, WIDTH_MULTIPLE), device)
        try:
            matmul(*rows, *rows, None, torch.bfloat16)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            continue
        return matmul
    return reference


def rowwise_matmul(
    x_fp8: Tensor,
    x_scale: Tensor,
    weight_fp8: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    place: Tensor | None = None,
) -> Tensor:
    """PyTorch's row-wise matmul, within what its CUTLASS path (before CUDA 12.9) gets right."""
    if out_dtype not in (torch.float16, torch.bfloat16):  # It has no wider output.
        out = rowwise_matmul(x_fp8, x_scale, weight_fp8, weight_scale, None, torch.bfloat16)
        return out.to(out_dtype) if bias is None else out.to(out_dtype).add_(bias)
    if bias is None and out_dtype == torch.float16:
        # It takes the output's type from the bias. With none, it writes bfloat16's bits.
        bias = _zero_bias(weight_scale)
    out = torch._scaled_mm(
        x_fp8.reshape(-1, x_fp8.shape[-1]).contiguous(),
        weight_fp8.t(),
        scale_a=_aligned(x_scale.contiguous()).view(-1, 1),
        scale_b=weight_scale.view(1, -1),
        bias=None if bias is None else bias.to(out_dtype),
        out_dtype=out_dtype,
        use_fast_accum=True,
        out=place,
    )
    return out.view(*x_fp8.shape[:-1], weight_fp8.shape[0])


def tensorwise_matmul(
    x_fp8: Tensor,
    x_scale: Tensor,
    weight_fp8: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """cuBLAS multiplies the unscaled values, into bfloat16 for its range. The scales follow."""
    one = weight_scale.new_ones(())
    operands = x_fp8.reshape(-1, x_fp8.shape[-1]).contiguous(), weight_fp8.t(), one, one
    with torch.autocast(x_fp8.device.type, enabled=False):
        product = torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True)
    product = product.view(*x_fp8.shape[:-1], len(weight_fp8)).mul_(x_scale[..., None])
    out = torch.empty_like(product, dtype=out_dtype)
    if bias is None:
        return torch.mul(product, weight_scale, out=out)
    return torch.addcmul(bias, product, weight_scale, out=out)


def _zero_bias(like: Tensor) -> Tensor:
    """Kept, since filling one for each matmul would add a launch to each."""
    key = len(like), like.device
    if key in _zero_biases:
        return _zero_biases[key]
    zeros = torch.zeros_like(like, dtype=torch.float16)
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        return zeros  # Only a replay fills it.
    return _zero_biases.setdefault(key, zeros)


def _by_dtype_name(matmul: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A static graph of torch 2.11 would hand an operator the wrong dtype: float64 for float32."""
    return lambda *args: matmul(*args[:-1], getattr(torch, args[-1]))


# `custom_op` would add more Python to each call than the matmul's own.
_library = torch.library.Library("optpipe", "FRAGMENT")
_library.define(
    "scaled_linear(Tensor x_fp8, Tensor x_scale, Tensor weight_fp8, Tensor weight_scale, "
    "Tensor? bias, str out_dtype) -> Tensor"
)
_library.impl("scaled_linear", _by_dtype_name(_dispatch), "CompositeExplicitAutograd")
torch.library.register_fake("optpipe::scaled_linear", _by_dtype_name(reference), lib=_library)
_operator = torch.ops.optpipe.scaled_linear.default
