"""The library's matmul on quantized weights, which are dequantized some rows at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import power_of_two_above

CPU_CHUNK, GPU_CHUNK = 2**19, 2**27
"""The most weights that are unquantized at once. A CPU's stay in its cache."""


def in_chunks(
    widen: Callable[..., Tensor], weight_q: Tensor, x: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor:
    most = CPU_CHUNK if x.is_cpu else GPU_CHUNK
    size = max(most // power_of_two_above(x.shape[-1]), 1)  # cuBLAS is slow on odd sizes.
    outputs = []
    for start in range(0, len(weight_q), size):
        chunk = slice(start, start + size)
        offset = None if bias is None else bias[chunk].to(x.dtype)
        outputs.append(functional.linear(x, widen(weight_q[chunk], scales[chunk], x.dtype), offset))
    return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]
