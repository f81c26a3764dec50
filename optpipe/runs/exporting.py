"""`optpipe export`: load a model layer by layer, and save it quantized."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from optpipe import settings
from optpipe.engine import optimize
from optpipe.errors import InputError
from optpipe.loading import load_source, resolve
from optpipe.loading.exports.writing import write_export
from optpipe.manifest import Manifest, find_manifest
from optpipe.profile import Profile
from optpipe.rules.quantize import Quantize
from optpipe.rules.registry import plan
from optpipe.runs import Progress
from optpipe.runs.request import Request
from optpipe.runtime import ranks
from optpipe.transforms.quantize.sites import FORMATS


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

    # This checks the rule against the whole model, and takes any layer that loading could not.
    if quantize:
        joins = [replace(rule, optional=True) for rule in rules if rule.name == "concat_qkv"]
        optimize(pipe, replace(profile, rules=(*joins, *quantize)))
    progress(f"Writing {out}")
    write_export(pipe, out, profile)
    manifest = find_manifest(out)
    assert manifest
    return manifest
