"""A bounded cache of CUDA graphs."""

import itertools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from optpipe import settings
from optpipe.errors import StrictError, first_line
from optpipe.runtime.compat import pytree
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.probe import lasting_tensors, uncapturable_in_call, why_no_probe
from optpipe.runtime.target import Target
from optpipe.runtime.watch import Watch, is_offloaded, unsupported_context
from optpipe.transforms.cuda_graphs import cuda

MAX_EAGER_RUNS = 32
"""Of one kind within a call. A capture costs about ten, so by then it is sure to pay."""
_MAX_REFUSALS = 256
_NOT_WARMED_UP = "no graph, since warmup made none"
# One kernel copies many tensors sooner than a copy of each would, unless they are few or large.
_MANY_OUTPUTS, _LARGE_TENSOR = 8, 1 << 20
_shape_and_dtype = operator.attrgetter("shape", "dtype")

graph_variant: ContextVar[Hashable] = ContextVar("graph_variant", default=None)
"""Part of every graph's key. Whatever changes the kernels of some passes sets it round each."""


class NotCapturable(Exception):
    """The work must run some other way. The message says why."""


class Deferred(NotCapturable):
    """A graph may never be replayed, so the first call of its kind makes none. No fallback."""


class _ThreadState(threading.local):
    capturing = False


_this_thread = _ThreadState()


class _Outputs:
    """What a graph's replays fill."""

    def __init__(self, outputs: Any) -> None:
        self._leaves, self._structure = pytree.tree_flatten(outputs)
        places = [n for n, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)]
        groups: dict[Hashable, list[int]] = {}
        for n in places:
            if self._leaves[n].numel() < _LARGE_TENSOR:
                groups.setdefault((self._leaves[n].dtype, self._leaves[n].device), []).append(n)
        self._together = [group for group in groups.values() if len(group) >= _MANY_OUTPUTS]
        self._alone = sorted(set(places).difference(*self._together))

    def copy(self) -> Any:
        leaves = list(self._leaves)
        for n in self._alone:
            leaves[n] = leaves[n].clone()
        for group in self._together:
            for n in group:
                leaves[n] = torch.empty_like(leaves[n])
            torch._foreach_copy_([leaves[n] for n in group], [self._leaves[n] for n in group])
        return pytree.tree_unflatten(leaves, self._structure)


def copy_in(buffers: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """One launch serves the small ones, but would copy the large ones at half the speed."""
    small = []
    for buffer, tensor in zip(buffers, inputs, strict=True):
        if buffer.numel() < _LARGE_TENSOR:
            small.append((buffer, tensor))
        else:
            buffer.copy_(tensor)
    if small:
        torch._foreach_copy_([buffer for buffer, _ in small], [tensor for _, tensor in small])


@dataclass
class _Graph:
    version: int
    device: torch.device
    inputs: list[Tensor]
    outputs: _Outputs
    replay: Callable[[], None]
    pool: Any
    tables: list[Tensor]
    """What it reads from outside the model. A cache that dropped one would free its memory."""
    last_used: int = 0
    is_spare: bool = False


class GraphCache:
    """Keeps the most recently used graphs. They share memory, so replays take turns."""

    def __init__(self, monitor: Monitor, max_graphs: int) -> None:
        self.monitor = monitor
        self.max_graphs = max_graphs
        self._watches: WeakSet[Watch] = WeakSet()
        self._clock = itertools.count()
        self._pool: Any = None
        self._captures_in_pool = 0
        self._order = cuda.StreamOrder()
        self._latest_settings: Hashable = None

    def __len__(self) -> int:
        return sum(len(watch.graphs) for watch in self._watches)

    def run(
        self,
        key: Hashable,
        watch: Watch,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        uncapturable_reason: Callable[[], str | None] = lambda: None,
        checked: bool = False,
        warm_up: Callable[..., Any] | None = None,
        at_once: bool = False,
        optional: bool = False,
        spare: bool = False,
    ) -> Any:
        """`function(*inputs)` through a graph, with outputs that the caller owns.

        `key` must cover every Python value that `function` reads, apart from the model's, which
        the freshly refreshed `watch` covers. `uncapturable_reason` may veto a capture, and is asked
        only once. If `checked`, the caller answers for the model's hooks and custom modules.
        `warm_up` is a shorter call that uses all the kernels and libraries that `function` does.
        Unless `at_once`, the first call of the pipeline to need this graph gets `Deferred`.
        So does any call that `strict` forbids to capture, if the graph is `optional`.
        A `spare` graph is never made after warm-up, takes only free room, and is evicted first.
        """
        with self.monitor.turn():
            device = self._device_for(watch, inputs, checked)
            self._latest_settings = numeric_settings()
            key = self._full_key(key, inputs)
            graph = watch.graphs.get(key)
            if graph is None or graph.version != watch.version:
                self._drop_stale(watch)
                if (optional and self.monitor.must_be_warm()) or (spare and self.monitor.is_warm()):
                    refusal = watch.refusals.get((key, watch.version))
                    raise NotCapturable(refusal) if refusal else Deferred(_NOT_WARMED_UP)
                if spare and len(self) >= self.max_graphs:
                    raise Deferred(f"all {self.max_graphs} graphs are in use")
                if not at_once:
                    self.defer_if_new(key, watch)
                self._order.wait_for_earlier_use(device)
                graph = self._capture(
                    key, watch, device, function, warm_up or function, inputs, uncapturable_reason
                )
                watch.graphs[key], graph.is_spare = graph, spare
                self._watches.add(watch)
            return self._replay(graph, inputs)

    def defer_if_new(self, key: Hashable, watch: Watch) -> None:
        if not self.monitor.may_defer_capture():
            return
        if len(watch.eager_runs) >= _MAX_REFUSALS:
            watch.eager_runs.clear()
        call, runs = watch.eager_runs.pop((key, watch.version), (self.monitor.calls, 0))
        if call == self.monitor.calls and runs < MAX_EAGER_RUNS:
            watch.eager_runs[key, watch.version] = call, runs + 1
            if (key, watch.version) not in watch.refusals:
                raise Deferred("eager, until this kind of call comes again")

    def call(
        self,
        function: Callable[..., Any],
        watch: Watch,
        args: Any,
        kwargs: Any,
        probe: bool = True,
        optional: bool = False,
    ) -> Any:
        """`run`, for nested arguments. Each set of plain values among them has its own graph.

        Without `probe`, the caller knows that `function` does nothing that a graph cannot.
        """
        leaves, structure = pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        constants = tuple(Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        _require_plain(leaves, f"{watch.name} was given")

        def arguments(inputs: Sequence[Tensor]) -> Any:
            remaining = iter(inputs)
            filled = [next(remaining) if leaf is Tensor else leaf for leaf in constants]
            return pytree.tree_unflatten(filled, structure)

        def call(*inputs: Tensor) -> Any:
            call_args, call_kwargs = arguments(inputs)
            result = function(*call_args, **call_kwargs)
            _require_plain(pytree.tree_leaves(result), f"{watch.name} returns")
            return result

        def uncapturable_reason() -> str | None:
            if not probe:
                return None
            device = next(iter(watch.devices))
            inputs = [tensor.to(device, copy=True) for tensor in tensors]
            found = why_no_probe(watch.model) or uncapturable_in_call(function, *arguments(inputs))
            return found and f"{watch.name} {found}"

        key = function, structure, constants
        return self.run(key, watch, call, tensors, uncapturable_reason, optional=optional)

    def run_ahead(
        self,
        key: Hashable,
        watch: Watch,
        inputs: Sequence[Tensor],
        is_current: Callable[[], bool],
    ) -> Any:
        """Replay the graph that `run` made for `key`, and check the model while the GPU works.

        Returns None if there is no such graph, or if `is_current` then finds that the model has
        changed. So the graph's function must have no effect but its result, and these inputs
        must not make it read outside a table.
        """
        with self.monitor.turn():
            graph = watch.graphs.get(self._full_key(key, inputs))
            if graph is None or graph.version != watch.version:
                return None
            if unsupported_context() or not watch.addresses_are_current():
                return None
            outputs = self._replay(graph, inputs)
            valid = numeric_settings() == self._latest_settings and is_current()
            return outputs if valid else None

    def _full_key(self, key: Hashable, inputs: Sequence[Tensor]) -> Hashable:
        return key, self._latest_settings, graph_variant.get(), *map(_shape_and_dtype, inputs)

    def _replay(self, graph: _Graph, inputs: Sequence[Tensor]) -> Any:
        self._order.wait_for_earlier_use(graph.device)
        copy_in(graph.inputs, inputs)
        graph.replay()
        graph.last_used = next(self._clock)
        return graph.outputs.copy()

    def step(
        self, replay: Callable[[], Any], eager: Callable[[], Any], reported: bool = True
    ) -> Any:
        """One forward pass: by `replay` if a graph can be had, and otherwise by `eager`."""
        with self.monitor.turn():
            try:
                result, capture = replay(), "step by step"
            except Deferred as reason:
                result, capture = eager(), str(reason)
            except NotCapturable as error:
                self.monitor.fall_back(str(error))
                result, capture = eager(), "eager"
            if reported:
                self.report(capture)
            return result

    def report(self, capture: str) -> None:
        self.monitor.notes["cuda_graph"] = f"latest call: {capture}"

    def _device_for(self, watch: Watch, inputs: Sequence[Tensor], checked: bool) -> torch.device:
        devices = watch.devices or {t.device for t in inputs if not t.is_cpu}
        device = next(iter(devices), torch.device("cpu"))
        if is_offloaded(watch.model):
            problem = f"{watch.name} is offloaded"
        elif len(watch.devices) > 1:
            problem = f"{watch.name} is spread over several devices"
        elif cuda.why_no_graphs(device):
            problem = f"{watch.name} has moved to {device}"
        else:
            problem = (None if checked else watch.unsupported_reason) or unsupported_context() or ""
        if problem:
            self._drop_stale(watch)
            raise NotCapturable(problem)
        return device

    def _drop_stale(self, watch: Watch) -> None:
        for key, graph in list(watch.graphs.items()):
            if graph.version != watch.version:
                del watch.graphs[key]

    def _capture(
        self,
        key: Hashable,
        watch: Watch,
        device: torch.device,
        function: Callable[..., Any],
        warm_up: Callable[..., Any],
        inputs: Sequence[Tensor],
        uncapturable_reason: Callable[[], str | None],
    ) -> _Graph:
        refusal = watch.refusals.get((key, watch.version))
        if refusal and not self.monitor.is_warming_up():
            raise NotCapturable(refusal)
        _this_thread.capturing = True
        try:
            # The buffers must stay writable outside the caller's inference mode.
            with torch.inference_mode(False), torch.no_grad():
                with lasting_tensors() as read:
                    if refusal := uncapturable_reason():
                        raise NotCapturable(refusal)
                self.monitor.before_capture()
                buffers = [tensor.to(device, copy=True) for tensor in inputs]
                warm_up(*buffers)  # Compiles kernels and lets libraries set themselves up.
                # A pool ends with its last graph, so no dropped model may be collected meanwhile.
                watches = list(self._watches)
                pool = self._make_room(watches)
                replay, outputs = record(lambda: function(*buffers), device, pool)
        except NotCapturable as error:
            if len(watch.refusals) >= _MAX_REFUSALS:
                watch.refusals.clear()
            if not isinstance(error.__cause__, torch.OutOfMemoryError):  # That may pass.
                watch.refusals[key, watch.refresh().version] = str(error)
            raise
        finally:
            _this_thread.capturing = False
        self.monitor.stats.captures += 1
        own = {*watch.model.parameters(), *watch.model.buffers()} if read else set()
        tables = list(set(read) - own)
        # The first run may have joined weights that a cast had detached.
        return _Graph(
            watch.refresh().version, device, buffers, _Outputs(outputs), replay, pool, tables
        )

    def _make_room(self, watches: list[Watch]) -> Any:
        """The memory pool for the next graph."""
        if len(self) >= self.max_graphs:
            places = [(watch.graphs, key) for watch in watches for key in watch.graphs]
            spares = [(graphs, key) for graphs, key in places if graphs[key].is_spare]
            if self.monitor.strict and self.monitor.is_warming_up() and not spares:
                raise StrictError(
                    f"Warming up this call would evict another, as all {self.max_graphs} graphs "
                    "are in use. Raise max_graphs in the profile's cuda_graph rule."
                )
            graphs, key = min(spares or places, key=lambda place: place[0][place[1]].last_used)
            del graphs[key]
        # A pool never shrinks while a graph uses it, so each takes a limited number of captures.
        in_use = any(graph.pool is self._pool for w in watches for graph in w.graphs.values())
        if not in_use or self._captures_in_pool >= self.max_graphs:
            self._pool, self._captures_in_pool = cuda.new_pool(), 0
        self._captures_in_pool += 1
        return self._pool


def _require_plain(leaves: Sequence[Any], what: str) -> None:
    """Any other object may hold tensors, which a replay would neither copy in nor copy out."""
    for leaf in leaves:
        if not isinstance(leaf, Tensor | int | float | str | None):
            raise NotCapturable(f"{what} a {type(leaf).__name__}")


def graphs_of(target: Target) -> GraphCache | None:
    """The cache that `cuda_graph` gave the target, if it ran."""
    return target.graphs if isinstance(target.graphs, GraphCache) else None


def record(function: Callable[[], Any], device: torch.device, pool: Any) -> tuple[Any, Any]:
    try:
        return cuda.record(function, device, pool)
    except RuntimeError as error:
        raise NotCapturable(f"the capture failed ({first_line(error)})") from error


def numeric_settings() -> Hashable:
    """Process-wide switches that decide which kernels run."""
    switches = torch._C  # What `torch.backends` reads, at a fifth of the cost.
    return (
        settings.triton_enabled(),
        switches._get_fp32_precision_getter("cuda", "matmul"),
        switches._get_fp32_precision_getter("cuda", "conv"),
        switches._get_cudnn_enabled(),
        switches._get_cudnn_deterministic(),
        switches._get_cudnn_sdp_enabled(),
        switches._get_flash_sdp_enabled(),
        switches._get_mem_efficient_sdp_enabled(),
        switches._get_deterministic_algorithms(),
    )


def is_capturing() -> bool:
    """Whether this thread is making a graph, for us or for the user."""
    if _this_thread.capturing:
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
