"""Linear layers with a quantized weight.

A format is a subclass in a file of its own, such as fp8.py, and a line in `sites.FORMATS`. Its
`layout` declares the buffers that hold the weight. Each has a row for each output channel, so
that layers can be joined, and encoded some rows at a time. Stacked experts (experts.py) have
such buffers for each expert.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from optpipe.errors import InputError
from optpipe.kernels.quant.fp8_rows import Fp8Rows
from optpipe.runtime.placeholders import FREED, NO_WRITES, Absent, Dequantized, EmptyWeight, Guarded
from optpipe.runtime.weights import checksums, storing_for

CHUNK_ELEMENTS = 2**23  # Quantized at once, which bounds the float32 copies at about 100 MB.

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""The shape and type of each buffer, by its name."""


class WithoutGradient(torch.autograd.Function):
    """Detaching the result would leave the layers before it with wrong gradients."""

    @staticmethod
    def forward(context: Any, linear: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return linear(*arguments).detach()  # A view could not be changed in place.

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise InputError("A quantized layer has no gradient. Undo the profile before training.")


@dataclass
class StockWeight:
    """Not a module, so that the original is neither listed nor moved with the layer's tensors."""

    shape: torch.Size
    dtype: torch.dtype
    original: Tensor | None
    """In host memory; None if it was freed."""
    is_loaded: bool = False
    """Whether the layer was loaded quantized."""
    checksums: list[int] | None = None
    """If so, those of the weight that it was made from, where they are known."""


class QuantizedLayer(nn.Module):
    """What `quantize_layer` makes of a layer, which keeps its identity, bias and hooks."""

    stock: ClassVar[type[nn.Module]]
    weight_q_dtype: ClassVar[torch.dtype]
    row_counts: ClassVar[tuple[int, ...]] = ()
    """One for each range of rows that has its own programs."""
    scales: Tensor
    bias: nn.Parameter
    _stock: StockWeight
    _buffers: dict[str, Any]
    _parameters: dict[str, Any]

    def forward(self, input: Tensor | Fp8Rows) -> Tensor:
        if not isinstance(self, QuantizedLayer):  # A wrapper kept this method past undo.
            return type(self).forward(self, input)
        return self.linear(input, self.weight_q, self.scales, self.bias)

    @classmethod
    def linear(
        cls, x: Tensor | Fp8Rows, weight_q: Tensor, scales: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """As `functional.linear`, with one layer's tensors or those of joined layers."""
        if isinstance(x, Fp8Rows):
            return cls.matmul(x, weight_q, scales, bias, x.dtype)
        if torch.is_grad_enabled():
            return WithoutGradient.apply(cls.linear, x, weight_q, scales, bias)
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        return cls.matmul(x, weight_q, scales, bias, dtype)

    @classmethod
    def layout(cls, outputs: int, inputs: int) -> Layout:
        return {
            "weight_q": ((outputs, inputs), cls.weight_q_dtype),
            "scales": ((outputs,), torch.float32),
        }

    @staticmethod
    def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
        """From some rows of the weight to theirs of each buffer."""
        raise NotImplementedError

    @staticmethod
    def decode(weight_q: Tensor, scales: Tensor) -> Tensor:
        """The weight in float32, as [outputs, inputs]."""
        return weight_q.float() * scales[:, None]

    @staticmethod
    def matmul(
        x: Any, weight_q: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def why_not_for(outputs: int, inputs: int) -> str | None:
        return None

    @staticmethod
    def why_not_on(device: torch.device) -> str | None:
        return None

    @staticmethod
    def caveat_on(device: torch.device) -> str | None:
        return "emulated: a CPU saves memory but not time" if device.type == "cpu" else None

    @staticmethod
    def orient(matrix: Tensor) -> Tensor:
        """From the stock weight's order of axes to `weight_q`'s, or back."""
        return matrix

    @property
    def weight_q(self) -> Tensor:
        """`functional_call` swaps a weight unseen, which shows only here."""
        if torch.compiler.is_compiling() or type(self._parameters["weight"]) is EmptyWeight:
            return self._buffers["weight_q"]
        raise InputError(NO_WRITES)

    @property
    def weight(self) -> Tensor:
        """For code that reads the weight itself, as peft does to find its dtype and device."""
        weight = self.orient(self.dequantized())
        return weight if torch.compiler.is_compiling() else weight.as_subclass(Dequantized)

    def dequantized(self) -> Tensor:
        return self.decode(self.weight_q, self.scales).to(self._stock.dtype)

    def weight_buffers(self) -> dict[str, Tensor]:
        """Those that `layout` declares. `state_dict` has the stock weight in their place."""
        return {name: getattr(self, name) for name in self.layout(*self._sizes()[-2:])}

    def _sizes(self) -> torch.Size:
        """Outputs, then inputs."""
        return self.orient(torch.empty(self._stock.shape, device="meta")).shape

    def mark_loaded(self, checksums: list[int] | None) -> None:
        self._stock.is_loaded, self._stock.checksums = True, checksums

    @property
    def is_loaded(self) -> bool:
        return self._stock.is_loaded

    @property
    def stock_dtype(self) -> torch.dtype:
        return self._stock.dtype

    def stock_checksums(self) -> list[int] | None:
        """Of the unquantized weight; None if `keep_originals=False` freed it."""
        original = self._stock.original
        return self._stock.checksums if original is None else checksums(original)

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_weight(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        _refuse_weight(name)
        super().__delattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        _refuse_weight(name)
        super().register_parameter(name, param)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Under accelerate's hook, a listed weight would come from the host for every call."""
        hooked = "_old_forward" in vars(self)
        for name, parameter in super().named_parameters(*args, **kwargs):
            if not (hooked and isinstance(parameter, EmptyWeight)):
                yield name, parameter

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedLayer:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def stock_weight(self) -> nn.Parameter:
        if (original := self._stock.original) is None:
            raise InputError(FREED)
        requires_grad = self._parameters["weight"].requires_grad
        return nn.Parameter(original.to(self.weight_q.device), requires_grad)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the stock layer, as `state_dict` does."""
        state = {name: value for name, value in vars(self).items() if name != "_stock"}
        state["_parameters"] = self._parameters | {"weight": self.stock_weight()}
        own = self.weight_buffers()
        state["_buffers"] = {k: v for k, v in self._buffers.items() if k not in own}
        return object.__new__, (self.stock,), state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to()` moves the weight's buffers, but casts only the parameters and the original."""
        result = fn(self.scales.new_empty(0, dtype=self._stock.dtype))
        moved = {name: _move(old, result.device) for name, old in self.weight_buffers().items()}
        self._buffers.update(dict.fromkeys(moved))
        self._parameters["weight"].__class__ = nn.Parameter
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(moved)
            self._parameters["weight"].__class__ = EmptyWeight
        self._stock.dtype = result.dtype
        if (original := self._stock.original) is not None:
            with storing_for(original):
                self._stock.original = original.to(result.dtype)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (original := self._stock.original) is not None:
            requantize = partial(_requantize, self, original)
            destination[f"{prefix}weight"] = Guarded.of(original.detach(), requantize)
        else:  # Saving must fail, but peft lists the keys to load a LoRA.
            empty = self.scales.new_empty((), dtype=self._stock.dtype).expand(self._stock.shape)
            destination[f"{prefix}weight"] = empty.as_subclass(Absent)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        metadata, _, missing, _, errors = rest
        key, shape = f"{prefix}weight", self._stock.shape
        others = {name: value for name, value in state_dict.items() if name != key}
        super()._load_from_state_dict(others, prefix, *rest)
        if key not in state_dict:
            return
        missing.remove(key)
        if (weight := state_dict[key]).shape != shape:
            errors.append(f"size mismatch for {key}: {weight.shape}, not {shape}.")
        else:
            if metadata.get("assign_to_params_buffers"):
                self.to(weight.device, weight.dtype)
            encode_into(type(self), weight.to(self._stock.dtype), self.weight_buffers())
            self._stock.checksums = None
            if (original := self._stock.original) is not None:
                with storing_for(original):
                    original.copy_(weight)


class QuantizedLinear(QuantizedLayer, nn.Linear):  # type: ignore[override]
    """Those of one format can be joined."""

    stock = nn.Linear


def build_for_any_rows(model: nn.Module) -> None:
    """Build the programs for every number of rows now, so that no later length waits."""
    layers = (layer for layer in model.modules() if isinstance(layer, QuantizedLayer))
    kinds = {(type(layer), layer.weight_q.shape, layer.bias is None): layer for layer in layers}
    for layer in kinds.values():
        for rows in layer.row_counts if layer.weight_q.is_cuda else ():
            x = layer.scales.new_zeros(rows, layer._sizes()[1], dtype=layer._stock.dtype)
            layer.matmul(x, layer.weight_q, layer.scales, layer.bias, x.dtype)


def _refuse_weight(name: str) -> None:
    if name == "weight":
        raise InputError(NO_WRITES)


def _move(buffer: Tensor, device: torch.device) -> Tensor:
    """In place, as parameters move, so that no reference to it keeps the old device's memory."""
    with storing_for(buffer):
        moved = buffer.to(device)
        if buffer.is_meta or moved.is_meta:
            return moved
        buffer.data = moved
    return buffer


def encode_into(kind: type[QuantizedLayer], weight: Tensor, buffers: dict[str, Tensor]) -> None:
    """In place, so that joined layers stay joined and CUDA graphs stay valid."""
    if weight.ndim == 3:
        for expert, matrix in enumerate(weight.detach()):
            encode_into(kind, matrix, {name: buffer[expert] for name, buffer in buffers.items()})
        return
    weight, weight_q = kind.orient(weight), buffers["weight_q"]
    rows = max(CHUNK_ELEMENTS // weight.shape[1], 1)
    with storing_for(weight_q):
        for start in range(0, len(weight), rows):
            chunk = slice(start, start + rows)
            parts = kind.encode(weight[chunk].to(weight_q.device))
            for buffer, part in zip(buffers.values(), parts, strict=True):
                buffer[chunk] = part


def _requantize(layer: nn.Module, written: Tensor) -> None:
    """After a cast, an old state_dict's tensor is no longer the layer's, as in stock."""
    if isinstance(layer, QuantizedLayer) and layer._stock.original is written:
        encode_into(type(layer), written, layer.weight_buffers())
