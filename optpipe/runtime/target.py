"""The pipeline as rules see it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from optpipe.errors import InputError
from optpipe.runtime.call import calling
from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.shapes import Shapes

if TYPE_CHECKING:
    from torch import nn

    from optpipe.runtime.graphs import GraphCache
    from optpipe.runtime.watch import Watch

DENOISER_NAMES = ("transformer", "unet")
"""What diffusers calls a pipeline's main denoiser. `denoisers_in` finds the others too."""
DECODER_PATH = "vae.decoder"
_TIMESTEP_NAMES = {"timestep", "timesteps", "timestep_ratio", "t"}


def models_in(pipeline: Any) -> dict[str, nn.Module]:
    """The networks of a diffusers pipeline by name. A bare model is its own only one."""
    from torch import nn

    if isinstance(pipeline, nn.Module):
        return {"model": pipeline}
    components = getattr(pipeline, "components", None)
    if isinstance(components, dict):
        return {name: part for name, part in components.items() if isinstance(part, nn.Module)}
    if isinstance(getattr(pipeline, "model", None), nn.Module):
        raise InputError(f"optimize() takes a {type(pipeline).__name__}'s model. Pass pipe.model.")
    raise InputError(
        f"optimize() needs a loaded pipeline or model, not a {type(pipeline).__name__}. "
        "Load one with optpipe.load() or from_pretrained()."
    )


def denoisers_in(pipeline: Any) -> dict[str, nn.Module]:
    """The networks that run at each step, such as a second expert, a prior or a ControlNet.

    They are those that take a timestep. A bare model is its own only one.
    """
    return {
        name: model
        for name, model in models_in(pipeline).items()
        if model is pipeline or name in DENOISER_NAMES or _takes_timestep(model)
    }


def _takes_timestep(model: nn.Module) -> bool:
    return not _TIMESTEP_NAMES.isdisjoint(inspect.signature(type(model).forward).parameters)


def count_shards(model: nn.Module) -> int:
    """The ranks across which transformers has split a model's weights."""
    return getattr(model, "_tp_size", None) or 1


class Target:
    def __init__(
        self, pipeline: Any, models: dict[str, nn.Module], monitor: Monitor, shapes: Shapes
    ) -> None:
        self.pipeline = pipeline
        self.models = models
        """The networks that rules may change, by their names in the pipeline."""
        self.monitor = monitor
        self.shapes = shapes
        self.rules: list[Any] = []
        """Every rule that is being applied, in order."""
        self.journal = Journal()
        self.keep_originals = True
        """If not, a lossy rule may free what undo would need, in `irreversible_steps`."""
        self.irreversible_steps: list[Callable[[], object]] = []
        """These run once every rule has succeeded, so that a failure can still be rolled back."""
        self.stock_class = type(pipeline)
        self.sampler: Any = None
        """Takes the place of the pipeline's own `__call__`, once a rule has set it."""
        self.generation: Any = None
        """Serves a bare language model's `generate`, once a rule has set it."""
        self.graphs: GraphCache | None = None
        self.split: set[str] = set()
        """The networks that `parallel` runs across ranks, on layers that other rules can read."""
        self._watches: dict[str, Watch] = {}

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Every module with its path, such as `vae.decoder.conv_in`."""
        for name, model in self.models.items():
            yield from model.named_modules(prefix=name)

    def heavy_paths(self) -> list[str]:
        """Where a call spends its time, and so what is compiled and captured."""
        return [*denoisers_in(self.pipeline), DECODER_PATH]

    def watch(self, path: str) -> Watch:
        """The watch on the network that holds the module at `path`."""
        from optpipe.runtime.watch import Watch

        name = path.partition(".")[0]
        if name not in self._watches:
            self._watches[name] = Watch(self.models[name], name)
        return self._watches[name]

    def call_stock(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock_class.__call__(self.pipeline, *args, **kwargs)

    def _check_models(self) -> None:
        for name, model in self.models.items():
            if name in self._watches and getattr(self.pipeline, name) is not model:
                self.monitor.fall_back(f"{name} was replaced (call optimize again)")

    def intercept_calls(self) -> None:
        """Make calls of the pipeline take turns, and send them to `sampler` if there is one."""
        names = {rule.name for rule in self.rules}

        @functools.wraps(self.stock_class.__call__)
        def call(pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
            arguments = *args, *kwargs.values()
            with self.monitor.turn(), calling(self.pipeline, self.stock_class, names, arguments):
                self.monitor.forget_latest_call()
                self._check_models()
                return (self.sampler or self.call_stock)(*args, **kwargs)

        members: dict[str, Any] = {"__call__": call}
        if self.graphs is not None and hasattr(self.stock_class, "_execution_device"):
            members["_execution_device"] = property(self._execution_device)
        override_methods(self.pipeline, self.journal, **members)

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
    }
    journal.set(instance, "__class__", type(stock.__name__, (stock,), members))
