"""Tiny video and editing pipelines with real VAEs, to be saved for the command line."""

import string

import diffusers
import transformers

import optpipe
from tests.support import text_to_image, zoo, zoo_pipelines
from tests.support.models import randomize
from tests.support.zoo_inputs import CHANNELS, TEXT_DIM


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


def helios():
    """It takes no step count, and needs a text encoder."""
    demo = optpipe.load("demo-video", device="cpu")
    return zoo_pipelines.assemble(
        "HeliosPyramidPipeline",
        zoo.build("HeliosTransformer3DModel", text_dim=demo.text_encoder.config.d_model),
        diffusers.HeliosScheduler(gamma=0.25),  # The default is singular in float32.
        vae=_causal_vae(),
        text_encoder=demo.text_encoder,
        tokenizer=demo.tokenizer,
    )


def kontext():
    return _with(text_to_image.tiny_flux(), "FluxKontextPipeline")


def _qwen_vae(z_dim=4, **config):
    statistics = {"z_dim": z_dim, "latents_mean": [0.0] * z_dim, "latents_std": [1.0] * z_dim}
    return _causal_vae(diffusers.AutoencoderKLQwenImage, **statistics, **config)


def qwen_edit():
    return zoo_pipelines.assemble(
        "QwenImageEditPipeline", zoo.build("QwenImageTransformer2DModel"), vae=_qwen_vae()
    )


def qwen_layered():
    """RGBA in and out, and a text encoder that has a token for each letter."""
    sizes = {"hidden_size": TEXT_DIM, "intermediate_size": 8}
    rotary = {"rope_type": "default", "mrope_section": [TEXT_DIM // 2 - 2, 1, 1]}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "rope_parameters": rotary}
    tokens = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.Qwen2_5_VLConfig(
        text_config={"num_hidden_layers": 1, **sizes, **heads, **tokens},
        vision_config={"depth": 1, "num_heads": 1, "out_hidden_size": TEXT_DIM, **sizes},
    )
    vocabulary = {token: n for n, token in enumerate(["<|endoftext|>", *string.ascii_lowercase])}
    layered = {"use_layer3d_rope": True, "use_additional_t_cond": True}
    return zoo_pipelines.assemble(
        "QwenImageLayeredPipeline",
        zoo.build("QwenImageTransformer2DModel", in_channels=8, out_channels=2, **layered),
        vae=_qwen_vae(2, input_channels=4),  # With 4, an RGBA image would pass for latents.
        text_encoder=randomize(transformers.Qwen2_5_VLForConditionalGeneration(config)),
        tokenizer=transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]),
    )


BUILDERS = {
    "wan": wan,
    "two_experts": two_experts,
    "wan_ti2v": lambda: wan(expand_timesteps=True),
    "wan_i2v": wan_from_image,
    "cogvideox": cogvideox,
    "ltx": ltx,
    "hunyuan": hunyuan,
    "helios": helios,
    "klein": zoo_pipelines.flux2_klein,
    "kontext": kontext,
    "qwen_edit": qwen_edit,
    "qwen_layered": qwen_layered,
}
