"""Small FLUX, SD3 and PixArt pipelines from diffusers' own classes. Prompts are embeddings."""

import diffusers
import torch

from optpipe.families import flux, pixart, sd3
from tests.support.models import randomize

TEXT_WIDTH, POOLED_WIDTH, TEXT_TOKENS = 24, 16, 7


def _vae(seed, **config):
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8),
        norm_num_groups=4,
        sample_size=16,
        **config,
    )
    return randomize(vae, seed)


def _pipeline(pipeline_class, encoders, **components):
    absent = {f"{part}{n}": None for part in ("text_encoder", "tokenizer") for n in encoders}
    pipe = pipeline_class(**absent, **components)
    pipe.set_progress_bar_config(disable=True)
    return pipe


FLUX, SD3, PIXART = flux.FAMILY.tiny, sd3.FAMILY.tiny, pixart.FAMILY.tiny


def tiny_flux(seed=0, pipeline_class=diffusers.FluxPipeline, **config):
    return _pipeline(
        pipeline_class,
        ("", "_2"),
        transformer=randomize(diffusers.FluxTransformer2DModel(**FLUX | config), seed),
        vae=_vae(seed, shift_factor=0.1, scaling_factor=1.5),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )


def tiny_sd3(seed=0, pipeline_class=diffusers.StableDiffusion3Pipeline, **config):
    return _pipeline(
        pipeline_class,
        ("", "_2", "_3"),
        transformer=randomize(diffusers.SD3Transformer2DModel(**SD3 | config), seed),
        vae=_vae(seed, shift_factor=0.1, scaling_factor=1.5, latent_channels=16),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def tiny_pixart(seed=0, pipeline_class=diffusers.PixArtSigmaPipeline, **config):
    return _pipeline(
        pipeline_class,
        ("",),
        transformer=randomize(diffusers.PixArtTransformer2DModel(**PIXART | config), seed),
        vae=_vae(seed, scaling_factor=50.0),  # Its latents grow large under random weights.
        scheduler=diffusers.DPMSolverMultistepScheduler(),
    )


def with_controlnet(pipe):
    controlnet = randomize(diffusers.FluxControlNetModel(**FLUX | {"num_layers": 1}))
    return diffusers.FluxControlNetPipeline(**pipe.components, controlnet=controlnet)


def prompt_for(pipe, seed=0, batch=1, negative=True):
    """The pipeline's arguments that stand for a prompt, and a negative one."""
    generator, arguments = torch.Generator().manual_seed(seed), {}
    dtype = pipe.transformer.dtype
    is_pixart = isinstance(pipe.transformer, diffusers.PixArtTransformer2DModel)
    for prefix in ("", "negative_")[: 1 + negative]:
        shape = batch, TEXT_TOKENS, TEXT_WIDTH
        arguments[f"{prefix}prompt_embeds"] = torch.randn(shape, generator=generator).to(dtype)
        if is_pixart:
            lengths = torch.randint(1, TEXT_TOKENS, (batch, 1), generator=generator)
            mask = torch.arange(TEXT_TOKENS) < lengths
            arguments[f"{prefix}prompt_attention_mask"] = mask.long()
        else:
            pooled = torch.randn(batch, POOLED_WIDTH, generator=generator)
            arguments[f"{prefix}pooled_prompt_embeds"] = pooled.to(dtype)
    arguments = {name: value.to(pipe._execution_device) for name, value in arguments.items()}
    return arguments | (
        {"negative_prompt": None, "use_resolution_binning": False} if is_pixart else {}
    )


def paint(pipe, seed=0, batch=1, steps=3, **arguments):
    defaults = prompt_for(pipe, seed, batch) | {"height": 16, "width": 16, "output_type": "pt"}
    generator = torch.Generator().manual_seed(seed)
    images = pipe(num_inference_steps=steps, generator=generator, **defaults | arguments).images
    return images.float().cpu()
