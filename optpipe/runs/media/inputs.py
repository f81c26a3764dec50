"""Everything that decides a run's outputs, and how it maps to the pipeline's call."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from typing import Any, TypeVar

from optpipe.errors import abridge
from optpipe.loading.lora_files import Lora
from optpipe.runs.arguments import LENGTHS, PROMPT, RATES, kinds_of
from optpipe.runs.media.input_images import map_files, mode_for, read_files

PER_PROMPT = "num_images_per_prompt"
QUANTIZED = "quantized:"
"""Starts the fingerprint of an export that does not know its unquantized weights."""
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
    loras: list[Lora] | None = None
    """The fingerprint is of the weights without them."""
    variant: str | None = None
    transformer: str | None = None
    original: str | None = None
    """What an export was made from."""

    def differences(self, other: Model) -> Iterator[str]:
        """Paths do not count, so a model may move. Heads and VAE show in configs and weights."""
        yield from differing(asdict(self), asdict(other), ("pipeline", "scheduler", "dtype"))
        alike = self.fingerprint.startswith(QUANTIZED) == other.fingerprint.startswith(QUANTIZED)
        if alike and self.dtype == other.dtype and self.fingerprint != other.fingerprint:
            yield (
                f"weights: {self.source} ({self.fingerprint[:12]}) "
                f"against {other.source} ({other.fingerprint[:12]})"
            )
        if _effect(self.loras) != _effect(other.loras):
            yield f"LoRAs: {_listed(self.loras)} against {_listed(other.loras)}"
        for name, mine in self.configs.items():
            theirs = other.configs.get(name, {})
            # A setting that only one side has comes from another class or library version.
            shared = [key for key in mine if key in theirs]
            yield from (f"{name}.{line}" for line in differing(mine, theirs, shared))


def _effect(loras: list[Lora] | None) -> list[tuple[str, float]]:
    return sorted((lora.sha256, lora.scale) for lora in loras or ())


def _listed(loras: list[Lora] | None) -> str:
    return ", ".join(f"{lora} ({lora.sha256[:12]})" for lora in loras or ()) or "none"


@dataclass(frozen=True)
class Inputs:
    model: Model
    steps: int | None
    seed: int
    batch: int
    guidance: float | None
    size: int | list[int] | None
    """One side, or the width and the height."""
    labels: list[int] | None
    label_names: list[str | None] | None
    prompts: list[str] | None
    arguments: dict[str, Any] | None = None
    """What `--arg` gave. An image is its file's path."""
    files: dict[str, Any] | None = None
    """The SHA-256 of each of those files."""
    seeds: list[int] | None = None
    """With `--inputs`, each row's own."""
    negative_prompts: list[str] | None = None
    frames: int | None = None
    """As asked for. A pipeline may round it, or choose its own."""
    fps: int | None = None
    """Set for any pipeline that makes video."""

    @property
    def images_per_prompt(self) -> int:
        return (self.arguments or {}).get(PER_PROMPT) or 1

    def differences(self, other: Inputs) -> list[str]:
        names: tuple[str, ...] = ("steps", "seed", "batch", "guidance", "size", "labels", "prompts")
        names += ("seeds", "negative_prompts", "frames", "fps")
        mine, theirs = self._contents(), other._contents()
        unset = dict.fromkeys(sorted({*mine, *theirs}), "the default")
        return [
            *differing(asdict(self), asdict(other), names),
            *differing(unset | mine, unset | theirs, list(unset)),
            *self.model.differences(other.model),
        ]

    def only(self, row: int) -> Inputs:
        lists: Any = {name: values and [values[row]] for name, values in self.by_row().items()}
        return replace(self, batch=1, seed=self.seeds[row] if self.seeds else self.seed, **lists)

    def by_row(self) -> dict[str, Any]:
        names = ("labels", "label_names", "prompts", "seeds", "negative_prompts")
        return {name: getattr(self, name) for name in names}

    def _contents(self) -> dict[str, Any]:
        """Paths do not count, so a file may move."""
        files = {
            name: map_files(lambda digest: f"a file with the SHA-256 {digest!s:.16}", digests)
            for name, digests in (self.files or {}).items()
        }
        return (self.arguments or {}) | files

    def caption(self, row: int) -> str:
        if self.labels:
            name = self.label_names[row] if self.label_names else None
            return name or f"label {self.labels[row]}"
        return self.prompts[row] if self.prompts else ""

    def call_arguments(self, pipe: Any) -> dict[str, Any]:
        """All but the generator and the output type."""
        width, height = self.size if isinstance(self.size, list) else (self.size, self.size)
        prompts = self.prompts and self.prompts[:: self.images_per_prompt]
        wanted = {
            "num_inference_steps": self.steps,
            "guidance_scale": self.guidance,
            "class_labels": self.labels,
            "prompt": prompts,
            "batch_size": None if self.labels or self.prompts else self.batch,
            "height": height,
            "width": width,
            **dict.fromkeys(LENGTHS, self.frames),
            **dict.fromkeys(RATES, self.fps),
        }
        accepted = parameters(pipe)
        call = {key: v for key, v in wanted.items() if key in accepted and v is not None}
        for name, value in (self.arguments or {}).items():
            if name in (self.files or {}):
                value = read_files(name, value, mode_for(pipe))
            elif PROMPT.fullmatch(name) and prompts and value is not None:
                value = fill([value] if isinstance(value, str) else value, len(prompts))
            elif isinstance(value, list) and "list" not in kinds_of(accepted[name]):
                value = tuple(value) if "tuple" in kinds_of(accepted[name]) else value
            call[name] = value
        if self.negative_prompts:
            call["negative_prompt"] = self.negative_prompts
        return call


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


def fill(items: Sequence[Item], count: int) -> list[Item]:
    return list(islice(cycle(items), count))
