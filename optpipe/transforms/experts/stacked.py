"""transformers' stacked experts: recognizing them, and computing them with `expert_matmul`.

    out = Σ share · down[expert](gate(up[expert](x)))    over each token's chosen experts

`gate` is the module's own, so clamps and other activations stay as they are. Plain SwiGLU runs
inside the first matmul.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from optpipe.kernels.dispatch import FLOAT_DTYPES
from optpipe.kernels.experts.expert_matmul import expert_matmul, reference
from optpipe.runtime.compat import has_default_gate
from optpipe.runtime.override import stock_twin
from optpipe.runtime.watch import is_hooked
from optpipe.transforms.parallel.tensor_parallel import SplitExperts

_FLAGS = {"has_gate", "has_bias", "is_transposed", "num_experts"}
_BUILT_IN = (None, "auto", "eager", "batched_mm", "grouped_mm")
_PROBE_WIDTH = 16


def is_experts(module: nn.Module) -> bool:
    """Whether it is behind transformers' interface for experts."""
    return vars(module).keys() >= _FLAGS


def experts_in(block: nn.Module) -> list[nn.Module]:
    if isinstance(block, SplitExperts):  # The block is the one that holds the router too.
        return []
    children = (x.experts if isinstance(x, SplitExperts) else x for x in block.children())
    return list(filter(is_experts, children))


def stack_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def is_built_in(experts: Any) -> bool:
    """False once the user has chosen kernels of their own."""
    return experts.config._experts_implementation in _BUILT_IN


def run_experts(
    experts: Any,
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    matmul: Callable[..., Tensor] = expert_matmul,
) -> Tensor:
    def project(name: str, x: Tensor, shares: Tensor | None, swiglu: bool) -> Tensor:
        stack = getattr(experts, name)
        if isinstance(stack, nn.Module):  # It is quantized.
            return stack(x, chosen, shares, swiglu)
        weight = stack.mT if experts.is_transposed else stack
        return matmul(x.to(weight.dtype), weight, None, chosen, shares, swiglu)

    def bias(name: str) -> Tensor:
        biases = getattr(experts, f"{name}_bias")
        return biases[chosen.clamp(0, len(biases) - 1)]

    up, down = stack_names(experts)
    inner = project(up, x, None, swiglu := _is_swiglu(experts))
    if not swiglu:
        inner = (inner + bias(up) if experts.has_bias else inner).flatten(0, 1)
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
        inner = inner.unflatten(0, chosen.shape)
    out = project(down, inner, shares, False)
    if experts.has_bias:
        out = out + (bias(down) * shares[..., None]).sum(1)
    return out.to(x.dtype)


def _is_swiglu(experts: Any) -> bool:
    if experts.has_bias or not experts.has_gate or not has_default_gate(experts):
        return False
    activation = experts.act_fn
    is_silu = type(activation).__name__ in ("SiLU", "SiLUActivation") and not is_hooked(activation)
    return is_silu or activation is functional.silu


def has_known_form(experts: Any) -> bool:
    """Whether `run_experts` agrees with the stock forward, on a twin with small random weights."""
    stacks = stack_names(experts)
    if experts._modules.keys() & experts._parameters.keys():  # Checked before it was quantized.
        return True
    names = {*stacks, *(f"{name}_bias" for name in stacks if experts.has_bias)}
    weights = dict(experts._parameters)
    if weights.keys() != names or experts._buffers or not is_built_in(experts):
        return False
    if not all(is_plain(weights[name]) and weights[name].ndim == 3 for name in stacks):
        return False
    count, generator = experts.num_experts, torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    for name, outputs in zip(stacks, (1 + experts.has_gate, 1), strict=True):
        matrices = draw(count, outputs * _PROBE_WIDTH, _PROBE_WIDTH)
        weights[name] = matrices.mT.contiguous() if experts.is_transposed else matrices
        if experts.has_bias:
            weights[f"{name}_bias"] = draw(*matrices.shape[:2])
    twin = stock_twin(experts, _parameters=weights)
    chosen = draw(4, count).topk(min(count, 2)).indices
    arguments = draw(4, _PROBE_WIDTH), chosen, draw(*chosen.shape)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            stock, ours = twin.forward(*arguments), run_experts(twin, *arguments, reference)
        return bool(stock.shape == ours.shape and (stock - ours).norm() < 1e-4 * stock.norm())
    except Exception:  # Another forward raises what it likes.
        return False


def is_plain(weight: Any) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and weight.dtype in FLOAT_DTYPES
