"""Calling a pipeline repeatably, and keeping what it makes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from optpipe.errors import USE_COMPARE, InputError
from optpipe.loading.seeded_prompts import lacks_text_encoder, seeded_prompt
from optpipe.measure import timing
from optpipe.runs import all_ranks, spool
from optpipe.runs.arguments import PROMPT
from optpipe.runs.media import products
from optpipe.runs.media.inputs import PER_PROMPT, Inputs, Item, parameters
from optpipe.runs.media.labels import class_names
from optpipe.runs.media.noise import global_random_state, scheduler_seeded
from optpipe.runs.media.refusals import refusals_explained
from optpipe.runs.media.stepping import StepRecorder
from optpipe.runs.record import Outputs, Trace
from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import capturing_at_once, each_warning_once
from optpipe.runtime.placement import execution_device
from optpipe.runtime.target import denoiser_of, denoisers_in

_ENCODER_ARGUMENTS = ("max_sequence_length", "clip_skip")


class Caller:
    """Makes the same call of a pipeline, any number of times, until it is given another."""

    in_step = False

    def __init__(self, pipe: Any, inputs: Inputs) -> None:
        self.pipe = pipe
        self.device: torch.device = execution_device(denoiser_of(pipe))
        self._is_seeded = bool(inputs.prompts) and lacks_text_encoder(pipe)
        self._takes_generator = "generator" in parameters(pipe)
        self._seeds_scheduler = False
        self._why_alone = ""
        self._warned: dict[str, float] = {}
        self.use(inputs)

    @property
    def dtype(self) -> str:
        return self.inputs.model.dtype

    def use(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self._arguments = inputs.call_arguments(self.pipe)
        if self._is_seeded:
            self._arguments = _with_embeddings(self.pipe, self._arguments)

    def time(self) -> float:
        """The seconds that a call takes, up to its PIL images, or to a video's array."""
        form = "np" if self.inputs.fps else "pil"
        return sum(self._keeping_rows_apart(lambda caller, rows: caller._call(form)[1]))

    def record(self, followed: Trace | None = None) -> tuple[Outputs, float]:
        """The outputs of a call, and its seconds. It may follow the steps of another."""

        def record(caller: Caller, rows: slice) -> tuple[Outputs, float]:
            return caller._record(followed and followed.rows(rows))

        parts, seconds = zip(*self._keeping_rows_apart(record), strict=True)
        return Outputs.stacked(parts), sum(seconds)

    def _keeping_rows_apart(self, call: Callable[["Caller", slice], Item]) -> list[Item]:
        """One call if that gives each row its own noise, and otherwise a call for each row.

        A call shows that it did not by moving the global generator, and is then made again.
        """
        inputs = self.inputs
        if not inputs.seeds or inputs.batch == 1:
            return [call(self, slice(None))]
        if inputs.files:
            self._why_alone = "a batch would share the noise that encodes an input image"
        while not self._why_alone:
            torch.manual_seed(inputs.seed)
            untouched, result = global_random_state(self.device), call(self, slice(None))
            moved = global_random_state(self.device) != untouched
            if not (all_ranks.as_first_finds(moved) if self.in_step else moved):
                return [result]
            if self._seeds_scheduler or not hasattr(self.pipe, "scheduler"):
                self._why_alone = "this pipeline or its scheduler draws a batch's noise at once"
            self._seeds_scheduler = True
        rows = range(inputs.batch)
        return [call(Caller(self.pipe, inputs.only(row)), slice(row, row + 1)) for row in rows]

    def _record(self, followed: Trace | None) -> tuple[Outputs, float]:
        steps = StepRecorder(self.inputs.batch, followed)
        with recording_latents(self.pipe) as recorded, steps.watching(self.pipe):
            result, seconds = self._call("np")
        batch = self.inputs.batch
        latents = torch.cat(recorded).cpu().numpy() if sum(map(len, recorded)) == batch else None
        return Outputs(self._frames_of(result), latents, steps.trace()), seconds

    def _frames_of(self, result: Any) -> np.ndarray:
        rows = products.rows_of(type(self.pipe), result)
        if len(rows) != self.inputs.batch or rows[0].ndim != (4 if self.inputs.fps else 3):
            raise InputError(
                f"{type(self.pipe).__name__} did not return one output for each of the "
                f"{self.inputs.batch} in --batch, so `optpipe run` cannot save it. "
                f"{USE_COMPARE}"
            )
        clips = [np.moveaxis(row if row.ndim == 4 else row[None], -1, 1) for row in rows]
        return spool.stack(clips, np.float32)

    def outputs_to_judge(self, optimized: Outputs | None) -> Outputs:
        return self.record()[0]

    def figures(self, median: float, repeats: int) -> dict[str, Any]:
        return {}

    def compiled(self) -> AbstractContextManager[None]:
        denoisers = denoisers_in(self.pipe).values()
        return timing.compiled(denoisers, getattr(self.pipe, "vae", None), self.device)

    def texts(self, outputs: Outputs) -> None:
        return None

    def notes(self, outputs: Outputs) -> Iterator[str]:
        if self._why_alone:
            yield f"Rows were generated one at a time, since {self._why_alone}."
        if self._is_seeded and not self.inputs.model.random_weights:
            yield "This pipeline has no text encoder, so each prompt only seeds an embedding."
        if "audio" in products.result_fields(type(self.pipe)):
            yield "This pipeline also makes sound, which a run neither saves nor judges."
        if products.makes_layers(type(self.pipe)):
            yield "Each picture holds its layers, one below another."
        _, frames, _, height, width = outputs.frames.shape
        if self.inputs.frames not in (None, frames):
            yield f"The pipeline rounded --frames {self.inputs.frames} to {frames}."
        if isinstance(video := self._arguments.get("video"), list) and len(video) != frames:
            yield f"The pipeline made {frames} frames from the video's {len(video)}."
        if self.inputs.size not in (None, [width, height], width if width == height else None):
            yield f"The pipeline made images of {width}x{height}, not of the --size given."
        binning = parameters(self.pipe).get("use_resolution_binning")
        if self.inputs.size and binning and self._arguments.get(binning.name, binning.default):
            yield (
                "This pipeline generates at its nearest trained size, and resizes to --size. "
                "`--arg use_resolution_binning=false` turns that off."
            )
        if named := set(class_names(self.pipe).values()):
            for label in sorted(set(self.inputs.labels or ()) - named):
                yield f"Label {label} is not one of the {len(named)} classes that this model names."

    def _call(self, output_type: str) -> tuple[Any, float]:
        # Pipelines add to the mappings that they are given.
        arguments = {k: v.copy() if isinstance(v, dict) else v for k, v in self._arguments.items()}
        arguments["output_type"] = output_type
        # DiTPipeline does not hand its generator to schedulers that draw noise.
        torch.manual_seed(self.inputs.seed)
        seeds = self.inputs.seeds or [self.inputs.seed]
        if self._takes_generator:
            generators = [torch.Generator().manual_seed(seed) for seed in seeds]
            arguments["generator"] = generators if len(seeds) > 1 else generators[0]
        by_row = self._seeds_scheduler and len(seeds) > 1
        start = timing.now(self.device)
        with (
            np.errstate(invalid="ignore"),  # NaN outputs get a warning of their own.
            refusals_explained(self.pipe, arguments),
            capturing_at_once(),
            each_warning_once(logging.getLogger("diffusers").handlers, self._warned),
            scheduler_seeded(self.pipe.scheduler, seeds) if by_row else nullcontext(),
        ):
            result = self.pipe(**arguments)
        return result, timing.now(self.device) - start


def _with_embeddings(pipe: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Some pipelines do not repeat embeddings for each image, so every row gets its own."""
    rest = dict(arguments)
    each = rest.pop(PER_PROMPT, None) or 1
    prompts, negatives = (
        [text for text in rest.pop(name, None) or () for _ in range(each)]
        for name in ("prompt", "negative_prompt")
    )
    if unread := [name for name in rest if PROMPT.fullmatch(name) or name in _ENCODER_ARGUMENTS]:
        raise InputError(f"--arg {unread[0]} is for a text encoder, and this pipeline has none.")
    return rest | seeded_prompt(pipe, prompts, negatives)


@contextmanager
def recording_latents(pipe: Any) -> Iterator[list[torch.Tensor]]:
    """Catch the latents on their way into the VAE: DiTPipeline has no way to return them."""
    recorded: list[torch.Tensor] = []
    vae = getattr(pipe, "vae", None)
    if vae is None:
        yield recorded
        return
    decode = vae.decode
    scale, shift = vae.config.get("scaling_factor") or 1, vae.config.get("shift_factor") or 0

    def recorder(latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        recorded.append((latents.detach().float() - shift) * scale)
        return decode(latents, *args, **kwargs)

    with Journal() as journal:
        journal.set(vae, "decode", recorder)
        yield recorded
