"""Making a saved run again with the stock pipeline, in its own dtype or in float32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from optpipe.errors import InputError, OptpipeError
from optpipe.profile import Profile, load_profile
from optpipe.runs import all_ranks
from optpipe.runs.arguments import spell_arguments
from optpipe.runs.execute import prepare
from optpipe.runs.kind import AnyCaller
from optpipe.runs.record import Outputs, Run
from optpipe.runs.request import Request


def in_float32(run: Run, tape: "NoiseTape") -> Outputs:
    """`tape` holds the noise of a call in the run's own dtype."""
    caller = stock_caller(run, "float32")
    tape.playing = True
    with tape, without_tf32():
        return caller.record()[0]


def stock_caller(run: Run, dtype: str | None = None) -> AnyCaller:
    """Makes the call of a run of images or videos again."""
    inputs = run.record.inputs
    request, profile = setup_of(run)
    request = replace(
        request,
        dtype=dtype or request.dtype,
        steps=inputs.steps,
        seed=inputs.seed,
        labels=tuple(map(str, inputs.labels or ())),
        prompts=tuple(inputs.prompts or ())[:: inputs.images_per_prompt],
        guidance=inputs.guidance,
        batch=inputs.batch,
        size=inputs.size,
        frames=inputs.frames,
        fps=inputs.fps,
        arguments=spell_arguments(inputs.arguments or {}),
    )
    caller = prepare(request, profile)
    if inputs.seeds:
        by_row = {"seeds": inputs.seeds, "negative_prompts": inputs.negative_prompts}
        caller.use(replace(caller.inputs, **by_row))
    if dtype is None:
        check_unchanged(run, inputs.differences(caller.inputs))
    return caller


def setup_of(run: Run) -> tuple[Request, Profile]:
    """What loads the run's model again. It takes the profile, for the sake of remap_keys."""
    model, device = run.record.inputs.model, run.record.device
    kind, _, index = device.partition(":")
    if kind == "cuda" and not (index.isdecimal() and int(index) < torch.cuda.device_count()):
        device = "auto"
    if kind == "mps":
        device = "mps" if torch.backends.mps.is_available() else "auto"
    if kind == "cuda" and not all_ranks.is_first():
        device = all_ranks.device_for("auto") or device
    try:
        request = Request(
            model=model.source,
            heads=model.heads,
            vae=model.vae,
            layers=model.layers,
            variant=model.variant,
            transformer=model.transformer,
            loras=tuple(map(str, model.loras or ())),
            dtype=model.dtype,
            device=device,
        )
        return request, load_profile(run.record.profile)
    except InputError as error:
        raise InputError(f"The baseline of {run.folder} cannot be made. {error}") from None


def check_unchanged(run: Run, changes: list[str]) -> None:
    if changes:
        raise InputError(
            f"The model has changed since {run.folder} was made, or an input file has, so there is "
            "no baseline. Restore it, or make the run again.\n  " + "\n  ".join(changes)
        )


class NoiseTape(TorchFunctionMode):
    """Records the noise that one call draws, and plays it to another.

    A seed is not enough: it gives different noise in different dtypes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.playing = False
        self._draws: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.randn, torch.randn_like):
            return result
        if not self.playing:
            self._draws.append(result.to("cpu", copy=True))
            return result
        if not self._draws or self._draws[0].shape != result.shape:
            raise OptpipeError("This pipeline draws other noise in float32. Leave out --reference.")
        return self._draws.pop(0).to(result)


@contextmanager
def without_tf32() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
