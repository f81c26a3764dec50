"""Loading LoRAs into a pipeline. They stay unfused, so the base weights can be quantized."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from diffusers.loaders import PeftAdapterMixin
from diffusers.utils import set_weights_and_activate_adapters

from optpipe.errors import InputError, first_line
from optpipe.loading.files import read_json
from optpipe.loading.lora_files import PEFT_PREFIX, Lora, keys_in, peft_config
from optpipe.runtime.journal import Journal
from optpipe.runtime.target import DENOISER_NAMES, models_in

_FILE_NAME = "lora.safetensors"
_SETTINGS = (
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "use_rslora",
    "use_dora",
    "lora_bias",
)


def load_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    names = [f"adapter{index}" for index in range(len(loras))]
    for name, lora in zip(names, loras, strict=True):
        _load(pipe, Path(lora.path), name)
    for model in models_in(pipe).values():
        set_weights_and_activate_adapters(model, names, [lora.scale for lora in loras])
        model.eval()  # The new layers start in training mode.


def _load(pipe: Any, path: Path, name: str) -> None:
    misfit = f"{path} does not fit this {type(pipe).__name__}"
    advice = "Use a LoRA that was made for this model."
    try:
        # diffusers would unpickle a file of any other suffix, even .SAFETENSORS.
        with tempfile.TemporaryDirectory() as folder, _without_false_alarms():
            Path(folder, _FILE_NAME).symlink_to(path)
            options = {"weight_name": _FILE_NAME, "use_safetensors": True, "adapter_name": name}
            if hasattr(pipe, "load_lora_weights") and not peft_config(path):
                pipe.load_lora_weights(folder, **options)
            else:
                _load_into_denoiser(pipe, path, folder, options)
    except (MemoryError, torch.OutOfMemoryError, InputError):
        raise
    except Exception as error:
        detail = next((x for x in str(error).splitlines() if "mismatch" in x), first_line(error))
        raise InputError(f"{misfit}: {detail.strip()[:300].rstrip('.')}. {advice}") from error
    weights = (key for model in models_in(pipe).values() for key, _ in model.named_parameters())
    if not any(name in key.split(".") for key in weights):
        raise InputError(f"{misfit}: keys such as {keys_in(path)[0]!r} match no layer. {advice}")


@contextmanager
def _without_false_alarms() -> Iterator[None]:
    """A second LoRA draws a warning, and so does one that leaves a text encoder alone."""

    def matters(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No LoRA keys associated")

    logger = logging.getLogger("diffusers.loaders.lora_base")
    logger.addFilter(matters)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")
            yield
    finally:
        logger.removeFilter(matters)


def _load_into_denoiser(pipe: Any, path: Path, folder: str, options: dict[str, Any]) -> None:
    """For PixArt, DiT and DDPM, to whose denoisers diffusers' own loader is lent."""
    models, keys = models_in(pipe), keys_in(path)
    denoiser = next((models[name] for name in DENOISER_NAMES if name in models), None)
    if denoiser is None or not all(".lora" in key for key in keys):
        raise InputError(
            f"{type(pipe).__name__} has no load_lora_weights, so it takes only a LoRA of its "
            f"denoiser in diffusers' or peft's format, and {path} is not one. Convert it."
        )
    prefixes = (*DENOISER_NAMES, PEFT_PREFIX)
    prefix = next((p for p in prefixes if any(key.startswith(f"{p}.") for key in keys)), None)
    source: Any = folder
    if config := peft_config(path):
        stated, source = read_json(config), safetensors.torch.load_file(path)
        settings = {f"{prefix}.{key}": stated[key] for key in _SETTINGS if key in stated}
        options = {**options, "metadata": settings}
    journal, stock = Journal(), type(denoiser)
    if not issubclass(stock, PeftAdapterMixin):
        journal.set(denoiser, "__class__", type(stock.__name__, (stock, PeftAdapterMixin), {}))
    try:
        denoiser.load_lora_adapter(source, prefix, **options)  # type: ignore[operator]
    finally:
        journal.undo()
