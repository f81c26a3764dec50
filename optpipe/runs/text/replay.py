"""Judging a saved run by loading its model again, and feeding it the run's tokens."""

import gc
from dataclasses import replace

from optpipe import settings
from optpipe.engine import optimize
from optpipe.loading.language import load_tokenizer
from optpipe.loading.sources import find
from optpipe.runs import Progress
from optpipe.runs.baseline import check_unchanged, setup_of, without_tf32
from optpipe.runs.kind import Reference
from optpipe.runs.record import Run
from optpipe.runs.subject import load_identified
from optpipe.runs.text.calling import TextCaller
from optpipe.runs.text.metrics import compare, first_difference
from optpipe.runs.text.outputs import TextOutputs


def stock_caller(run: Run, dtype: str | None = None) -> TextCaller:
    request, profile = setup_of(run)
    inputs = run.record.inputs
    tokenizer = load_tokenizer(find(inputs.model.source))
    gc.collect()  # Two copies of the model may not fit.
    model, identity = load_identified(replace(request, dtype=dtype or request.dtype), profile)
    if dtype is None:
        check_unchanged(run, list(inputs.model.differences(identity)))
    return TextCaller(model, inputs, tokenizer)


class Follower:
    """The model of a saved baseline, with its profile, to follow the tokens of another run."""

    def __init__(self, baseline: Run, run: Run, progress: Progress) -> None:
        toggles = baseline.record.toggles
        self._switches = toggles.get("optimize", True), toggles.get("triton", True)
        progress(f"Loading {run.record.inputs.model.source}")
        self._caller = stock_caller(run)
        progress(f"Feeding {baseline.record.profile_name} the run's tokens")
        with settings.switched(*self._switches):
            optimize(self._caller.pipe, setup_of(baseline)[1], keep_originals=False)

    def follow(self, saved: TextOutputs, run: Run) -> TextOutputs:
        """The baseline's logits are as saved until the two part, and made afresh from there."""
        self._caller.use(run.record.inputs)
        with settings.switched(*self._switches):
            following = self._caller.follow(run.outputs.tokens)
        for row in range(len(saved.tokens)):
            parted = first_difference(saved, run.outputs, row)
            shared = len(saved.row(row)) if parted is None else parted + 1
            steps = min(shared, saved.kept_steps, following.kept_steps)
            following.logits[row, :steps] = saved.logits[row, :steps]
        return following


def reference(run: Run, baseline: TextOutputs) -> Reference:
    with without_tf32():
        exact = stock_caller(run, "float32").follow(run.outputs.tokens)
    dtype, sides = run.record.inputs.model.dtype, (baseline.following or baseline, run.outputs)
    first, second = (compare(exact, side, dtype).worst for side in sides)
    # A divergence grows as the square of the error.
    return Reference(first, second, (second.kl / first.kl) ** 0.5 if first.kl > 0 else None)
