"""Building one diffusers network, and filling it with weights that are checked first."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers.models.modeling_utils import no_init_weights

from optpipe.errors import InputError, abridge, explained
from optpipe.loading.files import Weights
from optpipe.loading.libraries import REMAP_ADVICE, check_depth, describe_misfits
from optpipe.loading.options import Options
from optpipe.loading.quantizing import Quantizer
from optpipe.rules.remap_keys import RECORD
from optpipe.transforms.keymap import Remapped


def build_empty(model_class: Any, config: Mapping[str, Any], dtype: torch.dtype, name: str) -> Any:
    """A network whose parameters are never written, and so take no memory."""
    check_depth(config.get("num_layers"), name)
    misfit = f"The config of {name} does not describe a {model_class.__name__}"
    with default_dtype(dtype), no_init_weights(), explained(misfit):
        return model_class.from_config(dict(config)).eval()


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """As in from_pretrained, this decides the dtype of the buffers that no file holds."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def loaded_dtype(model: Any, key: str, dtype: torch.dtype) -> torch.dtype:
    """from_pretrained keeps some layers in float32."""
    return torch.float32 if set(model._keep_in_fp32_modules or ()) & set(key.split(".")) else dtype


def fill(model: Any, remapped: Remapped, options: Options, name: str) -> Any:
    """Move the weights into the model one at a time, emptying their dict, so none is held twice."""
    setattr(model, RECORD, remapped.changes)
    weights, slots = remapped.weights, model.state_dict(keep_vars=True)
    for pattern in model._keys_to_ignore_on_load_unexpected or ():
        for key in [key for key in weights if key not in slots and re.search(pattern, key)]:
            del weights[key]
    _check_fit(slots, weights, name)
    quantizer = Quantizer(options.network, options).plan(model)
    quantizer.files = [name, *Path(name).glob("*")]
    for key in list(weights):
        slot = slots[key]
        dtype = loaded_dtype(model, key, options.dtype) if slot.is_floating_point() else slot.dtype
        if key in quantizer.planned:
            quantizer.take(key, weights.pop(key).to(dtype))
            continue
        # Always a copy: the file may change later, and parts of one tensor must not share storage.
        slot.data = torch.empty(slot.shape, dtype=dtype, device=options.home)
        slot.data.copy_(weights.pop(key).detach())
    quantizer.finish(model)
    return model.to(options.home)


def keys_error(
    name: str, missing: list[str], spare: list[str], wrong: Iterable[Any] = ()
) -> InputError:
    found = describe_misfits(missing, spare, wrong)
    return InputError(f"The keys of {name} do not fit the model. {found} {REMAP_ADVICE}")


def _check_fit(slots: Weights, weights: Weights, name: str) -> None:
    # Tied parameters have several keys, and a file need hold only one of them.
    filled = {id(slots[key]) for key in weights if key in slots}
    missing = [key for key, slot in slots.items() if id(slot) not in filled]
    spare = [key for key in weights if key not in slots]
    shapes = ((key, weights[key].shape, slots[key].shape) for key in weights if key in slots)
    wrong = [(key, given, wanted) for key, given, wanted in shapes if given != wanted]
    if missing or spare or wrong:
        raise keys_error(name, missing, spare, wrong)
    if unusable := [
        key
        for key, tensor in weights.items()
        if tensor.is_meta
        or tensor.layout != torch.strided
        or (slots[key].is_floating_point() and not tensor.is_floating_point())
    ]:
        raise InputError(f"{name} has no plain floating-point values for {abridge(unusable)}.")
