"""Holding each part of a call's result to the command line's verdict for its kind."""

import math
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from optpipe.comparison import logits, values
from optpipe.comparison.calling import Caller, Recording
from optpipe.comparison.outputs import Leaf, Opaque, is_empty
from optpipe.comparison.result import Error
from optpipe.errors import abridge
from optpipe.profile import Profile
from optpipe.runs.media import metrics, picture, rounding
from optpipe.runs.record import Outputs, Trace
from optpipe.runs.text import metrics as text_metrics
from optpipe.runs.text.outputs import TextOutputs

_EIGHT_BITS = 2**-9
"""What rounding to whole levels does to a picture, as a share of its values."""
_SHORTEST_ROW = 16
"""A few values may all be near zero, where a relative error says nothing."""
_MAX_VECTOR_ERROR, _MAX_LOSSY_VECTOR_ERROR, _VECTOR_OVER_ROW = 0.75, 1.25, 25
"""Zeros score 1, and unrelated values 1.4. The worst position of Whisper's encoder scores 0.32 in
bfloat16, and with int8 0.84, which is 18 times its row's error."""
_MOST_COLUMNS = 128
"""A record may have a box and a score for each class. A wider one is of a single quantity."""
_EXCERPT = 20


@dataclass
class Verdict:
    errors: list[Error] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pictures: dict[str, tuple[list[picture.Pair], int]] = field(default_factory=dict)
    """By path: the worst rows, and how many rows there are."""
    identical: bool = True

    def fail(self, *failures: str) -> None:
        self.failures += failures
        self.identical &= not failures


def why_incomparable(stock: Recording) -> list[str]:
    found = []
    for path, leaf in stock.leaves.items():
        if isinstance(leaf, Opaque):
            found.append(f"{path} is {leaf.description}: return the arrays or text that it holds")
        elif isinstance(leaf, np.ndarray) and not np.isfinite(_unmasked(leaf, leaf)).all():
            found.append(f"{path} holds NaN or infinity in stock too")
    if all(map(is_empty, stock.leaves.values())):
        found.append("the call returns nothing to compare: return the pipeline's outputs")
    return found


class Judge:
    """With `replays`, `caller` must be stock: it follows the judged side's steps and tokens."""

    def __init__(self, caller: Caller, profile: Profile, replays: bool) -> None:
        self._caller, self._profile, self._replays = caller, profile, replays

    def __call__(self, stock: Recording, judged: Recording) -> Verdict:
        verdict = Verdict()
        if self._replays and judged.generations:
            stock = self._judge_generations(stock, judged, verdict)
        if stock.generations:
            stock, judged = logits.with_the_same_cut(stock, judged)
        settled = self._judge_returned_logits(stock, judged, verdict)
        if stock.leaves.keys() != judged.leaves.keys():
            unshared = abridge(sorted(stock.leaves.keys() ^ judged.leaves.keys()))
            verdict.fail(f"only one side has {unshared}")
        for path in (
            path for path in stock.leaves if path in judged.leaves and path not in settled
        ):
            first, second = sides = stock.leaves[path], judged.leaves[path]
            if _form(first) != _form(second):
                verdict.fail("{} is {} against {}".format(path, *map(_form, sides)))
            elif not is_empty(first) and _is_continuous(first):
                self._judge_values(path, stock, judged, verdict)
            else:
                _judge_exactly(path, first, second, verdict)
        return verdict

    def _judge_generations(
        self, stock: Recording, judged: Recording, verdict: Verdict
    ) -> Recording:
        """It returns what stock makes of the judged side's tokens."""
        if _tokens(stock) != _tokens(judged):
            stock, verdict.identical = self._caller.record(tokens=judged.generations), False
            verdict.notes.append(
                "The tokens part from stock's. Stock was fed the same ones, and the logits decide."
            )
        if _tokens(stock) != _tokens(judged):
            verdict.fail("generate stops at another token than in stock")
        else:
            self._judge_logits("logits", stock.generations, judged.generations, verdict)
        return stock

    def _judge_returned_logits(
        self, stock: Recording, judged: Recording, verdict: Verdict
    ) -> list[str]:
        """By the limits that a profile states for them. It returns the paths that need no other."""
        tolerance = self._profile.tolerance
        if not tolerance.limits_logits:
            return []
        if paths := logits.logit_paths(stock, judged, self._caller.vocabularies):
            texts = logits.as_texts(stock, paths), logits.as_texts(judged, paths)
            self._judge_logits(abridge(paths, 1), *texts, verdict)
        elif not judged.generations:
            verdict.notes.append(
                "max_kl and min_top1 judged nothing: the call returns no logits, and has no greedy "
                "search or sampling."
            )
        has_other_limit = (
            self._profile.is_judged_by_step or tolerance.max_relative_error is not None
        )
        return [] if has_other_limit else paths

    def _judge_logits(
        self, name: str, stock: list[TextOutputs], judged: list[TextOutputs], verdict: Verdict
    ) -> None:
        dtype = self._caller.dtype
        limits = self._profile.tolerance.for_logits(dtype)
        pairs = zip(stock, judged, strict=True)
        agreement, *others = (text_metrics.compare(*pair, dtype) for pair in pairs)
        for other in others:
            agreement = agreement.joined(other, first_row=0)
        verdict.errors.append(Error(name, "KL", agreement.worst.kl, limits.max_kl))
        verdict.errors.append(Error(name, "top-1", agreement.worst.top1, limits.min_top1))
        verdict.fail(*agreement.failures(limits))
        verdict.notes += agreement.notes(limits)
        verdict.identical &= agreement.identical

    def _judge_values(self, path: str, stock: Recording, judged: Recording, found: Verdict) -> None:
        part = _Part(self._caller, path, stock)
        limits = self._profile.tolerance.for_dtype(part.dtype)
        limits = limits if part.is_picture else replace(limits, min_psnr=None)
        baseline, outputs = part.of(stock), part.of(judged)
        if self._replays and self._caller.is_sampler:
            by_step = self._profile.is_judged_by_step and judged.device.type == stock.device.type
            baseline = rounding.baseline_for(part, baseline, outputs, limits, by_step, part.grain)
        agreement = metrics.compare(baseline, outputs, with_ssim=False)
        worst, name = agreement.worst, "latent error" if part.is_picture else "relative error"
        if part.is_picture:
            found.errors.append(Error(path, "PSNR", worst.psnr, limits.min_psnr))
            pairs = picture.worst_pairs(baseline, outputs, agreement, lambda row: path)
            found.pictures[path] = pairs, agreement.count
        if worst.latent_error is not None:
            found.errors.append(Error(path, name, worst.latent_error, limits.max_relative_error))
        for step in ("denoiser", "scheduler", "VAE") if worst.steps else ():
            nudges = getattr(worst.steps, step.lower())
            found.errors.append(Error(path, f"{step}, in nudges", nudges, metrics.MAX_STEP_ERROR))
        found.fail(*(f"{path}: {failure}" for failure in agreement.failures(limits, name)))
        found.notes += agreement.notes(limits)
        found.identical &= agreement.identical
        if not (agreement.finite and (part.has_vectors or part.has_columns)):
            return
        vectors = part.vectors(stock), part.vectors(judged)
        if part.has_vectors:  # A long row's error hides one position that is wholly wrong.
            error = values.worst_vector_error(*vectors)
            _judge_worst(path, "position", error, self._position_limit(), found)
        # Large values, such as a box's pixels, hide small ones, such as a score.
        if part.has_columns and (of_row := limits.max_relative_error) is not None:
            limit = max(of_row, min(_VECTOR_OVER_ROW * of_row, _MAX_VECTOR_ERROR))
            _judge_worst(path, "column", values.worst_column_error(*vectors), limit, found)

    def _position_limit(self) -> float:
        if self._profile.is_judged_by_step:
            return _MAX_VECTOR_ERROR
        stated = self._profile.tolerance.max_relative_error or 0
        return max(_MAX_LOSSY_VECTOR_ERROR, _VECTOR_OVER_ROW * stated)


class _Part:
    """One array of the result, as the outputs of a run. Stock's array decides what it is."""

    def __init__(self, caller: Caller, path: str, stock: Recording) -> None:
        self.pipe, self.dtype, self.device = caller.pipe, caller.dtype, stock.device
        self._caller, self._path, self._tokens = caller, path, stock.generations
        self._stock = cast(np.ndarray, stock.leaves[path])
        is_whole_numbers = self._stock.dtype.kind != "f"
        levels = (0, np.iinfo(self._stock.dtype).max) if is_whole_numbers else None
        if caller.is_sampler and not levels:
            levels = values.eight_bit_range(self._stock)
        self.grain = _EIGHT_BITS if levels else 0.0
        may_be_picture = levels or (
            caller.is_sampler and self._stock.min() >= 0 and self._stock.max() <= 1
        )
        self._channels = _channel_axis(self._stock) if may_be_picture else None
        self.is_picture = self._channels is not None
        self._black, self._white = levels or (0, 1)
        if self.is_picture and not caller.is_sampler:  # A sampler's latents show its damage.
            self._white = values.white_level(self._stock)
        shape = self._stock.shape
        is_long = len(shape) > 2 and shape[-1] >= _SHORTEST_ROW
        is_table = math.prod(shape[:-1]) >= _SHORTEST_ROW and 1 < shape[-1] <= _MOST_COLUMNS
        # A sampler may amplify rounding in one place, and its steps are judged instead.
        is_plain = not (self.is_picture or caller.is_sampler)
        self.has_vectors, self.has_columns = is_plain and is_long, is_plain and is_table

    @cached_property
    def _fills(self) -> np.ndarray:
        """Never asked of a picture, where it would take several copies of a clip."""
        return values.fills_in(_unmasked(self._stock, self._stock))

    def vectors(self, recording: Recording) -> np.ndarray:
        array: Any = recording.leaves[self._path]
        array = np.where(self._fills, 0, _unmasked(array, self._stock))
        return array.reshape(len(array), -1, array.shape[-1])

    def record(self, followed: Trace | None = None) -> tuple[Outputs, float]:
        return self.of(self._caller.record(followed, self._tokens)), 0.0

    def of(self, recording: Recording) -> Outputs:
        array: Any = recording.leaves[self._path]
        if self._channels is None:
            is_batch = array.ndim > 1 and array[0].size >= _SHORTEST_ROW
            rows = _unmasked(array, self._stock).reshape(len(array) if is_batch else 1, -1)
            rows = rows.astype(np.result_type(rows, np.float32))
            if self._fills.any():  # They would hide any error in the rest, so that is judged too.
                rows = np.concatenate([rows, np.where(self._fills.reshape(rows.shape), 0, rows)])
            return Outputs(rows[:, None, None, None], rows, recording.trace)
        pixels = np.moveaxis(array, self._channels, -3).astype(np.float32)
        pixels -= self._black
        pixels /= self._white - self._black
        frames = pixels.reshape(len(pixels) if pixels.ndim > 3 else 1, -1, *pixels.shape[-3:])
        latents = recording.latents
        has_latents = latents is not None and len(latents) == len(frames)
        return Outputs(frames, latents if has_latents else None, recording.trace)


def _channel_axis(array: np.ndarray) -> int | None:
    """Of an image, a batch or a clip of them, or a batch of clips."""
    if not 3 <= array.ndim <= 5 or array.dtype.kind == "i":
        return None
    return next((axis for axis in (-1, -3) if array.shape[axis] in (3, 4)), None) or (
        -1 if array.shape[-1] == 1 and array.dtype == np.uint8 else None
    )


def _is_continuous(leaf: Leaf | Opaque) -> bool:
    """Floats, 8-bit pictures or 16-bit sound. Other integers are tokens, classes or counts."""
    if not isinstance(leaf, np.ndarray):
        return False
    is_picture = leaf.dtype == np.uint8 and _channel_axis(leaf) is not None
    return leaf.dtype.kind == "f" or values.is_sound(leaf) or is_picture


def _unmasked(array: np.ndarray, stock: np.ndarray) -> np.ndarray:
    """Minus infinity on both sides is a score that was ruled out."""
    return np.where((array == -np.inf) & (stock == -np.inf), 0, array)


def _judge_worst(path: str, unit: str, error: float, limit: float, verdict: Verdict) -> None:
    verdict.errors.append(Error(path, f"worst {unit}", error, limit))
    if error > limit:
        verdict.fail(f"{path}: one {unit}'s relative error {error:.3g} is above {limit:g}")


def _judge_exactly(path: str, first: Any, second: Any, verdict: Verdict) -> None:
    if isinstance(first, np.ndarray):
        differing = int(np.count_nonzero(first != second))
        how = f"differs in {differing:,} of {first.size:,} values"
    else:
        shared = len(os.path.commonprefix([first, second]))  # noqa: RUF071
        differing = max(len(first), len(second)) - shared
        excerpts = (text[max(0, shared - _EXCERPT) : shared + _EXCERPT] for text in (first, second))
        how = "has {!r} against {!r}".format(*excerpts)
        if isinstance(first, bytes):
            how = "has other bytes, as after mere rounding: return the values, not their encoding"
    verdict.errors.append(Error(path, "differences", differing, 0))
    verdict.fail(*[f"{path} {how}"] * bool(differing))


def _form(leaf: Leaf | Opaque) -> str:
    return f"{leaf.dtype} {leaf.shape}" if isinstance(leaf, np.ndarray) else type(leaf).__name__


def _tokens(recording: Recording) -> list[Any]:
    return [outputs.tokens.tolist() for outputs in recording.generations]
