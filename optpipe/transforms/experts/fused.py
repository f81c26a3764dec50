"""Experts and their routers on our kernels. For one token, a layer is four launches."""

from collections.abc import Iterator
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.kernels.dispatch import why_no_triton
from optpipe.kernels.experts.routing import top_experts
from optpipe.kernels.matmul.gemv import gemv
from optpipe.runtime.hooks import is_wrapped
from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.override import Override, find_override
from optpipe.runtime.target import Target, why_only_encodes
from optpipe.runtime.watch import unsupported_context
from optpipe.transforms.experts.routers import Routing, learn_routing, routers_beside, settings_of
from optpipe.transforms.experts.stacked import (
    experts_in,
    has_known_form,
    is_built_in,
    is_experts,
    is_plain,
    run_experts,
    stack_names,
)


class FusedPart(Override):
    """Where Triton cannot run, the stock forward is as good as a reference."""

    equivalent = True
    module: Any

    def __init__(self, module: nn.Module, monitor: Monitor) -> None:
        super().__init__(module)
        self._monitor = monitor
        self._checked = type(module).forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or kwargs
            or type(self.module).forward is not self._checked
            or why_no_triton(args[0].device)
            or unsupported_context()
            or not self.supports(*args)
        ):
            return self.inner(*args, **kwargs)
        with self._monitor.turn():
            return self.compute(*args)

    def supports(self, x: Tensor, *rest: Any) -> bool:
        raise NotImplementedError

    def compute(self, x: Tensor, *rest: Any) -> Any:
        raise NotImplementedError


class FusedExperts(FusedPart):
    def supports(self, x: Tensor, *rest: Any) -> bool:
        stacks = (getattr(self.module, name) for name in stack_names(self.module))
        return x.ndim == 2 and is_built_in(self.module) and all(map(is_plain, stacks))

    def compute(self, x: Tensor, *rest: Any) -> Tensor:
        return run_experts(self.module, x, *rest)


class FusedRouter(FusedPart):
    def __init__(self, router: nn.Module, monitor: Monitor, routing: Routing) -> None:
        super().__init__(router, monitor)
        self._routing = routing
        self._settings = settings_of(router)

    def supports(self, x: Tensor, *rest: Any) -> bool:
        is_unchanged = settings_of(self.module) == self._settings
        return x.ndim == 2 and not rest and is_unchanged and is_plain(self.module.weight)

    def compute(self, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        logits = gemv(x, self.module.weight, getattr(self.module, "bias", None))
        return self._routing.results(logits, top_experts)


def are_experts_fused(model: Any) -> bool:
    """Whether our kernels run them all, whichever of its own the config asks transformers for."""
    overrides = (find_override(x, FusedExperts) for x in filter(is_experts, model.modules()))
    return not why_no_triton(model.device) and all(overrides)


def find_mixtures(target: Target) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each block that holds experts: its path, itself, and why it cannot be fused."""
    for path, block in target.modules():
        if not (found := experts_in(block)):
            continue
        if any(map(is_wrapped, found)):
            yield path, block, target.describe_hooks(path)
        elif unknown := next(filterfalse(has_known_form, found), None):
            yield path, block, f"{type(unknown).__name__} are of an unknown form"
        else:
            yield path, block, why_only_encodes(path)


def fuse_mixture(block: nn.Module, monitor: Monitor, journal: Journal) -> None:
    """A router of another kind stays as it is."""
    for experts in experts_in(block):
        FusedExperts(experts, monitor).install(journal)
    for router in routers_beside(block):
        if not is_wrapped(router) and (routing := learn_routing(router)):
            FusedRouter(router, monitor, routing).install(journal)
