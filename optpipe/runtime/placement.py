"""Where a network computes, which under offloading is not where its weights wait."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from optpipe.runtime.changes import changes_of
from optpipe.runtime.override import overrides_of
from optpipe.runtime.target import models_in

_devices: WeakKeyDictionary[nn.Module, torch.device] = WeakKeyDictionary()


def _place(model: nn.Module, device: torch.device) -> None:
    """Declare that the weights of `model` come to `device` for each use."""
    for module in model.modules():
        _devices[module] = device


def place_all(pipeline: Any, device: torch.device) -> None:
    """For one that was loaded to be offloaded, whose inputs may be made before `optimize`."""
    for model in models_in(pipeline).values():
        _place(model, torch.empty(0, device=device).device)


def place_like(child: nn.Module, parent: nn.Module) -> None:
    """For a module that a rule adds."""
    if is_placed(parent):
        _place(child, _devices[parent])


def _unplace(model: nn.Module) -> None:
    for module in model.modules():
        _devices.pop(module, None)


def is_placed(module: nn.Module) -> bool:
    """Then its weights' addresses mean nothing beyond a call."""
    return module in _devices


def execution_device(module: nn.Module) -> torch.device:
    return _devices.get(module) or next(module.parameters()).device


@contextmanager
def on_execution_device(layer: nn.Module) -> Iterator[None]:
    home, device = next(layer.parameters()).device, execution_device(layer)
    if home == device:
        yield
        return
    try:
        layer.to(device)
        yield
    finally:
        layer.to(home)


def model_hook(model: nn.Module) -> Any:
    """The hook of `enable_model_cpu_offload`, which moves a network as a whole."""
    hook = vars(model).get("_hf_hook")
    return hook if type(hook).__name__ == "CpuOffload" else None


@contextmanager
def _beneath_model_hook(model: nn.Module) -> Iterator[None]:
    """Rules see a plain network, and what they install goes inside the hook."""
    attributes = vars(model)
    hook, hooked = attributes.pop("_hf_hook"), attributes["forward"]
    attributes["forward"] = attributes.pop("_old_forward")
    try:
        yield
    finally:
        attributes.update(_hf_hook=hook, _old_forward=model.forward, forward=hooked)


@contextmanager
def placing(models: Iterable[nn.Module], device: torch.device | None) -> Iterator[None]:
    """While rules are applied: networks are placed on `device`, or on that of their model hooks.

    One that a rule has changed stays placed until that is undone.
    """
    placed = []
    try:
        with ExitStack() as lifted:
            for model in models:
                if hook := model_hook(model):
                    lifted.enter_context(_beneath_model_hook(model))
                if where := torch.device(hook.execution_device) if hook else device:
                    _place(model, where)
                    placed.append(model)
                else:
                    _unplace(model)  # It may have been loaded for another profile.
            yield
    finally:
        for model in placed:
            if changes := changes_of(model):
                changes.journal.on_undo(partial(_unplace, model))
            else:
                _unplace(model)


@runtime_checkable
class Onloads(Protocol):
    """An override that brings its network's weights to the GPU."""

    onloaded: Callable[..., AbstractContextManager[None]]


def onloaded_for(model: nn.Module, *inputs: Tensor) -> AbstractContextManager[None]:
    """For a sampling loop that runs a network without calling its `forward`."""
    if not is_placed(model):
        return nullcontext()
    if hook := model_hook(model):
        hook.pre_forward(model)
    found = (each.onloaded(*inputs) for each in overrides_of(model) if isinstance(each, Onloads))
    return next(found, nullcontext())
