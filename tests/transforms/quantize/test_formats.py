"""What every weight format must do."""

import pytest
import torch
from torch import nn

from optpipe.transforms.quantize.conversion import make_empty, quantize_layer
from optpipe.transforms.quantize.experts import Stack
from optpipe.transforms.quantize.sites import FORMATS

KINDS = [
    kind
    for kinds in FORMATS.values()
    for stock, kind in kinds.items()
    if not issubclass(stock, Stack)
]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_an_empty_layer_filled_with_anothers_buffers_is_its_equal(kind, device):
    sizes = (64, 32) if kind.stock is nn.Linear else (32, 64)
    full = kind.stock(*sizes).to(device)
    quantize_layer(full, kind, None)
    with torch.device("meta"):
        empty = kind.stock(*sizes)
    make_empty(empty, kind, device)
    empty.bias = full.bias
    for name, buffer in empty.weight_buffers().items():
        assert (buffer.shape, buffer.dtype) == kind.layout(32, 64)[name]
        buffer.copy_(full.get_buffer(name))
    x = torch.randn(3, 64, device=device)
    assert torch.equal(empty(x), full(x)) and torch.equal(empty.weight, full.weight)
    assert {tensor.device.type for tensor in [*empty.parameters(), *empty.buffers()]} == {device}
