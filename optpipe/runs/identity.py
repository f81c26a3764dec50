"""What a run was made with: the model, the libraries and the machine."""

import hashlib
import os
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

import optpipe
from optpipe.loading import canonical_source, is_random
from optpipe.loading.lora_files import identify_loras
from optpipe.loading.options import Options
from optpipe.runs.media.inputs import QUANTIZED, Model
from optpipe.runs.record import json_safe
from optpipe.runs.request import Request
from optpipe.runtime.placeholders import Absent
from optpipe.runtime.target import denoiser_of, models_in
from optpipe.runtime.weights import checksums

_NOT_SETTINGS = ("transformers_version", "dtype", "architectures")


def weights_fingerprint(pipe: Any, device: torch.device | None = None) -> str:
    """A hash of names, shapes and values. Only checksums leave the device.

    A layer that was loaded quantized counts as the weight that it was made from, if that is known.
    Weights that wait on the host are summed on `device`, which is quicker.
    """
    digest, mark = hashlib.sha256(), ""
    for prefix, network in sorted(models_in(pipe).items()):
        for name, tensor in sorted(network.state_dict().items()):
            if not isinstance(tensor, Absent):
                sums: Any = checksums(tensor if device is None else tensor.to(device))
            else:
                layer: Any = network.get_submodule(name.removesuffix(".weight"))
                if (sums := layer.stock_checksums()) is None:
                    sums, mark = [*map(checksums, layer.weight_buffers().values())], QUANTIZED
            entry = (prefix, name, tuple(tensor.shape), str(tensor.dtype), sums)
            digest.update(repr(entry).encode())
    return mark + digest.hexdigest()


def identify_model(pipe: Any, source: str, request: Request, options: Options) -> Model:
    """Call this before optimizing, and before loading LoRAs."""
    scheduler = getattr(pipe, "scheduler", None)
    original = options.export and options.export.original
    sources = [source, request.vae, *((original.source, original.vae) if original else ())]
    return Model(
        source=canonical_source(source),
        random_weights=any(is_random(name or "") for name in sources),
        heads=request.heads,
        vae=request.vae and canonical_source(request.vae),
        dtype=str(denoiser_of(pipe).dtype).removeprefix("torch."),
        fingerprint=weights_fingerprint(pipe, options.device if options.on_host else None),
        pipeline=type(pipe).__name__,
        scheduler=None if scheduler is None else type(scheduler).__name__,
        configs=json_safe(_configs(pipe)),
        layers=request.layers,
        variant=request.variant,
        loras=identify_loras(request.loras) or None,
        transformer=request.transformer and canonical_source(request.transformer),
        original=original.source if original else None,
    )


def _configs(pipe: Any) -> dict[str, dict[str, Any]]:
    if not hasattr(pipe, "components"):
        configs = {"model": pipe.config.to_dict()}
    else:
        configs = {name: getattr(part, "config", None) for name, part in pipe.components.items()}
        # Such as the noise level at which a second expert takes over.
        if own := {k: v for k, v in pipe.config.items() if isinstance(v, int | float)}:
            configs["pipeline"] = own
    return {
        name: {k: v for k, v in config.items() if not (k.startswith("_") or k in _NOT_SETTINGS)}
        for name, config in configs.items()
        if isinstance(config, dict)
    }


def versions() -> dict[str, str | None]:
    def installed(package: str) -> str | None:
        try:
            return version(package)
        except PackageNotFoundError:
            return None

    return {
        "optpipe": optpipe.__version__,
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        **{name: installed(name) for name in ("torch", "diffusers", "transformers", "triton")},
    }


def hardware(device: torch.device) -> dict[str, Any]:
    on_cuda = device.type == "cuda"
    return {
        "device": str(device),
        "name": torch.cuda.get_device_name(device) if on_cuda else platform.machine(),
        "system": platform.system(),
        "cpus": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }
