"""One network of an export.

One with no quantized layer is written by `save_pretrained` and read by `from_pretrained`; shards of
our own hold what those two would not bring back exactly. A quantized one is all in such shards, as
it is in memory, and fills a network that is built empty.
"""

import copy
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from optpipe.errors import InputError, abridge
from optpipe.loading import components
from optpipe.loading.files import Weights, read_json
from optpipe.loading.libraries import calling, transformers_config, without_boms
from optpipe.loading.networks import build_empty
from optpipe.loading.options import Options, dtype_name
from optpipe.loading.originals import loader_for
from optpipe.loading.pages import drop_clean_pages
from optpipe.manifest import SHARDS, Layer, Network
from optpipe.runtime.journal import Journal
from optpipe.runtime.placeholders import EmptyWeight
from optpipe.transforms.quantize.conversion import make_empty
from optpipe.transforms.quantize.experts import layer_at
from optpipe.transforms.quantize.layers import QuantizedLayer
from optpipe.transforms.quantize.sites import FORMATS, guard_fusing, stored_format

SHARD_BYTES = 2**30
"""The host holds one shard at a time."""
REFUSAL = "an optpipe export, which only optpipe.load can open"
"""Put where each library quotes it in an error. Neither would find its weight files anyway."""


def write_network(model: Any, folder: Path) -> Network:
    tensors, tied = _tensors_of(model)
    tensors |= _first_rotary_tables(model)
    layers: Any = {
        path: Layer(stored_format(layer), _name(layer.stock_dtype), layer.stock_checksums())
        for path, layer in model.named_modules()
        if isinstance(layer, QuantizedLayer)
    }
    dtype, saved = _main_dtype(model), model.state_dict().keys()
    folder.mkdir(exist_ok=True)
    if layers:
        _write_config(model, folder)
    else:
        _save_pretrained(model, folder)
        tensors = {
            key: tensor
            for key, tensor in tensors.items()
            if key not in saved or (tensor.is_floating_point() and tensor.dtype != dtype)
        }
    if _generates(model):
        settings = copy.copy(model.generation_config)
        settings.compile_config = None  # transformers would not read it back.
        settings.to_json_file(folder / "generation_config.json")
    for number, keys in enumerate(_shards(tensors), start=1):
        shard = {key: _on_host(tensors[key]) for key in keys}
        save_file(shard, folder / SHARDS.replace("*", f"{number:05}"))
    attention: Any = isinstance(model, PreTrainedModel) and model.config._attn_implementation
    attention = attention if attention in ("eager", "sdpa") else None
    buffers = [key for key, _ in model.named_buffers() if key in saved]
    return Network(_name(dtype), layers, tied, buffers, attention)


def read_network(kind: Any, folder: Path, stated: Network, options: Options) -> Any:
    options = replace(options, dtype=getattr(torch, stated.dtype), rules=(), key_maps=[])
    model = (_empty if stated.layers else _pretrained)(kind, folder, stated, options)
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    slots = dict(_named_tensors(model))
    misfits = []
    for key, tensor in _stored(folder):
        slot = slots.pop(key, None)
        if slot is None or tensor.shape != shapes.get(key, tensor.shape):
            misfits.append(key)
        elif not slot.is_meta and (slot.shape, slot.dtype) == (tensor.shape, tensor.dtype):
            slot.data.copy_(tensor)
        else:
            _set(model, key, tensor.to(options.home, copy=True), slot)
    del slots
    for alias, key in stated.tied.items():
        if alias in shapes and key in shapes:
            path, _, name = key.rpartition(".")
            _set(model, alias, getattr(model.get_submodule(path), name), None)
    for key in (set(stated.saved_buffers) - shapes.keys()).difference(misfits):
        path, _, name = key.rpartition(".")  # Such as a DiT checkpoint's own position table.
        model.get_submodule(path).register_buffer(name, model.get_buffer(key), persistent=True)
    if misfits := misfits + [key for key, tensor in _named_tensors(model) if tensor.is_meta]:
        raise _misfit_error(kind, folder, misfits)
    if stated.attention and stated.attention != model.config._attn_implementation:
        model.set_attn_implementation(stated.attention)
    return model.eval().to(options.home)


def build_like(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """Its parameters are on the meta device, and its buffers are real."""
    with init_empty_weights(include_buffers=False):
        if issubclass(kind, PreTrainedModel):
            return kind._from_config(copy.deepcopy(config), dtype=dtype)
        return build_empty(kind, config, dtype, kind.__name__)


def _pretrained(kind: Any, folder: Path, stated: Network, options: Options) -> Any:
    if issubclass(kind, PreTrainedModel):
        model = components.load_transformers_model(kind, folder, options)
    else:
        model = components.load_diffusers_model(kind, folder, options)
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.is_floating_point():  # Those that were of another dtype are in our shards.
            tensor.data = tensor.data.to(options.dtype)
    return model


def _empty(kind: Any, folder: Path, stated: Network, options: Options) -> Any:
    if issubclass(kind, PreTrainedModel):
        with calling("transformers", folder), without_boms(folder) as readable:
            config = transformers_config(kind.config_class, readable)
            del config.transformers_weights
            model = build_like(kind, config, options.dtype)
            if (readable / "generation_config.json").exists():
                model.generation_config = GenerationConfig.from_pretrained(readable)
    else:
        config = read_json(folder / "config.json")
        del config["quantization_config"]
        model = build_like(kind, config, options.dtype)
        loader_for(kind).restore(model, [], folder, options)
    for path, layer in stated.layers.items():
        if layer.format not in FORMATS:
            raise InputError(f"{folder} has weights in {layer.format!r}. Upgrade optpipe.")
        module = layer_at(model, path)
        if type(module) not in FORMATS[layer.format]:
            raise _misfit_error(kind, folder, [path])
        module.weight.data = module.weight.data.to(getattr(torch, layer.dtype))
        make_empty(module, FORMATS[layer.format][type(module)], options.home)
        module.mark_loaded(layer.checksums)
    guard_fusing(model, Journal())
    return model


def _misfit_error(kind: Any, folder: Path, keys: list[str]) -> InputError:
    library = kind.__module__.partition(".")[0]
    return InputError(
        f"{folder} does not fit this release's {kind.__name__}, at {abridge(keys)}. Export the "
        f"model again, or install the {library} that the manifest names."
    )


def _generates(model: Any) -> bool:
    return isinstance(model, PreTrainedModel) and model.can_generate()


def _save_pretrained(model: Any, folder: Path) -> None:
    with Journal() as journal:
        if _generates(model):  # transformers loads settings that it refuses to save.
            journal.set(model, "generation_config", GenerationConfig())
        model.save_pretrained(folder, max_shard_size=SHARD_BYTES)


def _write_config(model: Any, folder: Path) -> None:
    if isinstance(model, PreTrainedModel):
        config = json.loads(model.config.to_json_string())
        config |= {"architectures": [type(model).__name__], "transformers_weights": REFUSAL}
    else:
        config = json.loads(model.to_json_string())
        config["quantization_config"] = {"quant_method": REFUSAL}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Unlike `state_dict`, with every buffer, and so with each format's."""
    parameters = model.named_parameters(remove_duplicate=False)
    yield from (item for item in parameters if not isinstance(item[1], EmptyWeight))
    yield from model.named_buffers(remove_duplicate=False)


def _tensors_of(model: nn.Module) -> tuple[Weights, dict[str, str]]:
    """Each tensor once, and the other names that some have."""
    first: dict[int, str] = {}
    tensors, tied = {}, {}
    for key, tensor in _named_tensors(model):
        if first.setdefault(id(tensor), key) == key:
            tensors[key] = tensor
        else:
            tied[key] = first[id(tensor)]
    return tensors, tied


def _first_rotary_tables(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A dynamic one grows with a long text, and a new model would not know to shrink it again."""
    for key in dict(model.named_buffers()):
        if key.endswith("inv_freq"):
            path, _, kind = key.removesuffix("inv_freq").rpartition(".")
            rotary: Any = model.get_submodule(path)
            reached = getattr(rotary, f"{kind}max_seq_len_cached", 0)
            first = getattr(rotary, f"{kind}original_inv_freq", None)
            if first is not None and reached > getattr(rotary, "original_max_seq_len", reached):
                yield key, first.clone()


def _main_dtype(model: nn.Module) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for tensor in model.state_dict().values():
        counts[tensor.dtype] += tensor.numel()
    floats = (dtype for dtype, _ in counts.most_common() if dtype.is_floating_point)
    return next(floats, torch.float32)


def _name(dtype: torch.dtype) -> Any:
    return dtype_name(dtype)


def _shards(tensors: Weights) -> list[list[str]]:
    shards: list[list[str]] = []
    room = 0
    for key, tensor in tensors.items():
        if not shards or tensor.nbytes > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(key)
        room -= tensor.nbytes
    return shards


def _on_host(tensor: Tensor) -> Tensor:
    """Joined layers are views of one matrix, which safetensors may refuse."""
    is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
    return tensor.detach().to("cpu", copy=is_view).contiguous()


def _stored(folder: Path) -> Iterator[tuple[str, Tensor]]:
    read = 0
    for path in sorted(folder.glob(SHARDS)):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                yield key, (tensor := file.get_tensor(key))
                if (read := read + tensor.nbytes) > SHARD_BYTES // 8:
                    read = 0
                    drop_clean_pages([path])


def _set(model: nn.Module, key: str, tensor: Tensor, like: Tensor | None) -> None:
    path, _, name = key.rpartition(".")
    if isinstance(like, nn.Parameter):
        tensor = nn.Parameter(tensor, like.requires_grad)
    setattr(model.get_submodule(path), name, tensor)
