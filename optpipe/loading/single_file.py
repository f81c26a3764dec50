"""A denoiser from one community checkpoint, which diffusers' `from_single_file` converts."""

import json
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from diffusers import GGUFQuantizationConfig
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.models.model_loading_utils import load_gguf_checkpoint

from optpipe.errors import InputError, abridge, explained, first_line
from optpipe.loading.files import Weights, read_checkpoint, read_json
from optpipe.loading.libraries import describe_misfits, quiet
from optpipe.loading.networks import default_dtype
from optpipe.loading.options import Options
from optpipe.loading.weight_hooks import Hook
from optpipe.runtime.monitor import logger
from optpipe.runtime.weights import leave_mapped_files

_PREFIX = "model.diffusion_model."
_WEIGHT_SCALE = re.compile(r"\.(scale_weight|weight_scale)$")
_FP8_NOTES = re.compile(
    r"(^|\.)(scaled_fp8|comfy_quant|scale_input|(input|output|act|activation)_scale(_ub|_inv)?)$"
)


def load_single_file(kind: Any, config: Path, options: Options) -> Any:
    """`config` is the pipeline's own, so none is fetched."""
    path = options.transformer
    assert path
    if kind is None or not any(c.__name__ in SINGLE_FILE_LOADABLE_CLASSES for c in kind.__mro__):
        raise InputError(
            f"diffusers reads no single file of a {getattr(kind, '__name__', 'legacy class')}. "
            "Leave out transformer= (--transformer); a DiT's file goes in --model."
        )
    is_gguf = path.suffix.lower() == ".gguf"
    weights = _read_gguf(path) if is_gguf else read_checkpoint(path)[0]
    weights = _denoiser_in(weights, _PREFIX if kind.__name__ == "UNet2DConditionModel" else "")
    scales = {} if is_gguf else _take_scales(weights, path)
    convert = partial(_from_single_file, kind, read_json(config), options.dtype)
    shapes = {key: _shape_of(tensor) for key, tensor in weights.items()}
    _check_fit(*_rehearse(convert, dict(shapes), kind, options), path)
    if is_gguf:
        return convert(weights, GGUFQuantizationConfig(compute_dtype=options.dtype))

    hook = Hook(options)
    hook.quantizer.files = [path]
    if scales:  # As columns, they are renamed, split and reordered as their weights' rows are.
        ones = {key: torch.ones(len(like), 1) for key, like in shapes.items() if like.ndim == 2}
        columns = _rehearse(convert, shapes | ones | scales, kind, options)[1]
        hook.scales = {k: v for k, v in columns.items() if not v.is_meta and (v != 1).any()}
    model = convert(weights, hook)
    hook.finish(model)
    if options.device.type == "cpu":
        leave_mapped_files(model)
    return model


def _from_single_file(
    kind: Any, config: dict[str, Any], dtype: torch.dtype, weights: Weights, quantization: object
) -> Any:
    with tempfile.TemporaryDirectory() as home, quiet("diffusers"), default_dtype(dtype):
        Path(home, "config.json").write_text(json.dumps(config))
        options = {"dtype": dtype, "quantization_config": quantization}
        return kind.from_single_file(weights, config=home, local_files_only=True, **options)


class _Converted(Exception):
    """Ends a rehearsal."""


class _Rehearsal(Hook):
    def inspect(self, model: Any, weights: Weights) -> None:
        self.result = model, weights
        raise _Converted


def _rehearse(
    convert: Callable[..., Any], placeholders: Weights, kind: type, options: Options
) -> tuple[Any, Weights]:
    """The empty model, and these tensors under its keys. Nothing is loaded."""
    rehearsal = _Rehearsal(options)
    try:
        with suppress(_Converted):
            convert(placeholders, rehearsal)
    except Exception as error:  # A converter raises what it likes, most often a KeyError.
        problem = "It lacks" if isinstance(error, KeyError) else "diffusers says:"
        details = f"{problem} {first_line(error).rstrip('.')}."
        raise _misfit_error(options.transformer, kind, details) from error
    return rehearsal.result


def _check_fit(model: Any, weights: Weights, path: Path) -> None:
    """diffusers only warns of spare weights, and leaves missing ones without values."""
    slots, ignored = model.state_dict(), model._keys_to_ignore_on_load_unexpected or ()
    spare = [k for k in weights if k not in slots and not any(re.search(p, k) for p in ignored)]
    missing = [key for key, slot in slots.items() if slot.is_meta and key not in weights]
    shapes = ((key, weights[key].shape, slots[key].shape) for key in weights if key in slots)
    wrong = [(key, given, wanted) for key, given, wanted in shapes if given != wanted]
    if missing or wrong or any(weights[key].ndim > 1 for key in spare):
        raise _misfit_error(path, type(model), describe_misfits(missing, spare, wrong))
    if spare:
        logger.warning("%s has keys that its model ignores: %s.", path, abridge(map(repr, spare)))


def _misfit_error(path: object, kind: type, details: str) -> InputError:
    return InputError(
        f"{path} does not fit this pipeline's {kind.__name__}. {details} "
        "Name the model that it was made from with --model."
    )


def _read_gguf(path: Path) -> Weights:
    if not find_spec("gguf"):
        raise InputError(f"Reading {path.name} needs the gguf package. Run `pip install gguf`.")
    with explained(f"{path} is damaged, or is not a GGUF file that diffusers reads"):
        return load_gguf_checkpoint(str(path))


def _denoiser_in(weights: Weights, prefix: str) -> Weights:
    """ComfyUI's checkpoints put it under a prefix, beside a VAE and text encoders."""
    for used in (_PREFIX, "diffusion_model."):
        own = {k.removeprefix(used): v for k, v in weights.items() if k.startswith(used)}
        if own:
            weights = own
            break
    # diffusers' converter of UNets needs the prefix, which keys of its own do not have.
    is_original = any(key.startswith("input_blocks.") for key in weights)
    return {prefix + key: value for key, value in weights.items()} if is_original else weights


def _take_scales(weights: Weights, path: Path) -> Weights:
    """ComfyUI's scaled fp8 has a factor beside each weight, which diffusers would ignore.

    A matrix's factors are returned as a column, so that it is widened only when its turn comes.
    """
    columns = {}
    for key in list(weights):
        if _FP8_NOTES.search(key):
            del weights[key]
        elif _WEIGHT_SCALE.search(key):
            scale, name = weights.pop(key), _WEIGHT_SCALE.sub(".weight", key)
            weight = weights.get(name)
            if weight is None or not _can_scale(scale, weight):
                raise _format_error(path, key)
            scale = scale.float().view(-1, *[1] * (weight.ndim - 1))
            if weight.ndim == 2:
                columns[name] = scale.expand(len(weight), 1)
            else:
                weights[name] = weight.float() * scale
        elif key.endswith(".weight") and not weights[key].is_floating_point():
            raise _format_error(path, key)
    if unknown := _unknown_scale(weights):
        raise _format_error(path, unknown)
    return columns


def _unknown_scale(weights: Weights) -> str | None:
    """Anything else in an fp8 layer. It is sought here, since a converter may drop it unseen."""
    layers = {
        key.removesuffix(".weight")
        for key, weight in weights.items()
        if key.endswith(".weight") and weight.itemsize == 1 and weight.ndim > 1
    }
    for key in weights:
        owners = (key[: end.start()] for end in re.finditer(r"\.|_(weight_)?scale", key))
        if not key.endswith((".weight", ".bias")) and not layers.isdisjoint(owners):
            return key
    return None


def _can_scale(scale: torch.Tensor, weight: torch.Tensor) -> bool:
    is_by_row = scale.shape in (weight.shape[:1], (*weight.shape[:1], 1))
    return scale.is_floating_point() and (scale.numel() == 1 or is_by_row)


def _format_error(path: Path, key: str) -> InputError:
    return InputError(
        f"{path} is quantized in a way that optpipe does not read, at {key}. "
        "Use a file in 16 bits, in fp8 with a scale for each tensor or row, or in GGUF."
    )


def _shape_of(tensor: Any) -> torch.Tensor:
    return torch.empty(getattr(tensor, "quant_shape", tensor.shape), device="meta")
