"""A linear layer in fp8: (x.values · weight_qᵀ) · x.scales · scales + bias, in `x.dtype`.

`x.values` is [..., in], `weight_q` [out, in] and `scales` [out]. The product of fp8 values easily
passes float16's range, so it is scaled before it is narrowed.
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


def reference(x: Fp8Rows, weight_q: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(x.values.device.type, enabled=False):
        out = (x.values.float() @ weight_q.float().t()) * x.scales[..., None] * scales
    return (out if bias is None else out + bias).to(x.dtype)


def scaled_linear(x: Fp8Rows, weight_q: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        dtype = str(x.dtype).removeprefix("torch.")
        return _operator(x.values, x.scales, weight_q, scales, bias, dtype)
    return _dispatch(x, weight_q, scales, bias)


def scaled_linear_into(
    out: Tensor, x: Fp8Rows, weight_q: Tensor, scales: Tensor, bias: Tensor | None = None
) -> None:
    """`out` is [batch, tokens, width], with gaps between its batches."""
    for values, x_scales, place in zip(x.values, x.scales, out, strict=True):
        result = _dispatch(Fp8Rows(values, x_scales, out.dtype), weight_q, scales, bias, place)
        if result.data_ptr() != place.data_ptr():
            place.copy_(result)


def _aligned(scales: Tensor) -> Tensor:
    """cuBLAS refuses scales that start off a 16-byte boundary, as a slice of them may."""
    return scales.clone() if scales.data_ptr() % 16 else scales


def _dispatch(
    x: Fp8Rows, weight_q: Tensor, scales: Tensor, bias: Tensor | None, place: Tensor | None = None
) -> Tensor:
    """The result is written to `place`, if the matmul can do that."""
    arguments = x, weight_q, scales, bias
    aligned = all(size % WIDTH_MULTIPLE == 0 for size in weight_q.shape)
    matmul = matmul_for(x.values.device) if aligned else reference
    while True:
        kind = matmul, x.values.shape, weight_q.shape, x.dtype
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
            matmul(Fp8Rows(*rows, torch.bfloat16), *rows, None)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            continue
        return matmul
    return reference


def rowwise_matmul(
    x: Fp8Rows, weight_q: Tensor, scales: Tensor, bias: Tensor | None, place: Tensor | None = None
) -> Tensor:
    """PyTorch's row-wise matmul, within what its CUTLASS path (before CUDA 12.9) gets right."""
    values, x_scales, dtype = x
    if dtype not in (torch.float16, torch.bfloat16):  # It has no wider output.
        out = rowwise_matmul(Fp8Rows(values, x_scales, torch.bfloat16), weight_q, scales, None)
        return out.to(dtype) if bias is None else out.to(dtype).add_(bias)
    if bias is None and dtype == torch.float16:
        # It takes the output's type from the bias. With none, it writes bfloat16's bits.
        bias = _zero_bias(scales)
    out = torch._scaled_mm(
        values.reshape(-1, values.shape[-1]).contiguous(),
        weight_q.t(),
        scale_a=_aligned(x_scales.contiguous()).view(-1, 1),
        scale_b=scales.view(1, -1),
        bias=None if bias is None else bias.to(dtype),
        out_dtype=dtype,
        use_fast_accum=True,
        out=place,
    )
    return out.view(*values.shape[:-1], weight_q.shape[0])


def tensorwise_matmul(x: Fp8Rows, weight_q: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """cuBLAS multiplies the unscaled values, into bfloat16 for its range. The scales follow."""
    values, one = x.values, scales.new_ones(())
    operands = values.reshape(-1, values.shape[-1]).contiguous(), weight_q.t(), one, one
    with torch.autocast(values.device.type, enabled=False):
        product = torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True)
    product = product.view(*values.shape[:-1], len(weight_q)).mul_(x.scales[..., None])
    out = torch.empty_like(product, dtype=x.dtype)
    if bias is None:
        return torch.mul(product, scales, out=out)
    return torch.addcmul(bias, product, scales, out=out)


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
    return lambda *args: matmul(Fp8Rows(args[0], args[1], getattr(torch, args[5])), *args[2:5])


# `custom_op` would add more Python to each call than the matmul's own.
_library = torch.library.Library("optpipe", "FRAGMENT")
_library.define(
    "scaled_linear(Tensor x_fp8, Tensor x_scale, Tensor weight_fp8, Tensor weight_scale, "
    "Tensor? bias, str out_dtype) -> Tensor"
)
_library.impl("scaled_linear", _by_dtype_name(_dispatch), "CompositeExplicitAutograd")
torch.library.register_fake("optpipe::scaled_linear", _by_dtype_name(reference), lib=_library)
_operator = torch.ops.optpipe.scaled_linear.default
