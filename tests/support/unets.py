"""Small UNet pipelines built from diffusers' own classes, with every parameter random."""

import diffusers
import torch

from optpipe.families.unet import PROMPTED, UNPROMPTED
from tests.support.models import randomize, tiny_vae

PROMPT_WIDTH, POOLED_WIDTH = 48, 16
SD = PROMPTED.tiny
SDXL = SD | {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2),
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 6 * 8 + POOLED_WIDTH,
}


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def tiny_ddpm(seed=0, **config):
    unet = randomize(diffusers.UNet2DModel(**UNPROMPTED.tiny | config), seed)
    return quiet(diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()))


def tiny_ddim(seed=0):
    """DDPM's network, under a sampler that adds no noise."""
    scheduler = diffusers.DDIMScheduler(beta_end=0.001)  # Or random weights' errors would explode.
    return quiet(diffusers.DDIMPipeline(tiny_ddpm(seed).unet, scheduler))


def tiny_sd(seed=0, pipeline_class=diffusers.StableDiffusionPipeline, parts=None, **config):
    """`parts` are further components, such as a ControlNet."""
    pipe = pipeline_class(
        unet=randomize(diffusers.UNet2DConditionModel(**SD | config), seed),
        vae=tiny_vae(seed),
        scheduler=diffusers.DDIMScheduler(clip_sample=False, steps_offset=1),
        **dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"]),
        requires_safety_checker=False,
        **parts or {},
    )
    return quiet(pipe)


def tiny_sdxl(seed=0, pipeline_class=diffusers.StableDiffusionXLPipeline, **config):
    pipe = pipeline_class(
        unet=randomize(diffusers.UNet2DConditionModel(**SDXL | config), seed),
        vae=tiny_vae(seed),
        scheduler=diffusers.EulerDiscreteScheduler(),
        **dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"]),
        add_watermarker=False,
    )
    return quiet(pipe)


def noise(pipe, seed, *shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(pipe._execution_device, pipe.unet.dtype)


def embeddings(pipe, prompt=0):
    """What text encoders would make of a prompt and a negative prompt. `prompt` is a seed."""
    if isinstance(pipe.unet, diffusers.UNet2DModel):
        return {}
    positive, negative = noise(pipe, prompt, 2, 1, 5, PROMPT_WIDTH)
    arguments = {"prompt_embeds": positive, "negative_prompt_embeds": negative}
    if pipe.unet.config.addition_embed_type == "text_time":
        positive, negative = noise(pipe, prompt, 2, 1, POOLED_WIDTH)
        arguments |= {"pooled_prompt_embeds": positive, "negative_pooled_prompt_embeds": negative}
    return arguments


def paint(pipe, prompt=0, steps=3, seed=0, **arguments):
    """Call any of these pipelines repeatably, and return its images as a tensor."""
    images = pipe(
        generator=torch.Generator().manual_seed(seed),
        num_inference_steps=steps,
        **{"output_type": "np"} | embeddings(pipe, prompt) | arguments,
    ).images
    return torch.as_tensor(images)
