"""Everything that decides a run's outputs, and how it maps to the pipeline's call."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, TypeVar

from optpipe.errors import InputError, abridge
from optpipe.runs import labels as class_labels
from optpipe.runs.request import DEFAULT_STEPS, Request

NULL_LABEL = 1000  # DiTPipeline has it built in; LargeDiTPipeline takes the last label.
Item = TypeVar("Item")


@dataclass(frozen=True)
class Model:
    source: str
    random_weights: bool
    heads: int | None
    vae: str | None
    dtype: str
    fingerprint: str
    pipeline: str
    scheduler: str | None
    configs: dict[str, dict[str, Any]]
    """The settings of the scheduler and of each network."""
    layers: int | None = None

    def differences(self, other: Model) -> Iterator[str]:
        """Paths do not count, so a model may move. Heads and VAE show in configs and weights."""
        yield from differing(vars(self), vars(other), ("pipeline", "scheduler", "dtype"))
        if self.dtype == other.dtype and self.fingerprint != other.fingerprint:
            yield (
                f"weights: {self.source} ({self.fingerprint[:12]}) "
                f"against {other.source} ({other.fingerprint[:12]})"
            )
        for name, mine in self.configs.items():
            theirs = other.configs.get(name, {})
            # A setting that only one side has comes from another class or library version.
            shared = [key for key in mine if key in theirs]
            yield from (f"{name}.{line}" for line in differing(mine, theirs, shared))


@dataclass(frozen=True)
class Inputs:
    model: Model
    steps: int
    seed: int
    batch: int
    guidance: float | None
    size: int | None
    labels: list[int] | None
    label_names: list[str | None] | None
    prompts: list[str] | None

    def differences(self, other: Inputs) -> list[str]:
        names = ("steps", "seed", "batch", "guidance", "size", "labels", "prompts")
        return [*differing(vars(self), vars(other), names), *self.model.differences(other.model)]

    def caption(self, row: int) -> str:
        if self.labels:
            name = self.label_names[row] if self.label_names else None
            return name or f"label {self.labels[row]}"
        return self.prompts[row] if self.prompts else ""

    def call_arguments(self, pipe: Any) -> dict[str, Any]:
        """All but the generator and the output type."""
        wanted = {
            "num_inference_steps": self.steps,
            "guidance_scale": self.guidance,
            "class_labels": self.labels,
            "prompt": self.prompts,
            "batch_size": None if self.labels or self.prompts else self.batch,
            "height": self.size,
            "width": self.size,
        }
        accepted = parameters(pipe)
        return {
            key: value for key, value in wanted.items() if key in accepted and value is not None
        }


def differing(
    first: Mapping[str, Any], second: Mapping[str, Any], keys: Sequence[str]
) -> Iterator[str]:
    def brief(value: Any) -> str:
        return f"[{abridge(map(repr, value), 16)}]" if isinstance(value, list) else str(value)

    for key in keys:
        if first[key] != second[key]:
            yield f"{key}: {brief(first[key])} against {brief(second[key])}"


def parameters(pipe: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipe.__call__).parameters


def resolve_inputs(request: Request, pipe: Any, model: Model) -> Inputs:
    """Fill in the defaults, and refuse what this pipeline cannot take."""
    accepted = parameters(pipe)
    _check_flags(request, accepted, model)
    guidance = request.guidance
    if guidance is None and "guidance_scale" in accepted:
        default = accepted["guidance_scale"].default
        guidance = float(default) if isinstance(default, int | float) else None

    batch = request.batch or len(request.labels or request.prompts) or 1
    labels = None
    if "class_labels" in accepted:
        chosen = [class_labels.label_id(pipe, text) for text in request.labels]
        chosen = chosen or class_labels.default_labels(pipe, model.source)
        batch = request.batch or len(chosen)
        labels = fill(chosen, batch)
        rows = class_labels.table_rows(pipe) if model.pipeline != "LargeDiTPipeline" else None
        if guidance is not None and guidance > 1 and rows is not None and rows <= NULL_LABEL:
            raise InputError(
                f"Guidance needs the null label {NULL_LABEL}, and this model has only {rows} "
                "labels. Use --guidance 1."
            )
    return Inputs(
        model=model,
        steps=request.steps or DEFAULT_STEPS,
        seed=request.seed,
        batch=batch,
        guidance=guidance,
        size=request.size if "height" in accepted else _fixed_size(pipe, request.size),
        labels=labels,
        label_names=class_labels.label_names(pipe, labels) if labels else None,
        prompts=fill(request.prompts, batch) if request.prompts else None,
    )


def fill(items: Sequence[Item], count: int) -> list[Item]:
    return list(islice(cycle(items), count))


def _check_flags(request: Request, accepted: Mapping[str, inspect.Parameter], model: Model) -> None:
    alternative = {"class_labels": "--label", "prompt": "--prompt"}
    for flag, given, names in (
        ("--label", request.labels, {"class_labels"}),
        ("--prompt", request.prompts, {"prompt"}),
        ("--guidance", request.guidance is not None, {"guidance_scale"}),
        ("--batch", (request.batch or 1) > 1, {"batch_size", *alternative}),
    ):
        if given and names.isdisjoint(accepted):
            others = [alternative[name] for name in alternative if name in accepted]
            swappable = others and flag in alternative.values()
            fix = f"Use {others[0]}." if swappable else "Leave it out."
            raise InputError(f"{model.pipeline} takes no {flag}. {fix}")
    if "prompt" in accepted and not request.prompts:
        raise InputError(f"{model.pipeline} needs a prompt. Add --prompt TEXT.")
    if "num_inference_steps" not in accepted:
        raise InputError(
            f"{model.pipeline} takes no step count, so `optpipe run` cannot call it. "
            "Use optpipe.optimize() from Python."
        )
    most_steps = model.configs.get("scheduler", {}).get("num_train_timesteps")
    if most_steps and (request.steps or DEFAULT_STEPS) > most_steps:
        raise InputError(f"--steps must be at most {most_steps} with this model's scheduler.")


def _fixed_size(pipe: Any, requested: int | None) -> int | None:
    """The one size that a pipeline without `height` and `width` makes, where it is known."""
    denoiser = getattr(pipe, "transformer", None) or getattr(pipe, "unet", None)
    side = getattr(denoiser, "config", {}).get("sample_size")
    stages = getattr(getattr(pipe, "vae", None), "config", {}).get("block_out_channels", [0])
    native = side * 2 ** (len(stages) - 1) if isinstance(side, int) else None
    if requested not in (None, native):
        makes = f"makes only images of {native} px" if native else "takes no size"
        raise InputError(f"This {type(pipe).__name__} {makes}. Leave out --size {requested}.")
    return native
