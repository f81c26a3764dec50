"""Stacked experts with int8 or int4 weights.

A 3-D parameter such as `experts.down_proj` becomes a child of that name, a `Stack`, which is then
quantized as any layer is. `state_dict` keeps the parameter's key.
"""

import copy
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.errors import InputError
from optpipe.kernels.experts.expert_matmul import expert_matmul
from optpipe.runtime.placement import place_like
from optpipe.transforms.experts.stacked import is_experts, run_experts, stack_names
from optpipe.transforms.quantize.conversion import change_class
from optpipe.transforms.quantize.int4 import Int4Layer
from optpipe.transforms.quantize.int8 import Int8Layer
from optpipe.transforms.quantize.layers import QuantizedLayer, WithoutGradient


class Stack(nn.Module):
    """Its weight is [experts, outputs, inputs]."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight, self.bias = weight, None


class TransposedStack(Stack):
    """Its weight is [experts, inputs, outputs]."""


class QuantizedStack(QuantizedLayer, Stack):  # type: ignore[misc]
    stock = Stack
    row_counts = ()

    def forward(  # type: ignore[override]
        self, x: Tensor, chosen: Tensor, shares: Tensor | None, swiglu: bool
    ) -> Tensor:
        x = x.to(self.stock_dtype)
        return expert_matmul(x, self.weight_q, self.scales, chosen, shares, swiglu)

    @property
    def shape(self) -> torch.Size:
        """peft asks one of these first, taking the stack for the parameter."""
        raise InputError(
            "Quantized experts take no LoRA. Merge it before optimize(), or give the quantize rule "
            "`exclude: [experts]`."
        )

    ndim = shape

    def dequantized(self) -> Tensor:
        experts = zip(self.weight_q, self.scales, strict=True)
        return torch.stack([self.decode(*each).to(self.stock_dtype) for each in experts])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix.removesuffix(".")] = destination.pop(f"{prefix}weight")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        _, _, missing, _, _ = rest
        if missing[-1:] == [f"{prefix}weight"]:
            missing[-1] = prefix.removesuffix(".")


class _Transposed(QuantizedStack):
    stock = TransposedStack

    @staticmethod
    def orient(matrix: Tensor) -> Tensor:
        return matrix.mT


class Int8Stack(QuantizedStack, Int8Layer):  # type: ignore[misc]
    pass


class Int4Stack(QuantizedStack, Int4Layer):  # type: ignore[misc]
    pass


class Int8TransposedStack(_Transposed, Int8Layer):  # type: ignore[misc]
    pass


class Int4TransposedStack(_Transposed, Int4Layer):  # type: ignore[misc]
    pass


class QuantizedExperts(nn.Module):
    """Mixed into the class of experts that have a `Stack`. Its parameter's place holds None."""

    stock: type[nn.Module]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        arguments = hidden_states, top_k_index, top_k_weights
        if not isinstance(self, QuantizedExperts):  # A wrapper kept this method past undo.
            return type(self).forward(self, *arguments)
        if torch.is_grad_enabled():
            return WithoutGradient.apply(run_experts, self, *arguments)
        return run_experts(self, *arguments)

    def _stacks(self) -> dict[str, Any]:
        return {name: child for name, child in self._modules.items() if isinstance(child, Stack)}

    def __getattr__(self, name: str) -> Any:
        return self._modules.get(name) or super().__getattr__(name)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """peft looks here, and would leave out the part of a LoRA whose parameter it missed."""
        yield from super().named_parameters(prefix, recurse, *args, **kwargs)
        if not recurse and "_old_forward" not in vars(self):  # accelerate would try to move them.
            for name, stack in self._stacks().items():
                yield f"{prefix}.{name}".removeprefix("."), stack._parameters["weight"]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        for name in self._stacks():
            if prefix + name in state_dict:  # PyTorch's own copy, from which it serves children.
                state_dict[f"{prefix}{name}.weight"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedExperts":
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the stock experts, as `state_dict` does."""
        weights = {name: stack.stock_weight() for name, stack in self._stacks().items()}
        state = vars(self) | {"_parameters": self._parameters | weights}
        state["_modules"] = {k: v for k, v in self._modules.items() if k not in weights}
        return object.__new__, (self.stock,), state


@cache
def _with_stacks(stock: type[nn.Module]) -> type[QuantizedExperts]:
    return type(stock.__name__, (QuantizedExperts, stock), {"stock": stock})


def stacks_of(experts: Any) -> dict[str, nn.Module]:
    """By name. One that is still a parameter comes in a new `Stack`, which is not attached."""
    kind = TransposedStack if experts.is_transposed else Stack
    found = {name: getattr(experts, name, None) for name in stack_names(experts)}
    return {
        name: stack if isinstance(stack, Stack) else kind(stack)
        for name, stack in found.items()
        if isinstance(stack, Stack | nn.Parameter)
    }


def attach(experts: Any, name: str, stack: nn.Module) -> None:
    experts._parameters[name], experts._modules[name] = None, stack
    place_like(stack, experts)
    if not isinstance(experts, QuantizedExperts):
        change_class(experts, _with_stacks(experts.__class__))


def detach(experts: Any, name: str) -> None:
    if name in experts._modules:  # Or else the user has set a new parameter.
        experts._parameters[name] = experts._modules.pop(name).weight
    if isinstance(experts, QuantizedExperts) and not experts._stacks():
        change_class(experts, experts.stock)


def layer_at(model: nn.Module, path: str) -> Any:
    """The module that is to be quantized as it is loaded. None if there is none."""
    parent, _, name = path.rpartition(".")
    try:
        owner = model.get_submodule(parent)
    except AttributeError:
        return None
    if is_experts(owner) and (stack := stacks_of(owner).get(name)):
        attach(owner, name, stack)
    return owner._modules.get(name) if path else model
