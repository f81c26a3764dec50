"""Small pipelines built from diffusers' own classes, with every parameter random."""

import torch
from diffusers import AutoencoderKL, DDIMScheduler, DiTPipeline, DiTTransformer2DModel

from optpipe.families import dit, large_dit
from optpipe.models import LargeDiTModel, LargeDiTPipeline


def randomize(model, seed=0):
    """Fresh models have zero biases and unit norms, and are in training mode: errors would hide."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter.copy_(0.1 * noise + name.endswith("weight"))
            else:
                parameter.copy_(noise * (1 if "table" in name else parameter[0].numel() ** -0.5))
    return model.eval()


def tiny_transformer(seed=0, **config):
    """Its blocks' embedders all differ, as a fine-tune's may."""
    return randomize(DiTTransformer2DModel(**dit.FAMILY.tiny | config), seed)


def tiny_vae(seed=0):
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        sample_size=16,
    )
    return randomize(vae, seed)


def tiny_pipeline(seed=0, pipeline_class=DiTPipeline, **config):
    pipe = pipeline_class(
        transformer=tiny_transformer(seed, **config),
        vae=tiny_vae(seed),
        scheduler=DDIMScheduler(clip_sample=False),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def tiny_large_dit(seed=0, **config):
    transformer = randomize(LargeDiTModel(**large_dit.FAMILY.tiny | config), seed)
    pipe = LargeDiTPipeline(transformer, tiny_vae(seed), DDIMScheduler(clip_sample=False))
    pipe.set_progress_bar_config(disable=True)
    return pipe
