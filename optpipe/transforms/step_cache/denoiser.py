"""Step caching for any denoiser: its own forward runs, and its blocks are skipped inside it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.runtime.call import PipelineCall, current_call
from optpipe.runtime.compat import is_tracing, tree_leaves
from optpipe.runtime.journal import Journal
from optpipe.runtime.override import Override
from optpipe.runtime.probe import state_of_arguments
from optpipe.runtime.target import Target, timestep_name
from optpipe.transforms.cuda_graphs.graphs import is_capturing
from optpipe.transforms.step_cache.blocks import BlockPass, Branch, OtherBlocks
from optpipe.transforms.step_cache.cache import NOISY_STEPS, Schedule, note_skips

_PLAIN = Tensor | int | float | str | torch.dtype | torch.device | None
_ROUNDING = {torch.float32: 1e-3, torch.float16: 0.005, torch.bfloat16: 0.04}


class _Clock:
    """Pipelines rescale their timesteps as they like, so a step is counted when the value moves."""

    def __init__(self, call: PipelineCall) -> None:
        self._scheduler = call.pipeline.scheduler
        self.timesteps = self._scheduler.timesteps
        self._exact = torch.as_tensor(self.timesteps).tolist()
        self.steps = len(torch.as_tensor(self.timesteps[-call.count_steps() :]).unique())
        self.step = -1
        self._value: tuple[float, Any] | None = None
        self._passes: Counter[nn.Module] = Counter()

    def arrive(self, model: nn.Module, timestep: Any) -> int:
        """Returns the passes that `model` has made before in this step."""
        given = sum(float(torch.as_tensor(part).max()) for part in tree_leaves(timestep))
        # In 16 bits two timesteps may be equal, so the scheduler's place counts too, if it has one.
        place = getattr(self._scheduler, "step_index", None)
        if place is None:
            place = getattr(self._scheduler, "begin_index", None) or 0
        value = given, self._exact[place : place + 1]
        if value != self._value:
            self._value, self.step, self._passes = value, (self.step + 1) % self.steps, Counter()
        self._passes[model] += 1
        return self._passes[model] - 1


class CachedSteps(Override):
    equivalent = True  # Outside a pipeline's call. `cuda_graph` and `compile` know of it.
    stays_outermost = True

    def __init__(
        self, path: str, blocks: Sequence[nn.Module], schedule: Schedule, target: Target
    ) -> None:
        super().__init__(target.models[path])
        self.running: BlockPass | None = None
        self._path, self._blocks, self._schedule = path, blocks, schedule
        self._monitor, self._watch = target.monitor, target.watch(path)
        self._timestep = timestep_name(self.module) or ""

    def install(self, journal: Journal) -> None:
        super().install(journal)
        for block in self._blocks:
            _Skippable(block, self).install(journal)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_tracing() or is_capturing():
            return self.inner(*args, **kwargs)
        with self._monitor.turn():
            call = current_call.get()
            if not call or "cache_steps" not in call.rules or torch.is_grad_enabled():
                return self.inner(*args, **kwargs)
            if note := self._why_not(call):
                self._monitor.notes["cache_steps"] = note
                return self.inner(*args, **kwargs)
            others = self.__signature__.bind(*args, **kwargs).arguments
            if (timestep := others.pop(self._timestep, None)) is None:
                return self.inner(*args, **kwargs)
            return self._step(call, timestep, tree_leaves(others), args, kwargs)

    def _why_not(self, call: PipelineCall) -> str | None:
        if getattr(self.module, "is_cache_enabled", False):
            return "latest call: nothing skipped, as a cache of diffusers is enabled"
        if getattr(call.pipeline.scheduler, "timesteps", None) is None:
            return "latest call: nothing skipped, as its scheduler has no timesteps"
        return NOISY_STEPS if call.adds_noise else None

    def _step(
        self, call: PipelineCall, timestep: Any, inputs: list[Any], args: Any, kwargs: Any
    ) -> Any:
        key: Any = _Clock, type(self.module)  # Two experts share one.
        clock = call.notes.get(key)
        if clock is None or clock.timesteps is not call.pipeline.scheduler.timesteps:
            clock = call.notes[key] = _Clock(call)
        place = self, clock.arrive(self.module, timestep)
        version = self._watch.refresh().version
        branch = call.notes.get(place)
        if branch is None or branch.version != version or not branch.goes_on_with(inputs):
            branch = call.notes[place] = Branch(self._schedule, version, inputs)
            if odd := [type(leaf).__name__ for leaf in inputs if not isinstance(leaf, _PLAIN)]:
                branch.refusal = f"is given a {odd[0]}, which its blocks may write to"
        result, skipped = self._run_branch(branch, clock, args, kwargs)

        skips, refusals = call.notes.setdefault(CachedSteps, ({}, {}))
        skips[clock.step] = skipped or skips.get(clock.step, False)
        if branch.refusal:
            refusals[f"{self._path} {branch.refusal}"] = None
        note_skips(self._monitor, sum(skips.values()), len(skips), *refusals)
        return result

    def _run_branch(self, branch: Branch, clock: _Clock, args: Any, kwargs: Any) -> Any:
        """The result, and whether blocks were skipped."""
        if branch.refusal:
            return self.inner(*args, **kwargs), False
        before, this = state_of_arguments(args, kwargs), BlockPass(branch, clock.step, clock.steps)
        try:
            result = self._run(this, args, kwargs)
            this.require_all_blocks()
        except OtherBlocks:
            branch.refusal = "calls other blocks from step to step"
            return self.inner(*args, **kwargs), False
        if state_of_arguments(args, kwargs) != before:
            branch.refusal = "writes to its arguments"
        elif not this.skips:
            this.keep()
            if not branch.is_proven:
                # Skipping with this step's own residuals must give this step's result.
                again = self._run(BlockPass(branch, clock.step, None), args, kwargs)
                branch.judge(_agree(again, result))
        return result, this.skips

    def _run(self, this: BlockPass, args: Any, kwargs: Any) -> Any:
        self.running = this
        try:
            return self.inner(*args, **kwargs)
        finally:
            self.running = None


class _Skippable(Override):
    equivalent = True
    stays_outermost = True

    def __init__(self, block: nn.Module, steps: CachedSteps) -> None:
        super().__init__(block)
        self._steps = steps

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._steps.running is None:
            return self.inner(*args, **kwargs)
        return self._steps.running.call(self.inner, self.module, args, kwargs)


def _agree(actual: Any, expected: Any) -> bool:
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    return all(
        (ours - theirs).float().norm() <= _ROUNDING.get(theirs.dtype, 0) * theirs.float().norm()
        for ours, theirs in pairs
        if isinstance(theirs, Tensor) and theirs.is_floating_point()
    )
