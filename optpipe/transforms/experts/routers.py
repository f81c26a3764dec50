"""Routers that take the top k of a softmax over a linear layer, recognized by what they return."""

from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from optpipe.kernels.experts import routing
from optpipe.runtime.override import stock_twin
from optpipe.transforms.experts.stacked import is_plain

_PROBE_TOKENS = 32
_MODULE_STATE = frozenset(vars(nn.Module())) - {"training"} | {"forward"}


@dataclass(frozen=True)
class Routing:
    top_k: int
    normalize: bool
    order: tuple[int, ...]
    """Of its results: 0 is the logits, 1 the shares, and 2 the chosen experts."""
    float32_logits: bool
    float32_shares: bool

    def results(self, logits: Tensor, top_experts: Any) -> tuple[Tensor, ...]:
        dtype = torch.float32 if self.float32_shares else logits.dtype
        shares, chosen = top_experts(logits, self.top_k, self.normalize, dtype)
        results = logits.float() if self.float32_logits else logits, shares, chosen
        return tuple(results[kind] for kind in self.order)


def routers_beside(block: nn.Module) -> list[nn.Module]:
    """The children of a block with experts that decide how much each counts."""
    children = block.named_children()
    return [child for name, child in children if name.rpartition("_")[2] in ("gate", "router")]


def settings_of(router: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(router).items() if name not in _MODULE_STATE}


def learn_routing(router: Any) -> Routing | None:
    """From the stock forward on a twin with random weights, if that is all that it does."""
    weights = {name: weight for name, weight in router._parameters.items() if weight is not None}
    if router._modules or router._buffers or weights.keys() - {"bias"} != {"weight"}:
        return None
    # A config or a table could change unseen.
    is_simple = all(isinstance(x, int | float | str | None) for x in settings_of(router).values())
    if not is_simple or not all(map(is_plain, weights.values())) or router.weight.ndim != 2:
        return None
    generator, width = torch.Generator().manual_seed(0), router.weight.shape[1]

    def draw(*shape: int) -> Tensor:
        """In 16 bits, so that each cast shows."""
        return torch.randn(shape, generator=generator, device="cpu").bfloat16()

    weights = {name: draw(*weight.shape) for name, weight in weights.items()}
    x = draw(_PROBE_TOKENS, width) * width**-0.5
    x[0] *= 64  # So that a clamp shows.
    twin = stock_twin(router, _parameters=router._parameters | weights)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            logits, stock = functional.linear(x, **weights), twin.forward(x)
    except Exception:  # Such as one that takes more arguments.
        return None
    if not (type(stock) is tuple and len(stock) == 3 and all(map(torch.is_tensor, stock))):
        return None
    for order, normalize in product(permutations(range(3)), (True, False)):
        own, shares, chosen = (stock[order.index(kind)] for kind in range(3))
        if _agrees(logits, own, shares, chosen, normalize):
            are_float32 = (result.dtype == torch.float32 for result in (own, shares))
            return Routing(chosen.shape[1], normalize, order, *are_float32)
    return None


def _agrees(logits: Tensor, own: Tensor, shares: Tensor, chosen: Tensor, normalize: bool) -> bool:
    if chosen.dtype != torch.int64 or chosen.ndim != 2 or shares.shape != chosen.shape:
        return False
    if not torch.equal(own.float(), logits.float()) or len(chosen) != len(logits):
        return False
    our_shares, ours = routing.reference(logits, chosen.shape[1], normalize, torch.float32)
    same_but_for_ties = torch.equal(logits.gather(1, chosen), logits.gather(1, ours))
    return same_but_for_ties and torch.allclose(shares.float(), our_shares, rtol=2**-7, atol=1e-6)
