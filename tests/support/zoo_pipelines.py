"""Tiny stock pipelines around the zoo's models. They are given embeddings and return latents.

The comments in PIPELINES say what each one is there to show.
"""

import inspect

import diffusers
import torch
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler

from tests.support import zoo
from tests.support.zoo_inputs import CHANNELS, TEXT_DIM

LAYERS = 4  # Enough for a step cache to have blocks to skip.


def assemble(name, transformer, scheduler=None, **parts):
    cls = getattr(diffusers, name)
    absent = {
        word: None
        for word, parameter in inspect.signature(cls).parameters.items()
        if parameter.default is parameter.empty
    }
    scheduler = scheduler or FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipe = cls(**{**absent, "transformer": transformer, "scheduler": scheduler, **parts})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _model(name, **config):
    return zoo.build(name, num_layers=LAYERS, **config)


def _flow_sampler(cls):
    return cls(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)


def flux2_klein():
    """Even its latents are scaled by the VAE's statistics."""
    vae = zoo.tiny(
        diffusers.AutoencoderKLFlux2,
        in_channels=3,
        out_channels=3,
        block_out_channels=(8,) * 4,
        layers_per_block=1,
        latent_channels=CHANNELS // 4,
        norm_num_groups=4,
    )
    transformer = zoo.build("Flux2Transformer2DModel", num_single_layers=LAYERS)
    return assemble("Flux2KleinPipeline", transformer, vae=vae)


def z_image():
    return assemble("ZImagePipeline", zoo.build("ZImageTransformer2DModel", n_layers=LAYERS))


def qwen_image():
    return assemble("QwenImagePipeline", _model("QwenImageTransformer2DModel"))


def wan(**parts):
    sampler = _flow_sampler(diffusers.UniPCMultistepScheduler)
    return assemble("WanPipeline", _model("WanTransformer3DModel"), sampler, **parts)


def wan_two_experts():
    return wan(transformer_2=_model("WanTransformer3DModel", seed=1), boundary_ratio=0.8)


def sana(name="SanaPipeline", **parts):
    sampler = _flow_sampler(DPMSolverMultistepScheduler)
    return assemble(name, _model("SanaTransformer2DModel"), sampler, **parts)


def sana_controlnet():
    vae = zoo.tiny(
        diffusers.AutoencoderDC,
        in_channels=3,
        latent_channels=CHANNELS,
        encoder_block_types="ResBlock",
        decoder_block_types="ResBlock",
        encoder_block_out_channels=(16,) * 4,
        decoder_block_out_channels=(16,) * 4,
        encoder_layers_per_block=(1,) * 4,
        decoder_layers_per_block=(1,) * 4,
    )
    controlnet = zoo.tiny(diffusers.SanaControlNetModel, seed=1)
    return sana("SanaControlNetPipeline", vae=vae, controlnet=controlnet)


def cogview4():
    return assemble("CogView4Pipeline", _model("CogView4Transformer2DModel"))


def hunyuan_dit():
    sampler = DDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    transformer = zoo.build("HunyuanDiT2DModel")
    return assemble("HunyuanDiTPipeline", transformer, sampler, requires_safety_checker=False)


def cogvideox():
    sampler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    return assemble("CogVideoXPipeline", _model("CogVideoXTransformer3DModel"), sampler)


def ltx_video():
    return assemble("LTXPipeline", _model("LTXVideoTransformer3DModel"))


def prompts(pipe, mask=None, length=7, suffix=""):
    """A prompt's and a negative prompt's embeddings, and their masks under the pipeline's word."""
    generator = torch.Generator().manual_seed(length)
    given = {}
    for prompt in ("prompt", "negative_prompt"):
        embeds = torch.randn(1, length, TEXT_DIM, generator=generator)
        given[f"{prompt}_embeds{suffix}"] = embeds.to(pipe.device, pipe.transformer.dtype)
        if mask:
            real = torch.arange(length, device=pipe.device) < length - 1
            given[f"{prompt}_{mask}{suffix}"] = real[None].long()
    return given


def _listed(pipe):
    return {name: list(embeds) for name, embeds in prompts(pipe).items()}


def _masked(pipe):
    return prompts(pipe, "attention_mask")


def _two_encoders(pipe):
    return {**_masked(pipe), **prompts(pipe, "attention_mask", length=5, suffix="_2")}


def _controlled(pipe):
    image = torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    return {**_masked(pipe), "control_image": image.to(pipe.device, pipe.transformer.dtype)}


def caller(conditions=prompts, **defaults):
    def call(pipe, steps=8, **overrides):
        arguments = {
            "height": 64,
            "width": 96,
            "num_inference_steps": steps,
            "generator": torch.Generator().manual_seed(0),
            "output_type": "latent",
            **conditions(pipe),
            **defaults,
            **overrides,
        }
        return pipe(**arguments, return_dict=False)[0]

    return call


_UNBINNED = {"use_resolution_binning": False}
_LARGER = {"height": 128, "width": 192}  # For a VAE that shrinks a side 32 times.

PIPELINES = {
    # A stack with two streams, then one with a single stream; guidance as two calls.
    "Flux2Klein": (flux2_klein, caller()),
    # One stream after two refiner stacks; lists of tensors; guidance as one batch.
    "ZImage": (z_image, caller(_listed)),
    # Two streams; guidance as two calls.
    "QwenImage": (qwen_image, caller(lambda pipe: prompts(pipe, "embeds_mask"))),
    # One stream; guidance as two calls; a multistep sampler.
    "Wan": (wan, caller(num_frames=5)),
    # The second expert takes over halfway.
    "Wan22": (wan_two_experts, caller(num_frames=5)),
    # One stream; guidance as one batch.
    "Sana": (sana, caller(_masked, negative_prompt=None, **_UNBINNED, **_LARGER)),
    # A second denoiser, whose outputs are added between the blocks of the first.
    "SanaControlNet": (sana_controlnet, caller(_controlled, negative_prompt=None, **_UNBINNED)),
    # Two streams, returned in the other order than Qwen-Image's; guidance as two calls.
    "CogView4": (cogview4, caller()),
    # Long skips from early blocks to late ones.
    "HunyuanDiT": (hunyuan_dit, caller(_two_encoders, **_UNBINNED)),
    # Two streams; guidance as one batch; a DDIM sampler.
    "CogVideoX": (cogvideox, caller(num_frames=5)),
    # Video as tokens; guidance as one batch.
    "LTXVideo": (ltx_video, caller(_masked, num_frames=9, **_LARGER)),
}
