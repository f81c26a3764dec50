"""A profile once it is read, checked and merged with those that it extends."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from optpipe.errors import InputError, suggest
from optpipe.rules.base import Fidelity, Rule
from optpipe.runtime.shapes import Shapes

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Tolerance:
    """How far outputs may be from the baseline's, on the worst row."""

    min_psnr: float | None = None
    """Of an image, or of a video's worst frame, in dB."""
    max_relative_error: float | None = None
    """Of the final latents: the norm of the difference over the baseline's norm."""
    max_kl: float | None = None
    """The KL divergence from the baseline's next token, in nats, as a mean over the steps."""
    min_top1: float | None = None
    """The share of steps at which the likeliest token is the baseline's, or a near-tie."""
    nudge: float | None = None
    """An image outside the limits passes if a nudge of this share moves stock's about as far.
    That is rare, so it excuses one row and 5% more."""
    full_length: int | None = None
    """The tokens that `min_top1` is meant for. A share of fewer varies more, by chance, so a row
    of n tokens may miss sqrt(`full_length` / n) times as much."""

    def __post_init__(self) -> None:
        for name, limit in asdict(self).items():
            if limit is not None and limit < 0:
                raise ValueError(f"{name} must not be negative")
        if self.min_top1 is not None and self.min_top1 > 1:
            raise ValueError("min_top1 is a fraction, from 0 to 1")
        if self.nudge is not None and self.nudge > 1:
            raise ValueError("nudge is a fraction, from 0 to 1")

    @property
    def limits_images(self) -> bool:
        return (self.min_psnr, self.max_relative_error, self.nudge) != (None, None, None)

    @property
    def limits_logits(self) -> bool:
        return (self.max_kl, self.min_top1) != (None, None)

    def for_dtype(self, dtype_name: str) -> Tolerance:
        """This tolerance, with the dtype's defaults for the image limits that it leaves out."""
        return self._filled(dtype_name, _IMAGE_ROUNDING)

    def for_logits(self, dtype_name: str) -> Tolerance:
        """Likewise, for the limits on a language model's logits."""
        return self._filled(dtype_name, _LOGIT_ROUNDING)

    def _filled(self, dtype_name: str, defaults: dict[str, Tolerance]) -> Tolerance:
        if dtype_name not in defaults:
            raise InputError(f"There is no dtype {dtype_name!r}. {suggest(dtype_name, defaults)}")
        stated = {name: limit for name, limit in asdict(self).items() if limit is not None}
        return replace(defaults[dtype_name], **stated)


ALLOWANCES = ("nudge", "full_length")
"""They belong to the limits that they were written with, so new limits do not inherit them."""

# What rounding alone explains.
_IMAGE_ROUNDING = {
    "float32": Tolerance(min_psnr=60.0, max_relative_error=0.001),
    "float16": Tolerance(min_psnr=35.0, max_relative_error=0.03),
    "bfloat16": Tolerance(min_psnr=25.0, max_relative_error=0.15),
}
_LOGIT_ROUNDING = {
    "float32": Tolerance(max_kl=1e-6, min_top1=0.99),
    "float16": Tolerance(max_kl=0.001, min_top1=0.98),
    "bfloat16": Tolerance(max_kl=0.03, min_top1=0.95),
}


@dataclass(frozen=True)
class Profile:
    name: str
    description: str = ""
    model: str | None = None
    dtype: str = "auto"
    rules: tuple[Rule, ...] = ()
    """The enabled rules, as listed. The engine orders them and adds prerequisites."""
    tolerance: Tolerance = Tolerance()
    shapes: Shapes = field(default_factory=Shapes)

    @property
    def is_judged_by_step(self) -> bool:
        """Whether its images may differ from stock's by rounding, and by nothing else."""
        is_lossy = any(rule.fidelity is Fidelity.LOSSY for rule in self.rules)
        return not (is_lossy or self.tolerance.limits_images)

    def to_dict(self) -> dict[str, Any]:
        """JSON-safe data, with every option spelt out, that `load_profile` accepts back."""
        data = {
            "version": FORMAT_VERSION,
            "description": self.description,
            "model": self.model,
            "dtype": self.dtype,
            "rules": [
                {rule.name: {f.name: getattr(rule, f.name) for f in fields(rule) if f.init}}
                for rule in self.rules
            ],
            "tolerance": {k: v for k, v in asdict(self.tolerance).items() if v is not None},
        }
        if declared := {name: span for name, span in asdict(self.shapes).items() if span}:
            data["shapes"] = declared
        return json.loads(json.dumps(data))  # A deep copy, in which tuples are lists.
