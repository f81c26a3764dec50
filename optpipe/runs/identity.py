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
from optpipe.runs.media.inputs import Model
from optpipe.runs.record import json_safe
from optpipe.runs.request import Request
from optpipe.runtime.target import denoiser_of, models_in

_CHUNK = 2**20  # A chunk's checksum stays below 2**55, so it is exact in int64 on any device.
_NOT_SETTINGS = ("transformers_version", "dtype")


def weights_fingerprint(pipe: Any) -> str:
    """A hash of names, shapes and values. Only checksums leave the device."""
    digest = hashlib.sha256()
    for prefix, network in sorted(models_in(pipe).items()):
        for name, tensor in sorted(network.state_dict().items()):
            entry = (prefix, name, tuple(tensor.shape), str(tensor.dtype), _checksums(tensor))
            digest.update(repr(entry).encode())
    return digest.hexdigest()


def _checksums(tensor: torch.Tensor) -> list[int]:
    """For each chunk, the sum of its raw words, each multiplied by its position."""
    if hasattr(tensor, "full_tensor"):  # Split across ranks, it must hash as it does whole.
        tensor = tensor.full_tensor()
    words = tensor.contiguous().view(-1)
    words = words.view(torch.int8 if tensor.element_size() == 1 else torch.int16)
    positions = torch.arange(1, min(len(words), _CHUNK) + 1, device=tensor.device)
    sums = [(chunk * positions[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]
    return torch.stack(sums).tolist()


def identify_model(pipe: Any, source: str, request: Request) -> Model:
    """Call this before optimizing, and before loading LoRAs."""
    scheduler = getattr(pipe, "scheduler", None)
    return Model(
        source=canonical_source(source),
        random_weights=is_random(source) or is_random(request.vae or ""),
        heads=request.heads,
        vae=request.vae and canonical_source(request.vae),
        dtype=str(denoiser_of(pipe).dtype).removeprefix("torch."),
        fingerprint=weights_fingerprint(pipe),
        pipeline=type(pipe).__name__,
        scheduler=None if scheduler is None else type(scheduler).__name__,
        configs=json_safe(_configs(pipe)),
        layers=request.layers,
        variant=request.variant,
        loras=identify_loras(request.loras) or None,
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
