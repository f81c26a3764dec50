"""The places at which a network is entered, each of which first fetches what it needs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.errors import InputError
from optpipe.runtime.call import current_call
from optpipe.runtime.compat import pytree, tree_leaves, tree_map_only
from optpipe.runtime.journal import Journal
from optpipe.runtime.override import Override
from optpipe.transforms.offload.layout import has_forward, streamed_layers
from optpipe.transforms.offload.networks import Group

_METHODS = ("encode", "decode", "generate")
"""They run a network's parts one after another, without its `forward`."""


def install(
    name: str,
    model: nn.Module,
    blocks: Sequence[nn.Module],
    hoisted: Collection[nn.Module],
    group: Group,
    journal: Journal,
) -> None:
    layers = streamed_layers(blocks, hoisted)
    group.models[name] = model
    group.layers |= layers
    for module in filter(has_forward, (model, *model.children())):
        _Entry(module, group).install(journal)
    for block in blocks:
        _Block(block, group).install(journal)
    for layer in layers:
        _Layer(layer, group).install(journal)
    for method in _METHODS:
        if callable(getattr(type(model), method, None)):
            journal.set(model, method, _Method(model, method, getattr(model, method), group))


def _enter(
    group: Group, entry: object, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """A caller that has no GPU tensors, such as another pipeline, gets its results on the host."""
    tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise InputError(
            f"{group.name} is offloaded, and so has no gradient. Call it under torch.no_grad(), "
            "or undo the profile."
        )
    device = group.offloader.device
    on_host = [tensor for tensor in tensors if tensor.device != device and tensor.ndim]

    @torch.no_grad()
    def compute() -> Any:
        given = args, kwargs
        given = tree_map_only(Tensor, partial(_moved, device), given) if on_host else given
        return function(*given[0], **given[1])

    result = group.run(entry, tensors, compute)
    if on_host and current_call.get() is None and all(tensor.is_cpu for tensor in tensors):
        return pytree.tree_map(_on_host, result)
    return result


def _on_host(leaf: Any) -> Any:
    if hasattr(leaf, "sample") and hasattr(leaf, "__dict__"):  # A VAE's distribution of latents.
        vars(leaf).update(tree_map_only(Tensor, Tensor.cpu, vars(leaf)))
    return leaf.cpu() if isinstance(leaf, Tensor) else leaf


def _moved(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor.to(device) if tensor.ndim else tensor


class _Entry(Override):
    """A network, or one of its parts that a pipeline may call directly."""

    equivalent = True

    def __init__(self, module: nn.Module, group: Group) -> None:
        super().__init__(module)
        self._group = group

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._group.is_running:
            return self._in_pass(*args, **kwargs)
        enter = torch.compiler.disable(_enter) if torch.compiler.is_dynamo_compiling() else _enter
        return enter(self._group, id(self), self._in_pass, args, kwargs)

    def _in_pass(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)

    def onloaded(self, *inputs: Tensor) -> AbstractContextManager[None]:
        return self._group.running((id(self), "loop"), inputs)


class _Block(_Entry):
    def _in_pass(self, /, *args: Any, **kwargs: Any) -> Any:
        self._group.announce(self.module)
        return self.inner(*args, **kwargs)


class _Layer(_Entry):
    def _in_pass(self, /, *args: Any, **kwargs: Any) -> Any:
        if (slab := self._group.absent(self.module)) is None:
            return self.inner(*args, **kwargs)
        with self._group.visit(slab):
            return self.inner(*args, **kwargs)


@dataclass(eq=False)
class _Method:
    model: nn.Module
    name: str
    inner: Callable[..., Any]
    group: Group

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.group.is_running:
            return self.inner(*args, **kwargs)
        return _enter(self.group, self.name, self.inner, args, kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Pipelines inspect `decode`'s signature."""
        return self.inner

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle gets the stock method."""
        return getattr, (self.model, self.name)
