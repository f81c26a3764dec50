"""Turning a stock layer into a quantized one, in place, and back."""

import ctypes
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.runtime.hooks import holders_of_forward
from optpipe.runtime.journal import Journal
from optpipe.runtime.offloading import onloaded
from optpipe.runtime.override import Override
from optpipe.runtime.placeholders import EmptyWeight
from optpipe.runtime.weights import storing_for
from optpipe.transforms.cuda_graphs import cuda
from optpipe.transforms.quantize.layers import Layout, QuantizedLayer, StockWeight, encode_into


def encode_weight(kind: type[QuantizedLayer], weight: Tensor) -> dict[str, Tensor]:
    buffers = _empty_buffers(kind, weight, weight.device)
    encode_into(kind, weight, buffers)
    return buffers


def quantize_layer(layer: Any, kind: type[QuantizedLayer], journal: Journal | None) -> None:
    """With a journal, the original weight waits in host memory for undo. Otherwise it is freed."""
    buffers = encode_weight(kind, layer.weight)
    _replace_weight(layer, kind, buffers, keep_original=journal is not None)
    if journal:
        journal.on_undo(lambda: _restore(layer))
    elif layer.weight_q.is_cpu:
        release_host_memory()
    cuda.release_if_large(layer.weight_q)


def make_empty(
    layer: Any,
    kind: type[QuantizedLayer],
    device: torch.device | str,
    buffers: dict[str, Tensor] | None = None,
) -> None:
    """Make a stock layer a quantized one, whose `weight_buffers()` on `device` are to be filled.

    Only the weight's shape and type are read, so it may be on the meta device. `buffers` are
    ones that `encode_weight` has filled already.
    """
    stock = layer.weight
    buffers = buffers or _empty_buffers(kind, stock, device)
    with storing_for(stock):  # A parameter cannot leave the meta device in place.
        shaped = torch.empty((), dtype=stock.dtype, device=device).expand(stock.shape)
        layer.weight = nn.Parameter(shaped, stock.requires_grad)
    _replace_weight(layer, kind, buffers, keep_original=False)


def layout_for(kind: type[QuantizedLayer], weight: Tensor) -> Layout:
    *experts, outputs, inputs = kind.orient(weight).shape
    layout = kind.layout(outputs, inputs).items()
    return {name: ((*experts, *shape), dtype) for name, (shape, dtype) in layout}


def _empty_buffers(
    kind: type[QuantizedLayer], weight: Tensor, device: torch.device | str
) -> dict[str, Tensor]:
    with storing_for(weight):
        return {
            name: torch.empty(shape, dtype=dtype, device=device)
            for name, (shape, dtype) in layout_for(kind, weight).items()
        }


def _replace_weight(
    layer: Any, kind: type[QuantizedLayer], buffers: dict[str, Tensor], keep_original: bool
) -> None:
    weight = layer.weight
    with storing_for(weight):
        original = weight.data.cpu() if keep_original else None
        layer._stock = StockWeight(weight.shape, weight.dtype, original)
        # Whoever else holds the parameter then holds none of the device's memory, and cannot write.
        weight.data = weight.data.new_empty(0, 0)
    weight.__class__ = EmptyWeight
    for name, buffer in buffers.items():
        layer.register_buffer(name, buffer, persistent=False)
    change_class(layer, kind)


def release_host_memory() -> None:
    """glibc keeps freed blocks that lie between live ones, until it is asked. Others lack this."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _restore(layer: Any) -> None:
    with onloaded(layer):
        _widen(layer)


def _widen(layer: Any) -> None:
    buffers, weight_q, weight = layer.weight_buffers(), layer.weight_q, layer._parameters["weight"]
    weight.__class__ = nn.Parameter
    with storing_for(weight):
        weight.data = layer._stock.original.to(weight_q.device)
    with storing_for(weight_q):  # A watch may still hold the buffer.
        weight_q.data = weight_q.new_empty(0)
    change_class(layer, layer.stock)
    for name in (*buffers, "_stock"):
        delattr(layer, name)


def change_class(layer: nn.Module, kind: type[nn.Module]) -> None:
    """An override or a hook may hold the old class's `forward`, bound to this layer."""
    old_forward = type(layer).forward
    layer.__class__ = kind
    for holder in holders_of_forward(layer):
        for name, value in vars(holder).items():
            if getattr(value, "__func__", None) is old_forward:
                vars(holder)[name] = kind.forward.__get__(layer)
        if isinstance(holder, Override):
            holder.follow_class()  # Now, and not while a compiler traces its call.
