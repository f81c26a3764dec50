"""Noticing, on every call, what the user has done to a model since it was optimized."""

import operator
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_registry

from optpipe.runtime.compat import OUTPUT_CAPTURING, BatchNorm, is_traceable_wrapper_subclass
from optpipe.runtime.override import has_foreign_forward
from optpipe.runtime.placeholders import EmptyWeight
from optpipe.runtime.placement import execution_device, is_placed
from optpipe.runtime.snapshot import Snapshot, containers_of
from optpipe.runtime.weights import inner_tensors

_KNOWN_PACKAGES = ("torch", "diffusers", "peft")
_OWN_MODULES = (
    "optpipe.models.",
    "optpipe.transforms.quantize.",
    "optpipe.transforms.parallel.tensor_parallel",
)
_dtype_of, _shape_of = operator.attrgetter("dtype"), operator.attrgetter("shape")


class Watch:
    """Tracks one model: its modules, their settings and hooks, and where its weights are stored.

    In-place changes to weights go unseen and need nothing: no code keeps values derived from them.
    """

    def __init__(self, model: nn.Module, name: str) -> None:
        self.model = model
        self.name = name
        self.version = 0
        self.unsupported_reason: str | None = None
        """Why the model's inner modules must really be called, if they must."""
        self.unsupported_in_users_code: str | None = None
        """The same, for code that knows what transformers' modules do."""
        self.graphs: dict[Hashable, Any] = {}
        self.refusals: dict[Hashable, str] = {}
        self.eager_runs: dict[Hashable, tuple[int, int]] = {}
        """`GraphCache` keeps these three here, so that they are freed with the model."""
        self.ignored: frozenset[str] = frozenset()
        """Attributes that calls set, and no fast path reads."""
        self._lock = threading.Lock()
        self._record()

    def refresh(self) -> "Watch":
        with self._lock:
            if not self._unchanged():
                self._record()
        return self

    def is_current(self) -> bool:
        """Refresh, and say whether that found the model as it was."""
        return self.version == self.refresh().version

    def addresses_are_current(self) -> bool:
        return self._read_addresses() == self._addresses

    def _read_addresses(self) -> list[int]:
        if self._is_placed:
            return []
        tensors = self._tensors + inner_tensors(self._wrappers) if self._wrappers else self._tensors
        return list(map(Tensor.data_ptr, tensors))

    def _unchanged(self) -> bool:
        return self._snapshot.is_current() and self.addresses_are_current()

    def keep_in(self, snapshot: Snapshot, *, exact: bool) -> None:
        """Have it follow the model's attributes and the formats of its weights."""
        for container in self._containers():
            snapshot.keep(container, exact=exact)
        if self._tensors:
            matrices = [tensor for tensor in self._tensors if tensor.ndim > 1]
            snapshot.follow(partial(_formats, self._tensors, matrices), same=operator.eq)

    def _containers(self) -> Iterator[Any]:
        return containers_of(self.model, depth=1)

    def _record(self) -> None:
        tensors = *self.model.parameters(), *self.model.buffers()
        self._tensors = [tensor for tensor in tensors if not isinstance(tensor, EmptyWeight)]
        self._wrappers = list(filter(is_traceable_wrapper_subclass, self._tensors))
        self._is_placed = is_placed(self.model)
        self._addresses = self._read_addresses()
        self._snapshot = Snapshot(ignored=self.ignored)
        self.keep_in(self._snapshot, exact=False)
        self._code = dict.fromkeys(_entry_points(self.model))
        for place in self._code:
            self._snapshot.follow(partial(getattr, *place))
        for home in {kind.__module__ for kind, _ in self._code}:
            if home.startswith("transformers.models."):
                self._snapshot.follow(_helpers_of(home), same=operator.eq)
        processors = (getattr(module, "processor", None) for module in self.model.modules())
        if with_backend := [p for p in processors if hasattr(p, "_attention_backend")]:
            self._snapshot.follow(partial(_backends, with_backend), same=operator.eq)
        devices = {tensor.device for tensor in self._tensors}
        self.devices = {execution_device(self.model)} if self._is_placed else devices
        self.unsupported_reason = next(self._unsupported_reasons(is_from_known_package), None)
        self.unsupported_in_users_code = self.unsupported_reason and next(
            self._unsupported_reasons(is_from_library), None
        )
        self.version += 1

    def release(self) -> None:
        """Hold no weight until the next refresh, which will count as a change."""
        with self._lock:
            self._tensors, self._wrappers, self._snapshot = [], [], Snapshot()
            self._addresses = [-1]

    def _unsupported_reasons(self, is_known: Callable[[object], bool]) -> Iterator[str]:
        for owner, name in filter(is_patched, self._code):
            yield f"{owner.__name__}.{name} was replaced"
        for path, module in self.model.named_modules(prefix=self.name):
            yield from foreign_code(path, module, is_known, is_root=module is self.model)
            if module.training and _differs_in_training(module):
                yield f"{self.name} is in training mode (call eval())"


def foreign_code(
    path: str, module: nn.Module, is_known: Callable[[object], bool], is_root: bool = False
) -> Iterator[str]:
    """What a fast path would skip, if it did not really call this module."""
    processor = getattr(module, "processor", None)
    if not is_root and is_hooked(module):
        yield f"{path} has a hook"
    if not is_root and not is_known(module):
        yield f"{path} is a custom {type(module).__name__}"
    # A pipeline's own processors collect attention maps, in Python.
    if processor is not None and (
        not is_known(processor) or type(processor).__module__.startswith("diffusers.pipelines.")
    ):
        yield f"{path} has the custom processor {type(processor).__name__}"


def _formats(tensors: list[Tensor], matrices: list[Tensor]) -> list[Any]:
    """A matrix that is cut short or transposed through `.data` keeps its address."""
    return [*map(_dtype_of, tensors), *map(_shape_of, matrices), *map(Tensor.stride, matrices)]


def _backends(processors: list[Any]) -> list[Any]:
    """`set_attention_backend` changes no module, but a graph would keep the old kernel."""
    return list(map(operator.attrgetter("_attention_backend"), processors))


def _helpers_of(home: str) -> Callable[[], list[Any]]:
    """Reads a model's file's functions. Kernel libraries replace some, such as its rotary one."""
    members = vars(sys.modules[home])
    names = [name for name, member in members.items() if callable(member)]
    return lambda: list(map(members.get, names))


def _entry_points(model: nn.Module) -> Iterator[tuple[type, str]]:
    for module in model.modules():
        yield type(module), "forward"
        if callable(processor := getattr(module, "processor", None)):
            yield type(processor), "__call__"


def is_patched(place: tuple[type, str]) -> bool:
    """Whether a library's class runs someone else's code. `wraps` copies names, not globals."""
    kind, name = place
    owner = next(base for base in kind.__mro__ if name in vars(base))
    home = home_of(vars(owner)[name])
    libraries = *_KNOWN_PACKAGES, "transformers"
    if owner.__module__.partition(".")[0] not in libraries:
        return False
    return home.partition(".")[0] not in (*libraries, "typing_extensions", "contextlib")


def home_of(function: Any) -> str:
    """The module whose code it runs. Empty for an object that is no function."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    # transformers has `kernels` wrap each attention. Users have packages of that name too.
    if home.startswith("kernels.") and "use_kernelized_func." in function.__code__.co_qualname:
        return home_of(function.__wrapped__)
    return home


def is_known_class(kind: type) -> bool:
    """Other code may count, log or branch in Python, which a graph would silently skip."""
    module = kind.__module__
    return module.partition(".")[0] in _KNOWN_PACKAGES or module.startswith(_OWN_MODULES)


def is_from_known_package(instance: object) -> bool:
    return is_known_class(type(instance))


def is_from_library(instance: object) -> bool:
    return is_from_known_package(instance) or type(instance).__module__.startswith("transformers.")


def is_hooked(module: nn.Module) -> bool:
    """transformers leaves hooks behind that do nothing unless a call asks for inner outputs."""
    owners = {getattr(hook, "__module__", None) for hook in module._forward_hooks.values()}
    hooked = owners - {OUTPUT_CAPTURING} or module._forward_pre_hooks
    return bool(hooked) or has_foreign_forward(module)


def is_offloaded(model: nn.Module) -> bool:
    """Whether accelerate or diffusers moves this model's weights around its calls."""
    registry = vars(model).get("_diffusers_hook")
    hook_names = registry.hooks if registry is not None else ()
    return "_hf_hook" in vars(model) or any("offload" in name for name in hook_names)


def only_device(models: Iterable[nn.Module]) -> torch.device | None:
    """Where the models all start, if no part of any is offloaded."""
    modules = list(models)
    devices = {weight.device for model in modules for weight in islice(model.parameters(), 1)}
    for module in modules:
        if is_offloaded(module):
            return None
        modules += (child for child in module._modules.values() if child is not None)
    return devices.pop() if len(devices) == 1 else None


def _differs_in_training(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    return isinstance(module, BatchNorm) or bool(getattr(module, "dropout_prob", 0))


def unsupported_context() -> str | None:
    """Why the caller's context rules out every fast path, if it does."""
    if torch.is_grad_enabled():
        return "gradients are enabled (call it under torch.no_grad())"
    return unsupported_mode()


def unsupported_mode() -> str | None:
    """The same, for a path that may turn gradients off."""
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return "autocast is on (cast the model instead)"
    if module_registry._global_forward_hooks or module_registry._global_forward_pre_hooks:
        return "a global module hook is registered"
    return None
