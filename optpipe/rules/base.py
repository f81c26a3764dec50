"""What a rule is."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from optpipe.runtime.target import Target

if TYPE_CHECKING:
    import torch


class Phase(enum.IntEnum):
    """Rules run in this order."""

    WEIGHTS = enum.auto()
    STRUCTURE = enum.auto()
    QUANTIZE = enum.auto()
    COMPILE = enum.auto()
    CAPTURE = enum.auto()
    OFFLOAD = enum.auto()


class Fidelity(enum.StrEnum):
    EXACT = "exact"
    ROUNDING = "rounding"
    LOSSY = "lossy"


@dataclass(frozen=True)
class Site:
    """A place that a rule will rewrite. `note` goes into the report."""

    path: str
    subject: Any
    note: str = ""


@dataclass(frozen=True)
class Skip:
    """Why a rule cannot do something here. Unlike finding no site, this is not an error."""

    reason: str


def option(default: Any, description: str) -> Any:
    """A field of a rule, with the text that `optpipe rules` shows for it."""
    metadata = {"description": description}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A frozen dataclass: its fields are its YAML options, and its docstring is its manual.

    A rule's file must import without torch, so that profiles are checked at once. Import torch,
    families and kernels inside `match` and `rewrite`.
    """

    name: ClassVar[str]
    phase: ClassVar[Phase]
    fidelity: ClassVar[Fidelity]
    needs: ClassVar[tuple[str, ...]] = ()
    """Rules that must run first. The engine adds those that the profile lacks."""
    shorthand: ClassVar[str | None] = None
    """The option that a bare value sets: `- name: [a, b]` means `- name: {option: [a, b]}`."""

    optional: bool = option(False, "Finding no site in the model is not an error.")
    enabled: bool = option(True, "Set to false to drop a rule that `extends` brought in.")

    def needs_among(self, named: Collection[str]) -> tuple[str, ...]:
        """`needs`, for a rule that any of several others would satisfy."""
        return self.needs

    def execution_device(self, target: Target) -> torch.device | None:
        """For a rule that makes the networks compute elsewhere than their weights are."""
        return None

    def match(self, target: Target) -> Iterator[Site | Skip]:
        """Yield the sites to rewrite, and reasons for passing any over. Change nothing."""
        raise NotImplementedError

    def rewrite(self, site: Site, target: Target) -> None:
        """Change instances, through `target.journal`; never a class or a global."""
        raise NotImplementedError
