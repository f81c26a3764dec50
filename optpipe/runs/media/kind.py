"""Images and videos, as kinds of run. They differ only in their files."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from optpipe.errors import InputError
from optpipe.loading import resolve
from optpipe.paths import shareable
from optpipe.profile import Profile, Tolerance
from optpipe.runs import Progress, Stream, files
from optpipe.runs.arguments import PROMPT
from optpipe.runs.batch.file import Row
from optpipe.runs.kind import (
    OUTPUTS_FILE,
    AnyCaller,
    Judgement,
    Kind,
    Load,
    Read,
    Reference,
    RowCheck,
    Stock,
)
from optpipe.runs.media import labels, mp4, picture, products
from optpipe.runs.media.inputs import PER_PROMPT, Inputs, fill, parameters
from optpipe.runs.media.metrics import Distance, compare
from optpipe.runs.media.resolve import check_early, resolve_inputs
from optpipe.runs.record import RANDOM_WEIGHTS, VIDEO_VERSION, Outputs, Record, Run, Trace
from optpipe.runs.request import MAX_FPS, Request
from optpipe.runs.second import other_guidance, other_labels, other_prompts, with_other_seeds

STEPS_FILE = "steps.safetensors"
BAR_DELAY = 1
"""Seconds before a call shows its steps. A short one, whose timing it could spoil, draws none."""


class Images(Kind):
    name = "images"
    noun = "image"
    suffix = ".png"
    maker = "an image or video pipeline"
    flags = (
        *("steps", "labels", "guidance", "size", "frames", "fps"),
        *("heads", "vae", "transformer", "loras"),
    )
    longest_prompt = 10_000
    inputs_class = Inputs
    measures = ("psnr", "latent_error")
    random_warning = RANDOM_WEIGHTS

    def saved_as(self, request: Request, source: str) -> Kind:
        called = check_early(request, source)[0]
        if not (called and products.makes_video(called)) or request.frames == 1:
            return self
        mp4.check_available()
        return Videos()

    def tolerance(self, stated: Tolerance, dtype: str) -> Tolerance:
        return stated.for_dtype(dtype)

    def prepare(
        self, request: Request, source: str, load: Load, stream: Stream | None
    ) -> AnyCaller:
        from optpipe.runs.media.calling import Caller

        check_early(request, source)
        pipe, model = load()
        # None shows the bar on a terminal only. A callback would turn off what the steps share.
        pipe.set_progress_bar_config(disable=None, leave=False, delay=BAR_DELAY, unit="step")
        return Caller(pipe, resolve_inputs(request, pipe, model))

    def row_check(self, request: Request, profile: Profile) -> RowCheck:
        source = request.source(profile)
        stock, arguments = check_early(request, source)
        accepted = parameters(stock) if stock else {}
        _check_arguments_suit_rows(arguments)
        if stock is None or "class_labels" in accepted:
            on_cpu: dict[str, Any] = {"device": "cpu", "dtype": None, "layers": None}
            pipe = labels.without_weights(
                *resolve(source, profile=profile, **request.loading | on_cpu)
            )

            def check_label(row: Row) -> None:
                self.check_length(row.label)
                labels.label_id(pipe, row.label or "", "The label")

            return ("label", "seed"), check_label
        columns = tuple(name for name in ("prompt", "negative_prompt") if name in accepted)
        return (*columns, "seed"), lambda row: self.check_length(row.prompt, row.negative_prompt)

    def row_inputs(self, caller: Any, request: Request, rows: list[Row]) -> Inputs:
        ids = [labels.label_id(caller.pipe, row.label) for row in rows if row.label]
        default = (caller.inputs.arguments or {}).get("negative_prompt") or ""
        negatives = [row.negative_prompt for row in rows if row.negative_prompt is not None]
        return replace(
            caller.inputs,
            batch=len(rows),
            seed=rows[0].seed,
            seeds=[row.seed for row in rows],
            labels=ids or None,
            label_names=labels.label_names(caller.pipe, ids) or None,
            prompts=[row.prompt for row in rows if row.prompt] or None,
            negative_prompts=[text or default for text in negatives] or None,
        )

    def stock_caller(self, run: Run) -> AnyCaller:
        from optpipe.runs.baseline import stock_caller

        return stock_caller(run)

    def second_inputs(self, caller: Any, request: Request) -> Inputs:
        """The shapes stay, so that the call meets the same graphs and caches."""
        inputs, pipe = with_other_seeds(caller.inputs), caller.pipe
        if inputs.labels:
            ids = fill(other_labels(pipe, inputs.labels, inputs.seed), inputs.batch)
            inputs = replace(inputs, labels=ids, label_names=labels.label_names(pipe, ids))
        if inputs.prompts:
            each = inputs.images_per_prompt
            prompts = fill(other_prompts(inputs.prompts), inputs.batch // each)
            inputs = replace(inputs, prompts=[prompt for prompt in prompts for _ in range(each)])
        return replace(inputs, guidance=other_guidance(inputs.guidance))

    def baseline_for(self, stock: Any, run: Run, recorded: Outputs) -> Outputs:
        from optpipe.runs.media.rounding import baseline_for

        record = run.record
        # Another kind of device rounds in other places, and draws other noise.
        by_step = record.is_judged_by_step and record.device.startswith(stock.device.type)
        return baseline_for(stock, recorded, run.outputs, record.tolerance, by_step)

    def saved_baselines(self, other: Run, progress: Progress) -> Callable[[Run, Run], Outputs]:
        return lambda baseline, run: baseline.outputs

    def row_files(self, record: Record, outputs: Outputs) -> Iterator[bytes]:
        inputs: Inputs = record.inputs
        warning = RANDOM_WEIGHTS if inputs.model.random_weights else ""
        for row, image in enumerate(outputs.frames[:, 0]):
            yield files.png_bytes(
                files.with_alpha(image),
                Software="optpipe",
                Title=inputs.caption(row),
                Source=shareable(inputs.model.source),
                Warning=warning,
            )

    def is_whole(self, content: bytes, record: Record, row: int) -> bool:
        return b"IEND" in content

    def array_files(self, record: Record, outputs: Outputs) -> dict[str, dict[str, np.ndarray]]:
        trace = outputs.trace if record.is_judged_by_step else None
        arrays = outputs.arrays()
        arrays |= self._stored(arrays.pop("frames"))
        return {OUTPUTS_FILE: arrays} | ({STEPS_FILE: trace.arrays()} if trace else {})

    def _stored(self, frames: np.ndarray) -> dict[str, np.ndarray]:
        return {"images": frames[:, 0]}

    def _frames_in(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        if "images" not in arrays or arrays["images"].ndim != 4:
            raise ValueError("it has no NCHW `images`")
        return arrays["images"][:, None]

    def check_record(self, record: Record) -> None:
        inputs = record.inputs
        for name, rows in inputs.by_row().items():
            if rows is not None and len(rows) != inputs.batch:
                raise ValueError(f"inputs.{name} does not fit a batch of {inputs.batch}")
        if isinstance(inputs.size, list) and len(inputs.size) != 2:
            raise ValueError("inputs.size is not a width and a height")
        if type(inputs.images_per_prompt) is not int or inputs.images_per_prompt < 1:
            raise ValueError(f"inputs.arguments.{PER_PROMPT} is not a count")
        if record.tolerance.min_psnr is None or record.tolerance.max_relative_error is None:
            raise ValueError("its tolerance is incomplete")

    def read_outputs(self, read: Read, inputs: Inputs) -> Outputs:
        arrays = read(OUTPUTS_FILE) or {}
        outputs = Outputs(self._frames_in(arrays), arrays.get("latents"))
        for name, array in arrays.items():
            if array.dtype != np.float32 or array.shape[:1] != (inputs.batch,) or array.size == 0:
                raise ValueError(f"`{name}` is not float32 with {inputs.batch} rows")
        steps = read(STEPS_FILE)
        return outputs if steps is None else replace(outputs, trace=_trace(steps, inputs.batch))

    def agreement(self, stock: Outputs, side: Outputs, dtype: str) -> Any:
        return compare(stock, side)

    def judge(self, run: Run, other: Run | None, stock: Stock, with_float32: bool) -> Judgement:
        inputs, device, float32 = run.record.inputs, None, None
        baseline: Any = other and other.outputs
        if other is None or with_float32:
            from optpipe.runs.baseline import NoiseTape, in_float32

            caller, tape = stock.caller(inputs), NoiseTape()
            stock.progress("Generating the stock baseline")
            with tape if with_float32 else nullcontext():
                recorded, device = caller.record()[0], str(caller.device)
            baseline = baseline or self.baseline_for(caller, run, recorded)
            if with_float32:
                del caller
                stock.release()
                stock.progress("Generating the float32 reference")
                float32 = in_float32(run, tape)
        agreement = compare(baseline, run.outputs)
        reference = _reference(float32, baseline, run.outputs) if float32 else None
        pairs = picture.worst_pairs(baseline, run.outputs, agreement, inputs.caption)
        return Judgement(agreement, device, reference, pairs)


class Videos(Images):
    name = noun = "video"
    suffix = ".mp4"
    rows_batch = 1

    def format_version_for(self, inputs: Any) -> int:
        return VIDEO_VERSION

    def row_files(self, record: Record, outputs: Outputs) -> Iterator[bytes]:
        inputs = record.inputs
        warning = f" {RANDOM_WEIGHTS}" if inputs.model.random_weights else ""
        comment = f"Made by optpipe with {shareable(inputs.model.source)}.{warning}"
        for row, frames in enumerate(outputs.frames):
            pictures = map(files.to_picture, frames)
            yield mp4.encode(pictures, inputs.fps, title=inputs.caption(row), comment=comment)

    def is_whole(self, content: bytes, record: Record, row: int) -> bool:
        return mp4.is_whole(content)

    def check_record(self, record: Record) -> None:
        super().check_record(record)
        if not 1 <= (record.inputs.fps or 0) <= MAX_FPS:
            raise ValueError(f"inputs.fps is not from 1 to {MAX_FPS}")

    def _stored(self, frames: np.ndarray) -> dict[str, np.ndarray]:
        return {"frames": frames}

    def _frames_in(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        if "frames" not in arrays or arrays["frames"].ndim != 5:
            raise ValueError("it has no NTCHW `frames`")
        return arrays["frames"]


def _trace(arrays: dict[str, np.ndarray], rows: int) -> Trace:
    trace = Trace(**arrays)
    for name, array in trace.arrays().items():
        if array.ndim < 3 or array.shape[:2] != (rows, trace.outputs.shape[1]) or not array.size:
            raise ValueError(f"`{name}` of {STEPS_FILE} does not hold the steps of {rows} rows")
    return trace


def _check_arguments_suit_rows(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name == PER_PROMPT and value not in (None, 1):
            raise InputError(
                f"With --inputs a row is one image. Repeat rows, without --arg {name}."
            )
        if PROMPT.fullmatch(name) and isinstance(value, list):
            raise InputError(f"With --inputs, --arg {name} takes one text for all rows.")


def _reference(float32: Outputs, baseline: Outputs, optimized: Outputs) -> Reference:
    """The ratio is of latent errors, or else of RMS pixel errors."""

    def size(distance: Distance) -> float:
        if distance.latent_error is None:
            return float(10 ** (-distance.psnr / 20))
        return distance.latent_error

    first, second = compare(float32, baseline).worst, compare(float32, optimized).worst
    return Reference(first, second, size(second) / size(first) if size(first) > 0 else None)
