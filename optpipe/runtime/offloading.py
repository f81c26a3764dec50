"""Keeping step with offloading hooks, which keep their own lists and copies of the weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load
from torch import Tensor, nn

from optpipe.runtime.journal import Journal
from optpipe.runtime.target import override_methods

_GROUP_HOOK = "group_offloading"


def before_group_offloading(
    modules: Iterable[nn.Module], action: Callable[[], None], journal: Journal
) -> None:
    """Run `action` when diffusers is about to offload a group that has any of these modules."""
    from diffusers.hooks import HookRegistry

    def register_hook(registry: HookRegistry, hook: Any, name: str) -> None:
        if name == _GROUP_HOOK:
            action()
        HookRegistry.register_hook(registry, hook, name)

    for module in modules:
        if "_diffusers_hook" not in vars(module):
            journal.on_undo(partial(_drop_empty_registry, module))
        registry = HookRegistry.check_if_exists_or_initialize(module)
        override_methods(registry, journal, register_hook=register_hook)


def _drop_empty_registry(module: Any) -> None:
    if not module._diffusers_hook.hooks:
        del module._diffusers_hook


def refresh_groups(model: nn.Module) -> None:
    """Tell diffusers' offloading which tensors the model has now, and how they are laid out."""
    registries = filter(None, (vars(module).get("_diffusers_hook") for module in model.modules()))
    hooks = filter(None, (registry.get_hook(_GROUP_HOOK) for registry in registries))
    for group in dict.fromkeys(hook.group for hook in hooks):
        if group.offload_to_disk_path:
            _rewrite_file(group)
        elif group.stream is not None:
            group.cpu_param_dict = group._init_cpu_param_dict()
            group.offload_()


def _rewrite_file(group: Any) -> None:
    inner = [each for part in group.modules for each in (*part.parameters(), *part.buffers())]
    tensors = dict.fromkeys([*inner, *group.parameters, *group.buffers])
    if tensors.keys() == group.tensor_to_key.keys():
        return
    file = Path(group.safetensors_file_path)
    for key, values in load(file.read_bytes()).items():
        # A weight that was quantized has no elements in the file, and has its values back.
        if (tensor := group.key_to_tensor[key]) in tensors and values.numel():
            tensor.data = values
    group.key_to_tensor = {f"tensor_{index}": tensor for index, tensor in enumerate(tensors)}
    group.tensor_to_key = {tensor: key for key, tensor in group.key_to_tensor.items()}
    file.unlink()
    group._is_offloaded_to_disk = False
    group.offload_()


@contextmanager
def onloaded(layer: nn.Module) -> Iterator[None]:
    """Lift accelerate's hook from a layer, for a change to which tensors the layer has."""
    if hook := vars(layer).get("_hf_hook"):
        hook.detach_hook(layer)
    yield
    if hook:
        hook.init_hook(layer)


def copies_of_weight(layer: Any) -> Iterator[Tensor]:
    """A layer's weight, and the tensor from which accelerate fills it for each call, if any."""
    yield layer.weight
    if layer.weight.is_meta and "_hf_hook" in vars(layer):
        yield layer._hf_hook.weights_map["weight"]
