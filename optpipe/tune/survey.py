"""What a model is, and what each rule would do to it. The rules themselves are asked."""

import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optpipe.errors import OptpipeError, first_line
from optpipe.families.registry import family_of
from optpipe.loading.options import Options, dtype_name
from optpipe.loading.skeleton import load_skeleton
from optpipe.loading.sources import Source, canonical_source, is_random
from optpipe.profile import load_profile, shipped_profiles
from optpipe.rules import Rule, Site
from optpipe.rules.registry import plan, rule_class, rule_names
from optpipe.rules.report import RuleReport, report_on
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.shapes import Shapes
from optpipe.runtime.target import Target, models_in
from optpipe.runtime.tiers import tiers_in


@dataclass(frozen=True)
class Component:
    name: str
    type: str
    parameters: int | None
    family: str | None
    tier: str | None = None
    """Under auto."""


@dataclass(frozen=True)
class Finding(RuleReport):
    options: dict[str, Any] | None = None
    """What it was asked with, if the rule offers a choice."""
    in_auto: bool = False


@dataclass(frozen=True)
class Survey:
    model: str
    random_weights: bool
    type: str
    dtype: str
    device: str
    parameters: int
    components: list[Component]
    rules: list[Finding]


def survey(name: str, source: Source, options: Options) -> Survey:
    pipe = load_skeleton(source, options)
    auto, tiers = _rehearse(pipe, load_profile(shipped_profiles()["auto"]).rules, options.device)
    components = [replace(each, tier=tiers.get(each.name)) for each in _components(pipe)]
    return Survey(
        model=canonical_source(name),
        random_weights=is_random(name),
        type=type(pipe).__name__,
        dtype=dtype_name(options.dtype),
        device=str(options.device),
        parameters=sum(component.parameters or 0 for component in components),
        components=components,
        rules=list(_findings(pipe, auto, options.device)),
    )


def _components(pipe: Any) -> Iterator[Component]:
    for name, model in sorted(models_in(pipe).items()):
        count = sum(parameter.numel() for parameter in model.parameters())
        family = next(filter(None, map(family_of, map(type, model.modules()))), None)
        yield Component(name, type(model).__name__, count, family.name if family else None)
    if (scheduler := getattr(pipe, "scheduler", None)) is not None:
        yield Component("scheduler", type(scheduler).__name__, None, None)


def _findings(pipe: Any, auto: dict[str, Finding], device: torch.device) -> Iterator[Finding]:
    """The rules of auto together, and then each other rule after its prerequisites."""
    yield from (replace(finding, in_auto=True) for finding in auto.values())
    for name in rule_names():
        if name in auto:
            continue
        try:
            kind = rule_class(name)
            for options in _choices(kind):
                yield replace(
                    _rehearse(pipe, [kind(**options or {})], device)[0][name], options=options
                )
        except (OptpipeError, TypeError, ValueError) as error:  # It is broken, or needs options.
            yield Finding(name, "skipped", "", note=f"cannot be tried: {first_line(error)}")


def _choices(kind: type[Rule]) -> Sequence[dict[str, Any] | None]:
    """Each value of the first option that names a few, such as the formats of quantize."""
    hints = typing.get_type_hints(kind).items()
    named = [(name, typing.get_args(h)) for name, h in hints if typing.get_origin(h) is Literal]
    choices = [{name: value} for name, values in named[:1] for value in values]
    return choices if choices else (None,)


def _rehearse(
    pipe: Any, rules: Sequence[Rule], device: torch.device
) -> tuple[dict[str, Finding], dict[str, str]]:
    """A rule may look for what an earlier one left, so all but the last rewrite the skeleton."""
    target = Target(pipe, models_in(pipe), Monitor(False), Shapes())
    steps, findings = plan(rules), {}
    target.rules = [step.rule for step in steps]
    with target.journal:
        for step in steps:
            rule = step.rule
            try:
                with _SeenOn(device):
                    matches = list(rule.match(target))
                for match in matches if step is not steps[-1] else ():
                    if isinstance(match, Site):
                        rule.rewrite(match, target)
                findings[rule.name] = Finding(**vars(report_on(step, matches)))
            except Exception as error:
                cause = "" if isinstance(error, OptpipeError) else "cannot tell without weights: "
                note = cause + first_line(error)
                findings[rule.name] = Finding(rule.name, "skipped", rule.fidelity.value, note=note)
        return findings, tiers_in(pipe)


class _SeenOn(TorchFunctionMode):
    """Meta tensors say that they are on `device`. Unlike fake ones, they stay plain Parameters."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        flags = {f"is_{kind}": device.type == kind for kind in ("meta", "cpu", "cuda")}
        answers = {"device": device, **flags}
        self._answers = {getattr(Tensor, name).__get__: value for name, value in answers.items()}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in self._answers and args[0].is_meta:
            return self._answers[func]
        return func(*args, **(kwargs or {}))
