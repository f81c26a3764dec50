"""Sana: linear attention, on latents that are 32 times smaller than the image."""

from optpipe.families.declaration import FLOW_SIGMAS, TINY_HEADS, Family, Preset

_BLOCKS = ["ResBlock"] * 3 + ["EfficientViTBlock"] * 3
_VAE = {
    "encoder_block_types": _BLOCKS,
    "decoder_block_types": _BLOCKS,
    "downsample_block_type": "Conv",
    "upsample_block_type": "interpolate",
    "scaling_factor": 0.41407,
}

FAMILY = Family(
    name="Sana",
    classes=("SanaTransformer2DModel",),
    presets={
        "sana-1.6b": Preset(
            {"num_layers": 20},
            "SanaPipeline",
            ("DPMSolverMultistepScheduler", FLOW_SIGMAS),
            ("AutoencoderDC", _VAE),
        )
    },
    tiny={
        **TINY_HEADS,
        "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 16,
        "cross_attention_dim": 32,
        "caption_channels": 24,
    },
)
