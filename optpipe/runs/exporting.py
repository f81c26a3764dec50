"""`optpipe export`: load a model layer by layer, and save it quantized."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from optpipe import settings
from optpipe.engine import optimize
from optpipe.errors import InputError
from optpipe.loading import load_source, resolve
from optpipe.loading.exports.writing import write_export
from optpipe.manifest import Manifest, find_manifest
from optpipe.profile import Profile
from optpipe.rules import Rule
from optpipe.rules.offload import Offload
from optpipe.rules.quantize import Quantize
from optpipe.rules.registry import plan
from optpipe.runs import Progress
from optpipe.runs.request import Request
from optpipe.runtime import ranks
from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import logger
from optpipe.transforms.quantize.sites import FORMATS

_NEED_THEIR_MACHINE = "parallel", "compile", "cache_static_model"
"""These ask for its ranks or its compiler."""


def export_model(request: Request, profile: Profile, out: Path, progress: Progress) -> Manifest:
    if not settings.optimization_enabled():
        raise InputError("INFERENCE_OPTIMIZE is off, so nothing would be quantized. Unset it.")
    if ranks.world_size() > 1:
        raise InputError("One process writes an export. Give this command without torchrun.")
    name = request.source(profile)
    progress(f"Loading {name}")
    source, options = resolve(name, profile, **request.loading, quantize=True, download=True)
    rules = [step.rule for step in plan(profile.rules)]
    quantize = [rule for rule in rules if isinstance(rule, Quantize)]
    if any(FORMATS[rule.format][nn.Linear].why_not_on(options.device) for rule in quantize):
        options = replace(options, device=torch.device("cpu"))  # It may be for another GPU.
    pipe = load_source(source, replace(options, on_host=True))  # The GPU holds one layer.

    _check_sites(pipe, profile, rules)
    # This checks the rule against the whole model, and takes any layer that loading could not.
    if quantize:
        joins = [replace(rule, optional=True) for rule in rules if rule.name == "concat_qkv"]
        optimize(pipe, replace(profile, rules=(*joins, *quantize)))
    progress(f"Writing {out}")
    write_export(pipe, out, profile)
    manifest = find_manifest(out)
    assert manifest
    return manifest


def _check_sites(pipe: Any, profile: Profile, rules: list[Rule]) -> None:
    """Refuse a profile that `run` would. A rule that only wants another device is skipped."""
    tried = tuple(
        replace(rule, device="cpu") if isinstance(rule, Offload) else rule
        for rule in rules
        if rule.name not in _NEED_THEIR_MACHINE
    )
    with Journal() as journal:
        journal.set(logger, "disabled", True)  # It would warn of the speed on the host.
        optimize(pipe, replace(profile, rules=tried)).undo()
