"""A `forward` that runs compiled graphs, and builds or loads each when it is first needed."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from optpipe.errors import first_line
from optpipe.runtime.graphs import numeric_settings
from optpipe.runtime.monitor import logger
from optpipe.runtime.override import Override
from optpipe.runtime.target import Target
from optpipe.runtime.watch import ambient_obstacle
from optpipe.static import NotStatic, Untraceable, compiler, key, trees
from optpipe.static.axes import Axes, find_axes, ranges_for
from optpipe.static.compiler import Call
from optpipe.static.library import Library, dump
from optpipe.static.model import ModelState
from optpipe.static.store import Key, Store, digest

if TYPE_CHECKING:
    from optpipe.rules.compile import Compile

_MAX_REMEMBERED_SIZES = 4096
_ROUNDING = {torch.float16: 0.03, torch.bfloat16: 0.15}


class StaticForward(Override):
    equivalent = True
    deleted_passes: tuple[str, ...] = ()
    """Set by `delete_passes`."""
    store: Store | None = None
    """Set by `cache_static_model`."""

    def __init__(self, module: nn.Module, path: str, target: Target, options: Compile) -> None:
        super().__init__(module)
        self.path = path
        self.options = options
        self.monitor = target.monitor
        self._watch = target.watch(path)
        self._rules = key.rules_part(target.rules)
        self._ranges = ranges_for(path, target)
        self._state: ModelState | None = None
        # A library is never unloaded, since a CUDA graph may still launch its kernels.
        self._libraries: dict[Hashable, Library | NotStatic] = {}
        self._verdicts: dict[Hashable, bool] = {}
        self._builds = 0
        self._warned = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call("forward", self.inner, *args, **kwargs)

    def call(self, entry: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`function`, which reads only this module and its arguments, through its graph."""
        if torch.compiler.is_dynamo_compiling() or compiler.is_tracing() or torch.jit.is_tracing():
            return function(*args, **kwargs)
        with self.monitor.turn():
            try:
                arguments = trees.Splitter()
                layout = arguments.split((args, kwargs))
                return self._run(
                    Call(entry, function, layout, arguments.classes, arguments.tensors)
                )
            except NotStatic as error:
                reason = f"{self.path} {error}"
            result = function(*args, **kwargs)  # A caller's mistake raises here, as stock does.
            self.monitor.fall_back(reason)
            return result

    def _run(self, call: Call) -> Any:
        if self._state is None or not self._state.is_current():
            self._state = ModelState(self.module, self._watch)
        state = self._state
        state.check_gradients(call.tensors)
        with torch.no_grad():
            if obstacle := ambient_obstacle():
                raise NotStatic(f"is not compiled while {obstacle}")
            device = state.device_for(call.tensors)
            tensors = [tensor.to(device).contiguous() for tensor in call.tensors]
            call = Call(call.entry, call.function, call.layout, call.classes, tensors)
            return self._choose(call, state, device)(tensors + state.weights.read())

    def _choose(self, call: Call, state: ModelState, device: torch.device) -> Library:
        """The graph for the declared shapes if it is right for this call, or else one for it."""
        axes = find_axes(call.tensors, self._ranges)
        if not axes.ranges:
            return self._library(call, state, device, axes)
        try:
            library = self._library(call, state, device, axes)
            if self._fits(library, call, state, axes.sizes(call.tensors)):
                return library
        except Untraceable:
            pass  # Its code may need to know the sizes.
        library = self._library(call, state, device, find_axes(call.tensors, {}))
        if not self._warned:
            self._warned = True
            logger.warning("optpipe: %s's code needs a graph of its own for some sizes.", self.path)
        return library

    def _fits(self, library: Library, call: Call, state: ModelState, sizes: dict[str, int]) -> bool:
        ones = tuple(axis for axis in ("batch", "sequence") if sizes.get(axis) == 1)
        traced = tuple(2 if axis in ones else size for axis, size in sizes.items())
        if len(self._verdicts) > _MAX_REMEMBERED_SIZES:
            self._verdicts.clear()
        if (library, traced) not in self._verdicts:
            self._verdicts[library, traced] = library.accepts(traced)
        if not ones or not self._verdicts[library, traced]:
            return self._verdicts[library, traced]
        # The tracer assumes sizes above 1, and so misses a `squeeze()` or an `if batch == 1`.
        if (library, ones) not in self._verdicts:
            expected = call.make_with(call.tensors)
            self._verdicts[library, ones] = _agrees(
                library, call.tensors + state.weights.read(), expected
            )
        return self._verdicts[library, ones]

    def _library(self, call: Call, state: ModelState, device: torch.device, axes: Axes) -> Library:
        dtypes = tuple(tensor.dtype for tensor in call.tensors)
        settings = numeric_settings(), torch.get_default_dtype()
        kind = state.identity, call.entry, call.layout, dtypes, axes, device, settings
        if kind not in self._libraries:
            entry = "" if call.entry == "forward" else f".{call.entry}"
            parts = state.key_parts(dtypes) | {
                "model": state.name + entry,
                "arguments": digest(call.layout),
                "shapes": str(axes),
                "rules": self._rules,
                "deleted passes": ", ".join(sorted(self.deleted_passes)),
                "device": key.device_part(device),
                "torch settings": repr(settings),
                "versions": key.versions_part(),
            }
            self._libraries[kind] = self._load(parts, device) or self._build(
                parts, call, state, device, axes
            )
        library = self._libraries[kind]
        if isinstance(library, NotStatic):
            raise type(library)(str(library))
        return library

    def _load(self, parts: Key, device: torch.device) -> Library | None:
        if self.store is None:
            return None
        try:
            if (folder := self.store.find(parts)) is None:
                return None
            library = Library(folder, device, {})
        except Exception as error:
            logger.warning(
                "optpipe's cached graph of %s is damaged (%s), and will be rebuilt.",
                self.path,
                first_line(error),
            )
            self.store.discard(parts)
            return None
        self.monitor.stats.cache_hits += 1
        self._note("cache_static_model", "hit")
        self._announce(library, folder, parts)
        return library

    def _build(
        self, parts: Key, call: Call, state: ModelState, device: torch.device, axes: Axes
    ) -> Library | NotStatic:
        """A new library, or why there can be none."""
        if self._builds >= self.options.max_builds:
            raise NotStatic(
                f"has used its {self._builds} builds (declare shapes, or raise max_builds)"
            )
        self.monitor.before_build()
        miss = self.store and f"miss, {self.store.why_missing(parts)}"
        logger.info("optpipe is compiling %s for %s (cache: %s).", self.path, axes, miss or "off")
        with tempfile.TemporaryDirectory(prefix="optpipe-") as name:
            folder = Path(name)
            try:
                classes = compiler.build(call, state, axes, self.deleted_passes, folder)
            except NotStatic as error:
                self._builds += 1
                return type(error)(str(error))  # Without the traceback, which holds tensors.
            self._builds += 1
            self.monitor.count_compile()
            library = Library(folder, device, classes)
            if miss:
                self.monitor.stats.cache_misses += 1
                self._note("cache_static_model", miss)
                self._keep(parts, folder, classes)
            self._announce(library, folder, parts)
        return library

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
        self._note("compile", ", ".join(changed) or "no passes")
        if self.options.dump_graph is not None:
            stem = re.sub(r"[^\w.]", "_", self.path) + f"-{digest(parts)[:8]}"
            dump(folder, Path(self.options.dump_graph).expanduser(), stem)

    def _note(self, rule: str, text: str) -> None:
        """The report shows each component's latest graph."""
        notes = self.monitor.notes.get(rule, "").split("; ")
        others = [note for note in notes if note and not note.startswith(f"{self.path}: ")]
        self.monitor.notes[rule] = "; ".join([*others, f"{self.path}: {text}"])


def _agrees(library: Library, inputs: list[Tensor], expected: Any) -> bool:
    theirs, ours = trees.Splitter(results=True), trees.Splitter(results=True)
    try:
        same_layout = ours.split(library(inputs)) == theirs.split(expected)
    except NotStatic:
        return False
    return same_layout and all(map(_is_close, ours.tensors, theirs.tensors))


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    bound = _ROUNDING.get(actual.dtype, 0.003)
    actual, expected = (t.double().nan_to_num(0, 0, 0) for t in (actual, expected))
    return bool((actual - expected).norm() <= bound * expected.norm())
