"""Step caching around any denoiser's forward, in its pipeline's own loop."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from optpipe.runtime.call import PipelineCall, current_call
from optpipe.runtime.compat import is_tracing, tree_leaves
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.override import Override
from optpipe.runtime.probe import state_of_arguments
from optpipe.runtime.target import Target, timestep_name
from optpipe.transforms.cuda_graphs.graphs import is_capturing
from optpipe.transforms.step_cache.branches import Branch, Branches
from optpipe.transforms.step_cache.clock import clock_of
from optpipe.transforms.step_cache.forecast import Forecast, current_pass, deciding_pass
from optpipe.transforms.step_cache.schedule import Schedule

_EDITED = "two steps are computed whenever a callback changes a tensor"


class Tally:
    """The steps that a call has skipped, for the report."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._skipped: dict[int, bool] = {}
        self._remarks: dict[str, None] = {}

    def add(self, step: int, is_skipped: bool, remark: str | None = None) -> None:
        self._skipped[step] = is_skipped or self._skipped.get(step, False)
        self._remarks |= dict.fromkeys(filter(None, [remark]))
        self.report(sum(self._skipped.values()), len(self._skipped))

    def report(self, skipped: int, steps: int) -> None:
        counts = f"latest call: skipped {skipped} of {steps} steps"
        self._monitor.notes["cache_steps"] = "; ".join([counts, *self._remarks])


class CachedSteps(Override):
    equivalent = True  # Outside a pipeline's call, and so in any graph.
    stays_outermost = True

    def __init__(self, path: str, schedule: Schedule, target: Target, by_blocks: bool) -> None:
        super().__init__(target.models[path])
        self.schedule = schedule
        self.by_blocks = by_blocks
        """Whether a pass may end after its first block, which one graph of it could not."""
        self._path, self._split = path, target.split
        self._monitor, self._watch = target.monitor, target.watch(path)
        self._timestep = timestep_name(self.module) or ""

    def skips_in(self, call: PipelineCall | None) -> bool:
        """If it cannot, though the call's profile asks for it, the report says why."""
        if not call or "cache_steps" not in call.rules or torch.is_grad_enabled():
            return False
        if getattr(self.module, "is_cache_enabled", False):
            reason = "a cache of diffusers is enabled"
        elif getattr(call.pipeline.scheduler, "timesteps", None) is None:
            reason = "its scheduler has no timesteps"
        elif call.adds_noise:
            reason = "its scheduler adds noise that cannot be extrapolated"
        else:
            return True
        self._monitor.notes["cache_steps"] = f"latest call: nothing skipped, as {reason}"
        return False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        compute = partial(self.inner, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or is_tracing() or is_capturing():
            return compute()
        with self._monitor.turn():
            # A sampling loop of ours has begun the pass itself.
            if current_pass.get() or not (self.skips_in(call := current_call.get()) and call):
                return compute()
            others = self.__signature__.bind(*args, **kwargs).arguments
            if (timestep := others.pop(self._timestep, None)) is None:
                return compute()
            clock = clock_of(call, self.module, timestep)
            key: Any = Branches, type(self.module)  # Shared as the clock is.
            branches = call.notes.setdefault(key, Branches())
            branch = branches.of(
                (self, clock.arrive(self, timestep)),
                clock,
                version=(self._watch.refresh().version, call.edits),
                inputs=tree_leaves(others),
                new_forecast=partial(
                    Forecast, self.schedule, call.pipeline.scheduler, self._path in self._split
                ),
            )
            watched = partial(self._watched, call, branch, args, kwargs)
            result, is_skipped = branches.run(branch, clock, compute if branch.refusal else watched)
            remark = branch.refusal and f"{self._path} {branch.refusal}"
            remark = remark or (_EDITED if call.edits else None)
            call.notes.setdefault(Tally, Tally(self._monitor)).add(clock.step, is_skipped, remark)
            return result

    def _watched(self, call: PipelineCall, branch: Branch, args: Any, kwargs: Any) -> Any:
        """A forecast cannot stand in for a pass that has any effect but its result."""
        arguments, kept = state_of_arguments(args, kwargs), self._kept_by_processors(call)
        result = self.inner(*args, **kwargs)
        if state_of_arguments(args, kwargs) - arguments:  # It may use up a list, as a UNet does.
            branch.refusal = "writes to its arguments"
        elif list(map(id, kept)) != list(map(id, self._kept_by_processors(call))):
            branch.refusal = "keeps results in its attention processors"
        elif (this := deciding_pass()) and this.first_residual is None:
            branch.refusal = "does not show its first block's result here, as a threshold needs"
        return result

    def _kept_by_processors(self, call: PipelineCall) -> list[Tensor]:
        key = self, "processors", self._watch.version
        if key not in call.notes:
            found = (vars(module).get("processor") for module in self.module.modules())
            call.notes[key] = [vars(p) for p in found if hasattr(p, "__dict__")]
        return [leaf for leaf in tree_leaves(call.notes[key]) if isinstance(leaf, Tensor)]
