"""UNets: DDPM's, and those of Stable Diffusion and SDXL, which read a prompt."""

from typing import Any

from optpipe.families.declaration import Family, Preset, Prompt, kl_vae

_TIME_IDS = 6  # SDXL's two sizes and its crop, which share an input with the pooled text.
_TINY = {
    "sample_size": 8,
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
_SDXL = {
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
}
_EULER = {
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "timestep_spacing": "leading",
    "steps_offset": 1,
}


def _pooled_width(config: Any) -> int | None:
    if config.addition_embed_type != "text_time":
        return None
    return config.projection_class_embeddings_input_dim - _TIME_IDS * config.addition_time_embed_dim


PROMPTED = Family(
    name="PromptedUNet",
    classes=("UNet2DConditionModel",),
    fused="optpipe.families.unet.fused:FusedPromptedUNet",
    presets={
        "sdxl": Preset(
            _SDXL,
            "StableDiffusionXLPipeline",
            ("EulerDiscreteScheduler", _EULER),
            kl_vae(scaling_factor=0.13025),
            depths=("transformer_layers_per_block",),
        )
    },
    prompt=Prompt(77, "cross_attention_dim", _pooled_width),
    tiny={
        **_TINY,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "cross_attention_dim": 48,
        "attention_head_dim": 2,  # The number of heads, despite its name.
    },
)
UNPROMPTED = Family(
    name="UNet",
    classes=("UNet2DModel",),
    fused="optpipe.families.unet.fused:FusedUNet",
    tiny={
        **_TINY,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    },
)
