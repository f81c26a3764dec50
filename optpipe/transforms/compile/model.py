"""A model as the compiler finds it on one call, kept for as long as the model stays so."""

import operator
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.runtime.override import Conditional, overrides_inside
from optpipe.runtime.placement import model_hook
from optpipe.runtime.watch import Watch, is_hooked, is_offloaded
from optpipe.transforms.compile import NotStatic, trees
from optpipe.transforms.compile.architecture import Architecture
from optpipe.transforms.compile.indices import Place
from optpipe.transforms.compile.store import Key, digest
from optpipe.transforms.compile.weights import Weights


class ModelState:
    def __init__(
        self,
        module: nn.Module,
        watch: Watch,
        hidden: Sequence[Place] = (),
        aliases: Mapping[str, str] | None = None,
        left_out: Collection[tuple[int, str]] = (),
    ) -> None:
        """`left_out` has entries that no graph reads, each as its dict's `id` and its key."""
        if is_offloaded(watch.model) and not model_hook(watch.model):
            raise NotStatic("is offloaded")
        for path, layer in module.named_modules():
            if layer is not module and is_hooked(layer):
                raise NotStatic(f"has a hook on {path}")
        self.name = getattr(module, "function_name", type(module).__name__)
        self.weights = Weights(module, left_out)
        tensors = self.weights.read()
        if odd := [type(tensor).__name__ for tensor in tensors if not trees.is_plain(tensor)]:
            raise NotStatic(f"has weights that are not plain, dense tensors ({odd[0]})")
        self._watch, self._version = watch, watch.refresh().version
        for override in overrides_inside(module):
            if isinstance(override, Conditional):
                override.unsupported_reason()  # While it is traced, it goes by what it last found.
        architecture = Architecture(module, hidden, aliases, left_out)
        self.snapshot = architecture.snapshot
        self.global_names = architecture.global_names
        watch.keep_in(self.snapshot, exact=True)  # So that one pass serves both.
        self.devices = {tensor.device for tensor in tensors if tensor.ndim}
        self.is_mixed = len({tensor.device for tensor in tensors}) > 1
        # The watch follows the storage of parameters and buffers only.
        registered = set(map(id, (*module.parameters(), *module.buffers())))
        self._loose = [t for t in self.weights.unjoined if id(t) not in registered]
        if self._loose:
            self.snapshot.follow(partial(_formats, self._loose), same=operator.eq)
        self._dtypes = [str(tensor.dtype) for tensor in tensors]
        self._parts = {
            "architecture": digest([architecture.structure, self.weights.sharing]),
            "code": architecture.code,
            "weight layout": digest([(t.shape, t.stride(), t.is_cpu) for t in tensors]),
        }
        self.identity = digest([self._parts, self._dtypes])

    def is_current(self) -> bool:
        return self._watch.addresses_are_current() and self.is_current_but_for_addresses()

    def is_current_but_for_addresses(self) -> bool:
        return self._watch.version == self._version and self.snapshot.is_current()

    def loose_addresses(self) -> tuple[int, ...]:
        return tuple(map(Tensor.data_ptr, self._loose))

    def key_parts(self, argument_dtypes: Sequence[torch.dtype]) -> Key:
        dtypes = self._dtypes + list(map(str, argument_dtypes))
        names = sorted({name.removeprefix("torch.") for name in dtypes})
        return self._parts | {"dtype": f"{', '.join(names)} ({digest(dtypes)[:12]})"}

    def check_gradients(self, arguments: Sequence[Tensor]) -> None:
        if self.weights.require_gradients() or any(tensor.requires_grad for tensor in arguments):
            raise NotStatic("needs gradients (call it under torch.no_grad())")

    def device_for(self, arguments: Sequence[Tensor]) -> torch.device:
        """Scalars may be on the CPU, as schedulers' timesteps are."""
        devices = self.devices | {t.device for t in arguments if t.ndim or not t.is_cpu}
        if len(devices) > 1:
            raise NotStatic("has weights or arguments on several devices")
        return next(iter(devices), torch.device("cpu"))


def _formats(tensors: list[Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]
