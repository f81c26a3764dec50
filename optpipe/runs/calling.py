"""Calling a pipeline repeatably, and keeping what it makes."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from optpipe.errors import InputError
from optpipe.runs import benchmark
from optpipe.runs.identity import denoiser_of
from optpipe.runs.inputs import Inputs, parameters
from optpipe.runs.labels import class_names
from optpipe.runs.record import Outputs
from optpipe.runtime.journal import Journal


class Caller:
    """Makes the same call of a pipeline, any number of times."""

    def __init__(self, pipe: Any, inputs: Inputs) -> None:
        self.pipe = pipe
        self.inputs = inputs
        self.device: torch.device = denoiser_of(pipe).device
        self._arguments = inputs.call_arguments(pipe)
        self._takes_generator = "generator" in parameters(pipe)

    def time(self) -> float:
        """The seconds that a call takes, up to its PIL images."""
        return self._call("pil")[1]

    def record(self) -> tuple[Outputs, float]:
        """The outputs of a call, and its seconds."""
        with _tapped_latents(self.pipe) as tapped:
            result, seconds = self._call("np")
        images = getattr(result, "images", None)
        batch = self.inputs.batch
        if not isinstance(images, np.ndarray) or images.ndim != 4 or len(images) != batch:
            raise InputError(
                f"{type(self.pipe).__name__} did not return {batch} images, so `optpipe run` "
                "cannot save it. Use optpipe.optimize() from Python."
            )
        latents = torch.cat(tapped).cpu().numpy() if sum(map(len, tapped)) == batch else None
        return Outputs(images.transpose(0, 3, 1, 2).astype(np.float32), latents), seconds

    def outputs_to_judge(self, optimized: Outputs | None) -> Outputs:
        return self.record()[0]

    def figures(self, median: float, repeats: int) -> dict[str, Any]:
        return {}

    def compiled(self) -> AbstractContextManager[None]:
        return benchmark.compiled(self.pipe, self.device)

    def texts(self, outputs: Outputs) -> None:
        return None

    def notes(self, outputs: Outputs) -> Iterator[str]:
        if named := set(class_names(self.pipe).values()):
            for label in sorted(set(self.inputs.labels or ()) - named):
                yield f"Label {label} is not one of the {len(named)} classes that this model names."

    def _call(self, output_type: str) -> tuple[Any, float]:
        arguments = {**self._arguments, "output_type": output_type}
        # DiTPipeline does not hand its generator to schedulers that draw noise.
        torch.manual_seed(self.inputs.seed)
        if self._takes_generator:
            arguments["generator"] = torch.Generator().manual_seed(self.inputs.seed)
        self._synchronize()
        start = time.perf_counter()
        with np.errstate(invalid="ignore"):  # NaN outputs get a warning of their own.
            result = self.pipe(**arguments)
        self._synchronize()
        return result, time.perf_counter() - start

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


@contextmanager
def _tapped_latents(pipe: Any) -> Iterator[list[torch.Tensor]]:
    """Catch the latents on their way into the VAE: DiTPipeline has no way to return them."""
    tapped: list[torch.Tensor] = []
    vae = getattr(pipe, "vae", None)
    if vae is None:
        yield tapped
        return
    decode = vae.decode
    scale, shift = vae.config.get("scaling_factor") or 1, vae.config.get("shift_factor") or 0

    def tap(latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        tapped.append((latents.detach().float() - shift) * scale)
        return decode(latents, *args, **kwargs)

    journal = Journal()
    journal.set(vae, "decode", tap)
    try:
        yield tapped
    finally:
        journal.undo()
