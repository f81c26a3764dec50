"""Images, as a kind of run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from optpipe.atomic import write_atomically
from optpipe.loading.sources import find
from optpipe.profile import Tolerance
from optpipe.runs import Progress, Stream, files, picture
from optpipe.runs.arguments import split_arguments
from optpipe.runs.inputs import PER_PROMPT, Inputs, parameters
from optpipe.runs.kind import AnyCaller, Judgement, Kind, Load, Reference
from optpipe.runs.metrics import Distance, compare
from optpipe.runs.record import RANDOM_WEIGHTS, Outputs, Record, Run
from optpipe.runs.request import Request
from optpipe.runs.resolve import resolve_arguments, resolve_inputs


class Images(Kind):
    name = "images"
    noun = "image"
    maker = "an image pipeline"
    flags = ("steps", "labels", "guidance", "size", "heads", "vae", "arguments", "loras")
    longest_prompt = 10_000
    inputs_class = Inputs
    random_warning = RANDOM_WEIGHTS

    def tolerance(self, stated: Tolerance, dtype: str) -> Tolerance:
        return stated.for_dtype(dtype)

    def prepare(
        self, request: Request, source: str, load: Load, stream: Stream | None
    ) -> AnyCaller:
        from optpipe.runs.calling import Caller

        if request.arguments:
            _check_arguments_early(request, source)
        pipe, model = load()
        # None shows the bar on a terminal only.
        pipe.set_progress_bar_config(disable=request.benchmark or None, leave=False)
        return Caller(pipe, resolve_inputs(request, pipe, model))

    def row_files(self, record: Record, outputs: Outputs) -> Iterator[tuple[str, bytes]]:
        inputs: Inputs = record.inputs
        warning = RANDOM_WEIGHTS if inputs.model.random_weights else ""
        for row, image in enumerate(outputs.images):
            content = files.png_bytes(
                files.to_picture(image),
                Software="optpipe",
                Title=inputs.caption(row),
                Source=inputs.model.source,
                Warning=warning,
            )
            yield ".png", content

    def check_record(self, record: Record) -> None:
        inputs = record.inputs
        for name in ("labels", "label_names", "prompts"):
            if (rows := getattr(inputs, name)) is not None and len(rows) != inputs.batch:
                raise ValueError(f"inputs.{name} does not fit a batch of {inputs.batch}")
        if isinstance(inputs.size, list) and len(inputs.size) != 2:
            raise ValueError("inputs.size is not a width and a height")
        if type(inputs.images_per_prompt) is not int or inputs.images_per_prompt < 1:
            raise ValueError(f"inputs.arguments.{PER_PROMPT} is not a count")
        if record.tolerance.min_psnr is None or record.tolerance.max_relative_error is None:
            raise ValueError("its tolerance is incomplete")

    def read_outputs(self, arrays: dict[str, np.ndarray], inputs: Inputs) -> Outputs:
        if "images" not in arrays or arrays["images"].ndim != 4:
            raise ValueError("it has no NCHW `images`")
        outputs = Outputs(arrays["images"], arrays.get("latents"))
        for name, array in outputs.arrays().items():
            if array.dtype != np.float32 or array.shape[:1] != (inputs.batch,) or array.size == 0:
                raise ValueError(f"`{name}` is not float32 with {inputs.batch} rows")
        return outputs

    def agreement(self, stock: Outputs, side: Outputs, dtype: str) -> tuple[Any, dict[str, Any]]:
        found = compare(stock, side)
        return found, {"psnr": found.worst.psnr, "latent_error": found.worst.latent_error}

    def judge(
        self, run: Run, other: Run | None, with_float32: bool, out: Path | None, progress: Progress
    ) -> Judgement:
        path = picture.checked_path(out) if out else run.folder / picture.FILE_NAME
        inputs, fresh = run.record.inputs, None
        if other is None or with_float32:
            progress(f"Loading {inputs.model.source}")
            from optpipe.runs.baseline import recompute

            fresh = recompute(run, with_float32, progress)
        baseline: Any = other.outputs if other else fresh and fresh.stock
        agreement = compare(baseline, run.outputs)
        judgement = Judgement(agreement, device=fresh.device if fresh else None)
        if fresh and fresh.float32:
            judgement.reference = _reference(fresh.float32, baseline, run.outputs)
        try:
            write_atomically(path, picture.draw(baseline, run.outputs, agreement, inputs))
            judgement.picture = path
        except OSError as error:  # The verdict on a read-only run is still worth having.
            judgement.notes = [f"Cannot write {path}: {error.strerror}. Choose a place with --out."]
        return judgement


def _check_arguments_early(request: Request, source: str) -> None:
    """A typing mistake should not cost a download."""
    from optpipe.loading.skeleton import pipeline_class
    from optpipe.loading.tasks import class_for

    if stock := pipeline_class(find(source)):
        called = class_for(stock, split_arguments(request.arguments))
        resolve_arguments(request, parameters(called), called.__name__)


def _reference(float32: Outputs, baseline: Outputs, optimized: Outputs) -> Reference:
    """The ratio is of latent errors, or else of RMS pixel errors."""

    def size(distance: Distance) -> float:
        if distance.latent_error is None:
            return float(10 ** (-distance.psnr / 20))
        return distance.latent_error

    first, second = compare(float32, baseline).worst, compare(float32, optimized).worst
    return Reference(first, second, size(second) / size(first) if size(first) > 0 else None)
