"""Tiny video and editing pipelines with real VAEs, to be saved for the command line."""

import diffusers

from tests.support import text_to_image, zoo, zoo_pipelines
from tests.support.models import randomize
from tests.support.zoo_inputs import CHANNELS


def _causal_vae(kind=diffusers.AutoencoderKLWan, **config):
    return randomize(kind(base_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **config))


def _coder(kind, blocks=4, **config):
    sizes = {"block_out_channels": (8,) * blocks, "layers_per_block": 1, "norm_num_groups": 4}
    config = sizes | {"in_channels": 3, "out_channels": 3, "latent_channels": CHANNELS} | config
    return zoo.tiny(kind, **{name: value for name, value in config.items() if value is not None})


def _with(pipe, name=None, **parts):
    kind = getattr(diffusers, name) if name else type(pipe)
    return kind(**pipe.components | parts)


def wan(**parts):
    return zoo_pipelines.wan(vae=_causal_vae(), **parts)


def two_experts():
    return wan(transformer_2=zoo.build("WanTransformer3DModel", seed=1), boundary_ratio=0.8)


def wan_from_image():
    transformer = zoo.build("WanTransformer3DModel", in_channels=2 * CHANNELS + 4)
    return _with(wan(), "WanImageToVideoPipeline", transformer=transformer)


def cogvideox():
    return _with(zoo_pipelines.cogvideox(), vae=_coder(diffusers.AutoencoderKLCogVideoX))


def ltx():
    counts = dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (1,) * 5)
    widths = {"decoder_block_out_channels": (8,) * 4, "norm_num_groups": None}
    vae = _coder(diffusers.AutoencoderKLLTXVideo, **counts, **widths)
    return _with(zoo_pipelines.ltx_video(), vae=vae)


def hunyuan():
    return zoo_pipelines.assemble(
        "HunyuanVideoPipeline",
        zoo.build("HunyuanVideoTransformer3DModel"),
        vae=_coder(diffusers.AutoencoderKLHunyuanVideo),
    )


def kontext():
    return _with(text_to_image.tiny_flux(), "FluxKontextPipeline")


def qwen_edit():
    statistics = {"z_dim": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = _causal_vae(diffusers.AutoencoderKLQwenImage, **statistics)
    return zoo_pipelines.assemble(
        "QwenImageEditPipeline", zoo.build("QwenImageTransformer2DModel"), vae=vae
    )


BUILDERS = {
    "wan": wan,
    "two_experts": two_experts,
    "wan_ti2v": lambda: wan(expand_timesteps=True),
    "wan_i2v": wan_from_image,
    "cogvideox": cogvideox,
    "ltx": ltx,
    "hunyuan": hunyuan,
    "klein": zoo_pipelines.flux2_klein,
    "kontext": kontext,
    "qwen_edit": qwen_edit,
}
