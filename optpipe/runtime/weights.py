"""Changing how weights are stored, without changing their values, names or identity."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.runtime.compat import FakeTensor, is_traceable_wrapper_subclass
from optpipe.runtime.journal import Journal
from optpipe.runtime.offloading import before_group_offloading, copies_of_weight

_CHUNK = 2**20  # A chunk's checksum stays below 2**55, so it is exact in int64 on any device.


@contextmanager
def storing_for(parameter: Tensor) -> Iterator[None]:
    """New storage must be an inference tensor exactly if its parameter is, whoever is calling."""
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        yield


def join(parameters: Sequence[Tensor]) -> None:
    """Make the parameters consecutive views of one tensor."""
    with storing_for(parameters[0]):
        parts = torch.cat(list(parameters)).split([len(parameter) for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.data = part


def joined_view(parameters: Sequence[Tensor]) -> Tensor | None:
    """The tensor that `join` made, or None once a cast or a move has detached its views.

    It is found anew each time: a kept reference would pin the memory of a model that has moved.
    """
    first = parameters[0]
    end = first.data_ptr()
    for parameter in parameters:
        alike = parameter.dtype == first.dtype and parameter.shape[1:] == first.shape[1:]
        if parameter.data_ptr() != end or not alike or not parameter.is_contiguous():
            return None
        end += parameter.nbytes
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():
        return None
    rows = sum(parameter.shape[0] for parameter in parameters)
    return first.detach().as_strided((rows, *first.shape[1:]), first.stride())


def separate(parameters: Sequence[Tensor]) -> None:
    """Give each parameter storage of its own again, with its current values."""
    for parameter in parameters:
        if parameter.untyped_storage().nbytes() > parameter.nbytes:
            with storing_for(parameter):
                parameter.data = parameter.data.clone()


def inner_tensors(wrappers: Sequence[Any]) -> list[Tensor]:
    """Where tensors such as torchao's keep their values. Their own address is always 0."""
    inner = [getattr(each, name) for each in wrappers for name in each.__tensor_flatten__()[0]]
    nested = list(filter(is_traceable_wrapper_subclass, inner))
    return inner + inner_tensors(nested) if nested else inner


def checksums(tensor: Tensor) -> list[int]:
    """For each chunk, the sum of its raw words, each multiplied by its position."""
    if hasattr(tensor, "full_tensor"):  # Split across ranks, it must hash as it does whole.
        tensor = tensor.full_tensor()
    words = tensor.as_subclass(Tensor).contiguous().view(-1)
    words = words.view(torch.int8 if tensor.element_size() == 1 else torch.int16)
    positions = torch.arange(1, min(len(words), _CHUNK) + 1, device=tensor.device)
    sums = [(chunk * positions[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]
    return torch.stack(sums).tolist()


def leave_mapped_files(model: nn.Module) -> None:
    """One tensor that still lies in a checkpoint keeps all of that file resident."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and not tensor.untyped_storage().resizable():
            with storing_for(tensor):
                tensor.data = tensor.data.clone()


def store_channels_last(part: nn.Module, model: nn.Module, journal: Journal) -> None:
    """Without this, cuDNN transposes each filter of `part` on every channels-last call."""
    layers = {
        module
        for path, module in part.named_modules()
        if isinstance(module, nn.Conv2d | nn.Conv3d) and module.weight.is_contiguous()
        if "lora_" not in path  # diffusers saves an adapter's tensors as they are laid out.
    }

    def store(formats: dict[int, torch.memory_format]) -> None:
        for weight in (each for layer in layers for each in copies_of_weight(layer)):
            memory_format = formats.get(weight.ndim, torch.contiguous_format)
            with storing_for(weight):
                weight.data = weight.data.contiguous(memory_format=memory_format)

    restore = partial(store, {})
    journal.on_undo(restore)
    store({4: torch.channels_last, 5: torch.channels_last_3d})
    # Groups may go to disk through safetensors, which refuses this layout.
    holders = [module for module in model.modules() if not layers.isdisjoint(module.modules())]
    before_group_offloading(holders, restore, journal)


def is_plain_linear(layer: object) -> bool:
    """Whether a kernel may read its weight. torchao keeps the layer's type and changes that."""
    return type(layer) is nn.Linear and type(layer.weight) in (nn.Parameter, Tensor, FakeTensor)
