"""A `forward` that runs compiled graphs, and builds or loads each when it is first needed."""

from __future__ import annotations

import operator
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from logging import DEBUG
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from optpipe.errors import first_line
from optpipe.runtime.compat import is_tracing
from optpipe.runtime.monitor import logger
from optpipe.runtime.override import Override
from optpipe.runtime.target import DECODER_PATH, Target
from optpipe.runtime.watch import unsupported_mode
from optpipe.transforms.compile import BuildOptions, NotStatic, Untraceable, compiler, key, trees
from optpipe.transforms.compile.architecture import TooDeep
from optpipe.transforms.compile.axes import Axes, find_axes, ranges_for
from optpipe.transforms.compile.compiler import Call
from optpipe.transforms.compile.filling import returning_changes, with_changes_made
from optpipe.transforms.compile.library import Library, dump
from optpipe.transforms.compile.model import ModelState
from optpipe.transforms.compile.store import Key, Store, digest
from optpipe.transforms.cuda_graphs.graphs import GraphCache, is_capturing
from optpipe.transforms.quantize.attention import without_fp8_attention

_MAX_VARIANTS = 4
_MAX_CHOICES = 4096
_format_of = operator.attrgetter("shape", "dtype", "device")


class Choice(NamedTuple):
    """The graph for one kind of call, for as long as the model and the settings stay."""

    library: Library
    device: torch.device
    state: ModelState
    settings: Hashable

    def is_current(self) -> bool:
        """For `run_ahead`, which has checked the addresses."""
        return self.settings == key.torch_settings() and self.state.is_current_but_for_addresses()

    def graph_key(self) -> Hashable:
        return self.library, self.state.loose_addresses()


@dataclass
class Built:
    """The graphs of one component, or of blocks that are alike."""

    libraries: dict[Hashable, Library | NotStatic] = field(default_factory=dict)
    """One is never unloaded, since a CUDA graph may still launch its kernels."""
    unchecked: set[Library] = field(default_factory=set)
    """Those from the cache that have yet to be compared with the eager model."""
    right_at: dict[Hashable, bool] = field(default_factory=dict)
    builds: Counter[Hashable] = field(default_factory=Counter)
    """By variety: blocks that differ each have their own allowance."""
    warned: bool = False
    constants: set[float] | None = None
    """The floats among the first call's arguments."""
    blocks: WeakSet[nn.Module] = field(default_factory=WeakSet)


class StaticForward(Override):
    equivalent = True
    tier = "static"
    passes_rule, cache_rule = "compile", "cache_static_model"
    """Whose entries in the report tell of its passes, and of its cache."""
    backend: compiler.Backend = staticmethod(compiler.compile_package)
    advice = "declare shapes, or raise max_builds"
    deleted_passes: tuple[str, ...] = ()
    """Set by `delete_passes`."""
    store: Store | None = None
    """Set by `cache_static_model`."""
    graphs: GraphCache | None = None
    """Set by `cuda_graph`."""

    def __init__(self, module: nn.Module, path: str, target: Target, options: BuildOptions) -> None:
        super().__init__(module)
        self.path = path
        self.options = options
        self.monitor = target.monitor
        self._watch = target.watch(path)
        self._rules = key.rules_part(target.rules)
        self._ranges = ranges_for(path, target)
        self._state: ModelState | None = None
        self._too_deep: dict[int, str] = {}
        """The reason, by the version of the watch at which it was found."""
        self._built = Built()
        self._variety: Hashable = None
        self._choices: dict[Hashable, Choice] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call("forward", self.inner, *args, **kwargs)

    def call(self, entry: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`function`, which reads only this module and its arguments, through its graph."""
        if torch.compiler.is_dynamo_compiling() or is_tracing() or torch.jit.is_tracing():
            return function(*args, **kwargs)
        with self.monitor.turn():
            known = len(self._built.libraries)
            try:
                return self._attempt(entry, function, args, kwargs)
            except NotStatic as error:
                reason = f"{self.path} {error}"
            try:
                result = function(*args, **kwargs)
            except Exception:  # The caller's mistake, which must not cost later calls their graph.
                self._forget_failures(since=known)
                raise
            self._fall_back(reason)
            return result

    def _fall_back(self, reason: str) -> None:
        self.monitor.fall_back(reason)

    def _forget_failures(self, since: int) -> None:
        for kind, library in list(self._built.libraries.items())[since:]:
            if isinstance(library, NotStatic):
                del self._built.libraries[kind]
                self._built.builds[self._variety] -= 1

    def _attempt(self, entry: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        arguments = trees.split_arguments(args, kwargs, mappings=True)
        call = Call(entry, partial(returning_changes, function), *arguments)
        return with_changes_made(self._through_graph(call), args, kwargs)

    def _through_graph(self, call: Call) -> Any:
        kind = call.entry, call.layout, *map(_format_of, call.tensors)
        choice = self._choices.get(kind)
        graphs = self._usable_graphs()
        if choice and graphs is not None and choice.library.details.takes_any_values:
            outputs = graphs.run_ahead(
                choice.graph_key(), self._watch, call.tensors, choice.is_current
            )
            if outputs is not None:
                if self.path != DECODER_PATH:
                    graphs.report("step by step")
                return choice.library.result(outputs)

        state = self._current_state()
        if torch.is_grad_enabled():
            state.check_gradients(call.tensors)
        if unsupported := unsupported_mode():
            raise NotStatic(f"is not compiled while {unsupported}")
        settings = key.torch_settings()
        if not choice or choice.state is not state or choice.settings != settings:
            device = state.device_for(call.tensors)
            with torch.no_grad():
                dense = call._replace(tensors=self._placed(call.tensors, device))
                choice = Choice(self._choose(dense, state, device), device, state, settings)
            if len(self._choices) >= _MAX_CHOICES:
                self._choices.clear()
            self._choices[kind] = choice
        try:
            outputs = self._execute(choice, self._placed(call.tensors, choice.device), graphs)
            return choice.library.result(outputs)
        except (RuntimeError, AssertionError) as error:  # The uncompiled pass will say more.
            raise NotStatic("failed in its compiled graph") from error

    def _current_state(self) -> ModelState:
        if self._state is None or not self._state.is_current():
            self._choices.clear()
            self._state = None  # It holds the old weights, and there may be no new one.
            if self._too_deep and (reason := self._too_deep.get(self._watch.refresh().version)):
                raise NotStatic(reason)
            try:
                self._state = self._describe_model()
            except TooDeep as error:
                self._too_deep = {self._watch.version: str(error)}
                raise
        return self._state

    def _describe_model(self) -> ModelState:
        return ModelState(self.module, self._watch)

    def _placed(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        return [(t if t.device == device else t.to(device)).contiguous() for t in tensors]

    def _axes(self, call: Call) -> Axes:
        return find_axes(call.tensors, self._ranges)

    @without_fp8_attention()
    def _agrees(self, library: Library, call: Call, state: ModelState) -> bool:
        expected = call.make_with(call.tensors)
        return library.agrees(call.tensors + state.weights.read(), expected)

    def _check_new(self, library: Library, call: Call, state: ModelState) -> None:
        """Raises `NotStatic` if a graph that has just been built must not be used."""

    def _usable_graphs(self) -> GraphCache | None:
        return None if self.graphs is None or is_capturing() else self.graphs

    def _execute(
        self, choice: Choice, tensors: list[Tensor], graphs: GraphCache | None
    ) -> list[Tensor]:
        library, state = choice.library, choice.state
        if graphs is None:
            return library.run(tensors + state.weights.read())

        def run(*arguments: Tensor) -> list[Tensor]:
            return library.run([*arguments, *state.weights.read()])

        def uncapturable_reason() -> str | None:
            return f"{self.path} keeps a tensor on the host" if state.is_mixed else None

        name = choice.graph_key()
        with torch.no_grad():
            return graphs.step(
                replay=lambda: graphs.run(
                    name, self._watch, run, tensors, uncapturable_reason, checked=True
                ),
                eager=lambda: run(*tensors),
                reported=self.path != DECODER_PATH,
            )

    def _choose(self, call: Call, state: ModelState, device: torch.device) -> Library:
        """A graph for the declared shapes that is right for this call, or else one for it alone."""
        axes = self._axes(call)
        if not axes.ranges:
            return self._library(call, state, device, axes)
        with suppress(Untraceable):  # Its code may need to know the sizes.
            # Code that branches on a size splits the range, and each part is a variant.
            for variant in range(_MAX_VARIANTS):
                library = self._library(call, state, device, replace(axes, variant=variant))
                if library.accepts(axes.traced_sizes(call.tensors)):
                    ones = axes.ones(call.tensors)
                    if not ones or self._is_right_at(ones, library, call, state):
                        return library
                    break
                self._warn_of_more_graphs()
        library = self._library(call, state, device, find_axes(call.tensors, {}))
        self._warn_of_more_graphs()
        return library

    def _is_right_at(
        self, ones: tuple[str, ...], library: Library, call: Call, state: ModelState
    ) -> bool:
        """The tracer assumes sizes above 1, and so misses a `squeeze()` or an `if batch == 1`."""
        if "height" in ones or "width" in ones:
            return False
        if (library, ones) not in self._built.right_at:
            self._built.right_at[library, ones] = self._agrees(library, call, state)
        return self._built.right_at[library, ones]

    def _is_stale(self, library: Library, call: Call, state: ModelState, axes: Axes) -> bool:
        """No key covers what a model reads from outside, such as a file, while it is traced."""
        if not library.accepts(axes.traced_sizes(call.tensors)):
            return False
        ones = axes.ones(call.tensors)
        # A difference at a size of 1 may be the tracer's, and is no reason to build again.
        is_right = bool(ones) and self._is_right_at(ones, library, call, state)
        is_right = is_right or self._agrees(library, call.as_traced(axes), state)
        self._built.unchecked.remove(library)
        return not is_right

    def _warn_of_more_graphs(self) -> None:
        if not self._built.warned:
            self._built.warned = True
            logger.warning("optpipe needs several graphs of %s for the declared shapes.", self.path)

    def _library(self, call: Call, state: ModelState, device: torch.device, axes: Axes) -> Library:
        dtypes = tuple(tensor.dtype for tensor in call.tensors)
        settings = key.torch_settings()
        kind = state.identity, call.entry, call.layout, dtypes, axes, device, settings
        libraries = self._built.libraries
        if kind not in libraries or libraries[kind] in self._built.unchecked:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise NotStatic("met a new kind of call during a CUDA graph's capture")
            parts = self._key(call, state, device, axes)
            found = libraries.get(kind) or self._load(parts, device)
            if isinstance(found, Library):
                libraries[kind] = found
                if self._is_stale(found, call, state, axes):
                    del libraries[kind]
                    self.monitor.stats.cache_hits -= 1
                    self._discard(parts, "no longer gives the model's result")
            if kind not in libraries:
                libraries[kind] = self._build(parts, call, state, device, axes)
        library = libraries[kind]
        if isinstance(library, NotStatic):
            raise type(library)(str(library))
        return library

    def _key(self, call: Call, state: ModelState, device: torch.device, axes: Axes) -> Key:
        entry = "" if call.entry == "forward" else f".{call.entry}"
        return state.key_parts([tensor.dtype for tensor in call.tensors]) | {
            "model": state.name + entry,
            "arguments": digest(call.layout),
            "shapes": str(axes),
            "rules": self._rules + " in CUDA graphs" * (self.graphs is not None),
            "deleted passes": ", ".join(sorted(self.deleted_passes)),
            "device": key.device_part(device),
            "torch settings": repr(key.torch_settings()),
            "versions": key.versions_part(),
        }

    def _load(self, parts: Key, device: torch.device) -> Library | None:
        if self.store is None:
            return None
        try:
            if (folder := self.store.find(parts)) is None:
                return None
            library = Library(folder, device, {})
        except Exception as error:
            self._discard(parts, f"is damaged ({first_line(error)})")
            return None
        self._built.unchecked.add(library)
        self.monitor.stats.cache_hits += 1
        if f"{self.path}: miss" not in self.monitor.notes.get(self.cache_rule, ""):
            self._note(self.cache_rule, "hit")  # One graph's miss makes it a miss.
        self._announce(library, folder, parts)
        return library

    def _discard(self, parts: Key, problem: str) -> None:
        assert self.store is not None
        logger.warning("optpipe's cached graph of %s %s, and will be rebuilt.", self.path, problem)
        self.store.discard(parts)

    def _build(
        self, parts: Key, call: Call, state: ModelState, device: torch.device, axes: Axes
    ) -> Library | NotStatic:
        """A new library, or why there can be none."""
        if self._built.builds[self._variety] >= (most := self.options.max_builds):
            raise NotStatic(f"has used its {most} builds ({self.advice})")
        self.monitor.before_build()
        miss = f"miss, {self.store.why_missing(parts)}" if self.store else None
        self._say_building(axes, miss)
        with tempfile.TemporaryDirectory(prefix="optpipe-") as name:
            folder = Path(name)
            try:
                replayed = self.graphs is not None
                classes = compiler.build(
                    self.backend, call, state, axes, self.deleted_passes, replayed, folder
                )
                library = _open_new(folder, device, classes)
                self._check_new(library, call, state)
            except NotStatic as error:
                self._built.builds[self._variety] += 1
                logger.info("%s %s.", self.path, error, exc_info=logger.isEnabledFor(DEBUG))
                return type(error)(str(error))  # Without the traceback, which holds tensors.
            self._built.builds[self._variety] += 1
            self.monitor.count_compile()
            if miss:
                self.monitor.stats.cache_misses += 1
                self._note(self.cache_rule, miss)
                self._keep(parts, folder, classes)
            self._announce(library, folder, parts)
        return library

    def _say_building(self, axes: Axes, miss: str | None) -> None:
        logger.info("optpipe is compiling %s for %s (cache: %s).", self.path, axes, miss or "off")

    def _keep(self, parts: Key, folder: Path, classes: dict[str, type]) -> None:
        assert self.store is not None
        problem = None
        if any(trees.find_class(name) is not kind for name, kind in classes.items()):
            problem = "it returns a class that is defined inside a function"
        else:
            try:
                self.store.add(parts, folder)
            except OSError as error:
                problem = f"{error.strerror} in {self.store.root}"
        if problem:
            logger.warning("optpipe could not cache the graph of %s: %s.", self.path, problem)

    def _announce(self, library: Library, folder: Path, parts: Key) -> None:
        changed = [f"{name} {n}" for name, n in library.details.passes.items()]
        self._note(self.passes_rule, ", ".join(changed) or "no passes")
        if self.options.dump_graph is not None:
            stem = re.sub(r"[^\w.]", "_", self.path) + f"-{digest(parts)[:8]}"
            dump(folder, Path(self.options.dump_graph).expanduser(), stem)

    def _note(self, rule: str, text: str) -> None:
        """The report shows each component's latest graph."""
        notes = self.monitor.notes.get(rule, "").split("; ")
        others = [note for note in notes if note and not note.startswith(f"{self.path}: ")]
        self.monitor.notes[rule] = "; ".join([*others, f"{self.path}: {text}"])


def _open_new(folder: Path, device: torch.device, classes: dict[str, type]) -> Library:
    try:
        return Library(folder, device, classes)
    except Exception as error:  # Loading runs generated code, and writes to Inductor's cache.
        raise NotStatic(f"cannot be loaded once compiled ({first_line(error)[:200]})") from error
