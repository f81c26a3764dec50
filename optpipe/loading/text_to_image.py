"""The architectures and schedulers of released text-to-image models, as plain data."""

from dataclasses import dataclass, replace
from typing import Any

Part = tuple[str, dict[str, Any]]
"""A class of diffusers, and the settings that differ from its defaults."""


@dataclass(frozen=True)
class Architecture:
    pipeline: str
    denoiser: Part
    scheduler: Part
    vae: dict[str, Any]
    """What differs from Stable Diffusion's VAE."""

    @property
    def depth(self) -> int:
        config = self.denoiser[1]
        return config.get("num_layers") or max(config["transformer_layers_per_block"])

    def denoiser_config(self, layers: int | None) -> dict[str, Any]:
        config = self.denoiser[1]
        if layers is None:
            return config
        if stacks := config.get("transformer_layers_per_block"):
            return config | {"transformer_layers_per_block": [min(n, layers) for n in stacks]}
        # FLUX keeps its two single blocks for each double one.
        counts = [key for key in ("num_layers", "num_single_layers") if key in config]
        return config | {key: config[key] * layers // self.depth for key in counts}


_FLOW = "FlowMatchEulerDiscreteScheduler"
_VAE_16 = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
_FLUX_BLOCKS = {"num_layers": 19, "num_single_layers": 38}
_FLUX_DEV = Architecture(
    "FluxPipeline",
    ("FluxTransformer2DModel", {**_FLUX_BLOCKS, "guidance_embeds": True}),
    (_FLOW, {"shift": 3.0, "use_dynamic_shifting": True}),
    {**_VAE_16, "scaling_factor": 0.3611, "shift_factor": 0.1159},
)

ARCHITECTURES = {
    "random:flux-dev": _FLUX_DEV,
    "random:flux-schnell": replace(
        _FLUX_DEV, denoiser=("FluxTransformer2DModel", _FLUX_BLOCKS), scheduler=(_FLOW, {})
    ),
    "random:sd3-medium": Architecture(
        "StableDiffusion3Pipeline",
        (
            "SD3Transformer2DModel",
            {
                "num_layers": 24,
                "num_attention_heads": 24,
                "caption_projection_dim": 1536,
                "pos_embed_max_size": 192,
            },
        ),
        (_FLOW, {"shift": 3.0}),
        {**_VAE_16, "scaling_factor": 1.5305, "shift_factor": 0.0609},
    ),
    "random:pixart-sigma": Architecture(
        "PixArtSigmaPipeline",
        (
            "PixArtTransformer2DModel",
            {
                "num_layers": 28,
                "caption_channels": 4096,
                "interpolation_scale": 2,
                "use_additional_conditions": False,
            },
        ),
        ("DPMSolverMultistepScheduler", {}),
        {"scaling_factor": 0.13025, "force_upcast": False},
    ),
    "random:sdxl": Architecture(
        "StableDiffusionXLPipeline",
        (
            "UNet2DConditionModel",
            {
                "sample_size": 128,
                "block_out_channels": [320, 640, 1280],
                "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
                "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
                "transformer_layers_per_block": [1, 2, 10],
                "attention_head_dim": [5, 10, 20],
                "cross_attention_dim": 2048,
                "use_linear_projection": True,
                "addition_embed_type": "text_time",
                "addition_time_embed_dim": 256,
                "projection_class_embeddings_input_dim": 2816,
            },
        ),
        (
            "EulerDiscreteScheduler",
            {
                "beta_schedule": "scaled_linear",
                "beta_start": 0.00085,
                "beta_end": 0.012,
                "timestep_spacing": "leading",
                "steps_offset": 1,
            },
        ),
        {"scaling_factor": 0.13025},
    ),
}
