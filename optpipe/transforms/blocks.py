"""Finding the blocks that a model repeats."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from optpipe.runtime.override import has_foreign_forward
from optpipe.runtime.placeholders import EmptyWeight
from optpipe.runtime.target import DENOISER_NAMES, timestep_name

MIN_LINEAR_LAYERS = 2
"""In a transformer's block. A UNet repeats residual blocks too, which have one at most."""
_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


@dataclass
class Repeats:
    """Blocks with the same layers and weight shapes. Their settings and LoRAs may yet differ."""

    path: str
    """The first one's, with a star for its place in its list."""
    blocks: list[tuple[int, nn.Module]]
    """Each with its place in its list."""

    def __str__(self) -> str:
        return f"{len(self.blocks)} of {type(self.blocks[0][1]).__name__}"

    def foreign_weight(self) -> str | None:
        """The class of one that is no plain tensor, such as torchao's or bitsandbytes'."""
        kinds = map(type, self.blocks[0][1].parameters())
        return next((k.__name__ for k in kinds if k not in (nn.Parameter, EmptyWeight)), None)

    def differing_integers(self) -> frozenset[tuple[str, str]]:
        """Attributes such as `layer_idx`, each as a module's path within a block and a name."""
        values: dict[tuple[str, str], set[int]] = {}
        for _, block in self.blocks:
            for path, module in _layers(block):  # A LoRA's rank is no index.
                for name, value in vars(module).items():
                    if type(value) is int:
                        values.setdefault((path, name), set()).add(value)
        return frozenset(place for place, seen in values.items() if len(seen) > 1)


def find_repeats(model: nn.Module, path: str) -> list[Repeats]:
    """The outermost members of lists that occur more than once, in one list or in several."""
    kinds: dict[tuple[Hashable, ...], dict[nn.Module, tuple[str, int]]] = {}
    for list_path, place, block in _listed(model, path):
        kinds.setdefault(_outline(block), {}).setdefault(block, (list_path, place))
    found = []
    taken: set[nn.Module] = set()
    # A block is larger than any inside it, and so is taken first.
    for _, members in sorted(kinds.items(), key=lambda kind: -len(kind[0])):
        blocks = [(place, block) for block, (_, place) in members.items() if block not in taken]
        if len(blocks) > 1:
            found.append(Repeats(f"{members[blocks[0][1]][0]}.*", blocks))
            taken.update(module for _, block in blocks for module in block.modules())
    return found


def transformer_blocks(model: nn.Module, path: str) -> list[Repeats]:
    """Those of a transformer denoiser, and none for another kind of model, such as a UNet."""
    if timestep_name(model) is None and path not in DENOISER_NAMES:
        return []
    kinds, convolved = [], 0
    for kind in find_repeats(model, path):
        block = kind.blocks[0][1]
        if sum(isinstance(layer, nn.Linear) for _, layer in _layers(block)) >= MIN_LINEAR_LAYERS:
            kinds.append(kind)
        else:
            convolved += len(kind.blocks) * count_weights(block)
    weights = sum(len(kind.blocks) * count_weights(kind.blocks[0][1]) for kind in kinds)
    return kinds if weights > 2 * convolved else []


def main_blocks(model: nn.Module, path: str) -> list[nn.Module]:
    """All members of a transformer's larger stacks. A small one refines a prompt or an input."""
    repeated = {block for kind in transformer_blocks(model, path) for _, block in kind.blocks}
    lists = (module for module in model.modules() if isinstance(module, _LISTS))
    sizes = {stack: count_weights(stack) for stack in lists if repeated & set(stack.children())}
    stacks = [stack for stack, size in sizes.items() if size * 8 >= max(sizes.values())]
    return list(dict.fromkeys(block for stack in stacks for block in stack.children()))


def count_weights(module: nn.Module) -> int:
    return sum(
        layer.in_features * layer.out_features  # A quantized layer's parameter is empty.
        if isinstance(layer, nn.Linear)
        else sum(parameter.numel() for parameter in layer.parameters(recurse=False))
        for _, layer in _layers(module)
    )


def _listed(model: nn.Module, path: str) -> Iterator[tuple[str, int, nn.Module]]:
    for list_path, members in model.named_modules(prefix=path):
        if isinstance(members, _LISTS):
            for place, member in enumerate(members.children()):
                if _can_be_a_block(member):
                    yield list_path, place, member


def _can_be_a_block(module: nn.Module) -> bool:
    """It must be callable, and more than one of PyTorch's layers, which gains nothing alone."""
    base = _without_adapters(module)
    is_layer = type(base).__module__.startswith("torch.") and not base._modules
    return (
        type(module).forward is not nn.Module.forward
        and not is_layer
        and not has_foreign_forward(module)
        and next(module.parameters(), None) is not None
    )


def _outline(block: nn.Module) -> tuple[Hashable, ...]:
    return tuple(
        (path, type(layer), *(parameter.shape for parameter in layer.parameters(recurse=False)))
        for path, layer in _layers(block)
    )


def _layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As before any LoRA, which may reach only some blocks, or have another rank in each."""
    adapted: set[nn.Module] = set()
    for path, layer in module.named_modules():
        if layer not in adapted:
            if (base := _without_adapters(layer)) is not layer:
                adapted.update(layer.modules())
            yield path, base


def _without_adapters(layer: Any) -> nn.Module:
    is_adapted = type(layer).__module__.startswith("peft.") and hasattr(layer, "get_base_layer")
    return layer.get_base_layer() if is_adapted else layer
