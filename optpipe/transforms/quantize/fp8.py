"""The fp8 format: e4m3 weights, multiplied by activations that get a scale for each row."""

from __future__ import annotations

import torch
from torch import Tensor

from optpipe.kernels.matmul.split_k import Partials
from optpipe.kernels.quant import fp8_rows
from optpipe.kernels.quant.fp8_rows import Fp8Rows, as_rows, has_fp8
from optpipe.kernels.quant.quantize_rows import quantize_rows
from optpipe.kernels.quant.scaled_linear import (
    WIDTH_MULTIPLE,
    matmul_for,
    reference,
    scaled_linear,
    tensorwise_matmul,
)
from optpipe.kernels.quant.scaled_matmul import scaled_gelu, scaled_split_k
from optpipe.transforms.quantize.layers import QuantizedLinear


def why_no_fp8(device: torch.device) -> str | None:
    if device.type == "cpu" or matmul_for(device) is not reference:
        return None
    found = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    if has_fp8(device):
        return f"this build of PyTorch has no fp8 matmul for {found} (use format: int8)"
    return f"fp8 needs an NVIDIA GPU of compute capability 8.9 or newer, and this is {found}"


class Fp8Linear(QuantizedLinear):
    weight_q_dtype = fp8_rows.FP8

    @staticmethod
    def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
        return fp8_rows.quantize(weight, by_length=True)

    @staticmethod
    def matmul(
        x: Tensor | Fp8Rows,
        weight_q: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """`x` is quantized here, unless the kernel that produced it has done so."""
        x_fp8, x_scales = (x.values, x.scales) if isinstance(x, Fp8Rows) else quantize_rows(x)
        return scaled_linear(Fp8Rows(x_fp8, x_scales, dtype), weight_q, scales, bias)

    @staticmethod
    def why_not_for(outputs: int, inputs: int) -> str | None:
        if outputs % WIDTH_MULTIPLE or inputs % WIDTH_MULTIPLE:
            return f"not a multiple of {WIDTH_MULTIPLE} in width"
        return None

    @staticmethod
    def why_not_on(device: torch.device) -> str | None:
        return why_no_fp8(device)

    @staticmethod
    def caveat_on(device: torch.device) -> str | None:
        if matmul_for(device) is tensorwise_matmul:
            return "scaled in extra passes: this build of PyTorch has no row-wise fp8 matmul"
        return QuantizedLinear.caveat_on(device)

    def split_k(self, x: Tensor | Fp8Rows) -> Partials:
        rows = x if isinstance(x, Fp8Rows) else as_rows(quantize_rows)(x)
        return scaled_split_k(rows, self.weight_q, self.scales, self.bias)

    def with_gelu(self, normed: Fp8Rows, autotune: bool) -> Fp8Rows:
        return scaled_gelu(normed, self.weight_q, self.scales, self.bias, autotune)
