"""The int8 format: int8 weights, multiplied by activations as they are."""

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from optpipe.kernels.quant import int8_weights
from optpipe.kernels.quant.int8_linear import FEW_ROWS, int8_linear
from optpipe.transforms.quantize.layers import QuantizedLayer, QuantizedLinear


class Int8Layer(QuantizedLayer):
    weight_q_dtype = torch.int8
    row_counts = (1, FEW_ROWS, FEW_ROWS + 1)
    encode = staticmethod(int8_weights.quantize)

    @staticmethod
    def matmul(
        x: Tensor, weight_q: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return int8_linear(x.to(dtype), weight_q, scales, bias)


class Int8Linear(Int8Layer, QuantizedLinear):  # type: ignore[override]
    pass


class Int8Conv1D(Int8Layer, Conv1D):
    """GPT-2's linear layer, whose weight is [inputs, outputs]."""

    stock = Conv1D

    @staticmethod
    def orient(matrix: Tensor) -> Tensor:
        return matrix.t()
