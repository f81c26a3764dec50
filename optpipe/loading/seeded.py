"""Real architectures with seeded weights, for timing without a download."""

import inspect
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.families.declaration import Preset, import_class
from optpipe.families.registry import find_preset
from optpipe.loading.components import load_vae
from optpipe.loading.memory import check_memory
from optpipe.loading.networks import build_empty, loaded_dtype
from optpipe.loading.options import Options
from optpipe.loading.quantizing import Quantizer
from optpipe.loading.sources import Source

_CPU = torch.device("cpu")
_BLOCK_OF_EMBEDDER = re.compile(r"\d+(?=\.norm1\.emb\.)")


def load_seeded(source: Source, options: Options) -> Any:
    family, preset = find_preset(source.name)
    denoiser_class, config = import_class(family.classes[0]), preset.shortened(options.layers)
    vae_class, vae_config = import_class(preset.vae[0]), preset.vae[1]
    others = [preset.second_expert] if preset.second_expert else []
    empty = partial(build_empty, denoiser_class, config, options.dtype, source.name)
    with torch.device("meta"):
        experts = nn.ModuleDict({name: empty() for name in (_slot(preset), *others)})
    saved = sum(Quantizer(name, options).plan(one).saved_bytes for name, one in experts.items())
    check_memory(experts, source, options, saved_bytes=saved)
    if options.vae:
        own = build_empty(vae_class, vae_config, options.dtype, source.name).config
        vae = load_vae(options.vae, options, own.get("latent_channels") or own.z_dim)
    else:
        vae = _seeded(vae_class, vae_config, options, _CPU, "vae")
    drawn_on = _CPU if preset.drawn_on_cpu else options.device
    denoiser = partial(_seeded, denoiser_class, config, options, drawn_on)
    main = denoiser(_slot(preset))
    return assemble(preset, main, vae, **{name: denoiser(name, salt=name) for name in others})


def _slot(preset: Preset) -> str:
    slots = inspect.signature(import_class(preset.pipeline)).parameters
    return "unet" if "unet" in slots else "transformer"


def assemble(preset: Preset, denoiser: Any, vae: Any, **others: Any) -> Any:
    """The pipeline has no text encoders: `seeded_prompt` stands in for them."""
    pipeline_class, (scheduler, settings) = import_class(preset.pipeline), preset.scheduler
    slots = inspect.signature(pipeline_class).parameters
    return pipeline_class(
        **{name: None for name in slots if name.startswith(("text_encoder", "tokenizer"))},
        **{_slot(preset): denoiser},
        vae=vae,
        scheduler=import_class(scheduler)(**settings),
        **preset.settings,
        **others,
    )


def _seeded(
    model_class: Any,
    config: dict[str, Any],
    options: Options,
    drawn_on: torch.device,
    name: str,
    salt: str = "",
) -> Any:
    """Values drawn on the CPU are the same for every device. All dtypes round the same values."""
    if options.device.type == "meta":
        with options.device:
            return build_empty(model_class, config, options.dtype, model_class.__name__)
    model = build_empty(model_class, config, options.dtype, model_class.__name__)

    def draw(key: str) -> Tensor:
        return _initial_values(model, key, drawn_on, salt).to(dtypes[key])

    quantizer = Quantizer(name, options).plan(model)
    dtypes = {key: loaded_dtype(model, key, options.dtype) for key, _ in model.named_parameters()}
    parameters = {k: p for k, p in model.named_parameters() if k not in quantizer.planned}
    for key, parameter in parameters.items():  # First, so that no temporary fragments the memory.
        parameter.data = torch.empty_like(parameter, dtype=dtypes[key], device=options.home)
    threads, planned = torch.get_num_threads(), list(quantizer.planned)
    with ThreadPoolExecutor(threads) as pool:
        each: Any = pool.map if drawn_on == _CPU else map
        for parameter, values in zip(parameters.values(), each(draw, parameters), strict=True):
            parameter.data.copy_(values)
        for start in range(0, len(planned), threads):  # Or the threads would draw them all ahead.
            keys = planned[start : start + threads]
            for key, values in zip(keys, each(draw, keys), strict=True):
                quantizer.take(key, values)
    for key, stored in model.state_dict(keep_vars=True).items():
        if key not in dtypes and stored.is_floating_point():
            stored.data = stored.to(options.dtype)  # As from_pretrained casts SD3's position table.
    quantizer.finish(model)
    return model.to(options.home)


def _initial_values(model: nn.Module, key: str, device: torch.device, salt: str) -> Tensor:
    """PyTorch's default distributions, in float32."""
    path, _, kind = key.rpartition(".")
    layer = model.get_submodule(path)
    values = torch.empty(model.get_parameter(key).shape, dtype=torch.float32, device=device)
    # Every block's embedder gets block 0's seed: in the released model they are equal.
    seed = zlib.crc32((salt + _BLOCK_OF_EMBEDDER.sub("0", key)).encode())
    generator = torch.Generator(device).manual_seed(seed)
    if isinstance(layer, nn.Embedding) or kind.endswith("_token"):
        return values.normal_(generator=generator)
    if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
        bound = layer.weight.shape[1:].numel() ** -0.5
        return values.uniform_(-bound, bound, generator=generator)
    if kind == "scale_shift_table":
        return values.normal_(std=values.shape[-1] ** -0.5, generator=generator)
    return values.fill_(0 if kind == "bias" else 1)
