"""Dividing networks' weights by how they reach the GPU.

Only the matrices in blocks stream. Vectors are small, and a fused block leaves its last bias for
the next block's norm to add.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor, nn

from optpipe.runtime.override import overrides_inside
from optpipe.runtime.placeholders import EmptyWeight
from optpipe.transforms.blocks import find_repeats
from optpipe.transforms.join_linears import JoinedAttention
from optpipe.transforms.offload.cuda import Link
from optpipe.transforms.offload.plan import Sizes
from optpipe.transforms.offload.slabs import Run, Slab, size_of


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks in order, with any odd one among them, such as T5's first."""
    repeated = {block for kind in find_repeats(model, "") for _, block in kind.blocks}
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    odd = {block for each in lists if not repeated.isdisjoint(each) for block in each}
    blocks, taken = [], set[nn.Module]()
    for module in model.modules():
        if module not in taken and (module in repeated or (module in odd and has_forward(module))):
            blocks.append(module)
            taken.update(module.modules())
    return blocks


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def streamed_layers(
    blocks: Sequence[nn.Module], hoisted: Collection[nn.Module]
) -> dict[nn.Module, nn.Module]:
    """Each layer that has a matrix, and what it travels with: its block, or if hoisted, itself."""
    alone = {layer for module in hoisted for layer in module.modules()}
    return {
        layer: layer if layer in alone else block
        for block in blocks
        for path, layer in block.named_modules()
        if layer is not block and "lora_" not in path and has_forward(layer)
        if any(tensor.ndim > 1 for tensor in _own_tensors(layer))
    }


def tensors_of(models: Sequence[nn.Module]) -> list[Tensor]:
    modules = (module for model in models for module in model.modules())
    return [tensor for module in modules for tensor in _own_tensors(module)]


def _own_tensors(module: nn.Module) -> Iterator[Tensor]:
    tensors = chain(module._parameters.values(), module._buffers.values())
    # Asking a quantized layer's placeholder for its size is slow, and every call walks them all.
    return (x for x in tensors if x is not None and not isinstance(x, EmptyWeight) and x.numel())


@dataclass
class Division:
    """Which tensors belong together. Making it moves none of them."""

    rest: list[Run]
    """On the GPU whenever the network runs."""
    blocks: dict[nn.Module, list[Run]]
    hoisted: dict[nn.Module, list[Run]]
    """Layers that are read once a call, rather than at each step."""

    @property
    def sizes(self) -> Sizes:
        blocks, hoisted = (list(map(size_of, x.values())) for x in (self.blocks, self.hoisted))
        return Sizes(size_of(self.rest), blocks, hoisted)


def divide(models: Sequence[nn.Module], layers: dict[nn.Module, nn.Module]) -> Division:
    """`layers` is from `streamed_layers`. Any that came later, as a LoRA's do, join the rest."""
    modules = dict.fromkeys(module for model in models for module in model.modules())
    tensors = [tensor for module in modules for tensor in _own_tensors(module)]
    owners = Counter(map(id, tensors))
    carriers = {
        id(tensor): layers[module]
        for module in modules
        if module in layers
        for tensor in _own_tensors(module)
        if tensor.ndim > 1 and owners[id(tensor)] == 1
    }
    joined = {id(tensor): run for run in _joined_runs(models) for tensor in run}
    runs = (joined.get(id(tensor), [tensor]) for tensor in tensors)
    division = Division([], {}, {})
    for run in {id(run[0]): run for run in runs}.values():
        carrier, *others = {carriers.get(id(tensor)) for tensor in run}
        if carrier is None or others:
            division.rest.append(run)
        else:
            kind = division.hoisted if carrier in layers else division.blocks
            kind.setdefault(carrier, []).append(run)
    return division


def _joined_runs(models: Sequence[nn.Module]) -> Iterator[Run]:
    for override in chain(*map(overrides_inside, models)):
        if isinstance(override, JoinedAttention):
            for group in override.groups:
                yield from group.parameter_sets() if group.views() else ()


class Layout:
    """A division, in pinned slabs. Any of the `intact` ones that still fits is used again."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        layers: dict[nn.Module, nn.Module],
        link: Link,
        intact: Sequence[Slab],
    ) -> None:
        reusable = {tuple(map(id, slab.tensors)): slab for slab in intact}

        def slab_of(runs: list[Run]) -> Slab:
            return reusable.get(tuple(map(id, chain(*runs)))) or Slab(runs, link)

        division = divide(models, layers)
        self.rest = slab_of(division.rest)
        self.of_carrier = {
            carrier: slab_of(runs) for carrier, runs in (division.blocks | division.hoisted).items()
        }
        self.blocks = [self.of_carrier[block] for block in division.blocks]
        self.hoisted = [self.of_carrier[layer] for layer in division.hoisted]
        self.slabs: list[Slab] = [self.rest, *self.of_carrier.values()]
        self._tensors = tensors_of(models)

    @property
    def sizes(self) -> Sizes:
        blocks, hoisted = ([slab.size for slab in x] for x in (self.blocks, self.hoisted))
        return Sizes(self.rest.size, blocks, hoisted)

    def follow(self, ran: Collection[Slab]) -> bool:
        """Put these blocks in the order that they ran in, and say whether that is a change.

        A UNet lists its middle last, and its residual blocks apart from its transformers.
        """
        listed, in_order = self.blocks, iter(ran)
        self.blocks = [next(in_order) if block in ran else block for block in listed]
        return self.blocks != listed

    def describes(self, models: Sequence[nn.Module]) -> bool:
        same = list(map(id, tensors_of(models))) == list(map(id, self._tensors))
        return same and all(map(Slab.is_intact, self.slabs))

    def fingerprint(self) -> list[object]:
        return [slab.fingerprint() for slab in self.slabs]
