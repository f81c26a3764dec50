"""What the user asked to run, checked as far as it can be without a model."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from optpipe.errors import InputError, suggest
from optpipe.loading.lora_files import find_loras
from optpipe.loading.options import dtype_name
from optpipe.loading.sources import find, find_transformer, find_vae
from optpipe.profile import Profile
from optpipe.runs.arguments import split_arguments

MAX_BATCH = 1024
MAX_FPS = 240
DEFAULT_STEPS = 25
"""For a class-conditional pipeline, and one that states no default."""
DEFAULT_REPEATS = 10
DEFAULT_ROWS_BATCH = 8
"""With `--inputs`."""
_DEMO_VIDEO: dict[str, Any] = {
    "prompts": ("a red circle moving left",),
    "size": 64,
    "frames": 17,
    "steps": 20,
    "guidance": 2.0,
}
_REPEATED = {"prompts": "--prompt", "labels": "--label", "arguments": "--arg", "loras": "--lora"}
_RANGES = {
    "steps": (1, 10_000),
    "seed": (0, 2**63 - 1),
    "batch": (1, MAX_BATCH),
    "size": (8, 8192),
    "frames": (1, 10_000),
    "fps": (1, MAX_FPS),
    "heads": (1, 1024),
    "max_new_tokens": (1, 2**20),
    "prompt_tokens": (1, 2**20),
    "repeats": (1, 1000),
}


def flag_of(field: str) -> str:
    return _REPEATED.get(field, f"--{field.replace('_', '-')}")


def parse_size(text: str) -> int | list[int]:
    """One side, or the width and the height."""
    found = re.fullmatch(
        r"(\d{1,9})(?:\s*[x\u00d7*,]\s*(\d{1,9}))?\s*(?:px)?", text.strip().lower()
    )
    if not found:
        raise InputError(
            f"--size cannot be {text[:60]!r}. Write 512, or 768x1024 with the width first."
        )
    width, height = int(found[1]), int(found[2] or found[1])
    return width if width == height else [width, height]


def choice(flag: str, value: str, choices: tuple[str, ...]) -> str:
    word = value.strip().lower()
    if word not in choices:
        raise InputError(f"{flag} cannot be '{value}'. {suggest(value, choices)}")
    return word


@dataclass
class Request:
    """The flags of `optpipe run`. None leaves the choice to the profile or the pipeline."""

    model: str | None = None
    heads: int | None = None
    vae: str | None = None
    loras: tuple[str, ...] = ()
    """Each is `PATH[:SCALE]`."""
    dtype: str | None = None
    device: str | None = None
    layers: int | None = None
    variant: str | None = None
    transformer: str | None = None
    steps: int | None = None
    seed: int = 0
    labels: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()
    guidance: float | None = None
    batch: int | None = None
    size: int | list[int] | None = None
    """One side, or the width and the height."""
    frames: int | None = None
    fps: int | None = None
    arguments: tuple[str, ...] = ()
    """Each is `name=value`."""
    max_new_tokens: int | None = None
    temperature: float | None = None
    raw: bool = False
    prompt_tokens: int | None = None
    benchmark: bool = False
    against: str | None = None
    repeats: int | None = None
    min_speedup: float | None = None
    check: bool = False
    strict: bool = False

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "Request":
        """From a command's parameters by name. Those that are no part of a request are left."""
        given = {f.name: flags[f.name] for f in fields(cls) if f.name in flags}
        given |= {name: tuple(flags[flag[2:]] or ()) for name, flag in _REPEATED.items()}
        if given["size"] is not None:
            given["size"] = parse_size(given["size"])
        return cls(**given)

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_texts()
        if self.model is not None:
            find(self.model)
        if self.vae is not None:
            find_vae(self.vae)
        if self.transformer is not None:
            find_transformer(self.transformer)
        split_arguments(self.arguments)
        find_loras(self.loras)
        if self.dtype is not None:
            self.dtype = dtype_name(self.dtype)
        if self.device is not None:
            self.device = self.device.strip().lower()
            if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,2})?", self.device):
                raise InputError(
                    f"--device cannot be '{self.device}'. Use auto, cpu, cuda, cuda:N or mps."
                )
        if self.against is not None:
            self.against = choice("--against", self.against, ("compile",))
            self.benchmark = True
        if self.min_speedup is not None:
            self.benchmark = True
        if self.repeats is not None and not self.benchmark:
            raise InputError("--repeats counts the timed calls of a benchmark. Add --benchmark.")

    @property
    def compares_with_stock(self) -> bool:
        """Whether a gate does."""
        return self.check or self.min_speedup is not None

    @property
    def is_gated(self) -> bool:
        return self.compares_with_stock or self.strict

    @property
    def loading(self) -> dict[str, Any]:
        """The arguments that `load` takes of these."""
        names = "dtype", "device", "heads", "vae", "layers", "variant", "transformer"
        return {name: getattr(self, name) for name in names}

    def source(self, profile: Profile) -> str:
        return self.model or profile.model or "demo"

    def with_defaults_of(self, source: str) -> "Request":
        """The bundled video model has Wan's own defaults, which are far too large for it."""
        defaults = _DEMO_VIDEO if source == "demo-video" else {}
        return replace(self, **{k: value for k, value in defaults.items() if not self.gives(k)})

    def gives(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False and value != ()

    def check_suits_inputs_file(self) -> None:
        for name in ("prompts", "labels", "prompt_tokens"):
            if self.gives(name):
                raise InputError(f"--inputs takes the place of {flag_of(name)}. Use one of them.")

    def _check_numbers(self) -> None:
        for name, (lowest, highest) in _RANGES.items():
            given = getattr(self, name)
            for value in given if isinstance(given, list) else [given]:
                if value is not None and not lowest <= value <= highest:
                    raise InputError(
                        f"{flag_of(name)} must be from {lowest} to {highest}, not {value}."
                    )
        if self.temperature and not 0.01 <= self.temperature <= 100:
            raise InputError(
                f"--temperature must be 0, or from 0.01 to 100, not {self.temperature}."
            )
        if self.min_speedup is not None and not 0 < self.min_speedup < math.inf:
            raise InputError(f"--min-speedup must be a number above 0, not {self.min_speedup}.")
        if self.guidance is not None and not 0 <= self.guidance < math.inf:
            raise InputError(f"--guidance must be a finite number from 0 up, not {self.guidance}.")

    def _check_texts(self) -> None:
        for flag, texts in (("--label", self.labels), ("--prompt", self.prompts)):
            if len(texts) > (self.batch or MAX_BATCH):
                fix = "Raise --batch or leave it out." if self.batch else "Split the run."
                raise InputError(
                    f"{flag} is given {len(texts)} times, but the batch holds "
                    f"{self.batch or MAX_BATCH}. {fix}"
                )
        if self.prompts and self.prompt_tokens:
            raise InputError("--prompt-tokens takes the place of --prompt. Use one of them.")
