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
from optpipe.rules.applying import require_a_site
from optpipe.rules.quantize import Quantize
from optpipe.rules.registry import plan
from optpipe.rules.report import report_on
from optpipe.runs import Progress
from optpipe.runs.request import Request
from optpipe.runtime import ranks
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.target import Target, models_in
from optpipe.transforms.quantize.sites import FORMATS

_NEED_ONLY_THE_MODEL = {
    *("concat_qkv", "simplify_blocks", "fuse_kernels", "hoist_conditioning"),
    *("preallocate_cache", "cache_steps"),
}
"""The sites of other rules depend on the machine, or on what earlier rules have done."""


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

    _check_sites(pipe, profile)
    # This checks the rule against the whole model, and takes any layer that loading could not.
    if quantize:
        joins = [replace(rule, optional=True) for rule in rules if rule.name == "concat_qkv"]
        optimize(pipe, replace(profile, rules=(*joins, *quantize)))
    progress(f"Writing {out}")
    write_export(pipe, out, profile)
    manifest = find_manifest(out)
    assert manifest
    return manifest


def _check_sites(pipe: Any, profile: Profile) -> None:
    """Refuse a profile that `run` would. Nothing is rewritten, as that would copy the weights."""
    target = Target(pipe, models_in(pipe), Monitor(strict=False), profile.shapes)
    steps = plan(profile.rules)
    target.rules = [step.rule for step in steps]
    for step in steps:
        if step.rule.name in _NEED_ONLY_THE_MODEL:
            require_a_site(step.rule, report_on(step, list(step.rule.match(target))), target)
