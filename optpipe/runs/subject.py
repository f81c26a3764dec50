"""Loading a run's model: quantized on the way, or stock, and then offloaded if it does not fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optpipe import settings
from optpipe.loading import is_language_model, load_source, resolve
from optpipe.loading.exports import open_export
from optpipe.loading.options import Options
from optpipe.loading.sources import Kind, Source, find
from optpipe.measure.memory import free_memory
from optpipe.profile import Profile
from optpipe.rules.offload import Offload
from optpipe.rules.quantize import Quantize
from optpipe.runs import identity
from optpipe.runs.arguments import split_arguments
from optpipe.runs.media.inputs import Model
from optpipe.runs.originals import original_of
from optpipe.runs.request import Request
from optpipe.runtime.placement import place_all
from optpipe.runtime.target import models_in

ACTIVATION_BYTES = 2 * 2**30
"""What a stock model must leave free, to count as fitting."""


def loads_as_stock(request: Request, profile: Profile) -> bool:
    """Whether the model that is to be optimized is stock, and on its device, until then."""
    if any(isinstance(rule, Offload) for rule in profile.rules):
        return False
    manifest = open_export(find(request.source(profile)))
    return not (manifest.is_quantized if manifest else _quantizes(request, profile))


def _quantizes(request: Request, profile: Profile) -> bool:
    from optpipe.loading.lora import needs_stock_layers

    wanted = any(isinstance(rule, Quantize) for rule in profile.rules)
    return wanted and settings.optimization_enabled() and not needs_stock_layers(request.loras)


def load_identified(request: Request, profile: Profile, stock: bool = True) -> tuple[Any, Model]:
    """An export's stock form is its original."""
    may_not_fit = stock and not loads_as_stock(request, profile)
    if stock:
        request, profile = original_of(request, profile)
    name, quantize = request.source(profile), not stock and _quantizes(request, profile)
    source, options = resolve(name, profile, **request.loading, quantize=quantize, download=True)
    offloads = may_not_fit and not _fits(source, options)
    options = replace(options, on_host=offloads) if stock else options
    pipe = load_source(source, options)
    if request.arguments and not is_language_model(source):
        from optpipe.loading.tasks import pipeline_for

        pipe = pipeline_for(pipe, split_arguments(request.arguments))
    model = identity.identify_model(pipe, name, request, options)
    if model.loras:
        from optpipe.loading.lora import load_loras

        load_loras(pipe, model.loras)
    if offloads:
        for network in models_in(pipe).values():
            _offload(network, options.device)
    elif options.on_host:
        place_all(pipe, options.device)
    return pipe, model


def _fits(source: Source, options: Options) -> bool:
    from optpipe.loading.skeleton import load_skeleton

    free = free_memory(options.device)
    if free is None or options.parallel:
        return True
    if source.kind is Kind.FILE:  # It has no config, and so is read to tell.
        options = replace(options, device=torch.device("cpu"))
    networks = nn.ModuleList(models_in(load_skeleton(source, options)).values())
    return sum(weight.nbytes for weight in networks.parameters()) + ACTIVATION_BYTES <= free


def _offload(network: nn.Module, device: torch.device) -> None:
    """With accelerate's hooks, so that the baseline owes nothing to optpipe's own offloading."""
    from accelerate import cpu_offload

    first = next(network.parameters(), None)  # It tells callers the network's device.
    blocks = [] if hasattr(network, "decode") else _blocks(network)
    for block in blocks:
        if all(weight is not first for weight in block.parameters()):
            cpu_offload(block, device, preload_module_classes=["MultiheadAttention"])
    for tensor in (*network.parameters(), *network.buffers()):
        if not tensor.is_meta:
            tensor.data = tensor.data.to(device)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _blocks(child)


def offloading_notes(pipe: Any) -> list[str]:
    """For a stock model."""
    weights = (weight for model in models_in(pipe).values() for weight in model.parameters())
    note = "The stock model does not fit the GPU, so it ran with its blocks offloaded."
    return [note] if any(weight.is_meta for weight in weights) else []
