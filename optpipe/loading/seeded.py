"""Real architectures with seeded weights, for timing without a download."""

import inspect
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import diffusers
import torch
from diffusers import AutoencoderKL, DiTTransformer2DModel
from torch import Tensor, nn

from optpipe.loading.components import load_vae
from optpipe.loading.dit import dit_pipeline
from optpipe.loading.large_dit import SIZES
from optpipe.loading.memory import check_memory
from optpipe.loading.networks import build_empty, loaded_dtype
from optpipe.loading.options import Options
from optpipe.loading.sources import RANDOM_IMAGE_SIZES, RANDOM_LARGE_DIT, Source
from optpipe.loading.text_to_image import ARCHITECTURES, kl_vae
from optpipe.models import LargeDiTModel

_CPU = torch.device("cpu")
_BLOCK_OF_EMBEDDER = re.compile(r"\d+(?=\.norm1\.emb\.)")


def transformer_config(image_size: int) -> dict[str, Any]:
    """DiT-XL/2. The rest are diffusers' defaults."""
    return {"out_channels": 8, "sample_size": image_size // 8}


def large_dit_config(size: str) -> dict[str, Any]:
    depth, width = SIZES[size]
    return {"num_layers": depth, "width": width}


def vae_config(image_size: int) -> dict[str, Any]:
    """sd-vae-ft-ema."""
    return kl_vae(sample_size=image_size)[1]


def load_seeded(source: Source, options: Options) -> Any:
    if source.name in ARCHITECTURES:
        return _text_to_image(source, options)
    size = RANDOM_IMAGE_SIZES[source.name]
    if options.vae:
        vae = load_vae(options.vae, options, latent_channels=4)
    else:
        vae = _seeded(AutoencoderKL, vae_config(size), options)
    if source.name.startswith(RANDOM_LARGE_DIT):
        config = large_dit_config(source.name.removeprefix(RANDOM_LARGE_DIT))
        # Billions of values take minutes on a CPU, so the model's own device draws them.
        return dit_pipeline(_seeded(LargeDiTModel, config, options, options.device), vae)
    return dit_pipeline(_seeded(DiTTransformer2DModel, transformer_config(size), options), vae)


def _text_to_image(source: Source, options: Options) -> Any:
    """It has no text encoders: `seeded_prompt` stands in for them."""
    architecture = ARCHITECTURES[source.name]
    denoiser_class = getattr(diffusers, architecture.denoiser[0])
    config = architecture.denoiser_config(options.layers)
    with torch.device("meta"):
        check_memory(
            build_empty(denoiser_class, config, options.dtype, source.name), source, options
        )
    vae_class, vae_settings = getattr(diffusers, architecture.vae[0]), architecture.vae[1]
    if options.vae:
        own = build_empty(vae_class, vae_settings, options.dtype, source.name).config
        vae = load_vae(options.vae, options, own.get("latent_channels") or own.z_dim)
    else:
        vae = _seeded(vae_class, vae_settings, options)
    denoiser = _seeded(denoiser_class, config, options, options.device)
    scheduler_class, settings = architecture.scheduler
    pipeline_class = getattr(diffusers, architecture.pipeline)
    slots = inspect.signature(pipeline_class).parameters
    absent = {name: None for name in slots if name.startswith(("text_encoder", "tokenizer"))}
    return pipeline_class(
        **absent,
        **{"unet" if "unet" in slots else "transformer": denoiser},
        vae=vae,
        scheduler=getattr(diffusers, scheduler_class)(**settings),
        **architecture.settings,
    )


def _seeded(
    model_class: Any, config: dict[str, Any], options: Options, drawn_on: torch.device = _CPU
) -> Any:
    """Values drawn on the CPU are the same for every device. All dtypes round the same values."""
    if options.device.type == "meta":
        with options.device:
            return build_empty(model_class, config, options.dtype, model_class.__name__)
    model = build_empty(model_class, config, options.dtype, model_class.__name__)

    def draw(key: str) -> Tensor:
        return _initial_values(model, key, drawn_on).to(parameters[key].dtype)

    parameters = dict(model.named_parameters())
    for key, parameter in parameters.items():  # First, so that no temporary fragments the memory.
        dtype = loaded_dtype(model, key, options.dtype)
        parameter.data = torch.empty_like(parameter, dtype=dtype, device=options.device)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        drawn = pool.map(draw, parameters) if drawn_on == _CPU else map(draw, parameters)
        for parameter, values in zip(parameters.values(), drawn, strict=True):
            parameter.data.copy_(values)
    for key, stored in model.state_dict(keep_vars=True).items():
        if key not in parameters and stored.is_floating_point():
            stored.data = stored.to(options.dtype)  # As from_pretrained casts SD3's position table.
    return model.to(options.device)


def _initial_values(model: nn.Module, key: str, device: torch.device) -> Tensor:
    """PyTorch's default distributions, in float32."""
    path, _, kind = key.rpartition(".")
    layer = model.get_submodule(path)
    values = torch.empty(model.get_parameter(key).shape, dtype=torch.float32, device=device)
    # Every block's embedder gets block 0's seed: in the released model they are equal.
    seed = zlib.crc32(_BLOCK_OF_EMBEDDER.sub("0", key).encode())
    generator = torch.Generator(device).manual_seed(seed)
    if isinstance(layer, nn.Embedding) or kind.endswith("_token"):
        return values.normal_(generator=generator)
    if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
        bound = layer.weight.shape[1:].numel() ** -0.5
        return values.uniform_(-bound, bound, generator=generator)
    if kind == "scale_shift_table":
        return values.normal_(std=values.shape[-1] ** -0.5, generator=generator)
    return values.fill_(0 if kind == "bias" else 1)
