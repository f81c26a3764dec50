"""The pipeline as rules see it."""

from __future__ import annotations

import functools
import gc
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from optpipe.errors import InputError, a_type
from optpipe.runtime.call import calling
from optpipe.runtime.changes import changes_of
from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.override import Override, has_foreign_forward
from optpipe.runtime.shapes import Shapes

if TYPE_CHECKING:
    from torch import nn

    from optpipe.runtime.watch import Watch

DENOISER_NAMES = ("transformer", "unet")
"""What diffusers calls a pipeline's main denoiser. `denoisers_in` finds the others too."""
DECODER_PATH = "vae.decoder"
_OUT_OF_MEMORY = (
    'To fit this GPU, leave the pipeline on the host and call optpipe.optimize(pipe, "low_memory").'
)
_OVER_BUDGET = (
    "offload found too little memory for this call's activations. Ask for a smaller size or batch, "
    "or raise max_memory; lower it if other programs take the GPU's memory during a call."
)


def models_in(pipeline: Any) -> dict[str, nn.Module]:
    """The networks of a diffusers pipeline by name. A bare model is its own only one."""
    from torch import nn

    if isinstance(pipeline, nn.Module):
        return {"model": pipeline}
    components = getattr(pipeline, "components", None)
    if isinstance(components, dict):
        return {name: part for name, part in components.items() if isinstance(part, nn.Module)}
    raise InputError(
        f"optpipe needs a loaded pipeline or model, not {a_type(pipeline)}. "
        "Load one with optpipe.load() or from_pretrained()."
    )


def unwrap(pipeline: Any) -> Any:
    """A transformers pipeline's model, around which it only converts inputs and outputs."""
    transformers = sys.modules.get("transformers.pipelines.base")
    is_wrapper = transformers is not None and isinstance(pipeline, transformers.Pipeline)
    return pipeline.model if is_wrapper else pipeline


def denoisers_in(pipeline: Any) -> dict[str, nn.Module]:
    """The networks that run at each step, such as a second expert, a prior or a ControlNet.

    They are those that take a timestep. A bare model is its own only one.
    """
    return {
        name: model
        for name, model in models_in(pipeline).items()
        if model is pipeline or name in DENOISER_NAMES or timestep_name(model)
    }


def denoiser_of(pipeline: Any) -> Any:
    """The main one. A pipeline may have only its second expert."""
    networks = denoisers_in(pipeline) or models_in(pipeline)
    return next(networks[name] for name in (*DENOISER_NAMES, *networks) if name in networks)


def timestep_name(model: nn.Module) -> str | None:
    names = inspect.signature(type(model).forward).parameters
    return next((name for name in names if re.search("^t$|timestep|_time$", name)), None)


def network_of(path: str) -> str:
    return path.partition(".")[0]


def why_only_encodes(path: str) -> str | None:
    """Why a language model at `path` would never take a fast path, if it is a prompt's encoder."""
    name = network_of(path)
    is_encoder = name.startswith("text_encoder")
    return f"{name} only encodes prompts, which needs its stock forward" if is_encoder else None


def count_shards(model: nn.Module) -> int:
    """The ranks across which transformers has split a model's weights."""
    return getattr(model, "_tp_size", None) or 1


class Graphs(Protocol):
    """A pipeline's CUDA graphs."""

    def report(self, capture: str) -> None:
        """Note how much of the latest call was captured."""


class Offloading(Protocol):
    """What keeps a pipeline's calls within a budget of GPU memory."""

    device: Any

    def serving(
        self, pipeline: Any, pipeline_class: type, args: Any, kwargs: Any
    ) -> AbstractContextManager[None]: ...


class Target:
    """It keeps neither the pipeline nor any network alive; `changes.py` says why."""

    def __init__(
        self, pipeline: Any, models: dict[str, nn.Module], monitor: Monitor, shapes: Shapes
    ) -> None:
        self._pipeline = weakref.ref(pipeline)
        self.models: MutableMapping[str, nn.Module] = weakref.WeakValueDictionary(models)
        """The networks that rules may change, by their names in the pipeline."""
        self.monitor = monitor
        self.shapes = shapes
        self.rules: list[Any] = []
        """Every rule that is being applied, in order."""
        self.journal = Journal()
        """While a site is rewritten, that of the network which holds it."""
        self.keep_originals = True
        """If not, a lossy rule may free what undo would need, in `irreversible_steps`."""
        self.irreversible_steps: list[Callable[[], object]] = []
        """These run once every rule has succeeded, so that a failure can still be rolled back."""
        self.last_steps: list[Callable[[], object]] = []
        """These follow, and see the weights in their final form."""
        self.stock_class = type(pipeline)
        self._sampler: weakref.ref[Any] | None = None
        self.generation: Any = None
        """Serves a bare language model's `generate`, once a rule has set it."""
        self.graphs: Graphs | None = None
        self.offloader: Offloading | None = None
        self.with_model_hooks: set[str] = set()
        """The networks under diffusers' model offloading, whose hooks rules do not see."""
        self.split: set[str] = set()
        """The networks that `parallel` runs across ranks, on layers that other rules can read."""
        self._watches: MutableMapping[str, Watch] = weakref.WeakValueDictionary()
        self._watched: set[str] = set()
        self._dropped: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def pipeline(self) -> Any:
        return self._pipeline()

    @property
    def sampler(self) -> Any:
        """Takes the place of the pipeline's `__call__`, while the journal that set it lives."""
        return self._sampler and self._sampler()

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        self._sampler = sampler and weakref.ref(sampler)

    @sampler.deleter
    def sampler(self) -> None:
        self._sampler = None

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Every module with its path, such as `vae.decoder.conv_in`."""
        for name, model in self.models.items():
            yield from model.named_modules(prefix=name)

    def heavy_paths(self) -> list[str]:
        """Where a call spends its time, and so what is compiled and captured."""
        return [*denoisers_in(self.pipeline), DECODER_PATH]

    def describe_hooks(self, path: str) -> str:
        """What a rule says when hooks make it skip `path`. `strict` looks for these words."""
        from optpipe.runtime.hooks import has_offloaded_layers
        from optpipe.runtime.placement import is_placed

        model = self.models[name := network_of(path)]
        if has_offloaded_layers(model) or is_placed(model):
            return f"{name} is offloaded"
        return f"{name} {'is' if has_foreign_forward(model) else 'has layers'} wrapped by a hook"

    def watch(self, path: str) -> Watch:
        """The watch on the network that holds the module at `path`."""
        from optpipe.runtime.watch import Watch

        name = network_of(path)
        watch = self._watches.get(name)
        if watch is None or watch.model is not self.models[name]:
            watch = self._watches[name] = Watch(self.models[name], name)
            self._watched.add(name)
        return watch

    def call_stock(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock_class.__call__(self.pipeline, *args, **kwargs)

    def _check_models(self) -> None:
        components = vars(self.pipeline)
        for name in self._watched:
            model = components.get(name)
            if model is None or model is self.models.get(name) or changes_of(model):
                continue
            self.monitor.fall_back(f"{name} was replaced (call optimize again)")
            if self.graphs is not None and name in DENOISER_NAMES:
                self.graphs.report("eager")

    def _freeing(self, change: Callable[..., None]) -> Callable[..., None]:
        """`__setattr__` or `__delattr__`, which frees a dropped network at once, as in stock."""

        def change_and_free(pipeline: Any, name: str, *value: Any) -> None:
            changes = changes_of(vars(pipeline).get(name))
            change(pipeline, name, *value)
            if not changes or changes.model is vars(pipeline).get(name):
                return
            if changes.model not in self._dropped:  # Or else the user keeps it, to swap it back.
                self._dropped.add(changes.model)
                del changes
                gc.collect()  # A module and its overrides refer to one another.

        return change_and_free

    def intercept_calls(self, journal: Journal) -> None:
        """Make calls of the pipeline take turns, and send them to `sampler` if there is one."""
        names = {rule.name for rule in self.rules}

        @functools.wraps(self.stock_class.__call__)
        def call(pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
            with (
                self.monitor.turn(),
                calling(self.pipeline, self.stock_class, names, args, kwargs) as this,
            ):
                kwargs = this.watching_callbacks(kwargs)
                self.monitor.forget_latest_call()
                self._check_models()
                try:
                    if self.offloader is None:
                        return (self.sampler or self.call_stock)(*args, **kwargs)
                    with self.offloader.serving(self.pipeline, self.stock_class, args, kwargs):
                        return (self.sampler or self.call_stock)(*args, **kwargs)
                except RuntimeError as error:
                    if type(error).__name__ == "OutOfMemoryError":
                        error.add_note(_OVER_BUDGET if self.offloader else _OUT_OF_MEMORY)
                    raise

        members: dict[str, Any] = {
            "__call__": call,
            "__setattr__": self._freeing(self.stock_class.__setattr__),
            "__delattr__": self._freeing(self.stock_class.__delattr__),
        }
        if self.graphs is not None and hasattr(self.stock_class, "_execution_device"):
            members["_execution_device"] = property(self._execution_device)
        if offloader := self.offloader:
            members["device"] = members["_execution_device"] = property(lambda _: offloader.device)
        override_methods(self.pipeline, journal, **members)

    def _execution_device(self, pipeline: Any) -> Any:
        """diffusers' own search for offloading hooks leaves the GPU idle for 10 ms a call."""
        from optpipe.runtime.watch import only_device

        device = only_device(models_in(pipeline).values())
        return device or self.stock_class._execution_device.__get__(pipeline)


def override_methods(instance: object, journal: Journal, **methods: Callable[..., Any]) -> None:
    """For methods that are looked up on the class: the instance gets a subclass to itself."""
    stock = type(instance)
    members = methods | {
        # save_pretrained writes these names.
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        # New instances and copies are stock.
        "__new__": lambda _, *args, **kwargs: stock(*args, **kwargs),
        "__reduce_ex__": lambda instance, _: (object.__new__, (stock,), vars(instance)),
        "__copy__": lambda instance: _shallow_copy(instance, stock),
    }
    journal.set(instance, "__class__", type(stock.__name__, (stock,), members))


def _shallow_copy(instance: object, stock: type) -> object:
    """An override would go on running the original, whatever parts the copy is then given."""
    twin: object = object.__new__(stock)
    vars(twin).update(vars(instance))
    if isinstance(vars(twin).get("forward"), Override):
        del vars(twin)["forward"]
    return twin
