"""What the dtype `auto` means for a checkpoint, from its configs and its files' headers."""

from pathlib import Path
from typing import Any

import torch

from optpipe.loading import hub, is_language_model
from optpipe.loading.files import arguments_beside, read_checkpoint, read_json
from optpipe.loading.sources import Kind, Source
from optpipe.loading.variants import choose_variant, weight_files


def choose_dtype(
    name: str,
    device: torch.device,
    source: Source,
    variant: str | None,
    download: bool,
    transformer: Path | None = None,
) -> torch.dtype:
    """A model that was trained in bfloat16 can overflow float16, so `auto` asks the checkpoint."""
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cuda":
        return torch.float32
    is_wanted = _is_bfloat16(source, variant, download)
    if transformer and transformer.suffix.lower() == ".safetensors":
        is_wanted = is_wanted or _holds(read_checkpoint(transformer)[0])
    if is_wanted and torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float16


def _is_bfloat16(source: Source, variant: str | None, download: bool) -> bool:
    """Whether any of its networks declares or stores bfloat16.

    A .bin file on the hub has no header to ask for, so it is read only if `download` is set.
    """
    if source.kind is Kind.RANDOM:
        return False
    if source.kind is Kind.FILE:
        weights, args = read_checkpoint(path := Path(source.name))
        return _holds(weights) or (args or arguments_beside(path)).get("precision") == "bf16"
    files, folders = hub.list_files(source), [""]
    if not is_language_model(source):
        from optpipe.loading.index import Index

        folders = list(Index(source).folders(files).values())
    configs = (Path(folder, "config.json").as_posix() for folder in folders)
    if any(_declares(read_json(hub.fetch(source, name))) for name in configs if name in files):
        return True
    variant = choose_variant(files, folders, variant, source.name)
    firsts = (name for folder in folders for name in weight_files(files, folder, variant)[:1])
    return any(_stores(source, name, download) for name in firsts)


def _declares(config: dict[str, Any]) -> bool:
    text = config.get("text_config")
    parts = (config, text) if isinstance(text, dict) else (config,)
    return any(part.get(key) == "bfloat16" for part in parts for key in ("dtype", "torch_dtype"))


def _stores(source: Source, name: str, download: bool) -> bool:
    if source.kind is Kind.HUB and not hub.is_offline(source.name):
        if name.endswith(".safetensors"):
            return "BF16" in hub.dtypes_in(source.name, name)
        if not download:
            return False
    return _holds(read_checkpoint(hub.fetch(source, name))[0])


def _holds(weights: dict[str, torch.Tensor]) -> bool:
    return any(tensor.dtype == torch.bfloat16 for tensor in weights.values())
