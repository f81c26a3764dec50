"""The other pipelines of the models that have fused blocks: editing, ControlNets and the like."""

import sys
from functools import partial
from unittest.mock import patch

import diffusers
import torch
import transformers
from PIL import Image

from tests.support import zoo
from tests.support.block_variants import QWEN, WAN
from tests.support.models import randomize
from tests.support.zoo_inputs import CHANNELS, WIDTH
from tests.support.zoo_pipelines import PIPELINES, assemble, caller, flux2_klein, prompts, z_image

_CAUSAL = {"base_dim": 2, "num_res_blocks": 1, "dim_mult": [1] * 4}


def picture(seed=0, size=(64, 96)):
    pixels = torch.randint(256, (*size, 3), generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(pixels.byte().numpy())


def qwen(name, *, zero_cond_t=False, **parts):
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = randomize(diffusers.AutoencoderKLQwenImage(**_CAUSAL, z_dim=4, **statistics))
    return assemble(name, zoo.build(QWEN, zero_cond_t=zero_cond_t), vae=vae, **parts)


def qwen_controlnet():
    controlnet = zoo.tiny(diffusers.QwenImageControlNetModel, seed=1)
    return qwen("QwenImageControlNetPipeline", controlnet=controlnet)


def z_image_controlnet(refiner=None):
    """The ControlNet runs the transformer's own embedders and refiners."""
    places = {"control_layers_places": [0, 2], "control_in_dim": CHANNELS}
    places |= {"add_control_noise_refiner": refiner, "control_refiner_layers_places": [0, 1]}
    heads = {"dim": 48, "n_heads": 3, "n_kv_heads": 3}
    controlnet = zoo.tiny(diffusers.ZImageControlNetModel, seed=1, **places, **heads)
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[4] * 4,
        norm_num_groups=2,
        latent_channels=CHANNELS,
        shift_factor=0.1,
    )
    parts = {"vae": randomize(vae), "controlnet": controlnet}
    return assemble("ZImageControlNetPipeline", z_image().transformer, **parts)


def flux2(name, **config):
    transformer = zoo.build("Flux2Transformer2DModel", **config)
    return assemble(name, transformer, vae=flux2_klein().vae)


def wan(name, transformer, **parts):
    return assemble(
        name, transformer, vae=randomize(diffusers.AutoencoderKLWan(**_CAUSAL)), **parts
    )


def wan_image_to_video():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 8, "patch_size": 4}
    config = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=2, num_attention_heads=1)
    return wan(
        "WanImageToVideoPipeline",
        zoo.build(WAN, in_channels=2 * CHANNELS + 4, image_dim=16, added_kv_proj_dim=WIDTH),
        image_encoder=randomize(transformers.CLIPVisionModel(config)),
        image_processor=transformers.CLIPImageProcessor(size=8, crop_size=8),
    )


def wan_by_token():
    return wan("WanImageToVideoPipeline", zoo.build(WAN), expand_timesteps=True)


def _masked(pipe):
    return prompts(pipe, "embeds_mask")


def _ragged(pipe):
    """The two halves of the guided batch differ in length even after their padding."""
    return {
        "prompt_embeds": list(prompts(pipe, length=40)["prompt_embeds"]),
        "negative_prompt_embeds": list(prompts(pipe)["negative_prompt_embeds"]),
    }


def _unguided(pipe):
    return {"prompt_embeds": prompts(pipe)["prompt_embeds"]}


def _edit(pipe, **arguments):
    """These pipelines would scale each reference image to a million pixels."""
    module = sys.modules[type(pipe).__module__]
    stock = module.calculate_dimensions
    with patch.object(module, "calculate_dimensions", lambda _, ratio: stock(64 * 64, ratio)):
        return caller(_masked)(pipe, **arguments)


_FROM_IMAGE = {"image": picture(), "num_frames": 5, "height": 32, "width": 48}

BLOCK_PIPELINES = {
    **{name: PIPELINES[name] for name in ("Flux2Klein", "ZImage", "QwenImage", "Wan", "Wan22")},
    "klein, references": (flux2_klein, caller(image=[picture(), picture(1, (64, 64))])),
    "FLUX.2 dev, a reference": (
        partial(flux2, "Flux2Pipeline", guidance_embeds=True),
        caller(_unguided, image=picture()),
    ),
    "Z-Image, guidance that ends": (z_image, caller(_ragged, cfg_truncation=0.3)),
    "Z-Image, ControlNet": (z_image_controlnet, caller(_ragged, control_image=picture())),
    "Z-Image, ControlNet that refines": (
        partial(z_image_controlnet, "control_noise_refiner"),
        caller(_ragged, control_image=picture(), guidance_scale=0),
    ),
    "Z-Image, ControlNet whose blocks run twice": (
        partial(z_image_controlnet, "control_layers"),
        caller(_ragged, control_image=picture()),
    ),
    "Qwen-Image, ControlNet": (
        qwen_controlnet,
        caller(_masked, control_image=picture(), control_guidance_end=0.6),
    ),
    "Qwen-Image, from an image": (
        partial(qwen, "QwenImageImg2ImgPipeline"),
        caller(_masked, image=picture(), strength=0.6),
    ),
    "Qwen-Image Edit": (partial(qwen, "QwenImageEditPipeline"), partial(_edit, image=picture())),
    "Qwen-Image Edit Plus": (
        partial(qwen, "QwenImageEditPlusPipeline", zero_cond_t=True),
        partial(_edit, image=[picture(), picture(1, (64, 64))]),
    ),
    "Wan, from an image": (
        wan_image_to_video,
        caller(partial(prompts, length=512), **_FROM_IMAGE),
    ),
    "Wan, a timestep for each token": (wan_by_token, caller(**_FROM_IMAGE)),
}
KLEIN_KV = partial(flux2, "Flux2KleinKVPipeline"), caller(_unguided, image=picture())
