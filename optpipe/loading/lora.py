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

from optpipe.errors import InputError, abridge, explained, first_line
from optpipe.loading.files import read_json
from optpipe.loading.libraries import without_boms
from optpipe.loading.lora_files import (
    PEFT_PREFIX,
    Lora,
    find_loras,
    keys_in,
    peft_config,
    settings_in,
)
from optpipe.runtime.journal import Journal
from optpipe.runtime.target import DENOISER_NAMES, models_in

_FILE_NAME = "lora.safetensors"
_REPEATABLE = ("pissa", "olora")
_CHANGES_BASE = (*_REPEATABLE, "corda", "astra", "loftq", "lora_ga")
"""peft's initializations that move part of each base weight into the adapter."""


def load_loras(pipe: Any, loras: Sequence[Lora]) -> None:
    _check_initializations(loras)
    names = [f"adapter{index}" for index in range(len(loras))]
    for name, lora in zip(names, loras, strict=True):
        _load(pipe, Path(lora.path), name)
    for model in models_in(pipe).values():
        set_weights_and_activate_adapters(model, names, [lora.scale for lora in loras])
        model.eval()  # The new layers start in training mode.
    if any(peft_config(Path(lora.path)) for lora in loras):
        from peft.functional import set_adapter

        # Loading an adapter switches off the whole modules (`modules_to_save`) of those before it.
        with explained("These LoRAs cannot be combined"):
            set_adapter(_denoiser(pipe), names, inference_mode=True)


def needs_stock_layers(loras: Sequence[str]) -> bool:
    """Whether one of these changes or copies the model's own weights as it is loaded."""
    paths = (Path(path) for path, _ in find_loras(loras))
    return any(peft_config(path) or _change_to_base(path) for path in paths)


def _check_initializations(loras: Sequence[Lora]) -> None:
    """peft makes some of these changes again on loading, but cannot scale them or add them up."""
    changing = [(lora, how) for lora in loras if (how := _change_to_base(Path(lora.path)))]
    for lora, how in changing:
        if how in _REPEATABLE and lora.scale == 1 and len(changing) == 1:
            continue
        limit = "works only at scale 1, and with no other such" if how in _REPEATABLE else ""
        raise InputError(
            f"{lora.path} was initialized with {how[:40]}, which changes the model's own weights "
            f"and {limit or 'cannot be repeated'}. Convert it to a plain LoRA, with "
            "path_initial_model_for_weight_conversion in peft's save_pretrained."
        )


def _change_to_base(path: Path) -> str | None:
    config = peft_config(path)
    settings = read_json(config) if config else settings_in(path)
    named = (str(how).lower() for key, how in settings.items() if key.endswith("init_lora_weights"))
    return next((how for how in named if how.startswith(_CHANGES_BASE)), None)


def _load(pipe: Any, path: Path, name: str) -> None:
    misfit = f"{path} does not fit this {type(pipe).__name__}"
    advice = "Use a LoRA that was made for this model."
    try:
        with _without_false_alarms():
            (_load_with_peft if peft_config(path) else _load_with_diffusers)(pipe, path, name)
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


def _load_with_peft(pipe: Any, path: Path, name: str) -> None:
    import peft

    with without_boms(path.parent) as folder:
        config = peft.LoraConfig.from_pretrained(str(folder))
    config.megatron_config = None  # It would make peft import a module that the file names.
    denoiser = peft.inject_adapter_in_model(config, _denoiser(pipe), name)
    saved = safetensors.torch.load_file(path)
    weights = {key.removeprefix(f"{PEFT_PREFIX}."): tensor for key, tensor in saved.items()}
    result: Any = peft.set_peft_model_state_dict(denoiser, weights, name)
    missing = [key for key in result.missing_keys if name in key.split(".")]
    if missing or result.unexpected_keys:
        problem = "it lacks" if missing else "no layer takes"
        raise ValueError(f"{problem} {abridge(map(repr, missing or result.unexpected_keys), 2)}")


def _load_with_diffusers(pipe: Any, path: Path, name: str) -> None:
    options = {"weight_name": _FILE_NAME, "use_safetensors": True, "adapter_name": name}
    # diffusers would unpickle a file of any other suffix, even .SAFETENSORS.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _FILE_NAME).symlink_to(path)
        if hasattr(pipe, "load_lora_weights"):
            pipe.load_lora_weights(folder, **options)
        else:
            _load_into_denoiser(pipe, path, folder, options)


def _load_into_denoiser(pipe: Any, path: Path, folder: str, options: dict[str, Any]) -> None:
    """For PixArt, DiT and DDPM, to whose denoisers diffusers' own loader is lent."""
    denoiser, keys = _denoiser(pipe), keys_in(path)
    if not all(".lora" in key for key in keys):
        raise InputError(
            f"{type(pipe).__name__} has no load_lora_weights, so it takes only a LoRA of its "
            f"denoiser in diffusers' or peft's format, and {path} is not one. Convert it."
        )
    prefixes = (*DENOISER_NAMES, PEFT_PREFIX)
    prefix = next((p for p in prefixes if any(key.startswith(f"{p}.") for key in keys)), None)
    stock = type(denoiser)
    with Journal() as journal:
        if not issubclass(stock, PeftAdapterMixin):
            journal.set(denoiser, "__class__", type(stock.__name__, (stock, PeftAdapterMixin), {}))
        denoiser.load_lora_adapter(folder, prefix, **options)


def _denoiser(pipe: Any) -> Any:
    models = models_in(pipe)
    for name in DENOISER_NAMES:
        if name in models:
            return models[name]
    raise ValueError("it has no transformer or UNet")
