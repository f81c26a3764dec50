"""Judging a saved run by loading its model again, and feeding it the baseline's tokens."""

import gc
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import torch

from optpipe import settings
from optpipe.engine import optimize
from optpipe.errors import InputError, first_line
from optpipe.loading.language import load_tokenizer
from optpipe.loading.sources import find
from optpipe.runs import Progress
from optpipe.runs.baseline import check_unchanged, setup_of, without_tf32
from optpipe.runs.execute import load_identified
from optpipe.runs.kind import Judgement, Reference
from optpipe.runs.record import Record, Run
from optpipe.runs.text.calling import TOP_K, TextCaller
from optpipe.runs.text.metrics import TextAgreement, compare, first_difference, is_near_top
from optpipe.runs.text.outputs import TextOutputs


def judge(run: Run, other: Run | None, with_float32: bool, progress: Progress) -> Judgement:
    dtype, caller = run.record.inputs.model.dtype, stock_caller(run)
    if other is None:
        progress("Generating the stock baseline")
    baseline = other.outputs if other else caller.record()[0]
    fed, shares = run.outputs, [1.0] * run.record.inputs.batch
    if not np.array_equal(baseline.tokens, run.outputs.tokens):
        sides = filter(None, (run, other))
        shares = np.min([_shares_stock_allows(side, caller) for side in sides], axis=0).tolist()
        _optimize_as(run, caller, progress)
        fed = _feed(run, caller, baseline)
    judgement = Judgement(
        compare(baseline, run.outputs, dtype, fed).with_top1_at_most(shares),
        baseline_texts=caller.texts(baseline),
        device=str(caller.device),
        notes=baseline.notes(),
    )
    if with_float32:
        del caller
        progress("Feeding stock in float32 the baseline's tokens")
        try:
            judgement.reference = _reference(run, baseline, fed)
        except (InputError, torch.OutOfMemoryError) as error:  # The verdict does not need it.
            judgement.notes.append(f"There is no float32 reference: {first_line(error)}")
    return judgement


def stock_caller(run: Run, dtype: str | None = None) -> TextCaller:
    request, profile = setup_of(run)
    inputs = run.record.inputs
    tokenizer = load_tokenizer(find(inputs.model.source))
    gc.collect()  # Two copies of the model may not fit.
    model, identity = load_identified(replace(request, dtype=dtype or request.dtype), profile)
    if dtype is None:
        check_unchanged(run, list(inputs.model.differences(identity)))
    return TextCaller(model, inputs, tokenizer)


def feeder(
    run: Run, rows: Iterable[Run], progress: Progress
) -> Callable[[TextOutputs, Run], TextAgreement]:
    """Loads and optimizes once, and then compares any of `rows` with its baseline.

    `rows` holds the baseline's too, if that is a saved run.
    """
    caller, shares = stock_caller(run), dict[int | None, float]()
    for row in rows:
        number = row.record.first_row
        shares[number] = min(shares.get(number, 1.0), *_shares_stock_allows(row, caller))
    _optimize_as(run, caller, progress)

    def compare_fed(baseline: TextOutputs, row: Run) -> TextAgreement:
        caller.use(row.record.inputs)
        fed = _feed(row, caller, baseline)
        agreement = compare(baseline, row.outputs, run.record.inputs.model.dtype, fed)
        return agreement.with_top1_at_most([shares[row.record.first_row]])

    return compare_fed


def _shares_stock_allows(run: Run, stock: TextCaller) -> list[float]:
    """Of each row's tokens, the share that stock could choose; 1 if all its logits are kept."""
    inputs, outputs = run.record.inputs, run.outputs
    choices, shares = 1 if outputs.greedy else TOP_K, [1.0] * inputs.batch
    for row, prompt in enumerate(inputs.prompt_tokens):
        if len(tokens := outputs.row(row)) > outputs.kept_steps:
            logits = stock.read(prompt, tokens)
            shares[row] = float(is_near_top(logits, tokens, inputs.model.dtype, choices).mean())
    return shares


def _switched_as(record: Record) -> AbstractContextManager[None]:
    toggles = record.toggles
    return settings.switched(toggles.get("optimize", True), toggles.get("triton", True))


def _optimize_as(run: Run, caller: TextCaller, progress: Progress) -> None:
    progress(f"Feeding {run.record.profile_name} the baseline's tokens")
    with _switched_as(run.record):
        optimize(caller.pipe, setup_of(run)[1], keep_originals=False)


def _feed(run: Run, caller: TextCaller, baseline: TextOutputs) -> TextOutputs:
    """The run's logits on the baseline's tokens: as saved until the two part, and then afresh."""
    record, saved = run.record, run.outputs
    with _switched_as(record):
        fed = caller.follow(baseline.tokens)
    for row in range(record.inputs.batch):
        parted = first_difference(baseline, saved, row)
        shared = len(saved.row(row)) if parted is None else parted + 1
        steps = min(shared, saved.kept_steps, fed.kept_steps)
        fed.logits[row, :steps] = saved.logits[row, :steps]
    return fed


def _reference(run: Run, baseline: TextOutputs, fed: TextOutputs) -> Reference:
    with without_tf32():
        exact = stock_caller(run, "float32").follow(baseline.tokens)
    dtype = run.record.inputs.model.dtype
    first, second = (compare(exact, side, dtype).worst for side in (baseline, fed))
    # A divergence grows as the square of the error.
    return Reference(first, second, (second.kl / first.kl) ** 0.5 if first.kl > 0 else None)
