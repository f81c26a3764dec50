"""The architectures and schedulers of released image and video models, as plain data."""

from dataclasses import dataclass, field, replace
from typing import Any

Part = tuple[str, dict[str, Any]]
"""A class of diffusers, and the settings that differ from its defaults."""


@dataclass(frozen=True)
class Architecture:
    pipeline: str
    denoiser: Part
    scheduler: Part
    vae: Part
    settings: dict[str, Any] = field(default_factory=dict)
    """The pipeline's own."""

    @property
    def depth(self) -> int:
        config = self.denoiser[1]
        depth = config.get("num_layers") or config.get("n_layers")
        return depth or max(config["transformer_layers_per_block"])

    def denoiser_config(self, layers: int | None) -> dict[str, Any]:
        config = self.denoiser[1]
        if layers is None:
            return config
        if stacks := config.get("transformer_layers_per_block"):
            return config | {"transformer_layers_per_block": [min(n, layers) for n in stacks]}
        # FLUX keeps its two single blocks for each double one.
        counts = [key for key in ("num_layers", "n_layers", "num_single_layers") if key in config]
        return config | {key: config[key] * layers // self.depth for key in counts}


def kl_vae(**changes: Any) -> Part:
    """Stable Diffusion's VAE, with changes."""
    return "AutoencoderKL", {
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 2,
        "sample_size": 1024,
        **changes,
    }


_FLOW_SIGMAS = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
_DC_BLOCKS = ["ResBlock"] * 3 + ["EfficientViTBlock"] * 3
_FLOW = "FlowMatchEulerDiscreteScheduler"
_VAE_16 = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
_FLUX_BLOCKS = {"num_layers": 19, "num_single_layers": 38}
_FLUX_DEV = Architecture(
    "FluxPipeline",
    ("FluxTransformer2DModel", {**_FLUX_BLOCKS, "guidance_embeds": True}),
    (_FLOW, {"shift": 3.0, "use_dynamic_shifting": True}),
    kl_vae(**_VAE_16, scaling_factor=0.3611, shift_factor=0.1159),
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
        kl_vae(**_VAE_16, scaling_factor=1.5305, shift_factor=0.0609),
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
        kl_vae(scaling_factor=0.13025, force_upcast=False),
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
        kl_vae(scaling_factor=0.13025),
    ),
    "random:flux2-klein-4b": Architecture(
        "Flux2KleinPipeline",
        (
            "Flux2Transformer2DModel",
            {
                "num_layers": 5,
                "num_single_layers": 20,
                "num_attention_heads": 24,
                "joint_attention_dim": 7680,
                "guidance_embeds": False,
            },
        ),
        _FLUX_DEV.scheduler,
        ("AutoencoderKLFlux2", {}),
        {"is_distilled": True},
    ),
    "random:z-image-turbo": Architecture(
        "ZImagePipeline",
        ("ZImageTransformer2DModel", {"n_layers": 30, "axes_lens": [1536, 512, 512]}),
        (_FLOW, {"shift": 3.0}),
        _FLUX_DEV.vae,
    ),
    "random:qwen-image": Architecture(
        "QwenImagePipeline",
        ("QwenImageTransformer2DModel", {"num_layers": 60}),
        (
            _FLOW,
            {
                "use_dynamic_shifting": True,
                "max_shift": 0.9,
                "max_image_seq_len": 8192,
                "shift_terminal": 0.02,
            },
        ),
        ("AutoencoderKLQwenImage", {}),
    ),
    "random:wan-1.3b": Architecture(
        "WanPipeline",
        ("WanTransformer3DModel", {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}),
        ("UniPCMultistepScheduler", _FLOW_SIGMAS),
        ("AutoencoderKLWan", {}),
    ),
    "random:sana-1.6b": Architecture(
        "SanaPipeline",
        ("SanaTransformer2DModel", {"num_layers": 20}),
        ("DPMSolverMultistepScheduler", _FLOW_SIGMAS),
        (
            "AutoencoderDC",
            {
                "encoder_block_types": _DC_BLOCKS,
                "decoder_block_types": _DC_BLOCKS,
                "downsample_block_type": "Conv",
                "upsample_block_type": "interpolate",
                "scaling_factor": 0.41407,
            },
        ),
    ),
    "random:cogview4-6b": Architecture(
        "CogView4Pipeline",
        (
            "CogView4Transformer2DModel",
            {"num_layers": 28, "num_attention_heads": 32, "attention_head_dim": 128},
        ),
        (
            _FLOW,
            {
                "use_dynamic_shifting": True,
                "base_shift": 0.25,
                "max_shift": 0.75,
                "time_shift_type": "linear",
            },
        ),
        kl_vae(
            **_VAE_16,
            block_out_channels=[128, 512, 1024, 1024],
            layers_per_block=3,
            mid_block_add_attention=False,
            scaling_factor=1.0,
        ),
    ),
}
